"""Packs a frozen network's stages for the C++ kernels, and runs them. See src/frozen/."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activations import Activation, as_numbers
from ..interface import dense, three_axes
from . import abi
from .backend import strided_struct

DTYPES = (torch.float32, torch.float64)
_DIRECT, _WINOGRAD, _AVERAGE, _MAXIMUM, _SKIPPING = range(5)  # as in src/frozen/stage.h
_LANES = 16  # the largest SIMD vector width of any build
_WINOGRAD_TAPS = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))


class Pointwise(NamedTuple):
    """`activation(scale * x + shift)`, with a float64 value for each channel."""

    scale: Tensor
    shift: Tensor
    activation: Activation | None
    density: float | None = None  # with ReLU, the expected share of results that are not zero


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
    aside: bool = False  # its input is needed again later, as a bottleneck's input is
    appends: bool = False  # its output is appended to the latest map not written `aside`

    def result(self, shape: Sequence[int]) -> tuple[int, ...]:
        axes = zip(shape, self.size, self.stride, self.padding, self.dilation)
        result = tuple((n + 2 * pad - (k - 1) * d - 1) // step + 1 for n, k, step, pad, d in axes)
        if min(*shape, *result) < 1:
            raise ValueError(
                f"the input is too small: a window of size {self.size} gets a feature map of "
                f"size {tuple(shape)}"
            )
        return result


class Slot(NamedTuple):
    """The location of a feature map, as in src/frozen/stage.h."""

    buffer: int = 0
    stride: int = 0
    first_channel: int = 0


class Packed(NamedTuple):
    """A stage in the kernels' layout. It shares no memory with the original tensors."""

    geometry: Stage  # with no tensors
    kind: int
    inputs: int
    outputs: int
    activations: tuple
    scale: Tensor | None = None
    shift: Tensor | None = None
    weights: Tensor | None = None
    bias: Tensor | None = None

    def struct(self, source: Slot, target: Slot) -> tuple:
        size, stride, padding, dilation = self.geometry[:4]
        axes = three_axes(size), three_axes(stride), three_axes(padding, 0), three_axes(dilation)
        tensors = self.scale, self.shift, self.weights, self.bias
        return self.kind, self.inputs, self.outputs, axes, source, target, tensors, self.activations


def pack(stages: Sequence[Stage], channels: int, dtype: torch.dtype) -> list[Packed]:
    """Pack the stages for an input with `channels` channels."""
    packed, previous = [], None
    for stage in stages:
        source = stage.before or previous
        packed.append(_pack(stage, channels, dtype, source.density if source else None))
        previous = None if stage.appends else stage.after
        channels = packed[-1].outputs
    return packed


def _pack(stage: Stage, channels: int, dtype: torch.dtype, density: float | None) -> Packed:
    def vector(values: Tensor) -> Tensor:
        return F.pad(values, (0, _LANES)).to(dtype)

    inputs = channels if stage.weight is None else stage.weight.shape[1]
    geometry = stage._replace(weight=None, bias=None, before=None, after=None)
    activations = tuple(as_numbers(x and x.activation) for x in (stage.before, stage.after))
    packed = Packed(geometry, _MAXIMUM if stage.maximum else _AVERAGE, inputs, inputs, activations)
    if stage.before is not None:
        packed = packed._replace(scale=vector(stage.before.scale), shift=vector(stage.before.shift))
    if stage.weight is None:
        return packed
    weight = stage.weight.double().movedim(1, -1).movedim(0, -1)  # [*taps, inputs, outputs]
    bias = weight.new_zeros(len(stage.weight)) if stage.bias is None else stage.bias.double()
    if stage.after is not None:
        weight, bias = weight * stage.after.scale, bias * stage.after.scale + stage.after.shift
    packed = packed._replace(kind=_DIRECT, outputs=len(bias), bias=vector(bias))
    library, job = abi.library(), abi.new_job(dtype)

    def ask(name: str, *arguments: object) -> int:
        prepared = abi.prepare((packed.struct(Slot(), Slot()), *arguments))
        return abi.invoke(library, name, job, prepared)

    # Zero times an infinite weight is NaN, so then no zero may be skipped.
    if density is not None and ask("de_skips", (density,)) and weight.to(dtype).isfinite().all():
        packed = packed._replace(kind=_SKIPPING)
    elif _suits_winograd(stage, inputs):
        packed, taps = packed._replace(kind=_WINOGRAD), weight.new_tensor(_WINOGRAD_TAPS)
        weight = torch.einsum("ay,bx,...yxio->ab...io", taps, taps, weight)
    weight = dense(weight.to(dtype))
    out = weight.new_empty(ask("de_pack", None, None))
    ask("de_pack", weight, out)
    return packed._replace(weights=out)


def _suits_winograd(stage: Stage, inputs: int) -> bool:
    usual = stage.size[-2:] == (3, 3) and stage.padding[-2:] == stage.dilation[-2:] == (1, 1)
    return usual and set(stage.stride) == {1} and inputs >= _LANES


class Program:
    """Packed stages that run in one call. It never changes, so threads may share it."""

    def __init__(self, stages: Sequence[Packed], dtype: torch.dtype) -> None:
        self.library, self.stages, self.dtype = abi.library(), stages, dtype
        self.inputs, self.axes = stages[0].inputs, len(stages[0].geometry.size)
        structs, self.outputs, ends = _lay_out(stages)
        self._array = torch.frombuffer(bytearray(abi.encode(structs)), dtype=torch.int64)
        self._struct = self._array, len(stages), self.inputs, self.outputs, ends
        # A dense layer keeps the shape.
        self._resizing = [
            s.geometry for s in stages if not (s.geometry.aside or s.geometry.appends)
        ]

    def __deepcopy__(self, memo: object) -> "Program":
        return self

    def __call__(self, x: Tensor, channels_last: bool) -> Tensor:
        """Run the stages on `x`, a dense, materialised CPU tensor of the program's dtype."""
        if x.dim() != self.axes + 2 or x.shape[1] != self.inputs:
            raise ValueError(
                f"the input must be a batch with {self.inputs} channels and {self.axes} spatial "
                f"axes, but its size is {tuple(x.shape)}"
            )
        batch, shape, channels = x.shape[0], x.shape[2:], self.outputs
        result = tuple(shape)
        for stage in self._resizing:
            result = stage.result(result)
        if channels_last:
            out = x.new_empty(batch, *result, channels).movedim(-1, 1)
        else:
            out = x.new_empty(batch, channels, *result)
        if out.numel():
            job = abi.new_job(self.dtype, batch, shape)
            arguments = self._struct, strided_struct(x), strided_struct(out)
            abi.call(self.library, "de_run_frozen", job, abi.prepare(arguments))
        return out


def _lay_out(stages: Sequence[Packed]) -> tuple[tuple, int, tuple[Slot, Slot]]:
    """Place each feature map in one of two buffers, leaving room for appended channels.

    Returns the stages' structs, the output's channels, and the input's and output's places.
    """

    def slot(buffer: int, channels: int, following: Sequence[Packed]) -> Slot:
        reach = channels
        for stage in following:
            if stage.geometry.appends:
                reach = channels + -(-stage.outputs // _LANES) * _LANES
                channels += stage.outputs
            elif not stage.geometry.aside:
                break
        # An odd number of cache lines, so that positions do not compete for cache sets.
        return Slot(buffer, -(-reach // _LANES) * _LANES | _LANES)

    structs, channels = [], stages[0].inputs
    few = channels < _LANES and stages[0].scale is None  # RGB input is read a row at a time
    first = main = latest = Slot(0, channels) if few else slot(0, channels, stages)
    for index, stage in enumerate(stages):
        source = latest
        if stage.geometry.appends:
            target, latest = main._replace(first_channel=channels), main
            channels += stage.outputs
        elif stage.geometry.aside:
            target = latest = slot(1 - main.buffer, stage.outputs, ())
        else:
            channels = stage.outputs
            target = main = latest = slot(1 - main.buffer, channels, stages[index + 1 :])
        structs.append(stage.struct(source, target))
    return tuple(structs), channels, (first, main)
