"""Hands the stem to the C++ kernels in src/stem.h, some channels at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface import Norm, Stem, Window
from . import abi
from .backend import NativeBackend, axes_struct, norm_struct, window_struct

WIDTH = 16  # the channels of a part, as in src/stem.h


class NativeStem(NativeBackend):
    """The stem of one input. Its results are views, which the next part overwrites."""

    def __init__(self, x: Tensor, stem: Stem, window: Window) -> None:
        batch, _, *shape = stem.output(x.shape)
        super().__init__(batch, shape, x.dtype, x.device)
        self.window = window_struct(window)
        margins = [side for pad in reversed(stem.padding) for side in (pad, pad)]
        self.padded = F.pad(x.to(self.sum_dtype), margins)
        image, channel, *axes = self.padded.stride()
        self.input = abi.StemInput(
            self.padded.data_ptr(),
            x.shape[1],
            image,
            channel,
            axes_struct(stem.weight_size[2:]),
            axes_struct(tuple(axis * step for axis, step in zip(axes, stem.dilation))),
            axes_struct(tuple(axis * step for axis, step in zip(axes, stem.stride))),
        )
        self.values = self.padded.new_empty(batch, *shape, WIDTH)
        self.small = self.padded.new_zeros(batch, *window.pooled(shape), WIDTH)

    def forward(self, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
        """The pooled part. If `norm` uses the batch's statistics, it writes them there."""
        wide = _widened(norm)
        self._convolve(weight, bias, wide if norm.batch else None)
        addresses = self.values.data_ptr(), self.small.data_ptr()
        self._call("de_stem_pool", addresses[0], norm_struct(wide), self.window, addresses[1])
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
        self._call(
            "de_stem_pool_backward",
            self.values.data_ptr(),
            norm_struct(wide),
            self.window,
            self.small.data_ptr(),
            winners.data_ptr(),
            abi.NormGrads(*(vector.data_ptr() for vector in vectors)),
        )
        return _channels(self.values, count), vectors[0, :count], vectors[1, :count]

    def filter_grad(self, weight: Tensor) -> Tensor:
        """The gradient of the weight that `backward` was last given."""
        sums = self.small.new_empty(*weight.shape[1:], WIDTH)
        self._call("de_stem_filter_grad", self.input, self.values.data_ptr(), sums.data_ptr())
        return sums.movedim(-1, 0)[: len(weight)]

    def _convolve(self, weight: Tensor, bias: Tensor | None, measured: Norm | None) -> None:
        taps = _wide(weight.to(self.sum_dtype).movedim(0, -1))
        vectors = (None, None) if measured is None else measured[:2]
        tensors = taps, bias if bias is None else _wide(bias), self.values, *vectors
        self._call("de_stem_conv", self.input, *(t if t is None else t.data_ptr() for t in tensors))


def _wide(x: Tensor) -> Tensor:
    """A dense copy, with zeros for the channels that a last, narrow part lacks."""
    return F.pad(x, (0, WIDTH - x.shape[-1])).contiguous()


def _widened(norm: Norm) -> Norm:
    weight, bias = (v if v is None else _wide(v) for v in (norm.weight, norm.bias))
    return norm._replace(mean=_wide(norm.mean), var=_wide(norm.var), weight=weight, bias=bias)


def _channels(values: Tensor, count: int) -> Tensor:
    return values.movedim(-1, 1)[:, :count]
