"""Memory formats and per-axis arguments, interpreted as torch's own operators do."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor, nn

Axes = tuple[int, ...]  # one value for each spatial axis

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_channels_last(x: Tensor) -> bool:
    """Whether the strides grow from the channel through the spatial axes to the batch.

    Unlike `is_contiguous`, this also works for slices. Ambiguous strides count as channels-first.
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
    """Whether the shape fits both memory formats, so that operators disagree on the format."""
    return x.dim() in _CHANNELS_LAST and (x.shape[1] == 1 or math.prod(x.shape[2:]) == 1)


def per_axis(value: int | Sequence[int], axes: int) -> tuple[int, ...]:
    values = tuple(map(int, value)) if isinstance(value, Sequence) else (int(value),)
    return values * axes if len(values) == 1 else values


def conv_geometry(conv: nn.Conv1d | nn.Conv2d | nn.Conv3d) -> tuple[Axes, Axes | str, Axes]:
    """Return the stride, padding and dilation as Python ints.

    torch also accepts tensors and NumPy integers there, and products of those can overflow.
    """
    padding = conv.padding if isinstance(conv.padding, str) else _as_ints(conv.padding)
    return _as_ints(conv.stride), padding, _as_ints(conv.dilation)


def _as_ints(values: Axes) -> Axes:
    return tuple(map(operator.index, values)) if isinstance(values, tuple) else values


def empty_in_format(
    size: Sequence[int], channels_last: bool, dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    memory_format = _CHANNELS_LAST[len(size)] if channels_last else torch.contiguous_format
    return torch.empty(size, dtype=dtype, device=device, memory_format=memory_format)
