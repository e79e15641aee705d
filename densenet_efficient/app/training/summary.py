"""The messages that a run prints when it starts and when it ends."""

import os
import re
import shlex
import sys

import torch

from ...routes.explain import Explanation
from ..data.config import DATASETS
from ..data.examples import SPLITS
from ..data.prepare import Data
from ..text import counted, say, say_table, warn
from .checkpoint import Row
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
    # Drop the start of a fused block's reason, which names its neighbours and differs between
    # blocks.
    taken = (f"{x.backend} ({x.route} route): {x.reason.split('; ', 1)[-1]}" for x in routes)
    mode = ", as a CUDA graph" if trainer.learner.graph else ", compiled" if config.compile else ""
    lines = [
        ("model", f"{config.model_name}, {parameters:,} parameters"),
        ("device", f"{device} ({hardware}), {config.precision}, processes: {trainer.group.size}"),
        ("backend", "; ".join(dict.fromkeys(taken)) + mode),
        *_data_lines(config, data),
        ("recipe", _recipe(config)),
        ("folder", str(trainer.folder.path)),
        *(("note", note) for note in notes),
    ]
    say_table((), lines, "<<")


def summarise_data(config: Config, data: Data, notes: list[str]) -> None:
    """Print a dry run's summary, with the number of images of each class in each split."""
    lines = [*_data_lines(config, data), *(("note", note) for note in data.notes + notes)]
    say_table((), lines, "<<")
    splits = {name: x.labels for name in SPLITS if (x := data.splits.get(name))}
    counts = [
        (x == 1).sum(0) if data.multi_label else x.bincount(minlength=len(data.classes))
        for x in splits.values()
    ]
    rows = [[name, *(f"{int(x[at]):,}" for x in counts)] for at, name in enumerate(data.classes)]
    header = ["positives" if data.multi_label else "images", *splits]
    say_table(header, rows, "<>>>")
    for message in data.warnings:
        warn(message)


def _data_lines(config: Config, data: Data) -> list[tuple[str, str]]:
    splits = {"training": data.train, "validation": data.valid, "test": data.test}
    counts = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
    outputs = f"{len(data.classes)} {'findings' if data.multi_label else 'classes'}"
    form = f"{config.image_size}x{config.image_size}" + ", grey" * (config.in_channels == 1)
    form += f", {config.fit}" * bool(data.train.paths)
    place = "streamed" if data.train.images is None else "in memory"
    return [
        ("data", DATASETS[config.dataset or ""] + (f" from {config.data}" if config.data else "")),
        ("", f"{counts}; {outputs}; {form}; {place}"),
    ]


def _recipe(config: Config) -> str:
    micro_batches = f" in {config.micro_batches} micro-batches" if config.micro_batches > 1 else ""
    flips = " with flips" if config.mirrors else ""
    parts = [
        f"{counted(config.n_epochs, 'epoch')}, batch {config.batch_size}{micro_batches}",
        f"{config.optimizer}, lr {config.lr:g} ({config.schedule})",
        *(f"{key} {value:g}" for key in _EXTRAS if (value := getattr(config, key))),
        *([f"{config.augmentation} augmentation{flips}"] if config.augment else []),
        *(["class weights"] if config.class_weights else []),
    ]
    return ", ".join([*parts, f"seed {config.seed}"])


def _at_chance(row: Row, data: Data, epochs: int) -> str | None:
    """Describe the best epoch's result if it is not significantly better than chance."""
    from scipy.special import bdtrc, ndtr

    split = max(data.splits, key=SPLITS.index)
    labels, auroc = data.splits[split].labels, row.get(f"{split}_auroc")
    level = 0.05 / (epochs if split == "valid" else 1)  # correct for picking the best epoch
    if (auroc or 0) >= 0.75 or (data.multi_label and auroc is None):
        return None
    if data.multi_label and auroc is not None:
        ones, zeros = ((labels == value).sum(0).double() for value in (1, 0))
        variances = ((ones + zeros + 1) / (12 * ones * zeros))[ones * zeros > 0]
        is_luck = ndtr((0.5 - auroc) * len(variances) / float(variances.sum().sqrt())) > level
        return f"mean {split} AUROC is {auroc:.3f}, where guessing gets 0.5" if is_luck else None
    accuracy, usual = 1 - (row[f"{split}_error"] or 0), float(labels.bincount().max()) / len(labels)
    is_luck = bdtrc(round(accuracy * len(labels)) - 1, len(labels), usual) > level
    text = f"{split} accuracy is {accuracy:.1%}, where the majority class gets {usual:.1%}"
    return text if is_luck and accuracy < (1 + usual) / 2 else None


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
        say_table(["AUROC", *splits], cells, "<>>")
    why = "the best on validation" if trainer.data.valid else "the last"
    if by := trainer.config.best_by:
        why += f" by {by}"
    result = re.sub("^.", lambda first: first[0].upper(), headline(row))
    say(f"finished: {folder.model} is epoch {progress.best_epoch}, {why}. {result}")
    if figure := _at_chance(row, trainer.data, len(progress.rows)):
        warn(
            f"the run ended at chance, or too close to it to tell: its {figure}. Check the labels "
            "with --dry_run, and try more --n_epochs, another --lr, or trained --weights"
        )


def resume_command(folder: str, under_torchrun: bool = False) -> str:
    """The command that resumes the run, in the form that started it and quoted for this shell."""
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
    # Backslashes before a quote are read as escapes unless they are doubled.
    return "^%".join('"' + re.sub(r"(\\+)$", r"\1\1", part) + '"' for part in text.split("%"))
