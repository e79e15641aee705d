"""Hands tensors to the C++ kernels. src/layout.h describes the buffers."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CDLL

import torch
from torch import Tensor

from ..activations import KERNEL_KINDS, as_numbers
from ..interface import Filter, Norm, Pending, Statistics, Window, in_memory, three_axes
from ..torch_backend import TorchBackend
from . import abi
from .layers import LAYER_KERNELS

_LARGE_BYTES = 4 << 20
_WAITING_BYTES = 256 << 10  # the most bytes of copied weights that queued calls may hold
_CHANNELS_LAST = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d}


# Each of these functions builds the struct of the same name in src/.


def _view(buffer: Tensor) -> tuple:
    return buffer, buffer.stride(0), buffer.shape[1]


def _pending(grad: Pending) -> tuple:
    return _view(grad.sums), _view(grad.values), grad.mean, grad.p, grad.q


def _filter(weight: Tensor, dilation: tuple[int, ...], dtype: torch.dtype) -> tuple:
    """The struct's first field is the weight, copied if its dtype or layout requires that."""
    if weight.dtype != dtype:
        weight = weight.to(dtype)
    _, tap_stride, *size = weight.shape
    if weight.is_contiguous() or not weight.is_contiguous(memory_format=_CHANNELS_LAST[len(size)]):
        weight, tap_stride = weight.contiguous(), 1
    return weight, weight.stride()[:2], tap_stride, three_axes(size), three_axes(dilation)


def norm_struct(norm: Norm) -> tuple:
    return norm[:4], float(norm.eps), norm.batch, as_numbers(norm.activation)


def window_struct(window: Window) -> tuple:
    maximum, size, stride, padding = window
    return maximum, three_axes(size), three_axes(stride), three_axes(padding, 0)


def strided_struct(x: Tensor) -> tuple:
    """Flatten the spatial axes of `x`, which may copy it unless it is dense."""
    x = x.flatten(2)
    return x, x.stride()


class NativeBackend(TorchBackend):
    """The C++ backend. Its buffers have the shape [tiles, channels, 64]."""

    activations = KERNEL_KINDS
    layers = LAYER_KERNELS
    _waiting: list[tuple] | None = None  # queued calls, with the tensors that they point to
    _copied = 0  # the bytes of weights that were copied for the queued calls

    @staticmethod
    def missing() -> str | None:
        return abi.missing()

    @staticmethod
    def refuses(device: torch.device, dtype: torch.dtype) -> str | None:
        if device.type != "cpu":
            return f"it runs on the CPU, not on {device.type}"
        return None if dtype in abi.DTYPES else f"it has no kernels for {dtype}"

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Queue calls: Python code between kernels runs on cold caches, three times as slowly."""
        self._waiting = []
        try:
            yield
            self._run_waiting()
        finally:
            self._waiting = None

    def layout(self, channels: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        tiles = (self.batch * math.prod(self.shape) + abi.TILE - 1) // abi.TILE
        return (tiles, channels, abi.TILE), (channels * abi.TILE, abi.TILE, 1)

    def empty(self, channels: int, dtype: torch.dtype) -> Tensor:
        buffer = super().empty(channels, dtype)
        if type(buffer) is Tensor and buffer.nbytes >= _LARGE_BYTES:  # not a FakeTensor
            self._call("de_prefer_huge_pages", buffer, buffer.nbytes)
        return buffer

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        super().add_bias(x, bias)
        x[-1, :, (self.batch * math.prod(self.shape) - 1) % abi.TILE + 1 :] = 0

    def load(self, x: Tensor, out: Tensor) -> None:
        self._call("de_load", strided_struct(in_memory(x)), _view(out), out.dtype == self.sum_dtype)

    def store(self, x: Tensor, out: Tensor) -> None:
        self._call("de_store", _view(x), strided_struct(out), x.dtype == self.sum_dtype)

    def statistics(self, x: Tensor, out: Statistics) -> None:
        self._call("de_statistics", _view(x), *out)

    def finish(self, grad: Pending) -> None:
        self._call("de_finish", _pending(grad))

    def conv(
        self, x: Tensor, norm: Norm, conv: Filter, out: Tensor, statistics: Statistics | None
    ) -> None:
        filters = _filter(*conv, self.sum_dtype)
        arguments = _view(x), norm_struct(norm), filters, _view(out), *(statistics or (None, None))
        self._defer("de_conv", arguments, filters[0], conv.weight)

    def conv_backward(
        self, norm: Norm, conv: Filter, grad: Pending, into: Pending, add: bool, weight_grad: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        filters = _filter(*conv, self.sum_dtype)
        total = torch.empty_like(filters[0]) if weight_grad else None
        grads = torch.empty_like(norm.mean), torch.empty_like(norm.mean)
        arguments = norm_struct(norm), filters, _pending(grad), _pending(into), add, total, grads
        self._defer("de_conv_backward", arguments, filters[0], conv.weight)
        return *grads, total

    def pool(self, x: Tensor, norm: Norm, window: Window, out: Tensor) -> None:
        self._call("de_pool", _view(x), norm_struct(norm), window_struct(window), _view(out))

    def pool_backward(
        self, norm: Norm, window: Window, grad: Tensor, into: Pending
    ) -> tuple[Tensor, Tensor]:
        grads = torch.empty_like(norm.mean), torch.empty_like(norm.mean)
        arguments = norm_struct(norm), window_struct(window), _view(grad), _pending(into), grads
        self._call("de_pool_backward", *arguments)
        return grads

    @functools.cached_property
    def _session(self) -> tuple[CDLL, abi.Job]:
        return abi.library(), abi.new_job(self.dtype, self.batch, self.shape)

    def _call(self, name: str, *arguments: object) -> None:
        library, job = self._session
        abi.call(library, name, job, abi.prepare(arguments))

    def _defer(self, name: str, arguments: tuple, filters: Tensor, weight: Tensor) -> None:
        """Queue a call. `filters` is `weight` or a copy; too many copies flush the queue."""
        if self._waiting is None:
            self._call(name, *arguments)
            return
        self._waiting.append((name, abi.prepare(arguments), arguments))
        self._copied += 0 if filters is weight else filters.nbytes
        if self._copied > _WAITING_BYTES:
            self._run_waiting()

    def _run_waiting(self) -> None:
        library, job = self._session
        for name, prepared, _ in self._waiting or ():
            abi.call(library, name, job, prepared)
        self._waiting, self._copied = [], 0
