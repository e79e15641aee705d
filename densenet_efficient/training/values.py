"""Parsers from text to config values. Flags and YAML share them, so both read alike.

Each raises a ValueError whose message is what would have been valid.
"""

import math
import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import torch

Parser = Callable[[str], Any]

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)


def boolean(text: str) -> bool:
    if text.lower() in ("true", "yes", "on", "y", "1"):
        return True
    if text.lower() in ("false", "no", "off", "n", "0"):
        return False
    raise ValueError("true or false (or yes or no)")


def integer(low: int, high: int = 10**9) -> Parser:
    def parse(text: str) -> int:
        # 64.0 and 1e3 are whole numbers; 5.000 may be a thousands separator, so it is refused.
        if _NUMBER.fullmatch(text) and not re.search(r"\.\d{3}$", text):
            value = Decimal(text)
            if low <= value <= high and value == int(value):
                return int(value)
        raise ValueError(f"a whole number from {low} to {high}, without separators")

    return parse


def number(low: float = -math.inf, below: float = math.inf, *, above: bool = False) -> Parser:
    """A finite number in [low, below), or in (low, below) with `above`."""
    wanted = "a number with a point for decimals"
    if low > -math.inf:
        wanted += f", {'above' if above else 'at least'} {low:g}"
    if below < math.inf:
        wanted += f" and below {below:g}"

    def parse(text: str) -> float:
        value = float(text) if _NUMBER.fullmatch(text) else math.nan
        if not math.isfinite(value) or not low <= value < below or (above and value == low):
            raise ValueError(wanted)
        return value

    return parse


def per_channel(item: Parser) -> Parser:
    def parse(text: str) -> tuple[float, ...]:
        parts = text.strip("[]()").replace(",", " ").split()
        if len(parts) not in (1, 3):
            raise ValueError("one number for each channel, such as [0.5, 0.5, 0.5]")
        values = tuple(item(part) for part in parts)
        if max(values) > 1:
            raise ValueError("on a scale of 0 to 1 (divide pixel values by 255)")
        return values

    return parse


def choice(*names: str, **aliases: str) -> Parser:
    """One of `names`, whatever its case and punctuation: CIFAR-10 is cifar10."""

    def fold(text: str) -> str:
        return re.sub(r"[-_ ]", "", text.lower())

    table = {fold(name): name for name in names} | aliases

    def parse(text: str) -> str:
        if fold(text) not in table:
            raise ValueError(f"one of {', '.join(names)}")
        return table[fold(text)]

    return parse


def path(text: str) -> str:
    if not text or min(text) < " ":
        raise ValueError(
            "a path without control characters (in YAML, put C:\\temp in 'single' quotes)"
        )
    return os.path.expanduser(text)


def device(text: str) -> str:
    try:
        return str(torch.device(text.lower()))
    except RuntimeError:
        raise ValueError("auto or a torch device, such as cpu, cuda or cuda:1") from None
