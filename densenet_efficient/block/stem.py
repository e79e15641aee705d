"""The stem: a convolution, norm, activation and max pool, of which only the input is kept.

The convolution's output is the network's largest tensor, and cheap to compute again. Its channels
do not meet before the first block, so both passes take a few at a time and it is never whole.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..exact.layout import empty_in_format
from ..kernels.interface import Norm, Statistics
from ..kernels.native.stem import WIDTH, NativeStem
from .accelerator import AcceleratorPass
from .passes import BlockPass
from .spec import BlockSpec, StepTensors


class StemPass(BlockPass):
    """Runs torch's convolution for each part, and then the part as a block with no layers."""

    def __init__(
        self, spec: BlockSpec, size: Sequence[int], like: Tensor, tensors: Sequence[StepTensors]
    ) -> None:
        assert spec.stem is not None
        self.stem, self.size = spec.stem, torch.Size(size)
        super().__init__(spec, self.stem.output(size), like, tensors)

    def forward(self, x: Tensor, save: bool) -> list[Tensor]:
        out, moments = self.placeholders(save)
        self._begin(x, moments)
        for part, own in self._parts():
            out[:, part] = self._forward_part(part, own)
        return [out, moments]

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], wanted: Sequence[StepTensors]
    ) -> tuple[Tensor, list[StepTensors]]:
        moments, x = self._as_saved(saved[:1])[0], self.read_input(saved)
        self._begin(x, moments)
        weight = self.tensors[0].conv_weight
        assert weight is not None
        filters = torch.empty_like(weight, dtype=self.sum_dtype)
        scales, shifts, biases = (torch.empty_like(moments[0]) for _ in range(3))
        size = self.size if self.stem.input_grad else (0, *self.size[1:])
        incoming = empty_in_format(size, self.spec.channels_last, self.sum_dtype, x.device).zero_()
        for part, own in self._parts():
            outgoing, scales[part], shifts[part] = self._backward_part(part, own, grad[:, part])
            if wanted[0].conv_weight is not None:
                filters[part] = self._filter_grad(own, outgoing)
            if wanted[0].conv_bias is not None:
                biases[part] = outgoing.sum([0, *range(2, x.dim())], dtype=self.sum_dtype)
            if self.stem.input_grad:
                incoming += self._conv_backward(own, outgoing, 0)
            del outgoing
        grads = StepTensors(scales, shifts, conv_weight=filters, conv_bias=biases)
        return incoming.to(self.dtype), [grads]

    def placeholders(self, save: bool) -> list[Tensor]:
        return super().placeholders(save=False)

    def read_input(self, saved: Sequence[Tensor]) -> Tensor:
        return self._checked(saved[1], self.size, self.dtype)

    def _weight_size(self, step: int) -> tuple[int, ...]:
        return self.stem.weight_size

    def _begin(self, x: Tensor, moments: Tensor) -> None:
        self.x, self.moments, self.statistics = x, moments, Statistics(*moments)

    def _parts(self) -> Iterator[tuple[slice, StepTensors]]:
        for start in range(0, self.channels, WIDTH):
            part = slice(start, start + WIDTH)
            yield part, StepTensors(*(t if t is None else t[part] for t in self.tensors[0]))

    def _operands(self, own: StepTensors) -> tuple[Tensor, Tensor | None]:
        assert own.conv_weight is not None
        return own.conv_weight.to(self.dtype), own.conv_bias

    def _convolved(self, own: StepTensors) -> tuple[Tensor, BlockPass]:
        """A part's convolution, and the pass that takes it from there."""
        weight, bias = self._operands(own)
        bias = bias if bias is None else bias.to(self.dtype)
        values = torch.convolution(self.x, weight, bias, *self.stem.arguments)
        rest = self.spec._replace(stem=None), values.shape, values
        kind = AcceleratorPass if self.spec.accelerator else BlockPass
        return values, kind(*rest, [own._replace(conv_weight=None, conv_bias=None)])

    def _forward_part(self, part: slice, own: StepTensors) -> Tensor:
        values, rest = self._convolved(own)
        out, self.moments[:, part] = rest.forward(values, save=False)
        return out

    def _backward_part(
        self, part: slice, own: StepTensors, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the convolution's output, and of the norm's weight and bias."""
        values, rest = self._convolved(own)
        values = rest._import(rest.backend, values)
        outgoing, (grads,) = rest.backward(grad, [self.moments[:, part], values], [own])
        assert grads.norm_weight is not None and grads.norm_bias is not None
        return outgoing, grads.norm_weight, grads.norm_bias

    def _filter_grad(self, own: StepTensors, grad: Tensor) -> Tensor:
        return self._conv_backward(own, grad, 1)

    def _conv_backward(self, own: StepTensors, grad: Tensor, which: int) -> Tensor:
        """The gradient of the convolution's input (0) or weight (1)."""
        # oneDNN's half-precision gradients are wrong on some thin volumes.
        dtype = self.sum_dtype if grad.is_cpu else self.dtype
        operands = (t.to(dtype) for t in (grad, self.x, self._operands(own)[0]))
        mask = [which == 0, which == 1, False]
        backward = torch.ops.aten.convolution_backward.default
        return backward(*operands, None, *self.stem.arguments, mask)[which]


class NativeStemPass(StemPass):
    """The same with the C++ kernels, which need no copy of a part but the one that they fill."""

    def _begin(self, x: Tensor, moments: Tensor) -> None:
        super()._begin(x, moments)
        assert self.spec.window is not None
        self.kernels = NativeStem(x, self.stem, self.spec.window)

    def _part_norm(self, part: slice, own: StepTensors) -> Norm:
        norm = self._norm(0)
        return Norm(norm.mean[part], norm.var[part], own.norm_weight, own.norm_bias, *norm[4:])

    def _forward_part(self, part: slice, own: StepTensors) -> Tensor:
        return self.kernels.forward(*self._operands(own), self._part_norm(part, own))

    def _backward_part(
        self, part: slice, own: StepTensors, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.kernels.backward(*self._operands(own), self._part_norm(part, own), grad)

    def _filter_grad(self, own: StepTensors, grad: Tensor) -> Tensor:
        return self.kernels.filter_grad(self._operands(own)[0])
