"""A concatenation that grows in one buffer, so that adding to it costs the same at any depth."""

import torch
from torch import Tensor

from ..guards.context import FunctionContext
from ..guards.layout import empty_in_format, is_channels_last
from ..kernels import batch_norm
from ..kernels.interface import Statistics, sum_dtype


class Prefix:
    """`value` equals `torch.cat` of the first tensor and all that were appended, on axis 1.

    `value` is a view of the buffer, so callers must not modify it or pass it to unknown code.
    """

    def __init__(self, first: Tensor, appends: int) -> None:
        self.value, self._appends = first.clone(), appends
        self._buffer: Tensor | None = None
        self._moments, self._measured = first.new_empty(2, 0), 0

    def statistics(self) -> Statistics:
        """The batch statistics of `value`. Those of each channel are computed only once."""
        x, moments = self.value.detach(), self._moments
        width, dtype = x.shape[1], sum_dtype(x.dtype)
        if width > moments.shape[1] or dtype != moments.dtype:
            room = width if self._buffer is None else self._buffer.shape[1]
            self._moments, self._measured = x.new_empty(2, room, dtype=dtype), 0
        if self._measured < width:
            new = batch_norm.statistics(x[:, self._measured :])
            self._moments[:, self._measured : width], self._measured = torch.stack(new), width
        return Statistics(*self._moments.data[:, :width])  # `.data` has its own version counter

    def append(self, new: Tensor) -> None:
        old = self.value
        if (new.shape[0], new.shape[2:], new.device) != (old.shape[0], old.shape[2:], old.device):
            torch.cat([old, new], 1)  # raises torch's error, where a copy would broadcast
        start, stop = old.shape[1], old.shape[1] + new.shape[1]
        dtype = torch.promote_types(old.dtype, new.dtype)
        channels_last = is_channels_last(old) and is_channels_last(new)
        buffer = self._buffer
        if (
            buffer is None
            or stop > buffer.shape[1]
            or (dtype, channels_last) != (buffer.dtype, is_channels_last(buffer))
        ):
            # Leave room for the remaining appends, assuming that they are as wide as this one.
            size = (old.shape[0], start + self._appends * new.shape[1], *old.shape[2:])
            buffer = self._buffer = empty_in_format(size, channels_last, dtype, old.device)
            buffer[:, :start] = old.detach()
        buffer[:, start:stop] = new.detach()
        self._appends -= 1
        self.value = _Joined.apply(old, new, buffer[:, :stop])


class _Joined(torch.autograd.Function):
    """The autograd node of a concatenation whose values are already in `joined`."""

    @staticmethod
    def forward(ctx: FunctionContext, old: Tensor, new: Tensor, joined: Tensor) -> Tensor:
        ctx.start = old.shape[1]
        return joined.data  # a new version counter, since later writes are to other channels

    @staticmethod
    def backward(ctx: FunctionContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        new = grad[:, ctx.start :]
        # A double backward saves it, and a view would keep every layer's whole gradient alive.
        return grad[:, : ctx.start], new.clone() if torch.is_grad_enabled() else new, None
