"""Memory formats and per-axis arguments, read as torch's own operators read them."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_channels_last(x: Tensor) -> bool:
    """Whether the strides grow from the channel through the spatial axes to the batch.

    Unlike `is_contiguous` this holds for slices too, and reads a tie as contiguous.
    """
    if x.dim() not in _CHANNELS_LAST or x.stride(1) == 0:
        return False
    shape, strides = x.shape, x.stride()
    least = strides[1]
    for axis in (1, *range(x.dim() - 1, 1, -1)):
        if strides[axis] < least:
            return False
        least = strides[axis] * max(shape[axis], 1)
    return strides[0] >= least and least != strides[1]


def has_either_format(x: Tensor) -> bool:
    """Whether it is contiguous in both formats, so that operators disagree on which it has."""
    return x.dim() in _CHANNELS_LAST and (x.shape[1] == 1 or math.prod(x.shape[2:]) == 1)


def per_axis(value: int | Sequence[int], axes: int) -> tuple[int, ...]:
    values = tuple(map(int, value)) if isinstance(value, Sequence) else (int(value),)
    return values * axes if len(values) == 1 else values


def conv_geometry(conv: Any) -> list[Any]:
    """Stride, padding and dilation in Python's ints. torch also takes tensors, and NumPy's
    integers, whose products overflow."""
    settings = conv.stride, conv.padding, conv.dilation
    return [tuple(map(operator.index, x)) if isinstance(x, tuple) else x for x in settings]


def empty_in_format(
    size: Sequence[int], channels_last: bool, dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    memory_format = _CHANNELS_LAST[len(size)] if channels_last else torch.contiguous_format
    return torch.empty(size, dtype=dtype, device=device, memory_format=memory_format)
