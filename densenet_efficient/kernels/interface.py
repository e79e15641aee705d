"""What a backend provides. docs/design.md derives the arithmetic."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .activations import RELU, Activation
from .lstm import TorchLSTM


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of statistics and gradient sums for features of this type."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def takes_filter(size: Sequence[int], dilation: Sequence[int]) -> bool:
    return len(size) == len(dilation) and all(
        n in (1, 3) and d >= 1 for n, d in zip(size, dilation)
    )


def same_padding(size: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    return tuple(n // 2 * d for n, d in zip(size, dilation))


def in_memory(x: Tensor) -> Tensor:
    """`x` with its values at its address: torch keeps some zeros and negations as mere flags."""
    return x.clone() if _torch.is_symbolic_zero(x) else x.resolve_neg()


def dense(x: Tensor) -> Tensor:
    """The values of `x` in row-major order, as a kernel finds them at its address."""
    return in_memory(x).contiguous()


class Norm(NamedTuple):
    """One reader's batch norm and activation. Its vectors are contiguous and of `sum_dtype`."""

    mean: Tensor
    var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    batch: bool  # mean and var are this batch's own, so gradients flow through them
    activation: Activation = RELU


class Filter(NamedTuple):
    """A convolution with stride 1 and no bias, padded to keep the shape."""

    weight: Tensor  # dense, of size 1 or 3 on each axis, and perhaps wider than the features
    dilation: tuple[int, ...]

    @property
    def arguments(self) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
        """Those of `torch.convolution` after the bias."""
        axes = len(self.dilation)
        padding = list(same_padding(self.weight.shape[2:], self.dilation))
        return [1] * axes, padding, list(self.dilation), False, [0] * axes, 1


class Stem(NamedTuple):
    """The convolution in front of a max pool: of any size and stride, padded with zeros."""

    weight_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    input_grad: bool  # whether backward must give the input's gradient, which images seldom need

    @property
    def arguments(self) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
        """Those of `torch.convolution` after the bias."""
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
    """The gradient `sums - p - q * (values - mean)` of the features `values`.

    Every reader adds to `sums`, `p` and `q`; the subtraction waits until the last has.
    Sums narrower than `sum_dtype` have one reader, and come with a `scale` that is yet to
    multiply them. Without it they would be rounded, and no longer cancel against `p`.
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
    """A pooling window, by axis. Only a maximum may have padding."""

    maximum: bool
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    def pooled(self, shape: Sequence[int]) -> tuple[int, ...]:
        axes = zip(shape, self.size, self.stride, self.padding)
        return tuple((n + 2 * pad - size) // stride + 1 for n, size, stride, pad in axes)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether the backends take this window over a map of that shape."""
        if any(len(axes) != len(shape) for axes in (self.size, self.stride, self.padding)):
            return False
        if math.prod(self.size) > 64:  # the native kernels' scratch grows with it
            return False
        padded = all(0 <= 2 * pad <= n * self.maximum for pad, n in zip(self.padding, self.size))
        return (
            padded and min(self.size + self.stride) >= 1 and all(n >= 1 for n in self.pooled(shape))
        )


class LayerKernels(NamedTuple):
    """What `densenet_efficient.nn` runs. torch's own operations do for those that are None."""

    second_derivative: Callable[..., tuple[Tensor | None, Tensor | None, Tensor]]
    lstm: TorchLSTM
    unit_rows: Callable[..., tuple[Tensor, Tensor]] | None = None
    unit_rows_backward: Callable[..., Tensor] | None = None


class Backend(ABC):
    """The primitives, for the feature maps of one call: `batch` images of size `shape`.

    A buffer comes from `empty`. Its layout is the backend's own, except that axis 1 is the
    channel: callers may slice that axis and combine like buffers elementwise, and sum over the
    other axes. Autocast is off.
    """

    activations: ClassVar[tuple[str, ...]]  # the kinds that it has, in its kernels' order
    layers: ClassVar[LayerKernels | None] = None

    def __init__(
        self, batch: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.batch = batch
        self.shape = tuple(shape)
        self.dtype, self.sum_dtype = dtype, sum_dtype(dtype)
        self.device = device

    @staticmethod
    def missing() -> str | None:
        """Why this backend is not installed, if it is not."""
        return None

    @staticmethod
    def refuses(device: torch.device, dtype: torch.dtype) -> str | None:
        """Why it cannot take such tensors, if it cannot."""
        return None

    def sole_reader_type(self, weight: Tensor) -> torch.dtype:
        """The type of sums that one `conv_backward`, by `weight`, overwrites and another reads."""
        return self.sum_dtype

    def deferring(self) -> AbstractContextManager[None]:
        """Within it only `conv` and `conv_backward` are called, and they may wait for its end."""
        return nullcontext()

    @abstractmethod
    def layout(self, channels: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A buffer's size and strides."""

    def empty(self, channels: int, dtype: torch.dtype) -> Tensor:
        """A new buffer, of the features' type or `sum_dtype`."""
        return torch.empty_strided(*self.layout(channels), dtype=dtype, device=self.device)

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        x.add_(bias.view(-1, *[1] * (x.dim() - 2)))

    @abstractmethod
    def load(self, x: Tensor, out: Tensor) -> None:
        """Copy an ordinary tensor of the features' type into a buffer."""

    @abstractmethod
    def store(self, x: Tensor, out: Tensor) -> None:
        """Copy a buffer into a dense ordinary tensor of the features' type."""

    @abstractmethod
    def statistics(self, x: Tensor, out: Statistics) -> None:
        """Measure each channel of a buffer."""

    @abstractmethod
    def finish(self, grad: Pending) -> None:
        """Overwrite `grad.sums` with the gradient that `grad` stands for."""

    @abstractmethod
    def conv(
        self, x: Tensor, norm: Norm, conv: Filter, out: Tensor, statistics: Statistics | None
    ) -> None:
        """Write `conv(activation(norm(x)))` to `out`, and measure it if asked."""

    @abstractmethod
    def conv_backward(
        self, norm: Norm, conv: Filter, grad: Pending, into: Pending, add: bool, weight_grad: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Take `grad` back through `conv`, whose input was `into.values`.

        It adds to `into.p` and `into.q`, and adds to or overwrites `into.sums`. It may spoil
        `grad.sums`. Returns the gradients of the norm's weight and bias and, if asked, `conv`'s.
        """

    @abstractmethod
    def pool(self, x: Tensor, norm: Norm, window: Window, out: Tensor) -> None:
        """Write `pool(activation(norm(x)))` to a buffer of the pooled size."""

    @abstractmethod
    def pool_backward(
        self, norm: Norm, window: Window, grad: Tensor, into: Pending
    ) -> tuple[Tensor, Tensor]:
        """Take a pooled buffer's gradient back through `pool`, overwriting `into.sums`.

        It adds to `into.p` and `into.q`, and returns the gradients of the norm's weight and bias.
        """
