"""The primitives that `functional/passes.py` calls, in torch operations, for any dtype on a CPU.

The other backends subclass this one, and are tested against it. On an accelerator the `torch`
backend is `functional/accelerator.py`, which takes only its buffers from here.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from . import batch_norm
from .activations import KINDS
from .interface import Filter, LayerKernels, Norm, Pending, Statistics, Window, sum_dtype
from .layer_norm import second_derivative
from .lstm import TorchLSTM

PIECE_BYTES = 4 << 20  # recompute activations a few images at a time, to stay in cache


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def apply_window(x: Tensor, window: Window) -> Tensor:
    if x.is_cpu and x.dim() == 5 and not window.maximum:
        return F.avg_pool3d(x.to(sum_dtype(x.dtype)), window.size, window.stride).to(x.dtype)
    pool = getattr(F, f"{'max' if window.maximum else 'avg'}_pool{x.dim() - 2}d")
    return pool(x, window.size, window.stride, window.padding)


def filter_backward(
    grad: Tensor, x: Tensor, conv: Filter, weight_grad: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of a convolution's input and, if asked, its weight."""
    backward = torch.ops.aten.convolution_backward.default
    settings = None, *conv.arguments, [True, weight_grad, False]
    # oneDNN's weight gradient is garbage for bfloat16 volumes of depth 2.
    is_thin = x.dim() == 5 and x.shape[2] <= 2 * conv.dilation[0]
    if is_thin and x.is_cpu and x.dtype == torch.bfloat16:
        incoming, filters, _ = backward(grad.float(), x.float(), conv.weight.float(), *settings)
        return incoming.to(x.dtype), filters.to(x.dtype) if weight_grad else filters
    return backward(grad, x, conv.weight, *settings)[:2]


class TorchBackend:
    """The primitives, for the feature maps of one call: `batch` images of size `shape`.

    Buffers are allocated by `empty`, and in this class they are channels-last. A subclass may use
    any layout in which axis 1 is the channel, because callers only slice that axis, combine buffers
    of the same shape elementwise, and sum over the other axes. Callers disable autocast.
    """

    activations: ClassVar[tuple[str, ...]] = tuple(KINDS)
    layers: ClassVar[LayerKernels | None] = LayerKernels(second_derivative, TorchLSTM())

    def __init__(
        self, batch: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.batch, self.shape = batch, tuple(shape)
        self.dtype, self.sum_dtype, self.device = dtype, sum_dtype(dtype), device

    @staticmethod
    def missing() -> str | None:
        """Return why this backend is not installed, or None if it is."""
        return None

    @staticmethod
    def refuses(device: torch.device, dtype: torch.dtype) -> str | None:
        """Return why this backend does not support the device or dtype, or None if it does."""
        return None

    def sole_reader_type(self, weight: Tensor) -> torch.dtype:
        """Return the dtype of gradient sums that only the `conv_backward` of `weight` writes."""
        return self.sum_dtype

    def deferring(self) -> AbstractContextManager[None]:
        """Return a context in which calls may be queued until it exits.

        Only `conv` and `conv_backward` may be called inside it.
        """
        return nullcontext()

    def layout(self, channels: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A buffer's size and strides."""
        steps = [channels * math.prod(self.shape[axis:]) for axis in range(len(self.shape) + 1)]
        return (self.batch, channels, *self.shape), (steps[0], 1, *steps[1:])

    def empty(self, channels: int, dtype: torch.dtype) -> Tensor:
        """A new buffer, of the features' dtype or `sum_dtype`."""
        return torch.empty_strided(*self.layout(channels), dtype=dtype, device=self.device)

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        x.add_(batch_norm.per_channel(bias, x))

    def load(self, x: Tensor, out: Tensor) -> None:
        """Copy an ordinary tensor of the features' dtype into a buffer."""
        out.copy_(x)

    def store(self, x: Tensor, out: Tensor) -> None:
        """Copy a buffer into a dense ordinary tensor of the features' dtype."""
        out.copy_(x)

    def statistics(self, x: Tensor, out: Statistics) -> None:
        """Write each channel's mean and variance to `out`."""
        dense = channels_last(x)
        mean, var = batch_norm.statistics(dense, overwrite=dense.data_ptr() != x.data_ptr())
        out.mean.copy_(mean)
        out.var.copy_(var)

    def finish(self, grad: Pending) -> None:
        """Evaluate the pending gradient in place in `grad.sums`."""
        for images in self._pieces(grad.sums):
            batch_norm.finish(grad._replace(sums=grad.sums[images], values=grad.values[images]))

    def conv(
        self, x: Tensor, norm: Norm, conv: Filter, out: Tensor, statistics: Statistics | None
    ) -> None:
        """Write `conv(activation(norm(x)))` to `out`, and fill `statistics` if it is given."""
        weight = channels_last(conv.weight.to(self.dtype))
        for images, _, activation in self._activations(x, norm):
            out[images] = torch.convolution(activation, weight, None, *conv.arguments)
        if statistics is not None:
            self.statistics(out, statistics)

    def conv_backward(
        self, norm: Norm, conv: Filter, grad: Pending, into: Pending, add: bool, weight_grad: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The backward of `conv`, whose input was `into.values`.

        It adds to `into.p` and `into.q`, and adds to `into.sums` if `add` is set, or else
        overwrites it. It may overwrite `grad.sums`. Returns the gradients of the norm's weight and
        bias and, if `weight_grad` is set, of the convolution's weight.
        """
        self.finish(grad)
        total = torch.zeros_like(conv.weight, dtype=self.sum_dtype) if weight_grad else None
        narrow = conv._replace(weight=channels_last(conv.weight.to(self.dtype)))
        backward = batch_norm.NormBackward(norm)
        for images, x, activation in self._activations(into.values, norm):
            outgoing = channels_last(grad.sums[images].to(self.dtype))
            incoming, part = filter_backward(outgoing, activation, narrow, weight_grad)
            backward.absorb(incoming, x, activation, into.sums[images], add)
            if total is not None:
                total += part
        return *backward.close(into), total

    def pool(self, x: Tensor, norm: Norm, window: Window, out: Tensor) -> None:
        """Write `pool(activation(norm(x)))` to a buffer of the pooled size."""
        for images, _, activation in self._activations(x, norm):
            out[images] = apply_window(activation, window)

    def pool_backward(
        self, norm: Norm, window: Window, grad: Tensor, into: Pending
    ) -> tuple[Tensor, Tensor]:
        """The backward of `pool`, which overwrites `into.sums`.

        It adds to `into.p` and `into.q`, and returns the gradients of the norm's weight and bias.
        """
        backward = batch_norm.NormBackward(norm)
        for images, x, activation in self._activations(into.values, norm):
            incoming = window_backward(grad[images], activation, window)
            backward.absorb(incoming, x, activation, into.sums[images], add=False)
        return backward.close(into)

    def _pieces(self, x: Tensor) -> list[slice]:
        step = math.ceil(self.batch / math.ceil(x.nbytes / PIECE_BYTES))
        return [slice(first, first + step) for first in range(0, self.batch, step)]

    def _activations(self, x: Tensor, norm: Norm) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for images in self._pieces(x):
            dense = channels_last(x[images])
            yield images, dense, batch_norm.activate(dense, norm)


def window_backward(grad: Tensor, x: Tensor, window: Window, rectify: bool = False) -> Tensor:
    """The backward of `apply_window`, written out because custom operators run below autograd.

    With `rectify`, it includes the backward of a ReLU that follows the max pooling.
    """
    if x.dim() == 3:
        flat = Window(window.maximum, (1, *window.size), (1, *window.stride), (0, *window.padding))
        return window_backward(grad.unsqueeze(2), x.unsqueeze(2), flat, rectify).squeeze(2)
    axes, geometry = x.dim() - 2, (window.size, window.stride, window.padding)
    if window.maximum:
        out, places = getattr(F, f"max_pool{axes}d")(x, *geometry, return_indices=True)
        grad = torch.ops.aten.threshold_backward(grad, out, 0) if rectify else grad
        backward = getattr(torch.ops.aten, f"max_pool{axes}d_with_indices_backward")
        return backward(grad, x, *geometry, [1] * axes, False, places)
    backward = getattr(torch.ops.aten, f"avg_pool{axes}d_backward")
    # torch's CPU has no half-precision avg_pool3d.
    dtype = sum_dtype(x.dtype) if x.is_cpu and axes == 3 else x.dtype
    return backward(grad.to(dtype), x.to(dtype), *geometry, False, True, None).to(x.dtype)
