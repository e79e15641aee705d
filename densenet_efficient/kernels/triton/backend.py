"""The primitives as launches of Triton kernels, and calls of cuDNN for convolutions of size 3."""

import importlib.util
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..activations import KERNEL_KINDS, as_numbers
from ..interface import Filter, Norm, Pending, Statistics, Window
from ..torch_backend import TorchBackend, channels_last
from . import launch, tuning
from .launch import Launch, alignment, matrix
from .tuning import ELEMENTWISE, Tiling

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_INSTALLED = importlib.util.find_spec("triton") is not None

Matrix = tuple[Tensor, int]


class _Plan(NamedTuple):
    """How a launch divides a matrix among its programs."""

    positions: int
    width: int
    grid: tuple[int, int]
    tiling: Tiling
    align: int


class TritonBackend(TorchBackend):
    """Its buffers are channels-last tensors, which the kernels see as positions by channels."""

    activations = KERNEL_KINDS
    layers = None

    def __init__(
        self, batch: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(batch, shape, dtype, device)
        self._tickets: Tensor | None = None
        self._nothing: dict[torch.dtype, Tensor] = {}

    @staticmethod
    def missing() -> str | None:
        return None if _INSTALLED else "Triton is not installed"

    @staticmethod
    def refuses(device: torch.device, dtype: torch.dtype) -> str | None:
        if dtype not in DTYPES:
            return f"it has no kernels for {dtype}"
        if device.type == "cuda":
            nvidia = torch.cuda.is_available() and not torch.version.hip
            if not nvidia or torch.cuda.get_device_properties(device).major < 8:
                return "it needs an NVIDIA GPU of compute capability 8.0 or later"
            return None
        simulated = os.environ.get("TRITON_INTERPRET") == "1" or launch.dry_run.value is not None
        if device.type == "cpu" and simulated:
            return None
        return f"it runs on CUDA, or on the CPU under TRITON_INTERPRET=1, not on {device.type}"

    def sole_reader_type(self, weight: Tensor) -> torch.dtype:
        # cuDNN's gradient has the features' type already, so a wider buffer would add only bytes.
        return torch.float32 if _fused_backward(weight) else self.dtype

    def statistics(self, x: Tensor, out: Statistics) -> None:
        self._measure(x, None, out)

    def finish(self, grad: Pending) -> None:
        self._finish(grad, grad.sums)

    def conv(
        self, x: Tensor, norm: Norm, conv: Filter, out: Tensor, statistics: Statistics | None
    ) -> None:
        weight = conv.weight
        if math.prod(weight.shape[2:]) == 1:
            self._pointwise(x, norm, weight, out, statistics)
            return
        source, activation = _readable(x), matrix(self.empty(x.shape[1], self.dtype))
        plan = self._plan(source, activation)
        self._run("norm_relu", plan, *source, *_norm(norm), *activation)
        weight = self._filters(weight)
        result = torch.convolution(activation[0], weight, None, *conv.arguments)
        if statistics is None:
            out.copy_(result)
        else:
            self._measure(result, out, statistics)

    def conv_backward(
        self, norm: Norm, conv: Filter, grad: Pending, into: Pending, add: bool, weight_grad: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        # Narrow sums are only ever overwritten, and only by the kernel that writes their scale.
        weight = conv.weight
        assert into.scale is None or not (add or _fused_backward(weight))
        total = torch.empty_like(weight, dtype=torch.float32) if weight_grad else None
        if _fused_backward(weight):
            return *self._pointwise_backward(norm, weight, grad, into, add, total), total

        outgoing, weight = self.empty(weight.shape[0], self.dtype), self._filters(weight)
        self._finish(grad, outgoing)

        def through_conv(x: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
            backward = torch.ops.aten.convolution_backward
            return backward(outgoing, x, weight, None, *conv.arguments, wanted)

        # The input's gradient depends on the input's size alone. So it can come first, and one
        # kernel can both take it back through the norm and put the activation in its place.
        scratch = matrix(channels_last(through_conv(into.values, [True, False, False])[0]))
        x, sums = _readable(into.values), matrix(into.sums)
        plan = self._plan(scratch, x, sums)
        grads, closing, updated = self._closing(plan, norm, into, add)
        arguments = (*scratch, *x, *_norm(norm), *sums, self._scale(into), int(add), *closing)
        self._run("norm_relu_backward", plan, *arguments, updated=(scratch[0], *updated))
        if total is not None:
            total.copy_(through_conv(scratch[0], [False, True, False])[1])
        return *grads, total

    def pool(self, x: Tensor, norm: Norm, window: Window, out: Tensor) -> None:
        self._pool(_readable(x), norm, window, matrix(out), self._unused(torch.int32))

    def pool_backward(
        self, norm: Norm, window: Window, grad: Tensor, into: Pending
    ) -> tuple[Tensor, Tensor]:
        x, sums, taps = _readable(into.values), matrix(into.sums), self._unused(torch.int32)
        if window.maximum:
            size = (self.batch, *grad.shape[2:], grad.shape[1])
            taps = matrix(grad.new_empty(size, dtype=torch.int32).movedim(-1, 1))
            self._pool(x, norm, window, self._unused(self.dtype), taps)
        pooled = _readable(grad)
        plan = self._plan(x, sums, pooled, taps)
        grads, closing, updated = self._closing(plan, norm, into, add=False)
        arguments = (*pooled, *taps, *self._geometry(window), *x, *_norm(norm), *sums, *closing)
        self._run("pool_backward", plan, *arguments, updated=updated)
        return grads

    def _measure(self, x: Tensor, copy: Tensor | None, out: Statistics) -> None:
        source, target = _readable(x), self._unused(self.dtype) if copy is None else matrix(copy)
        plan = self._plan(source, target)
        scratch = self._reduction(plan, fields=3)
        arguments = (*source, *target, int(copy is not None), *out, *scratch)
        self._run("measure", plan, *arguments, updated=scratch)

    def _finish(self, grad: Pending, out: Tensor) -> None:
        sums, x, target = matrix(grad.sums), _readable(grad.values), matrix(out)
        plan = self._plan(sums, x, target)
        self._run("finish", plan, *sums, *x, grad.mean, grad.p, grad.q, self._scale(grad), *target)

    def _pointwise(
        self, x: Tensor, norm: Norm, weight: Tensor, out: Tensor, statistics: Statistics | None
    ) -> None:
        source, filters, target = _readable(x), _weight_matrix(weight), matrix(out)
        aligned = alignment(source, filters, target) > 1
        tiling = tuning.pointwise(out.shape[1], self.dtype, aligned)
        plan = self._plan(target, source, filters, tiling=tiling)
        if statistics is None:
            nothing, no_tickets = self._unused(torch.float32)[0], self._unused(torch.int32)[0]
            measuring, scratch = (0, nothing, nothing), (nothing, no_tickets)
        else:
            measuring, scratch = (1, *statistics), self._reduction(plan, fields=3)
        arguments = (*source, *_norm(norm), *filters, x.shape[1], *target, *measuring, *scratch)
        self._run("pointwise", plan, *arguments, updated=scratch)

    def _pointwise_backward(
        self,
        norm: Norm,
        weight: Tensor,
        grad: Pending,
        into: Pending,
        add: bool,
        total: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        x, sums, filters = _readable(into.values), matrix(into.sums), _weight_matrix(weight)
        out_sums, out, outputs = matrix(grad.sums), _readable(grad.values), weight.shape[0]
        matrices = (x, sums, filters, out_sums, out)
        tiling = tuning.pointwise_backward(outputs, self.dtype, alignment(*matrices) > 1)
        plan = self._plan(*matrices, tiling=tiling)
        parts = grad.p.new_empty(plan.grid[1], *weight.shape)
        grads, closing, updated = self._closing(plan, norm, into, add)
        vectors = grad.mean, grad.p, grad.q, self._scale(grad)
        outgoing = (*out_sums, *out, *vectors, *filters, outputs, parts)
        arguments = (*outgoing, *x, *_norm(norm), *sums, int(add), *closing)
        self._run("pointwise_backward", plan, *arguments, updated=updated)
        if total is not None:
            torch.sum(parts, 0, out=total)
        return grads

    def _pool(self, x: Matrix, norm: Norm, window: Window, out: Matrix, taps: Matrix) -> None:
        locates = taps[0].numel() > 0
        plan = self._plan(taps if locates else out, x)
        arguments = (*x, *_norm(norm), *out, *taps, int(locates), *self._geometry(window))
        self._run("pool", plan, *arguments)

    def _geometry(self, window: Window) -> list[int]:
        """A window as the kernels take it, on three axes."""
        absent = 3 - len(self.shape)
        numbers = [int(window.maximum)]
        for axes in (self.shape, window.pooled(self.shape), window.size, window.stride):
            numbers += [1] * absent + list(axes)
        return numbers + [0] * absent + list(window.padding)

    def _filters(self, weight: Tensor) -> Tensor:
        """The weight as cuDNN wants it, in at most one copy."""
        moved = weight.movedim(1, -1).to(self.dtype, memory_format=torch.contiguous_format)
        return moved.contiguous().movedim(-1, 1)

    def _unused(self, dtype: torch.dtype) -> Matrix:
        """For an argument that a launch does not touch. None would compile another kernel."""
        if dtype not in self._nothing:
            self._nothing[dtype] = torch.empty(0, 0, dtype=dtype, device=self.device)
        return self._nothing[dtype], 0

    def _scale(self, grad: Pending) -> Tensor:
        assert (grad.scale is None) == (grad.sums.dtype == torch.float32)
        return self._unused(torch.float32)[0] if grad.scale is None else grad.scale

    def _closing(
        self, plan: _Plan, norm: Norm, into: Pending, add: bool
    ) -> tuple[tuple[Tensor, Tensor], tuple[object, ...], tuple[Tensor, ...]]:
        """A norm's gradients to be, the arguments that fill them in, and what is updated."""
        grads = into.p.new_empty(plan.width), into.p.new_empty(plan.width)
        scratch = self._reduction(plan, fields=2)
        updated = (*scratch, into.p, into.q, *([into.sums] if add else []))
        return grads, (int(norm.batch), into.p, into.q, *grads, *scratch), updated

    def _reduction(self, plan: _Plan, fields: int) -> tuple[Tensor, Tensor]:
        """The shares and tickets of reductions.py. Every launch leaves the tickets at zero."""
        across, programs = plan.grid
        if self._tickets is None or len(self._tickets) < across:
            self._tickets = torch.zeros(max(2 * across, 64), dtype=torch.int32, device=self.device)
        shares = torch.empty(fields, programs, plan.width, dtype=torch.float32, device=self.device)
        return shares, self._tickets

    def _plan(self, divided: Matrix, *others: Matrix, tiling: Tiling = ELEMENTWISE) -> _Plan:
        width = divided[0].shape[1]
        positions = divided[0].numel() // width
        grid = launch.grid(self.device, positions, width, tiling)
        return _Plan(positions, width, grid, tiling, alignment(divided, *others))

    def _run(
        self, kernel: str, plan: _Plan, *arguments: object, updated: tuple[Tensor, ...] = ()
    ) -> None:
        rows, columns, depth, warps, stages, _ = plan.tiling
        constants: dict[str, object] = {"ROWS": rows, "COLUMNS": columns, "ALIGN": plan.align}
        constants |= {"num_warps": warps, "num_stages": stages}
        if depth:
            constants |= {"DEPTH": depth, "PRECISION": _precision(self.dtype)}
        arguments = (*arguments, plan.positions, plan.width)
        launch.run(Launch(kernel, plan.grid, arguments, constants, updated))


def _fused_backward(weight: Tensor) -> bool:
    return math.prod(weight.shape[2:]) == 1 and weight.shape[0] <= tuning.MOST_OUTPUTS


def _precision(dtype: torch.dtype) -> str:
    # The older `allow_tf32` sets this too, but raises when read if the two styles were mixed.
    setting = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return "tf32" if dtype == torch.float32 and setting == "tf32" else "ieee"


def _readable(x: Tensor) -> Matrix:
    """A hook on saved tensors, such as `save_on_cpu`, may hand a buffer back in another layout."""
    stride = launch.row_stride(x)
    return matrix(channels_last(x)) if stride is None else (x, stride)


def _weight_matrix(weight: Tensor) -> Matrix:
    if weight.dtype != torch.float32 or not weight.is_contiguous():
        weight = weight.float().contiguous()
    return weight, weight.shape[1]


def _norm(norm: Norm) -> tuple[object, ...]:
    weight = torch.ones_like(norm.var) if norm.weight is None else norm.weight
    bias = torch.zeros_like(norm.var) if norm.bias is None else norm.bias
    return norm.mean, norm.var, weight, bias, float(norm.eps), *as_numbers(norm.activation)
