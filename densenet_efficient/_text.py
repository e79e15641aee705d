"""Tables, CSV and messages in which people's file and class names stay text."""

import csv
import io
import json
import os
import re
import sys
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
Cell = str | int | float | None

QUIET_SECONDS = 2.0  # work that takes longer shows its progress

# A spreadsheet runs what starts like this, unless it is a number or only signs. An apostrophe of
# the name's own in front of that gets another, so that `from_cell` can tell the two apart.
_FORMULA = re.compile(r"'*(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])")
_HARMLESS = re.compile(r"[+-]+|[+-](\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+|%)?")


def decode(raw: bytes) -> str:
    """UTF-8, 16 or 32. Other bytes become U+FFFD, which readers refuse where it matters."""
    return raw.decode(json.detect_encoding(raw), errors="replace")


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def bullets(lines: Sequence[str], most: int = 20) -> str:
    """Each on an indented line of its own."""
    shown = [*lines[:most], *["..."] * (len(lines) > most)]
    return "".join("\n  " + line.replace("\n", "\n  ") for line in shown)


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def with_progress(items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """Counts files: with a bar on a terminal, and in a log with a line now and then."""
    if sys.stderr.isatty():
        yield from tqdm(items, title, total, leave=False, unit=" files", delay=QUIET_SECONDS)
        return
    due = time.monotonic() + QUIET_SECONDS
    for count, item in enumerate(items, 1):
        if time.monotonic() >= due:
            due = time.monotonic() + 5 * QUIET_SECONDS
            of = f" of {total:,}" if total else ""
            print(f"{title}: {count:,}{of} files", file=sys.stderr, flush=True)
        yield item


def printable(text: str) -> str:
    """Escape control characters, which a terminal would obey, and undecodable bytes."""
    return "".join(
        repr(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") else char for char in text
    )


def say(message: str) -> None:
    try:
        print(printable(message), flush=True)
    except OSError:
        # Ctrl-C also ends the `tee` behind a pipe. Losing the log must not lose the run.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> str:
    """`align` has one of < and > for each column."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths)).rstrip()
        for row in lines
    )


def to_csv(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    # Where the list separator is a semicolon, an unquoted one would start a new cell.
    quoting = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    header = [printable(as_cell(name)) for name in header]
    (quoting if any(";" in name for name in header) else writer).writerow(header)
    for row in rows:
        cells = [printable(as_cell(x)) if isinstance(x, str) else x for x in row]
        (quoting if any(isinstance(cell, str) for cell in row) else writer).writerow(cells)
    return buffer.getvalue()


def csv_bytes(text: str) -> bytes:
    """Without the mark, Excel reads accents in a legacy code page."""
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def as_cell(name: str) -> str:
    """With an apostrophe in front if a spreadsheet would run it as a formula."""
    return "'" + name if _FORMULA.match(name) and not _HARMLESS.fullmatch(name) else name


def from_cell(cell: str) -> str:
    return cell[1:] if as_cell(cell[1:]) == cell else cell
