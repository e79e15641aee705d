"""Packs a frozen network's stages for the C++ kernels, and runs them. See src/frozen/."""

import functools
from collections.abc import Sequence
from ctypes import CDLL
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activations import Activation
from ..interface import dense
from . import abi
from .backend import NativeBackend, activation_struct, axes_struct, merged

DTYPES = (torch.float32, torch.float64)
_DIRECT, _WINOGRAD, _AVERAGE, _MAXIMUM = range(4)  # as in src/frozen/stage.h
_LANES = 16  # the most that any build's vectors have
_WINOGRAD_TAPS = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))


class Pointwise(NamedTuple):
    """`activation(scale * x + shift)`, with a float64 value for each channel."""

    scale: Tensor
    shift: Tensor
    activation: Activation | None


class Stage(NamedTuple):
    """`after(operation(before(x)))`: a convolution if it has a weight, and otherwise a pool."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    weight: Tensor | None = None
    bias: Tensor | None = None
    maximum: bool = False
    before: Pointwise | None = None
    after: Pointwise | None = None  # folded into the weight and the bias
    aside: bool = False  # its input outlives it, as a bottleneck's does
    appends: bool = False  # its output joins the latest map that was not written aside

    def result(self, shape: Sequence[int]) -> tuple[int, ...]:
        axes = zip(shape, self.size, self.stride, self.padding, self.dilation)
        return tuple((n + 2 * pad - (k - 1) * d - 1) // step + 1 for n, k, step, pad, d in axes)


class Packed(NamedTuple):
    """A stage in the kernels' own layout. It shares nothing with the tensors it was made from."""

    geometry: Stage  # with no tensors
    struct: abi.Stage  # with no slots
    tensors: list[Tensor]  # those that the struct points to


def pack(library: CDLL, stage: Stage, inputs: int, dtype: torch.dtype) -> Packed:
    tensors: list[Tensor] = []

    def vector(values: Tensor) -> int:
        tensors.append(F.pad(values, (0, _LANES)).to(dtype))
        return tensors[-1].data_ptr()

    struct = abi.Stage(_MAXIMUM if stage.maximum else _AVERAGE, inputs, inputs)
    struct.size, struct.stride = axes_struct(stage.size), axes_struct(stage.stride)
    struct.padding, struct.dilation = axes_struct(stage.padding, 0), axes_struct(stage.dilation)
    struct.before = activation_struct(stage.before and stage.before.activation)
    struct.after = activation_struct(stage.after and stage.after.activation)
    if stage.before is not None:
        struct.scale, struct.shift = vector(stage.before.scale), vector(stage.before.shift)
    if stage.weight is not None:
        weight = stage.weight.double().movedim(1, -1).movedim(0, -1)  # [*taps, inputs, outputs]
        bias = weight.new_zeros(len(stage.weight)) if stage.bias is None else stage.bias.double()
        if stage.after is not None:
            weight, bias = weight * stage.after.scale, bias * stage.after.scale + stage.after.shift
        struct.kind, struct.outputs, struct.bias = _DIRECT, len(bias), vector(bias)
        if _suits_winograd(stage, inputs):
            taps = weight.new_tensor(_WINOGRAD_TAPS)
            struct.kind = _WINOGRAD
            weight = torch.einsum("ay,bx,...yxio->ab...io", taps, taps, weight)
        weight, job = dense(weight.to(dtype)), abi.Job(dtype=abi.DTYPES[dtype])
        tensors.append(weight.new_empty(library.de_pack(job, struct, None, None)))
        struct.weights = tensors[-1].data_ptr()
        library.de_pack(job, struct, weight.data_ptr(), struct.weights)
    return Packed(stage._replace(weight=None, bias=None, before=None, after=None), struct, tensors)


def _suits_winograd(stage: Stage, inputs: int) -> bool:
    usual = stage.size[-2:] == (3, 3) and stage.padding[-2:] == stage.dilation[-2:] == (1, 1)
    return usual and set(stage.stride) == {1} and inputs >= _LANES


class Program:
    """Packed stages that run in one call. It never changes, so threads may share it."""

    def __init__(self, library: CDLL, stages: Sequence[Packed], dtype: torch.dtype) -> None:
        self.library, self.stages, self.dtype = library, stages, dtype
        self.inputs, self.axes = stages[0].struct.inputs, len(stages[0].geometry.size)
        self._struct = _lay_out(stages)
        self.outputs: int = self._struct.outputs
        # A dense layer keeps the shape.
        resizing = [s.geometry for s in stages if not (s.geometry.aside or s.geometry.appends)]
        self._result = functools.lru_cache(64)(functools.partial(_result, resizing))

    def __deepcopy__(self, memo: object) -> "Program":
        return self

    def __call__(self, x: Tensor, channels_last: bool) -> Tensor:
        """`x` is a dense CPU tensor of the program's type, with its values in memory."""
        if x.dim() != self.axes + 2 or x.shape[1] != self.inputs:
            raise ValueError(
                f"the input must be a batch with {self.inputs} channels and {self.axes} spatial "
                f"axes, but its size is {tuple(x.shape)}"
            )
        batch, shape, channels = x.shape[0], x.shape[2:], self.outputs
        if channels_last:
            out = x.new_empty(batch, *self._result(shape), channels).movedim(-1, 1)
        else:
            out = x.new_empty(batch, channels, *self._result(shape))
        if out.numel():
            x, strided = merged(x)
            job = abi.Job(batch, axes_struct(shape), abi.DTYPES[self.dtype], abi.threads())
            abi.call(self.library, "de_run_frozen", job, self._struct, strided, merged(out)[1])
        return out


def _result(stages: Sequence[Stage], shape: Sequence[int]) -> Sequence[int]:
    for stage in stages:
        if min(*shape, *stage.result(shape)) < 1:
            raise ValueError(
                f"the input is too small: a window of size {stage.size} gets a feature map of "
                f"size {tuple(shape)}"
            )
        shape = stage.result(shape)
    return shape


def _lay_out(stages: Sequence[Packed]) -> abi.Program:
    """Gives every map its place in one of two buffers, with room for what will be appended."""
    structs = (abi.Stage * len(stages))(*(stage.struct for stage in stages))

    def slot(buffer: int, channels: int, following: Sequence[Packed]) -> abi.Slot:
        reach = channels
        for stage in following:
            if stage.geometry.appends:
                reach = channels + -(-stage.struct.outputs // _LANES) * _LANES
                channels += stage.struct.outputs
            elif not stage.geometry.aside:
                break
        # An odd number of cache lines, so that positions do not compete for cache sets.
        return abi.Slot(buffer, -(-reach // _LANES) * _LANES | _LANES, 0)

    channels = structs[0].inputs
    few = channels < _LANES and not structs[0].scale  # colours, which are read a row at a time
    first = main = latest = abi.Slot(0, channels, 0) if few else slot(0, channels, stages)
    for index, (stage, struct) in enumerate(zip(stages, structs)):
        struct.source = latest
        if stage.geometry.appends:
            struct.target, latest = abi.Slot(main.buffer, main.stride, channels), main
            channels += struct.outputs
        elif stage.geometry.aside:
            struct.target = latest = slot(1 - main.buffer, struct.outputs, ())
        else:
            channels = struct.outputs
            struct.target = main = latest = slot(1 - main.buffer, channels, stages[index + 1 :])
    return abi.Program(structs, len(stages), structs[0].inputs, channels, first, main)


def has_kernel(activation: Activation | None) -> bool:
    return activation is None or activation.kind in NativeBackend.activations
