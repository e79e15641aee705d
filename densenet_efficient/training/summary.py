"""What a run says as it starts and as it ends."""

import os
import re
import shlex
import sys

import torch

from .._text import say, table, warn
from ..models.presets import IMAGENET
from ..routes.explain import Explanation
from .config import Config
from .loop import Trainer
from .report import headline

_EXTRAS = ("freeze_epochs", "mixup", "cutmix", "ema", "clip_grad_norm")


def summarise(trainer: Trainer, routes: Explanation, notes: list[str]) -> None:
    config, data, device = trainer.config, trainer.data, trainer.device
    parameters = sum(parameter.numel() for parameter in trainer.learner.model.parameters())
    hardware = f"threads: {torch.get_num_threads()}"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    splits = {"training": data.train, "validation": data.valid, "test": data.test}
    counts = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
    outputs = f"{len(data.classes)} {'findings' if data.multi_label else 'classes'}"
    form = f"{config.image_size}x{config.image_size}"
    form += ", grey" * (config.in_channels == 1) + f", {config.fit}" * (config.fit != "crop")
    place = "streamed" if data.train.images is None else "in memory"
    # A fused block's reason starts with what it pairs with, which differs from block to block.
    taken = (f"{x.backend} ({x.route} route): {x.reason.split('; ', 1)[-1]}" for x in routes)
    lines = [
        ("model", f"{config.model_name}, {parameters:,} parameters"),
        ("device", f"{device} ({hardware}), {config.precision}, processes: {trainer.group.size}"),
        ("backend", "; ".join(dict.fromkeys(taken)) + (", compiled" if config.compile else "")),
        ("data", data.name + (f" from {config.data}" if config.data else "")),
        ("", f"{counts}; {outputs}; {form}; {place}"),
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


def warn_of_namesake(config: Config) -> None:
    """`--depth 121` takes DenseNet-121's blocks, but keeps the growth rate of CIFAR's networks."""
    named = IMAGENET.get(name := f"densenet{config.depth}")
    if named and list(config.blocks) == named["block_config"]:
        warn(
            f"this network has DenseNet-{config.depth}'s blocks with growth_rate "
            f"{config.growth_rate}, and so far fewer parameters. The real one has "
            f"{named['growth_rate']}: --model {name}"
        )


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
    splits = [split for split in ("valid", "test") if getattr(trainer.data, split)]
    if trainer.spec.multi_label and splits:
        cells = []
        for name in trainer.spec.classes:
            aurocs = (row.get(f"{split}_auroc_{name}") for split in splits)
            cells.append([name, *("-" if x is None else f"{x:.4f}" for x in aurocs)])
        for line in table(["AUROC", *splits], cells, "<>>").split("\n"):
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
