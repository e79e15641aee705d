"""The argument types of a backend's primitives. docs/design.md derives the arithmetic."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .activations import RELU, Activation
from .lstm import TorchLSTM


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of statistics and gradient sums for features of this dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def takes_filter(size: Sequence[int], dilation: Sequence[int]) -> bool:
    return len(size) == len(dilation) and all(
        n in (1, 3) and d >= 1 for n, d in zip(size, dilation)
    )


def same_padding(size: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    return tuple(n // 2 * d for n, d in zip(size, dilation))


def three_axes(values: Sequence[int], fill: int = 1) -> tuple[int, ...]:
    """Pad to three axes: the kernels treat 1D and 2D inputs as volumes with leading size 1."""
    return (fill, fill, fill, *values)[-3:]


def in_memory(x: Tensor) -> Tensor:
    """Materialise `x`, because torch represents some zeros and negations only by a flag."""
    return x.clone() if _torch.is_symbolic_zero(x) else x.resolve_neg()


def dense(x: Tensor) -> Tensor:
    """Return `x` materialised and contiguous, so that a kernel can read it from its pointer."""
    return in_memory(x).contiguous()


class Norm(NamedTuple):
    """One layer's batch norm and activation. The vectors are contiguous and have `sum_dtype`."""

    mean: Tensor
    var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    batch: bool  # mean and var are batch statistics, so gradients flow through them
    activation: Activation = RELU

    def channels(self, part: slice) -> "Norm":
        vectors = [x if x is None else x[part] for x in self[:4]]
        return Norm._make((*vectors, *self[4:]))


class Filter(NamedTuple):
    """A convolution with stride 1 and no bias, padded to keep the shape."""

    weight: Tensor  # dense, of size 1 or 3 on each axis; its dtype may be wider than the features'
    dilation: tuple[int, ...]

    @property
    def is_pointwise(self) -> bool:
        return math.prod(self.weight.shape[2:]) == 1

    @property
    def arguments(self) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
        """The arguments of `torch.convolution` that follow the bias."""
        return _conv_arguments(self.weight.shape, self.dilation)


@functools.lru_cache(maxsize=4096)
def _conv_arguments(
    size: torch.Size, dilation: tuple[int, ...]
) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
    axes, padding = len(dilation), list(same_padding(size[2:], dilation))
    return [1] * axes, padding, list(dilation), False, [0] * axes, 1


class Stem(NamedTuple):
    """The convolution before a max pool, with any kernel size and stride, and zero padding."""

    weight_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    input_grad: bool = False  # whether backward must compute the input's gradient

    @property
    def arguments(self) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
        """The arguments of `torch.convolution` that follow the bias."""
        zeros = [0] * len(self.stride)
        return list(self.stride), list(self.padding), list(self.dilation), False, zeros, 1

    def output(self, size: Sequence[int]) -> list[int]:
        axes = zip(size[2:], self.weight_size[2:], self.stride, self.padding, self.dilation)
        shape = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes]
        return [size[0], self.weight_size[0], *shape]


class Statistics(NamedTuple):
    """Each channel's mean and biased variance."""

    mean: Tensor
    var: Tensor

    def channels(self, start: int, stop: int) -> "Statistics":
        return Statistics(self.mean[start:stop], self.var[start:stop])


class Pending(NamedTuple):
    """The gradient of the features `values`, not yet evaluated: `sums - p - q * (values - mean)`.

    Every layer that reads the features adds to `sums`, `p` and `q`, and the subtraction is done
    once, after the last of them. If `sums` has a narrower dtype than `sum_dtype`, only one layer
    reads the features, and `sums` must still be multiplied by `scale`. Scaling it earlier would
    round it, and it would no longer cancel against `p`.
    """

    sums: Tensor
    values: Tensor
    mean: Tensor
    p: Tensor
    q: Tensor
    scale: Tensor | None = None

    def channels(self, start: int, stop: int) -> "Pending":
        part = slice(start, stop)
        scale = None if self.scale is None else self.scale[part]
        sums, values = self.sums[:, part], self.values[:, part]
        return Pending(sums, values, self.mean[part], self.p[part], self.q[part], scale)


class Window(NamedTuple):
    """A pooling window, with one value per axis. Only max pooling may have padding."""

    maximum: bool
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    def pooled(self, shape: Sequence[int]) -> tuple[int, ...]:
        axes = zip(shape, self.size, self.stride, self.padding)
        return tuple((n + 2 * pad - size) // stride + 1 for n, size, stride, pad in axes)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether the backends support this window on a feature map of this shape."""
        if any(len(axes) != len(shape) for axes in (self.size, self.stride, self.padding)):
            return False
        if math.prod(self.size) > 64:  # the native kernels' scratch grows with it
            return False
        padded = all(0 <= 2 * pad <= n * self.maximum for pad, n in zip(self.padding, self.size))
        return (
            padded and min(self.size + self.stride) >= 1 and all(n >= 1 for n in self.pooled(shape))
        )


class LayerKernels(NamedTuple):
    """The kernels of `densenet_efficient.nn`. Where one is None, torch's operators are used."""

    second_derivative: Callable[..., tuple[Tensor | None, Tensor | None, Tensor]]
    lstm: TorchLSTM
    unit_rows: Callable[..., tuple[Tensor, Tensor]] | None = None
    unit_rows_backward: Callable[..., Tensor] | None = None
