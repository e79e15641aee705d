"""The options shared by the commands that use a trained run."""

import argparse
from pathlib import Path

from ..device import pick_device
from ..evaluation.trained import TrainedModel
from ..training.config import parse_value
from ..training.run_folder import RunFolder
from .outputs import add_csv, add_overwrite


def add_run_arguments(parser: argparse.ArgumentParser, rows: str) -> None:
    parser.add_argument("--batch_size", "--batch-size", default="64", metavar="N")
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, ...; auto is the best available"
    )
    add_csv(parser, rows)
    add_overwrite(parser)


def open_run(path: Path, args: argparse.Namespace) -> TrainedModel:
    batch_size = parse_value("batch_size", args.batch_size, "--batch_size")
    device = pick_device(parse_value("device", args.device, "--device"))
    return TrainedModel(path, device, batch_size)


def files_of_run(folder: RunFolder) -> list[Path]:
    """The files that no output may overwrite: all except the plots that `evaluate` draws."""
    return [*{*folder.existing(), folder.manifest} - {folder.confusion, folder.roc}]
