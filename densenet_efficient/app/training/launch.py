"""Sets up and runs training. Everything is checked before the run's folder is modified."""

import functools
import math
import signal
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch

from ...errors import InputError, require
from ...memory.estimate import smallest_side
from ...routes.explain import explain
from ..data import manifest
from ..data.augment import SMALL_IMAGE
from ..data.prepare import Data, load_data
from ..data.sources import located
from ..device import autocast, memory_format, pick_device
from ..text import say, warn
from .budget import check_fits, fewest_micro_batches
from .checkpoint import Checkpoint
from .config import Config, Settings, with_named_network
from .distributed import Group, process_group
from .fine_tuning import Start
from .learner import Learner
from .loop import Trainer
from .objective import Objective
from .resume import check_resumable, resume_notes, resumed_settings
from .run_data import resumed_data
from .run_folder import RunFolder, claim
from .spec import ModelSpec
from .summary import conclude, summarise, summarise_data


def train(settings: Settings, name: str, resume: bool, overwrite: bool) -> int:
    """Run with `settings` over the defaults, or over a resumed run's config.

    `name` is the prefix of the folder if `save` is not set. Returns the exit status: 0, or 128
    plus the number of the signal that stopped the run.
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


def dry_run(settings: Settings, name: str) -> None:
    """Read and check the data, print a summary of it, and write the manifest."""
    with claim(settings.get("save"), name, resume=False, overwrite=False) as folder:
        start = Start.of(settings) if settings.get("weights") else None
        config = Config(**with_named_network(start.settings if start else settings))
        config, data = load_data(config, start.seen if start else None)
        summarise_data(config, data, start.notes if start else [])
        if data.has_files:
            folder.write_manifest(manifest.to_bytes(data))
            say(f"wrote {folder.manifest}, which --data accepts; nothing was trained")


def _prepare(
    settings: Settings, folder: RunFolder, checkpoint: Checkpoint | None, group: Group
) -> Trainer:
    start = None
    if checkpoint:
        settings = resumed_settings(checkpoint, settings, folder)
    else:
        start = group.on_main(lambda: Start.of(settings)) if settings.get("weights") else None
        settings = with_named_network(start.settings if start else settings)
    config = Config(**{**settings, "save": str(folder.path)})
    if config.batch_size < (micro_batches := group.size * config.micro_batches):
        raise InputError(
            f"batch_size is {config.batch_size}; it must be at least {micro_batches}, the number "
            "of processes times accumulation_steps"
        )
    if config.tensorboard:
        require("--tensorboard", "tensorboard")
    rank = group.local_rank if group.size > 1 else None
    device = group.gather(lambda: pick_device(config.device, rank))[group.rank]
    group.gather(lambda: check_fits(config, device, 0))

    if checkpoint:
        moved = located(config)
        config, data = _load_everywhere(lambda: (moved, resumed_data(checkpoint, moved)), group)
        group.on_main(lambda: check_resumable(checkpoint, config, folder, data.fingerprint))
    else:
        seen = start.seen if start else None
        config, data = _load_everywhere(functools.partial(load_data, config, seen), group)
    if len(data.train) < micro_batches:
        raise InputError(
            f"{len(data.train)} training images cannot fill {micro_batches} micro-batches"
        )
    if config.best_by == "balanced_accuracy" and data.multi_label:
        raise InputError("balanced_accuracy is not for multi-label data; choose another --best_by")
    if config.best_by and not data.valid:
        raise InputError(
            "best_by needs validation images; raise valid_size, or set best_by to auto"
        )
    if config.small_inputs is None:
        config = replace(config, small_inputs=data.reader.size <= SMALL_IMAGE)
    batch = min(config.batch_size, len(data.train))
    share = math.ceil(batch / group.size)
    group.gather(lambda: check_fits(config, device, share))

    spec, data, notes = _spec(config, data), data.to(device), list(data.notes)
    if checkpoint:  # keep the run's preprocessing; only its dropout may change
        spec = replace(ModelSpec(**checkpoint.spec), architecture=spec.architecture)
    if spec.image_size < (smallest := smallest_side(spec.architecture)):
        raise InputError(
            f"image_size {spec.image_size} does not suit the model, which needs at least "
            f"{smallest}. Use larger images, fewer blocks or --small_inputs"
        )
    torch.manual_seed(config.seed)
    model = spec.build(config.efficient, config.recompute_bottleneck)
    if start:
        # DDP copies the weights to the other processes.
        notes += [group.on_main(lambda: start.load(model, config, spec.classes)), *start.notes]
        config = replace(config, weights=start.name)
    # Use the memory format of the batches. The weight gradients have it too, and DDP wants the
    # parameters to match.
    model.to(device, memory_format=memory_format(device))  # type: ignore[call-overload]
    size = (2, spec.image_size, spec.image_size, data.reader.channels)
    example = torch.zeros(size, device=device).permute(0, 3, 1, 2)
    if config.accumulation_steps is None:
        found = group.gather(
            lambda: fewest_micro_batches(model, example, config, share, group.size)
        )
        config = replace(config, accumulation_steps=min(max(found), batch // group.size))
    is_one_pixel = spec.image_size < smallest_side(spec.architecture, last=2)
    if is_one_pixel and batch < 2 * group.size * config.micro_batches:
        raise InputError(
            f"image_size {config.image_size} shrinks to one pixel, so batch norm needs two images "
            "in each micro-batch; batch_size must be at least 2 x processes x accumulation_steps"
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
        *data.limits,
        reader.background,
        reader.first_page,
    )


def _load_everywhere(read: Callable[[], tuple[Config, Data]], group: Group) -> tuple[Config, Data]:
    """Load the data in every process. One per node goes first, so that only it downloads."""
    load = functools.cache(read)
    group.gather(lambda: load()[1].fingerprint if group.local_rank == 0 else None)
    if len(set(group.gather(lambda: load()[1].fingerprint))) > 1:
        raise InputError("the nodes see different images under --data; give each the same copy")
    return load()
