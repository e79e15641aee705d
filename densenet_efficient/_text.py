"""Formatting for messages and tables."""

import unicodedata
from collections.abc import Iterable, Sequence


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def printable(text: str) -> str:
    """Escape control characters, which a terminal would obey, and undecodable bytes."""
    return "".join(
        repr(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") else char for char in text
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> str:
    """Format a text table. `header` may be empty, and `align` has a < or a > per column."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths)).rstrip()
        for row in lines
    )
