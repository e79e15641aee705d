"""Writing results. Without --overwrite, only an earlier output of the same kind is overwritten."""

import argparse
import csv
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ..._files import write_atomically
from ...errors import InputError
from ..files import CREATOR
from ..text import Cell, csv_bytes, to_csv

Kind = Callable[[Path], bool]  # whether an existing file is an output of this kind


def add_csv(parser: argparse.ArgumentParser, rows: str) -> None:
    text = f"write {rows} as CSV, to FILE or else to standard output"
    parser.add_argument("--csv", nargs="?", const="-", metavar="FILE", help=text)


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="overwrite a file even if it is not an earlier output",
    )


def check_output(
    flag: str, path: Path, kind: Kind, overwrite: bool, kept: Iterable[str | Path] = ()
) -> None:
    """Check an output path before any work is done. Files in `kept` are never overwritten."""
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise InputError(f"{flag} {path} must name a file in a folder that exists")
    if not path.is_file():
        return
    if any(Path(other).exists() and path.samefile(other) for other in kept):
        raise InputError(
            f"{flag} {path} would replace an input or a file of the run; choose a new name"
        )
    if path.stat().st_size and not (overwrite or kind(path)):
        raise InputError(
            f"{flag} names where to write, and would replace {path}, which is not an earlier "
            "output of this kind. Choose a new name, or add --overwrite"
        )


def table_kind(header: str) -> Kind:
    """Recognize a CSV file whose column names, joined with commas, match the regex `header`."""

    def matches(path: Path) -> bool:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            names = next(csv.reader([file.readline(2**17).replace("\0", "")]), [])
        return bool(re.fullmatch(header, ",".join(x.replace(",", "") for x in names)))

    return matches


def is_our_plot(path: Path) -> bool:
    return CREATOR.encode() in path.read_bytes()


def write_csv(target: str, header: Sequence[str], rows: list[list[Cell]]) -> None:
    text = to_csv(header, rows)
    if target == "-":
        sys.stdout.write(text)
    else:
        write_atomically(Path(target), csv_bytes(text))
