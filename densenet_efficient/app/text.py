"""Messages, progress bars and CSV files, with users' file and class names safely escaped."""

import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from tqdm import tqdm

from .._text import printable, table

Cell = str | int | float | None

QUIET_SECONDS = 2.0  # work that takes longer shows its progress
LOG_EVERY_SECONDS = 30.0

# A spreadsheet evaluates a cell that starts like this, unless it is a number or only signs. Names
# that already have apostrophes in front are escaped too, so that `from_cell` can undo the escape.
_FORMULA = re.compile(r"'*(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])")
_HARMLESS = re.compile(r"[+-]+|[+-](\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+|%)?")


def decode(raw: bytes) -> str:
    """Decodes UTF-8, 16 or 32. Invalid bytes become U+FFFD, which callers can then reject."""
    return raw.decode(json.detect_encoding(raw), errors="replace")


def bullets(lines: Sequence[str], most: int = 20) -> str:
    """Puts each item on its own indented line, and shows at most `most` of them."""
    shown = [*lines[:most], *["..."] * (len(lines) > most)]
    return "".join("\n  " + line.replace("\n", "\n  ") for line in shown)


class _LogLines(tqdm):
    """Prints whole lines, since a log would keep every redrawing of a bar."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # otherwise tqdm is erasing the bar
            say(str(self), file=sys.stderr)


def progress_bar(items: Iterable[object] | None, title: str, **options: Any) -> tqdm:
    """Shows progress on standard error: a bar on a terminal, or an occasional line in a log."""
    options |= {"leave": False, "delay": QUIET_SECONDS, "miniters": 1}
    if sys.stderr.isatty():
        return tqdm(items, title, dynamic_ncols=True, **options)
    return _LogLines(items, title, ascii=True, mininterval=LOG_EVERY_SECONDS, **options)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def say(*lines: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    try:
        print(*map(printable, lines), sep="\n", file=file, flush=True)
    except OSError:
        # Ctrl-C also ends the `tee` behind a pipe. Losing the log must not lose the run.
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def warn(message: str) -> None:
    say(f"warning: {message}", file=sys.stderr)


def say_table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> None:
    say(*table(header, rows, align).split("\n"))


def to_csv(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    buffer = io.StringIO()
    plain = csv.writer(buffer, lineterminator="\n")
    # Where the list separator is a semicolon, an unquoted one would start a new cell.
    quoting = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in (header, *rows):
        cells = [printable(as_cell(x)) if isinstance(x, str) else x for x in row]
        (quoting if ";" in str(cells) else plain).writerow(cells)
    return buffer.getvalue()


def csv_bytes(text: str) -> bytes:
    """Adds a byte order mark to non-ASCII text, or Excel would read it in a legacy code page."""
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def as_cell(name: str) -> str:
    """Prefixes an apostrophe if a spreadsheet would evaluate the name as a formula."""
    return "'" + name if _FORMULA.match(name) and not _HARMLESS.fullmatch(name) else name


def from_cell(cell: str) -> str:
    return cell[1:] if as_cell(cell[1:]) == cell else cell
