"""The primitives as Triton kernels, with cuDNN for the 3x3 convolutions."""

import functools
import importlib.util
import itertools
import math
import os

import torch
from torch import Tensor

from ..activations import KERNEL_KINDS, as_numbers
from ..interface import Filter, Norm, Pending, Statistics, Window, three_axes
from ..torch_backend import TorchBackend, channels_last
from . import launch, tuning
from .launch import Launch, Matrix, alignment, matrix
from .tuning import ELEMENTWISE, Tiling

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_INSTALLED = importlib.util.find_spec("triton") is not None


class TritonBackend(TorchBackend):
    """The Triton backend. Its buffers are channels-last: matrices of positions by channels."""

    activations = KERNEL_KINDS
    layers = None
    _tickets: Tensor | None = None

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
        # cuDNN's gradient has the features' dtype already, so a wider buffer gains no precision.
        return torch.float32 if _fused_backward(weight) else self.dtype

    def statistics(self, x: Tensor, out: Statistics) -> None:
        self._measure(x, None, out)

    def finish(self, grad: Pending) -> None:
        self._finish(grad, grad.sums)

    def conv(
        self, x: Tensor, norm: Norm, conv: Filter, out: Tensor, statistics: Statistics | None
    ) -> None:
        if math.prod(conv.weight.shape[2:]) == 1:
            self._pointwise(x, norm, conv.weight, out, statistics)
            return
        activation = self.empty(x.shape[1], self.dtype)
        self._launch("norm_relu", x, matrix(x), _norm(norm), matrix(activation))
        result = torch.convolution(activation, self._filters(conv.weight), None, *conv.arguments)
        if statistics is None:
            out.copy_(result)
        else:
            self._measure(channels_last(result), out, statistics)

    def conv_backward(
        self, norm: Norm, conv: Filter, grad: Pending, into: Pending, add: bool, weight_grad: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        # 16-bit sums are never accumulated, and only the kernel that writes their scale writes
        # them.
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

        # The input's gradient depends only on the input's shape, so it is computed first. One
        # kernel then runs the norm's backward and overwrites that gradient with the activation.
        scratch = channels_last(through_conv(into.values, [True, False, False])[0])
        arguments = matrix(scratch), self._scale(into), int(add)
        updated = (scratch, into.sums) if add else (scratch,)
        grads = self._launch_backward("norm_relu_backward", arguments, norm, into, updated)
        if total is not None:
            total.copy_(through_conv(scratch, [False, True, False])[1])
        return *grads, total

    def pool(self, x: Tensor, norm: Norm, window: Window, out: Tensor) -> None:
        outputs = matrix(out), self._unused[torch.int32], 0
        self._launch("pool", out, matrix(x), _norm(norm), *outputs, self._geometry(window))

    def pool_backward(
        self, norm: Norm, window: Window, grad: Tensor, into: Pending
    ) -> tuple[Tensor, Tensor]:
        taps, geometry = self._unused[torch.int32], self._geometry(window)
        if window.maximum:
            size = grad.movedim(1, -1).shape
            taps = matrix(grad.new_empty(size, dtype=torch.int32).movedim(-1, 1))
            outputs = self._unused[self.dtype], taps, 1
            self._launch("pool", grad, matrix(into.values), _norm(norm), *outputs, geometry)
        return self._launch_backward("pool_backward", (matrix(grad), taps, geometry), norm, into)

    def _measure(self, x: Tensor, copy: Tensor | None, out: Statistics) -> None:
        target = self._unused[self.dtype] if copy is None else matrix(copy)
        self._launch("measure", x, matrix(x), target, int(copy is not None), out, sums=3)

    def _finish(self, grad: Pending, out: Tensor) -> None:
        self._launch("finish", out, *self._pending(grad), matrix(out))

    def _pointwise(
        self, x: Tensor, norm: Norm, weight: Tensor, out: Tensor, statistics: Statistics | None
    ) -> None:
        source, filters, target = matrix(x), _weight_matrix(weight), matrix(out)
        tiling = tuning.pointwise(out.shape[1], self.dtype, alignment(source, filters, target) > 1)
        arguments = source, _norm(norm), filters, x.shape[1], target
        if statistics is None:
            nothing = *[self._unused[torch.float32].tensor] * 3, self._unused[torch.int32].tensor
            self._launch("pointwise", out, *arguments, 0, nothing, tiling=tiling)
        else:
            self._launch("pointwise", out, *arguments, 1, statistics, tiling=tiling, sums=3)

    def _pointwise_backward(
        self,
        norm: Norm,
        weight: Tensor,
        grad: Pending,
        into: Pending,
        add: bool,
        total: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        outgoing = *self._pending(grad), _weight_matrix(weight), weight.shape[0]
        aligned = alignment(*outgoing, matrix(into.values), matrix(into.sums)) > 1
        tiling = tuning.pointwise_backward(weight.shape[0], self.dtype, aligned)
        parts = grad.p.new_empty(launch.grid(into.values, tiling)[1], *weight.shape)
        arguments, updated = (*outgoing, parts, int(add)), (into.sums,) if add else ()
        grads = self._launch_backward("pointwise_backward", arguments, norm, into, updated, tiling)
        if total is not None:
            torch.sum(parts, 0, out=total)
        return grads

    def _geometry(self, window: Window) -> tuple[int, ...]:
        axes = map(three_axes, (self.shape, window.pooled(self.shape), window.size, window.stride))
        return int(window.maximum), *itertools.chain(*axes), *three_axes(window.padding, 0)

    def _filters(self, weight: Tensor) -> Tensor:
        """Convert the weight to the dtype and memory format for cuDNN, in at most one copy."""
        moved = weight.movedim(1, -1).to(self.dtype, memory_format=torch.contiguous_format)
        return moved.contiguous().movedim(-1, 1)

    @functools.cached_property
    def _unused(self) -> dict[torch.dtype, Matrix]:
        """Placeholders for unused arguments. Passing None would compile another variant."""
        types = self.dtype, torch.float32, torch.int32
        return {t: Matrix(torch.empty(0, 0, dtype=t, device=self.device), 0) for t in types}

    def _scale(self, grad: Pending) -> Tensor:
        assert (grad.scale is None) == (grad.sums.dtype == torch.float32)
        return self._unused[torch.float32].tensor if grad.scale is None else grad.scale

    def _pending(self, grad: Pending) -> tuple[object, ...]:
        return matrix(grad.sums), matrix(grad.values), grad.mean, grad.p, grad.q, self._scale(grad)

    def _launch_backward(
        self,
        kernel: str,
        first: tuple[object, ...],
        norm: Norm,
        into: Pending,
        updated: tuple[Tensor, ...] = (),
        tiling: Tiling = ELEMENTWISE,
    ) -> tuple[Tensor, Tensor]:
        """Launch a kernel that includes `norm`'s backward. Returns its parameters' gradients."""
        x, grads = into.values, (torch.empty_like(into.p), torch.empty_like(into.p))
        arguments = *first, matrix(x), _norm(norm), matrix(into.sums), int(norm.batch)
        arguments, updated = (*arguments, into.p, into.q, grads), (*updated, into.p, into.q)
        self._launch(kernel, x, *arguments, tiling=tiling, sums=2, updated=updated)
        return grads

    def _launch(
        self,
        kernel: str,
        divided: Tensor,
        *arguments: object,
        tiling: Tiling = ELEMENTWISE,
        sums: int = 0,
        updated: tuple[Tensor, ...] = (),
    ) -> None:
        """Launch a kernel whose programs split the tiles of `divided` among them.

        Tuples in `arguments` are flattened. A kernel that computes `sums` reductions per channel
        also receives the `shares` and `tickets` that reductions.py describes.
        """
        width, grid = divided.shape[1], launch.grid(divided, tiling)
        flat = [x for group in arguments for x in (group if isinstance(group, tuple) else [group])]
        if sums:
            if self._tickets is None or len(self._tickets) < grid[0]:
                # Every launch resets the tickets to zero.
                self._tickets = divided.new_zeros(max(2 * grid[0], 64), dtype=torch.int32)
            scratch = divided.new_empty(sums, grid[1], width, dtype=torch.float32), self._tickets
            flat, updated = [*flat, *scratch], updated + scratch
        rows, columns, depth, warps, stages, _ = tiling
        constants: dict[str, object] = {"ROWS": rows, "COLUMNS": columns}
        constants |= {"ALIGN": alignment(*arguments), "num_warps": warps, "num_stages": stages}
        if depth:
            constants |= {"DEPTH": depth, "PRECISION": _precision(self.dtype)}
        positions = divided.numel() // width
        launch.run(Launch(kernel, grid, (*flat, positions, width), constants, updated))


def _fused_backward(weight: Tensor) -> bool:
    return math.prod(weight.shape[2:]) == 1 and weight.shape[0] <= tuning.MOST_OUTPUTS


def _precision(dtype: torch.dtype) -> str:
    # The older `allow_tf32` sets this too, but raises when read if the two styles were mixed.
    setting = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return "tf32" if dtype == torch.float32 and setting == "tf32" else "ieee"


def _weight_matrix(weight: Tensor) -> Matrix:
    return Matrix(weight.float().contiguous(), weight.shape[1])


def _norm(norm: Norm) -> tuple[object, ...]:
    weight = torch.ones_like(norm.var) if norm.weight is None else norm.weight
    bias = torch.zeros_like(norm.var) if norm.bias is None else norm.bias
    return norm.mean, norm.var, weight, bias, float(norm.eps), *as_numbers(norm.activation)
