"""Hands tensors to the C++ kernels. src/layout.h describes the buffers."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CDLL

import torch
from torch import Tensor

from ..._torch import constant_when_compiled
from ..activations import Activation
from ..interface import Backend, Filter, Norm, Pending, Statistics, Window, in_memory
from . import abi
from .layers import LAYER_KERNELS

_ACTIVATIONS = ("relu", "leaky_relu", "hardtanh", "elu", "silu", "gelu")  # as in src/activation.h
_LARGE_BYTES = 4 << 20
_CHANNELS_LAST = {3: torch.contiguous_format, 4: torch.channels_last, 5: torch.channels_last_3d}


@functools.lru_cache(maxsize=256)
def axes_struct(values: tuple[int, ...], fill: int = 1) -> object:
    return abi.Axes(*[fill] * (3 - len(values)), *values)


def _address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if address := tensor.data_ptr():
        return address
    raise RuntimeError(f"a tensor of size {tuple(tensor.shape)} has had its storage freed")


def _view(buffer: Tensor) -> abi.View:
    return abi.View(buffer.data_ptr(), buffer.stride(0), buffer.shape[1])


@functools.lru_cache(maxsize=256)
def activation_struct(activation: Activation | None) -> abi.Activation:
    if activation is None:
        return abi.Activation(-1)
    return abi.Activation(_ACTIVATIONS.index(activation.kind), *activation.numbers())


def norm_struct(norm: Norm) -> abi.Norm:
    addresses = map(_address, (norm.mean, norm.var, norm.weight, norm.bias))
    return abi.Norm(*addresses, norm.eps, norm.batch, activation_struct(norm.activation))


def _pending(grad: Pending) -> abi.Pending:
    sums, values, mean, p, q, _ = grad
    return abi.Pending(_view(sums), _view(values), mean.data_ptr(), p.data_ptr(), q.data_ptr())


def window_struct(window: Window) -> abi.Window:
    maximum, size, stride, padding = window
    return abi.Window(maximum, axes_struct(size), axes_struct(stride), axes_struct(padding, 0))


def merged(x: Tensor) -> tuple[Tensor, abi.Strided]:
    """`x` with its spatial axes as one: a view if it is dense, and else perhaps a copy."""
    x = x.flatten(2)
    return x, abi.Strided(_address(x), *x.stride())


@constant_when_compiled
def announced_missing() -> str | None:
    """`NativeBackend.missing`, for a call that would have run on it. The first says so."""
    if reason := abi.missing():
        abi.announce_missing()
    return reason


class NativeBackend(Backend):
    """Its buffers are [tiles, channels, 64]."""

    activations = _ACTIVATIONS
    layers = LAYER_KERNELS
    _waiting: list[tuple[tuple, object]] | None = None  # calls, and the tensors that they point to

    @staticmethod
    @constant_when_compiled
    def missing() -> str | None:
        return abi.missing()

    @staticmethod
    def refuses(device: torch.device, dtype: torch.dtype) -> str | None:
        if device.type != "cpu":
            return f"it runs on the CPU, not on {device.type}"
        return None if dtype in abi.DTYPES else f"it has no kernels for {dtype}"

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Between two kernels Python runs on cold caches, and takes three times as long."""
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
        if type(buffer) is Tensor and buffer.nbytes >= _LARGE_BYTES:  # not the compiler's fakes
            self._call("de_prefer_huge_pages", buffer.data_ptr(), buffer.nbytes)
        return buffer

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        super().add_bias(x, bias)
        x[-1, :, (self.batch * math.prod(self.shape) - 1) % abi.TILE + 1 :] = 0

    def load(self, x: Tensor, out: Tensor) -> None:
        x, strided = merged(in_memory(x))
        self._call("de_load", strided, _view(out), out.dtype == self.sum_dtype)

    def store(self, x: Tensor, out: Tensor) -> None:
        self._call("de_store", _view(x), merged(out)[1], x.dtype == self.sum_dtype)

    def statistics(self, x: Tensor, out: Statistics) -> None:
        self._call("de_statistics", _view(x), *map(_address, out))

    def finish(self, grad: Pending) -> None:
        self._call("de_finish", _pending(grad))

    def conv(
        self, x: Tensor, norm: Norm, conv: Filter, out: Tensor, statistics: Statistics | None
    ) -> None:
        weight, filter_ = self._filter(*conv)
        measured = (None, None) if statistics is None else map(_address, statistics)
        call = "de_conv", _view(x), norm_struct(norm), filter_, _view(out), *measured
        self._defer(call, (x, norm, weight, out, statistics), copied=weight is not conv.weight)

    def conv_backward(
        self, norm: Norm, conv: Filter, grad: Pending, into: Pending, add: bool, weight_grad: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        weight, filter_ = self._filter(*conv)
        total = torch.empty_like(weight) if weight_grad else None
        grads = torch.empty_like(norm.mean), torch.empty_like(norm.mean)
        outputs = _address(total), abi.NormGrads(*map(_address, grads))
        call = "de_conv_backward", norm_struct(norm), filter_, _pending(grad), _pending(into), add
        tensors = norm, weight, grad, into, total, grads
        self._defer((*call, *outputs), tensors, copied=weight is not conv.weight)
        return *grads, total

    def pool(self, x: Tensor, norm: Norm, window: Window, out: Tensor) -> None:
        self._call("de_pool", _view(x), norm_struct(norm), window_struct(window), _view(out))

    def pool_backward(
        self, norm: Norm, window: Window, grad: Tensor, into: Pending
    ) -> tuple[Tensor, Tensor]:
        grads = torch.empty_like(norm.mean), torch.empty_like(norm.mean)
        outputs = _pending(into), abi.NormGrads(*map(_address, grads))
        self._call(
            "de_pool_backward", norm_struct(norm), window_struct(window), _view(grad), *outputs
        )
        return grads

    def _filter(self, weight: Tensor, dilation: tuple[int, ...]) -> tuple[Tensor, abi.Filter]:
        """The weight as the kernels read it. The caller keeps the tensor alive."""
        if weight.dtype != self.sum_dtype:
            weight = weight.to(self.sum_dtype)
        shape, strides = weight.shape, weight.stride()
        if weight.is_contiguous():
            tap_stride = 1
        elif weight.is_contiguous(memory_format=_CHANNELS_LAST[len(shape)]):
            tap_stride = shape[1]
        else:
            return self._filter(weight.contiguous(), dilation)
        return weight, abi.Filter(
            _address(weight),
            strides[0],
            strides[1],
            tap_stride,
            axes_struct(shape[2:]),
            axes_struct(dilation),
        )

    @functools.cached_property
    def _session(self) -> tuple[CDLL, abi.Job]:
        job = abi.Job(self.batch, axes_struct(self.shape), abi.DTYPES[self.dtype], abi.threads())
        return abi.library(), job

    def _defer(self, call: tuple, tensors: object, copied: bool) -> None:
        """A call that has `copied` its weight runs now, or the copies would pile up."""
        if self._waiting is None:
            self._call(*call)
            return
        self._waiting.append((call, tensors))
        if copied:
            self._run_waiting()

    def _run_waiting(self) -> None:
        for call, _ in self._waiting or ():
            self._call(*call)
        self._waiting = []

    def _call(self, name: str, *arguments: object) -> None:
        library, job = self._session
        abi.call(library, name, job, *arguments)
