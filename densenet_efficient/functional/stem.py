"""The stem: a convolution, norm, activation and max pool that save only their input.

The convolution's output is the network's largest tensor, and it is cheap to recompute. The stem
treats each output channel independently, so both passes process a few channels at a time and never
allocate the whole tensor.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import _torch
from ..guards.layout import empty_in_format
from ..kernels.interface import Norm, Statistics, Stem, sum_dtype
from ..kernels.native.stem import WIDTH, NativeStem
from .accelerator import AcceleratorPass
from .passes import BlockPass
from .spec import BlockSpec, StepTensors


class StemPass(BlockPass):
    def __init__(
        self, spec: BlockSpec, size: Sequence[int], like: Tensor, tensors: Sequence[StepTensors]
    ) -> None:
        assert spec.stem is not None
        self.stem, self.size = spec.stem, torch.Size(size)
        super().__init__(spec, self.stem.output(size), like, tensors)

    def forward(self, x: Tensor, save: bool) -> list[Tensor]:
        (out, moments), kernels = self.placeholders(save), self._kernels(x)
        for part, weight, bias, norm in self._parts(moments):
            out[:, part] = kernels.forward(weight, bias, norm)
        return [out, moments]

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> Tensor:
        (moments,), x = self._as_saved(saved[:1]), self.read_input(saved)
        (wanted,), kernels = self.wanted, self._kernels(x)
        filters = torch.empty_like(self._filter(0).weight, dtype=self.sum_dtype)
        scales, shifts, biases = (torch.empty_like(moments[0]) for _ in range(3))
        size = self.size if self.stem.input_grad else (0, *self.size[1:])
        incoming = empty_in_format(size, self.spec.channels_last, self.sum_dtype, x.device).zero_()
        for part, weight, bias, norm in self._parts(moments):
            inner, scales[part], shifts[part] = kernels.backward(weight, bias, norm, grad[:, part])
            if wanted.conv_weight is not None:
                filters[part] = kernels.filter_grad(weight, inner)
            if wanted.conv_bias is not None:
                biases[part] = inner.sum([0, *range(2, x.dim())], dtype=self.sum_dtype)
            if self.stem.input_grad:
                incoming += _conv_backward(self.stem, inner, x, weight, 0)
            del inner
        self.grads[0] = StepTensors(scales, shifts, conv_weight=filters, conv_bias=biases)
        return incoming.to(self.dtype)

    def placeholders(self, save: bool) -> list[Tensor]:
        return super().placeholders(save=False)

    def read_input(self, saved: Sequence[Tensor]) -> Tensor:
        return self._checked(saved[1], self.size, self.dtype)

    def _kernels(self, x: Tensor) -> "NativeStem | _TorchStem":
        assert self.spec.window is not None
        if self.spec.backend == "native":
            return NativeStem(x, self.stem, self.spec.window)
        return _TorchStem(x, self.stem, self.spec._replace(stem=None))

    def _parts(self, moments: Tensor) -> Iterator[tuple[slice, Tensor, Tensor | None, Norm]]:
        """For each group of channels, yield its slice, conv weight, conv bias and norm."""
        self.statistics = Statistics(*moments)
        weight, bias, norm = self._filter(0).weight, self.tensors[0].conv_bias, self._norm(0)
        for start in range(0, self.channels, WIDTH):
            part = slice(start, start + WIDTH)
            own_bias = bias if bias is None else bias[part]
            yield part, weight[part].to(self.dtype), own_bias, norm.channels(part)


class _TorchStem:
    """The interface of `NativeStem`, using torch's convolution and a pooling-only block, `rest`."""

    def __init__(self, x: Tensor, stem: Stem, rest: BlockSpec) -> None:
        self.x, self.stem, self.rest = x, stem, rest

    def forward(self, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
        values, rest = self._convolve(weight, bias, norm)
        out, moments = rest.forward(values, save=False)
        if norm.batch:
            _torch.copy_all((norm.mean, norm.var), moments.unbind())
        return out

    def backward(
        self, weight: Tensor, bias: Tensor | None, norm: Norm, grad: Tensor
    ) -> tuple[Tensor, ...]:
        values, rest = self._convolve(weight, bias, norm)
        values = rest._import(rest.backend, values)
        grad = rest.backward(grad, [torch.stack((norm.mean, norm.var)), values])
        return grad, *(x for x in rest.grads[0] if x is not None)

    def filter_grad(self, weight: Tensor, grad: Tensor) -> Tensor:
        return _conv_backward(self.stem, grad, self.x, weight, 1)

    def _convolve(
        self, weight: Tensor, bias: Tensor | None, norm: Norm
    ) -> tuple[Tensor, BlockPass]:
        """Return a group of channels' convolution, and the pass that normalises and pools it."""
        bias = bias if bias is None else bias.to(weight.dtype)
        values = torch.convolution(self.x, weight, bias, *self.stem.arguments)
        own = StepTensors(norm.weight, norm.bias, *(() if norm.batch else (norm.mean, norm.var)))
        kind = AcceleratorPass if self.rest.accelerator else BlockPass
        return values, kind(self.rest, values.shape, values, [own])


def _conv_backward(stem: Stem, grad: Tensor, x: Tensor, weight: Tensor, which: int) -> Tensor:
    """The gradient of the convolution's input (0) or weight (1)."""
    # oneDNN's half-precision gradients are wrong on some thin volumes.
    dtype = sum_dtype(x.dtype) if x.is_cpu else x.dtype
    operands, mask = (t.to(dtype) for t in (grad, x, weight)), [which == 0, which == 1, False]
    return torch.ops.aten.convolution_backward(*operands, None, *stem.arguments, mask)[which]
