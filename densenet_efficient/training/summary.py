"""What a run says as it starts and as it ends."""

import shlex

import torch

from .._text import say
from ..data.examples import Pixels
from .loop import Trainer
from .report import errors_of


def summarise(trainer: Trainer, routes: str, notes: list[str]) -> None:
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


def closing_line(trainer: Trainer, finished: bool) -> str:
    progress, folder = trainer.progress, trainer.folder
    if not finished:
        return (
            f"stopped after {progress.epoch} epochs and {progress.step} steps; continue with "
            f"--resume --save {shlex.quote(str(folder.path))}"
        )
    why = "the best on validation" if trainer.data.valid else "the last"
    errors = errors_of(progress.rows[progress.best_epoch - 1])
    return f"finished: {folder.model} is epoch {progress.best_epoch}, {why}. Error: {errors}"
