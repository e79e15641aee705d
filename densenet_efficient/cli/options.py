"""What the commands that use a trained run have in common."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .._device import pick_device
from .._files import write_atomically
from .._text import Cell, csv_bytes, to_csv
from ..errors import InputError
from ..inference.trained import TrainedModel
from ..training.config import parse_value
from ..training.run_folder import RunFolder


def add_run_arguments(parser: argparse.ArgumentParser, rows: str) -> None:
    parser.add_argument("--batch_size", "--batch-size", default="64", metavar="N")
    parser.add_argument("--device", default="auto", help="cpu, cuda, ...; auto is the best present")
    parser.add_argument(
        "--csv",
        nargs="?",
        const="-",
        metavar="FILE",
        help=f"write {rows} as CSV, to FILE or else to standard output",
    )


def open_run(path: Path, args: argparse.Namespace) -> TrainedModel:
    batch_size = parse_value("batch_size", args.batch_size, "--batch_size")
    device = pick_device(parse_value("device", args.device, "--device"))
    trained = TrainedModel(path, device, batch_size)
    if args.csv not in (None, "-"):
        check_output("--csv", Path(args.csv), trained.folder, ".csv")
    return trained


def check_output(flag: str, path: Path, folder: RunFolder, suffix: str) -> None:
    """Before the work is done. A slip such as `--csv a.jpg b.jpg` must not destroy a file."""
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{flag} {path} must name a file in a folder that exists")
    kept = set(folder.existing()) - {folder.confusion, folder.roc}
    if path.exists() and (path.suffix.lower() != suffix or any(map(path.samefile, kept))):
        raise InputError(f"{flag} {path} would replace another kind of file; choose a new name")


def write_csv(target: str, header: Sequence[str], rows: list[list[Cell]]) -> None:
    text = to_csv(header, rows)
    if target == "-":
        sys.stdout.write(text)
    else:
        write_atomically(Path(target), csv_bytes(text))
