"""Runs the stem with the C++ kernels in src/stem.h, one group of channels at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface import Norm, Stem, Window, three_axes
from .backend import NativeBackend, norm_struct, window_struct

WIDTH = 16  # the channels per group, as in src/stem.h


class NativeStem(NativeBackend):
    """The stem for one input. Its results are views, which the next channel group overwrites."""

    def __init__(self, x: Tensor, stem: Stem, window: Window) -> None:
        batch, _, *shape = stem.output(x.shape)
        super().__init__(batch, shape, x.dtype, x.device)
        self.window = window_struct(window)
        margins = [side for pad in reversed(stem.padding) for side in (pad, pad)]
        padded = F.pad(x.to(self.sum_dtype), margins)
        image, channel, *axes = padded.stride()
        taps, positions = (
            three_axes([axis * step for axis, step in zip(axes, steps)])
            for steps in (stem.dilation, stem.stride)
        )
        size = three_axes(stem.weight_size[2:])
        self.input = padded, x.shape[1], image, channel, size, taps, positions
        self.values = padded.new_empty(batch, *shape, WIDTH)
        self.small = padded.new_zeros(batch, *window.pooled(shape), WIDTH)

    def forward(self, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
        """Return the group's pooled output. If `norm.batch`, write its statistics to `norm`."""
        wide = _widened(norm)
        self._convolve(weight, bias, wide if norm.batch else None)
        self._call("de_stem_pool", self.values, norm_struct(wide), self.window, self.small)
        if norm.batch:
            norm.mean.copy_(wide.mean[: len(weight)])
            norm.var.copy_(wide.var[: len(weight)])
        return _channels(self.small, len(weight))

    def backward(
        self, weight: Tensor, bias: Tensor | None, norm: Norm, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the convolution's output, and of the norm's weight and bias."""
        count, wide = len(weight), _widened(norm)
        self._convolve(weight, bias, None)
        _channels(self.small, count).copy_(grad)
        winners, vectors = torch.empty_like(self.small), self.small.new_empty(2, WIDTH)
        arguments = norm_struct(wide), self.window, self.small, winners, vectors.unbind()
        self._call("de_stem_pool_backward", self.values, *arguments)
        return _channels(self.values, count), vectors[0, :count], vectors[1, :count]

    def filter_grad(self, weight: Tensor, grad: Tensor) -> Tensor:
        """Return the weight's gradient. `grad` is the latest `backward`'s view of `values`."""
        sums = self.small.new_empty(*weight.shape[1:], WIDTH)
        self._call("de_stem_filter_grad", self.input, self.values, sums)
        return sums.movedim(-1, 0)[: len(weight)]

    def _convolve(self, weight: Tensor, bias: Tensor | None, measured: Norm | None) -> None:
        taps = _wide(weight.to(self.sum_dtype).movedim(0, -1))
        vectors = (None, None) if measured is None else measured[:2]
        bias = bias if bias is None else _wide(bias)
        self._call("de_stem_conv", self.input, taps, bias, self.values, *vectors)


def _wide(x: Tensor) -> Tensor:
    """Pad the channels with zeros to WIDTH, because the last group may be smaller."""
    return F.pad(x, (0, WIDTH - x.shape[-1])).contiguous()


def _widened(norm: Norm) -> Norm:
    return Norm._make((*(x if x is None else _wide(x) for x in norm[:4]), *norm[4:]))


def _channels(values: Tensor, count: int) -> Tensor:
    return values.movedim(-1, 1)[:, :count]
