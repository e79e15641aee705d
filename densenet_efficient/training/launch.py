"""From settings to a finished run. Everything is checked before the folder is touched."""

import functools
import math
import signal
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from .._device import autocast, memory_format, pick_device
from .._text import warn
from ..data.augment import SMALL_IMAGE
from ..data.prepare import Data, load_data
from ..errors import InputError, require
from ..memory.estimate import smallest_side
from ..routes.explain import explain
from .budget import check_fits, fewest_pieces
from .checkpoint import Checkpoint
from .config import Config, Settings, overlay
from .distributed import Group, process_group
from .fine_tuning import settings_of_weights, start_from_weights
from .learner import Learner
from .loop import Trainer
from .objective import Objective
from .resume import check_same_data, resume_notes, resumed_settings
from .run_folder import RunFolder, claim
from .spec import ModelSpec
from .summary import conclude, summarise, warn_of_namesake


def train(settings: Settings, name: str, resume: bool, overwrite: bool) -> int:
    """Run with `settings` over the defaults, or over a resumed run's config.

    `name` prefixes an automatic folder. Returns the exit status: 0, or 128 plus the number of
    the signal that stopped the run.
    """
    if overwrite and not settings.get("save"):
        raise InputError("--overwrite needs --save to name the run that it replaces")
    with process_group() as group, ExitStack() as stack:

        def open_folder() -> tuple[RunFolder, Checkpoint | None]:
            folder = stack.enter_context(claim(settings.get("save"), name, resume, overwrite))
            return folder, folder.resume() if resume else None

        folder, checkpoint = group.on_main(open_folder)
        trainer = _prepare(settings, folder, checkpoint, group)
        finished = trainer.fit(checkpoint)
        if group.is_main:
            conclude(trainer, finished)
        return 0 if finished else 128 + (trainer.signal or signal.SIGTERM)


def _prepare(
    settings: Settings, folder: RunFolder, checkpoint: Checkpoint | None, group: Group
) -> Trainer:
    if checkpoint:
        settings = resumed_settings(checkpoint, settings, folder)
    elif weights := settings.get("weights"):
        settings = overlay(group.on_main(lambda: settings_of_weights(Path(weights))), settings)
    config = Config(**{**settings, "save": str(folder.path)})
    if config.batch_size < (pieces := group.size * config.pieces):
        raise InputError(
            f"batch_size is {config.batch_size}; it must be at least {pieces}, the number of "
            "processes times accumulation_steps"
        )
    if config.tensorboard:
        require("--tensorboard", "tensorboard")
    rank = group.local_rank if group.size > 1 else None
    device = group.gather(lambda: pick_device(config.device, rank))[group.rank]
    group.gather(lambda: check_fits(config, device, 0))

    config, data = _load_everywhere(config, group)
    if len(data.train) < pieces:
        raise InputError(f"{len(data.train)} training images cannot be cut into {pieces} pieces")
    if config.best_by == "balanced_accuracy" and data.multi_label:
        raise InputError("balanced_accuracy is for classes; give findings another --best_by")
    if config.best_by and not data.valid:
        raise InputError(
            "best_by needs validation images; raise valid_size, or set best_by to auto"
        )
    if checkpoint:
        check_same_data(checkpoint, config, data)
    if config.small_inputs is None:
        config = replace(config, small_inputs=data.reader.size <= SMALL_IMAGE)
    batch = min(config.batch_size, len(data.train))
    share = math.ceil(batch / group.size)
    group.gather(lambda: check_fits(config, device, share))

    spec, data, notes = _spec(config, data), data.to(device), list(data.notes)
    if spec.image_size < (smallest := smallest_side(spec.architecture)):
        raise InputError(
            f"image_size {spec.image_size} does not suit the model, which needs at least "
            f"{smallest}. Use larger images, fewer blocks or --small_inputs"
        )
    torch.manual_seed(config.seed)
    model = spec.build(config.efficient, config.recompute_bottleneck)
    if config.weights and not checkpoint:
        # DDP copies them to the other processes.
        notes.append(group.on_main(lambda: start_from_weights(model, config, spec.classes)))
        config = replace(config, weights=str(Path(config.weights).resolve()))
    # The layout of the batches, and so of torch's weight gradients, which DDP wants to match.
    model.to(device, memory_format=memory_format(device))  # type: ignore[call-overload]
    size = (2, spec.image_size, spec.image_size, data.reader.channels)
    example = torch.zeros(size, device=device).permute(0, 3, 1, 2)
    if config.accumulation_steps is None:
        found = group.gather(lambda: fewest_pieces(model, example, config, share, group.size))
        config = replace(config, accumulation_steps=min(max(found), batch // group.size))
    is_one_pixel = spec.image_size < smallest_side(spec.architecture, last=2)
    if is_one_pixel and batch < 2 * group.size * config.pieces:
        raise InputError(
            f"image_size {config.image_size} shrinks to one pixel, so batch norm needs two images "
            "in each piece; batch_size must be at least twice processes times accumulation_steps"
        )

    with autocast(device, config.precision):
        routes = explain(model, example)
    objective = Objective(config, data.train.labels, len(data.classes), device)
    trainer = Trainer(Learner(config, model, objective, group), spec, data, folder)
    if checkpoint:
        notes += resume_notes(config, checkpoint)
    if group.is_main:
        summarise(trainer, routes, notes)
        for message in data.warnings:
            warn(message)
        if "growth_rate" not in settings:
            warn_of_namesake(config)
    return trainer


def _spec(config: Config, data: Data) -> ModelSpec:
    assert config.mean and config.std
    reader = data.reader
    return ModelSpec(
        config.architecture(len(data.classes), reader.channels),
        data.classes,
        reader.size,
        list(config.mean),
        list(config.std),
        data.multi_label,
        reader.fit,
        list(window) if (window := reader.fixed_window) else "image" if reader.window else None,
        config.reading_version,
    )


def _load_everywhere(config: Config, group: Group) -> tuple[Config, Data]:
    """One process of each node goes first, so that only one downloads."""
    load = functools.cache(lambda: load_data(config))
    group.gather(lambda: load()[1].fingerprint if group.local_rank == 0 else None)
    if len(set(group.gather(lambda: load()[1].fingerprint))) > 1:
        raise InputError("the nodes see different images under --data; give each the same copy")
    return load()
