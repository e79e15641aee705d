"""From settings to a finished run. Everything is checked before the folder is touched."""

import signal
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import torch

from .._device import pick_device
from .._text import say, warn
from ..data.feed import SMALL_IMAGE
from ..data.prepare import Data, load_data
from ..errors import InputError, require
from ..inference.spec import ModelSpec
from .checkpoint import Checkpoint
from .config import Config, Settings
from .distributed import Group, process_group
from .loop import Trainer
from .network import routes_taken, start_from_weights
from .resume import check_same_data, resume_notes, resumed_settings
from .run_folder import RunFolder, claim
from .signals import deferred_stop
from .summary import closing_line, summarise


def train(
    settings: Settings, name: str = "run", resume: bool = False, overwrite: bool = False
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
            # First, so that whatever else is in the folder, there is something to resume.
            if checkpoint is None:
                trainer.save_checkpoint(rotate=False)
            elif checkpoint.config != asdict(trainer.config):
                trainer.save_checkpoint(rotate=False)  # or a kill would undo the changed settings
            if not (trainer.progress.epoch or trainer.progress.step):
                folder.clear_all_but_checkpoint()  # what --overwrite replaces
            folder.describe(trainer.config, trainer.spec)
            trainer.save_outputs()

        with deferred_stop() as stop:
            group.on_main(begin)
            finished = trainer.fit(stop)
        if group.is_main:
            say(closing_line(trainer, finished))
        return 0 if finished else 128 + (stop.signal_number or signal.SIGTERM)


def _prepare(
    settings: Settings, folder: RunFolder, checkpoint: Checkpoint | None, group: Group
) -> Trainer:
    if checkpoint:
        settings = resumed_settings(checkpoint, settings, folder)
    config = Config(**{**settings, "save": str(folder.path)})
    pieces = group.size * config.accumulation_steps
    if config.batch_size < pieces:
        raise InputError(
            f"batch_size is {config.batch_size}; it must be at least {pieces}, the number of "
            "processes times accumulation_steps"
        )
    if config.tensorboard:
        require("--tensorboard", "tensorboard")
    rank = group.local_rank if group.size > 1 else None
    device = group.gather(lambda: pick_device(config.device, rank))[group.rank]

    config, data = _load_everywhere(config, group)
    if len(data.train) < pieces:
        raise InputError(f"{len(data.train)} training images cannot be cut into {pieces} pieces")
    if checkpoint:
        check_same_data(checkpoint, config, data)

    if config.small_inputs is None:
        config = replace(config, small_inputs=(config.image_size or 0) <= SMALL_IMAGE)
    assert config.image_size and config.mean and config.std
    arguments = config.architecture(len(data.classes), len(config.mean))
    spec = ModelSpec(arguments, data.classes, config.image_size, [*config.mean], [*config.std])
    torch.manual_seed(config.seed)
    model = spec.build(config.efficient, config.recompute_bottleneck)
    notes = list(data.notes)
    if config.weights and not checkpoint:
        notes.append(group.on_main(lambda: start_from_weights(model, config)))  # DDP copies them
        config = replace(config, weights=str(Path(config.weights).resolve()))
    # The layout of the batches, and so of torch's weight gradients, which DDP wants to match.
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    routes = routes_taken(model, config, device, min(config.batch_size, len(data.train)) // pieces)
    trainer = Trainer(config, spec, model, data.to(device), folder, group)
    if checkpoint:
        trainer.restore(checkpoint)
        notes += resume_notes(config, checkpoint)
    if group.is_main:
        summarise(trainer, routes, notes)
    return trainer


def _load_everywhere(config: Config, group: Group) -> tuple[Config, Data]:
    """One process of each node goes first, so that only one downloads."""
    loaded: list[tuple[Config, Data]] = []
    group.gather(lambda: loaded.append(load_data(config)) if group.local_rank == 0 else None)
    group.gather(lambda: None if loaded else loaded.append(load_data(config)))
    if len(set(group.gather(lambda: loaded[0][1].fingerprint))) > 1:
        raise InputError("the nodes see different images under --data; give each the same copy")
    return loaded[0]
