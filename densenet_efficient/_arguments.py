"""Checks on constructor arguments, with errors that name the argument."""

import numbers
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def fraction(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def one_of(name: str, value: T, options: Sequence[object]) -> T:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def strides(name: str, value: object, axes: int) -> int | tuple[int, ...]:
    """Check a single stride for all axes, or a sequence with one stride per axis."""
    if not isinstance(value, Sequence):
        return whole(name, value)
    if len(value) != axes:
        raise ValueError(f"{name} needs one stride for each of {axes} axes, not {value!r}")
    return tuple(whole(name, stride) for stride in value)
