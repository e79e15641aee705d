"""Tables, CSV and messages in which people's file and class names stay text."""

import csv
import io
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence

Cell = str | int | float | None

_FORMULA = re.compile(r"\s*[=+\-@'\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_CONVERTED = re.compile(  # what a spreadsheet would turn into a number, date or truth value
    rf"[\s$(]*[\d.][\d\s.,:/%)-]*(e[+-]?\d+|[ap]m)?|true|false|{_MONTH}[ -]?\d+|\d+[ -]?{_MONTH}",
    re.IGNORECASE,
)
# Converted too, but shown as they were written. A cell of the usual width rounds longer numbers.
_UNCHANGED = re.compile(
    r"(?=.{1,11}$)(0|-?[1-9]\d*%?|-?(?!0\.0000)(0|[1-9]\d*)\.\d*[1-9]|TRUE|FALSE)", re.ASCII
)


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
    writer.writerow(header)
    for row in rows:
        cells = [_as_text(cell) if isinstance(cell, str) else cell for cell in row]
        (quoting if any(isinstance(cell, str) for cell in row) else writer).writerow(cells)
    return buffer.getvalue()


def _as_text(name: str) -> str:
    marked = (_FORMULA.match(name) or _CONVERTED.fullmatch(name)) and not _UNCHANGED.fullmatch(name)
    return ("'" if marked else "") + printable(name)
