"""Config keys and their parsers. Flags, YAML files and Python callers use the same parsers.

A parser raises a ValueError whose message describes the valid values. pydantic is not used: most
keys have their own syntax, and it reads `5.000`, which may mean five thousand, as 5.
"""

import csv
import io
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from decimal import Decimal
from typing import TypeVar

from ..errors import InputError

T = TypeVar("T")
Parser = Callable[[str], T]

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)


def key(default: T, parser: Parser[object], doc: str, auto: bool = False) -> T:
    """Declares a config key. It accepts `auto` (None) if `auto` is set or the default is None."""
    metadata = {"parse": parser, "doc": doc, "auto": auto or default is None}
    return field(default=default, metadata=metadata)


def as_text(value: object) -> str:
    """Formats a value as it would be written on the command line."""
    if not isinstance(value, (list, tuple)):
        return str(value)
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(value)
    return line.getvalue()


def parse(entry: Field[object], text: str, where: str) -> object:
    parser = entry.metadata["parse"]
    text = text if parser is path else text.strip()
    try:
        return parser(text)
    except ValueError as error:
        found = repr(text[:80]) if text else "empty"
        also = ", or auto" if entry.metadata["auto"] and parser is not path else ""
        raise InputError(f"{where} is {found}; it must be {error}{also}") from None


@dataclass(frozen=True)
class Checked:
    """Passes each value through its key's parser."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            if (value := getattr(self, entry.name)) is not None or not entry.metadata["auto"]:
                object.__setattr__(self, entry.name, parse(entry, as_text(value), entry.name))


def _word(meanings: Mapping[str, T], wanted: str, fold: Parser[str] = str.lower) -> Parser[T]:
    def parse(text: str) -> T:
        if fold(text) not in meanings:
            raise ValueError(wanted)
        return meanings[fold(text)]

    return parse


_YES, _NO = ("true", "yes", "on", "y", "1"), ("false", "no", "off", "n", "0")
boolean = _word({word: word in _YES for word in _YES + _NO}, "true or false (or yes or no)")
label = _word(
    {"0": "0", "0.0": "0", "1": "1", "1.0": "1", "unknown": "unknown", "class": "class"},
    "0, 1, unknown or class",
)
channels = _word({"1": 1, "3": 3}, "1 or 3")


def choice(*names: str, **aliases: str) -> Parser[str]:
    """One of `names`, whatever its case and punctuation: CIFAR-10 is cifar10."""

    def fold(text: str) -> str:
        return re.sub(r"[-_ ]", "", text.lower())

    return _word({fold(name): name for name in names} | aliases, f"one of {', '.join(names)}", fold)


def integer(low: int, high: int = 10**9) -> Parser[int]:
    def parse(text: str) -> int:
        # 64.0 and 1e3 are whole numbers; 5.000 may be a thousands separator, so it is refused.
        if _NUMBER.fullmatch(text) and not re.search(r"\.\d{3}$", text):
            value = Decimal(text)
            if low <= value <= high and value == int(value):
                return int(value)
        raise ValueError(f"a whole number from {low} to {high}, without separators")

    return parse


def number(
    low: float = -math.inf, below: float = math.inf, *, above: bool = False
) -> Parser[float]:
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


def share(text: str) -> float:
    if not (_NUMBER.fullmatch(text) and 0 < float(text) <= 1):
        raise ValueError("a number above 0 and at most 1")
    return float(text)


def _parts(text: str) -> list[str]:
    return text.strip("[]()").replace(",", " ").split()


def per_channel(item: Parser[float]) -> Parser[tuple[float, ...]]:
    def parse(text: str) -> tuple[float, ...]:
        if len(_parts(text)) not in (1, 3):
            raise ValueError("one number for each channel, such as [0.5, 0.5, 0.5]")
        values = tuple(map(item, _parts(text)))
        if max(values) > 1:
            raise ValueError("on a scale of 0 to 1 (divide pixel values by 255)")
        return values

    return parse


def window(text: str) -> tuple[float, ...] | str:
    if text.lower() == "image":
        return "image"
    ends = tuple(map(number(-3e38, 3e38), _parts(text)))
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError("the lowest value and the highest, such as 0,4095, or image")
    return ends


def blocks(text: str) -> tuple[int, ...]:
    if not 1 <= len(_parts(text)) <= 12:
        raise ValueError("the layer counts of 1 to 12 blocks, such as 6,12,24,16")
    return tuple(map(integer(1, 5000), _parts(text)))


def name(text: str) -> str:
    if not text:
        raise ValueError("a column's name")
    return text


def column(text: str) -> str:
    """A column's name, or `none` for no column."""
    return "none" if text.lower() == "none" else name(text)


def separator(text: str) -> str:
    word = text.lower() or "space"  # a literal space arrives stripped, as empty text
    if word not in ("none", "space") and (len(text) > 1 or text.isalnum()):
        raise ValueError("one character, such as ; or |, or space, or none")
    return word


def names(text: str) -> tuple[str, ...]:
    found = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    if not found or not all(map(str.strip, found)):
        raise ValueError("one name, or several joined with commas")
    return tuple(map(str.strip, found))


def pattern(text: str) -> str:
    try:
        if re.compile(text).fullmatch(""):
            raise re.error("it matches an empty text")
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"a regular expression, such as patient\\d+ ({error})") from None
    return text


def gibibytes(text: str) -> float:
    found = re.fullmatch(r"(.*?) ?(?:([gmt])(?:i?b)?)?", text.lower(), re.DOTALL)
    if not (found and _NUMBER.fullmatch(found[1]) and 0 < float(found[1]) < 1e9):
        raise ValueError("a size above 0 in GiB, such as 8, or in MiB, GiB or TiB, such as 512MiB")
    return float(found[1]) * {"m": 1 / 1024, "t": 1024}.get(found[2], 1)


def path(text: str) -> str:
    if not text or min(text) < " ":
        raise ValueError(
            "a path without control characters (in YAML, put C:\\temp in 'single' quotes)"
        )
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        raise ValueError("a path that this locale can encode (set PYTHONUTF8=1)") from None
    return os.path.expanduser(text)


def integer_variable(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.strip().isdecimal():
        raise InputError(f"the environment variable {name} is {text!r}; it must be a whole number")
    return int(text)
