"""From settings to a finished run. Everything is checked before the folder is touched."""

import shlex
import signal
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from ..interop.weights import load_weights
from ..models.densenet import DenseNet
from ..models.explain import explain
from .checkpoint import Checkpoint
from .config import KEYS, Config
from .data import Data, load_data
from .data.examples import Pixels
from .distributed import Group, pick_device, process_group
from .loop import Trainer
from .report import errors_of, say, summary_writer_class
from .run_folder import RunFolder, claim
from .signals import deferred_stop
from .spec import ModelSpec
from .text import warn

# These decide the network, its inputs, or which images the checkpoint's position stands for.
FIXED_ON_RESUME = (
    *("depth", "growth_rate", "bottleneck", "small_inputs"),
    *("image_size", "mean", "std", "valid_size", "batch_size", "seed"),
)


def train(
    settings: dict[str, Any], name: str = "run", resume: bool = False, overwrite: bool = False
) -> int:
    """Run with `settings` over the defaults, or over a resumed run's config.

    `name` prefixes an automatic folder. Returns the exit status: 0, or 128 plus the number of
    the signal that stopped the run.
    """
    if overwrite and not settings.get("save"):
        raise InputError("--overwrite needs --save to name the run that it replaces")
    with process_group() as group, ExitStack() as stack:

        def open_folder() -> tuple[RunFolder, Checkpoint | None]:
            folder = stack.enter_context(claim(settings.get("save"), name, resume, overwrite))
            return folder, folder.newest_checkpoint() if resume else None

        folder, checkpoint = group.on_main(open_folder)
        if resume and checkpoint is None and group.is_main:
            warn(f"{folder.path} has no checkpoint to resume; starting from the first epoch")
        trainer = _prepare(settings, folder, checkpoint, group)

        def begin() -> None:
            if overwrite:
                folder.clear()
            # First, so that whatever else is in the folder, there is something to resume.
            if checkpoint is None:
                trainer.save_checkpoint()
            elif checkpoint.config != asdict(trainer.config):
                trainer.save_checkpoint(rotate=False)  # or a kill would undo the changed settings
            folder.describe(trainer.config, trainer.spec)
            trainer.save_outputs()

        with deferred_stop() as stop:
            group.on_main(begin)
            finished = trainer.fit(stop)
        if group.is_main:
            say(_closing_line(trainer, finished))
        return 0 if finished else 128 + (stop.signal_number or signal.SIGTERM)


def _prepare(
    settings: dict[str, Any], folder: RunFolder, checkpoint: Checkpoint | None, group: Group
) -> Trainer:
    saved = {k: v for k, v in checkpoint.config.items() if k in KEYS} if checkpoint else {}
    if checkpoint:
        # For these, auto means what it came to when the run began.
        settings = {k: v for k, v in settings.items() if v is not None or k not in FIXED_ON_RESUME}
        settings.pop("weights", None)  # the saved config goes on naming what the run began with
        _check_same_run(saved, settings, folder)
    config = Config(**{**saved, **settings, "save": str(folder.path)})
    pieces = group.size * config.accumulation_steps
    if config.batch_size < pieces:
        raise InputError(
            f"batch_size is {config.batch_size}; it must be at least {pieces}, the number of "
            "processes times accumulation_steps"
        )
    if config.tensorboard:
        summary_writer_class()
    device = group.gather(lambda: pick_device(config.device, group))[group.rank]

    config, data = _load_everywhere(config, group)
    if len(data.train) < pieces:
        raise InputError(f"{len(data.train)} training images cannot be cut into {pieces} pieces")
    if checkpoint and checkpoint.data_fingerprint != data.fingerprint:
        raise InputError(
            f"cannot resume {folder.path}: the images or labels in {config.data or data.name} "
            "are not the ones it was trained on. Point --data at those, or start a new run from "
            "this one with --weights"
        )
    if checkpoint and checkpoint.progress.epoch + (checkpoint.progress.step > 0) > config.n_epochs:
        reached = checkpoint.progress.epoch + (checkpoint.progress.step > 0)
        raise InputError(f"n_epochs must be at least {reached}, the epoch that this run reached")

    spec = ModelSpec.of(config, data.classes)
    torch.manual_seed(config.seed)
    model = spec.build(config.efficient, config.recompute_bottleneck)
    notes = list(data.notes)
    if config.weights and not checkpoint:
        notes.append(group.on_main(lambda: _start_from_weights(model, config)))  # DDP copies them
        config = replace(config, weights=str(Path(config.weights).resolve()))
    # The layout of the batches, and so of torch's weight gradients, which DDP wants to match.
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    routes = _routes(model, spec, config, device)
    if min(config.batch_size, len(data.train)) < 2 * pieces:
        _check_single_image(model, spec, device)
    trainer = Trainer(config, spec, model, data.to(device), folder, group)
    if checkpoint:
        if checkpoint.spec["architecture"]["num_classes"] != len(data.classes):
            raise InputError(
                f"cannot resume {folder.path}: it was trained on "
                f"{len(checkpoint.spec['classes'])} classes and --data has {len(data.classes)}"
            )
        trainer.restore(checkpoint)
        notes += _resume_notes(saved, config, checkpoint)
    if group.is_main:
        _summarise(trainer, routes, notes)
    return trainer


def _load_everywhere(config: Config, group: Group) -> tuple[Config, Data]:
    """One process of each node goes first, so that only one downloads."""
    loaded: list[tuple[Config, Data]] = []
    group.gather(lambda: loaded.append(load_data(config)) if group.local_rank == 0 else None)
    group.gather(lambda: None if loaded else loaded.append(load_data(config)))
    if len(set(group.gather(lambda: loaded[0][1].fingerprint))) > 1:
        raise InputError("the nodes see different images under --data; give each the same copy")
    return loaded[0]


def _check_same_run(saved: dict[str, Any], settings: dict[str, Any], folder: RunFolder) -> None:
    clashes = [
        f"{key} {saved[key]}, not {settings[key]}"
        for key in FIXED_ON_RESUME
        if key in settings and settings[key] != saved[key]
    ]
    if clashes:
        raise InputError(
            f"cannot resume {folder.path}: it was trained with {'; '.join(clashes)}. Leave that "
            "as it was, or start a new run with another --save"
        )


def _resume_notes(saved: dict[str, Any], config: Config, checkpoint: Checkpoint) -> list[str]:
    progress = checkpoint.progress
    notes = [f"resuming after {progress.epoch} epochs and {progress.step} steps"]
    for key, value in asdict(config).items():
        if key != "save" and saved.get(key, value) != value:
            notes.append(f"{key} changes from {saved[key]} to {value}")
    return notes


def _start_from_weights(model: nn.Module, config: Config) -> str:
    assert config.weights
    path = Path(config.weights)
    if path.is_dir():
        path = RunFolder(path).model
    if not path.is_file():
        raise InputError(f"--weights: {path} does not exist; name a weights file or a run's folder")
    try:
        load_weights(model, path)
    except ValueError:
        try:
            load_weights(model, path, head=False)
        except ValueError as error:
            raise InputError(
                f"--weights {path} cannot be loaded into {config.model_name}; depth, growth_rate, "
                f"bottleneck and small_inputs must match it. {error}"
            ) from None
        return f"weights from {path}, with a new classifier"
    return f"weights from {path}"


def _routes(model: nn.Module, spec: ModelSpec, config: Config, device: torch.device) -> str:
    """The routes and backends that training will take. Also proves that the images fit."""
    images = torch.zeros(2, spec.image_size, spec.image_size, len(spec.mean), device=device)
    images = images.permute(0, 3, 1, 2)
    dtype = getattr(torch, config.precision)
    try:
        with torch.no_grad():
            model.eval()(images[:1])
    except ValueError as error:
        raise InputError(f"image_size {spec.image_size} does not suit the model: {error}") from None
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        blocks = explain(model.train(), images)
    return ", ".join(dict.fromkeys(f"{block.backend} ({block.route} route)" for block in blocks))


@torch.no_grad()
def _check_single_image(model: DenseNet, spec: ModelSpec, device: torch.device) -> None:
    image = torch.zeros(1, len(spec.mean), spec.image_size, spec.image_size, device=device)
    if model.eval().features(image).shape[-1] == 1:
        raise InputError(
            f"image_size {spec.image_size} shrinks to one pixel, so batch norm needs two images "
            "in each piece; batch_size must be at least twice processes times accumulation_steps"
        )


def _summarise(trainer: Trainer, routes: str, notes: list[str]) -> None:
    config, data, device = trainer.config, trainer.data, trainer.device
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    hardware = f"threads: {torch.get_num_threads()}"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    splits = {"training": data.train, "validation": data.valid, "test": data.test}
    counts = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
    lines = [
        ("model", f"{config.model_name}, {parameters:,} parameters"),
        ("device", f"{device} ({hardware}), {config.precision}, processes: {trainer.group.size}"),
        ("backend", routes + (", compiled" if config.compile else "")),
        ("data", data.name + (f" from {config.data}" if config.data else "")),
        (
            "",
            f"{counts}; {len(data.classes)} classes; {config.image_size}x{config.image_size}; "
            + ("in memory" if isinstance(data.train, Pixels) else "streamed"),
        ),
        (
            "recipe",
            f"{config.n_epochs} epochs, batch {config.batch_size}, lr {config.lr:g} "
            f"({config.schedule}), seed {config.seed}",
        ),
        ("folder", str(trainer.folder.path)),
        *(("note", note) for note in notes),
    ]
    for label, text in lines:
        say(f"{label:8} {text}")


def _closing_line(trainer: Trainer, finished: bool) -> str:
    progress, folder = trainer.progress, trainer.folder
    if not finished:
        return (
            f"stopped after {progress.epoch} epochs and {progress.step} steps; continue with "
            f"--resume --save {shlex.quote(str(folder.path))}"
        )
    why = "the best on validation" if trainer.data.valid else "the last"
    errors = errors_of(progress.rows[progress.best_epoch - 1])
    return f"finished: {folder.model} is epoch {progress.best_epoch}, {why}. Error: {errors}"
