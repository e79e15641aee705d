"""Checks which settings a resumed run may change."""

from dataclasses import asdict

from ...errors import InputError
from ..data import manifest
from ..data.config import TABLE_KEYS
from ..text import counted
from .checkpoint import Checkpoint
from .config import KEYS, Config, Settings, overlay
from .run_folder import RunFolder

# These keys determine the network, its preprocessing, or the order and splits of the images.
FIXED_ON_RESUME = (
    *("depth", "block_config", "growth_rate", "bottleneck", "small_inputs", "optimizer"),
    *("bn_size", "compression", "num_init_features", "background", "first_page"),
    *("image_size", "fit", "in_channels", "window", "mean", "std"),
    *("valid_size", "folds", "fold", "batch_size", "seed", "best_by", "include_trained"),
    *("label_pattern", "group_pattern", "exclude", *(x for x in TABLE_KEYS if x != "image_root")),
)
# For these keys, auto means the value that was chosen when the run began.
_AUTO_KEEPS_VALUE = (*FIXED_ON_RESUME, "accumulation_steps", "lr", "augmentation", "dataset")


def resumed_settings(checkpoint: Checkpoint, given: Settings, folder: RunFolder) -> Settings:
    saved = {k: v for k, v in checkpoint.config.items() if k in KEYS}
    given = {k: v for k, v in given.items() if v is not None or k not in _AUTO_KEEPS_VALUE}
    given.pop("weights", None)  # the saved config keeps the run's initial weights
    settings = overlay(saved, given)
    old, new = (
        {**asdict(config), "block_config": config.blocks}
        for config in (Config(**saved), Config(**settings))
    )
    changed = [key for key in FIXED_ON_RESUME if key in given and old[key] != new[key]]
    if not changed and old["block_config"] != new["block_config"]:
        changed = ["block_config"]
    changed += [key for key in ("valid_data", "test_data") if bool(old[key]) != bool(new[key])]
    if clashes := [f"{key} {old[key]}, not {new[key]}" for key in changed]:
        raise InputError(
            f"cannot resume {folder.path}: it was trained with {'; '.join(clashes)}. Leave that "
            "as it was, or start a new run with another --save"
        )
    return settings


def check_resumable(checkpoint: Checkpoint, config: Config, folder: RunFolder, found: str) -> None:
    """Raise if the run cannot be resumed. `found` is the fingerprint of the run's data."""
    spec, begun = checkpoint.spec, checkpoint.progress.epoch or checkpoint.progress.step
    if begun and (content := folder.read_manifest()):
        listed = manifest.from_bytes(content, spec["classes"], spec["multi_label"], folder.manifest)
        if manifest.fingerprint(listed) != found:
            raise InputError(
                f"cannot resume: {folder.manifest} has been edited. Move it away, and --resume "
                "writes it again; or pass it to --data in a new run"
            )
    if (reached := checkpoint.progress.epoch + (checkpoint.progress.step > 0)) > config.n_epochs:
        raise InputError(f"n_epochs must be at least {reached}, the epoch that this run reached")


def resume_notes(config: Config, checkpoint: Checkpoint) -> list[str]:
    progress, saved = checkpoint.progress, checkpoint.config
    notes = [
        f"resuming after {counted(progress.epoch, 'epoch')} and {counted(progress.step, 'step')}"
    ]
    for key, value in asdict(config).items():
        if key not in ("save", *FIXED_ON_RESUME) and saved.get(key, value) != value:
            notes.append(f"{key} changes from {saved[key]} to {value}")
    return notes
