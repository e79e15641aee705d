"""What a run says as it starts and as it ends."""

import os
import re
import shlex
import sys

import torch

from .._text import say, table, warn
from .config import Config
from .loop import Trainer
from .report import headline

_EXTRAS = ("freeze_epochs", "mixup", "cutmix", "ema", "clip_grad_norm")


def summarise(trainer: Trainer, routes: str, notes: list[str]) -> None:
    config, data, device = trainer.config, trainer.data, trainer.device
    parameters = sum(parameter.numel() for parameter in trainer.learner.model.parameters())
    hardware = f"threads: {torch.get_num_threads()}"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    splits = {"training": data.train, "validation": data.valid, "test": data.test}
    counts = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
    size, outputs = config.image_size, "findings" if data.multi_label else "classes"
    form = (", grey" if config.in_channels == 1 else "") + f", {config.fit}" * (
        config.fit != "crop"
    )
    lines = [
        ("model", f"{config.model_name}, {parameters:,} parameters"),
        ("device", f"{device} ({hardware}), {config.precision}, processes: {trainer.group.size}"),
        ("backend", routes + (", compiled" if config.compile else "")),
        ("data", data.name + (f" from {config.data}" if config.data else "")),
        (
            "",
            f"{counts}; {len(data.classes)} {outputs}; {size}x{size}{form}; "
            + ("streamed" if data.train.images is None else "in memory"),
        ),
        ("recipe", _recipe(config)),
        ("folder", str(trainer.folder.path)),
        *(("note", note) for note in notes),
    ]
    for label, text in lines:
        say(f"{label:8} {text}")


def _recipe(config: Config) -> str:
    pieces = f" in {config.pieces} pieces" if config.pieces > 1 else ""
    parts = [
        f"{config.n_epochs} epochs, batch {config.batch_size}{pieces}",
        f"{config.optimizer}, lr {config.lr:g} ({config.schedule})",
        *(f"{key} {value:g}" for key in _EXTRAS if (value := getattr(config, key))),
        *(["class weights"] if config.class_weights else []),
    ]
    return ", ".join([*parts, f"seed {config.seed}"])


def conclude(trainer: Trainer, finished: bool) -> None:
    progress, folder = trainer.progress, trainer.folder
    resume = resume_command(str(folder.path), trainer.group.size > 1)
    if not finished:
        say(f"stopped after {progress.epoch} epochs and {progress.step} steps; continue with")
        say(f"  {resume}")
        return
    for path in sorted(trainer.unwritten):
        warn(f"{path} lacks the last epochs. Close it, and then run: {resume}")
    row = progress.rows[progress.best_epoch - 1]
    if trainer.spec.multi_label:
        splits = [split for split in ("valid", "test") if getattr(trainer.data, split)]
        cells = (
            [
                name,
                *(
                    "-" if (x := row.get(f"{s}_auroc_{name}")) is None else f"{x:.4f}"
                    for s in splits
                ),
            ]
            for name in trainer.spec.classes
        )
        for line in table(["AUROC", *splits], cells, "<>>").split("\n") if splits else ():
            say(line)
    why = "the best on validation" if trainer.data.valid else "the last"
    if by := trainer.config.best_by:
        why += f" by {by}"
    result = re.sub("^.", lambda first: first[0].upper(), headline(row))
    say(f"finished: {folder.model} is epoch {progress.best_epoch}, {why}. {result}")


def resume_command(folder: str, under_torchrun: bool = False) -> str:
    """Started as this run was, and quoted for this system's shell."""
    quote = _quote_for_cmd if sys.platform == "win32" else shlex.quote
    save = f"--save{'=' if folder.startswith('-') else ' '}{quote(folder)}"
    if under_torchrun:
        return f"the same torchrun command and --resume {save}"
    program = {
        "train_cifar.py": f"python {quote(sys.argv[0])}",
        "__main__.py": "python -m densenet_efficient train",
    }.get(os.path.basename(sys.argv[0]), "densenet-efficient train")
    return f"{program} --resume {save}"


def _quote_for_cmd(text: str) -> str:
    """cmd.exe knows only double quotes, and expands %NAME% even inside them."""
    if re.fullmatch(r"[\w.:\\/-]+", text):
        return text
    # The program takes backslashes before a quote for escapes, unless they are doubled.
    return "^%".join('"' + re.sub(r"(\\+)$", r"\1\1", part) + '"' for part in text.split("%"))
