"""What a resumed run may change, and what it may not."""

from dataclasses import asdict

from .._text import warn
from ..data.prepare import Data
from ..errors import InputError
from ..models.presets import IMAGENET
from .checkpoint import Checkpoint
from .config import KEYS, Config, Settings, overlay
from .run_folder import RunFolder

# These decide the network, its inputs, or which images the checkpoint's position stands for.
FIXED_ON_RESUME = (
    *("depth", "block_config", "growth_rate", "bottleneck", "small_inputs", "optimizer"),
    *("image_size", "fit", "in_channels", "window", "legacy_reading", "mean", "std"),
    *("reading_version", "valid_size", "folds", "fold", "batch_size", "seed", "best_by"),
)
# For these, auto means what it came to when the run began.
_SETTLED = (*FIXED_ON_RESUME, "accumulation_steps", "lr")


def resumed_settings(checkpoint: Checkpoint, given: Settings, folder: RunFolder) -> Settings:
    saved = {k: v for k, v in checkpoint.config.items() if k in KEYS}
    given = {k: v for k, v in given.items() if v is not None or k not in _SETTLED}
    given.pop("weights", None)  # the saved config goes on naming what the run began with
    # Earlier releases took only the depth from --model, if bottleneck was off.
    named = IMAGENET.get(f"densenet{saved['depth']}")
    plain = not (saved["bottleneck"] or saved.get("block_config"))
    if plain and named and given.get("block_config") == tuple(named["block_config"]):
        given["block_config"] = None
        warn("the run keeps its blocks, three of equal length; a new run would get --model's own")
    settings = overlay(saved, given)
    old, new = (
        {**asdict(config), "block_config": config.blocks}
        for config in (Config(**saved), Config(**settings))
    )
    changed = [key for key in FIXED_ON_RESUME if key in given and old[key] != new[key]]
    if not changed and old["block_config"] != new["block_config"]:
        changed = ["block_config"]
    if clashes := [f"{key} {old[key]}, not {new[key]}" for key in changed]:
        raise InputError(
            f"cannot resume {folder.path}: it was trained with {'; '.join(clashes)}. Leave that "
            "as it was, or start a new run with another --save"
        )
    return settings


def check_same_data(checkpoint: Checkpoint, config: Config, data: Data) -> None:
    classes = checkpoint.spec["classes"]
    # A class may be renamed, but not take another's place.
    moved = any(new != old and new in classes for old, new in zip(classes, data.classes))
    same_outputs = len(classes) == len(data.classes) and not moved
    if checkpoint.data_fingerprint != data.fingerprint or not same_outputs:
        raise InputError(
            f"cannot resume {config.save}: the images or labels in {config.data or data.name} "
            "are not the ones it was trained on. Point --data at those, or start a new run from "
            "this one with --weights"
        )
    if (reached := checkpoint.progress.epoch + (checkpoint.progress.step > 0)) > config.n_epochs:
        raise InputError(f"n_epochs must be at least {reached}, the epoch that this run reached")


def resume_notes(config: Config, checkpoint: Checkpoint) -> list[str]:
    progress, saved = checkpoint.progress, checkpoint.config
    notes = [f"resuming after {progress.epoch} epochs and {progress.step} steps"]
    for key, value in asdict(config).items():
        if key not in ("save", *FIXED_ON_RESUME) and saved.get(key, value) != value:
            notes.append(f"{key} changes from {saved[key]} to {value}")
    return notes
