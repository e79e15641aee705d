"""The fused block's one binding to autograd, for eager and compiled use alike."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from ..exact.context import FunctionContext, needs_plain_backward
from ..exact.rebuild import plain_backward, plain_norm
from ..kernels import accelerator
from ..kernels.interface import Filter
from ..kernels.selection import triton_is_default
from ..kernels.torch_backend import apply_window
from .operator import run_backward, run_forward, start_pass
from .spec import BlockSpec, StepTensors, group_tensors


def fused_block(spec: BlockSpec, x: Tensor, steps: Sequence[StepTensors]) -> Sequence[Tensor]:
    """The block's output, and the means and variances of its channels as `lay_out` places them."""
    if triton_is_default(x.device, x.dtype, {step.activation.kind for step in spec.steps}):
        # A pass that has exchanged anything could not start again, were Triton to fail.
        alone = spec.peers is None
        spec = spec._replace(backend="triton" if alone else "torch", falls_back=alone)
    if spec.backend == "torch" and accelerator.runs_on(x):
        spec = spec._replace(accelerator=True)
    tensors = [tensor for step in steps for tensor in step]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *tensors)):
        return _Block.apply(spec, x.detach(), _Anchor.apply(x), *tensors)
    return run_forward(spec, x, tensors, save=False)


class _Anchor(torch.autograd.Function):
    """Zeros that take no memory and hold a tensor's place in the graph.

    A double backward needs the block's input. Its values are already among the saved features,
    so saving its anchor is enough.
    """

    @staticmethod
    def forward(ctx: FunctionContext, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand(x.shape)

    @staticmethod
    def backward(ctx: FunctionContext, grad: Tensor) -> Tensor:
        return grad


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionContext, spec: BlockSpec, x: Tensor, anchor: Tensor, *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, *saved = run_forward(spec, x, tensors, save=True)
        ctx.spec, ctx.count = spec, len(tensors)
        ctx.save_for_backward(anchor, *tensors, *saved, *([] if spec.stem is None else [x]))
        ctx.mark_non_differentiable(saved[0])
        return out, saved[0]

    @staticmethod
    def backward(ctx: FunctionContext, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        anchor, *kept = ctx.saved_tensors
        tensors, saved, needed = kept[: ctx.count], kept[ctx.count :], ctx.needs_input_grad[2:]
        peers = ctx.spec.peers
        if peers is not None and (torch.is_grad_enabled() or not _torch.has_storage(grad)):
            raise RuntimeError("SyncBatchNorm's backward pass cannot be differentiated or batched")
        if peers is not None or not needs_plain_backward(grad):
            size, wanted = list(anchor.shape), list(needed[1:])
            grads = run_backward(ctx.spec, size, grad, tensors, saved, wanted)
            if peers is not None and peers.idle:
                grads = map(torch.zeros_like, grads)
            incoming = next(grads)
            rest = [next(grads) if need else None for need in wanted]
            return None, None, incoming if needed[0] else None, *rest
        with torch.no_grad():
            block = start_pass(ctx.spec, anchor.shape, anchor, group_tensors(tensors))
            plain = functools.partial(_plain_block, ctx.spec, block.read_input(saved))
        return None, None, *plain_backward(plain, [anchor, *tensors], needed, grad)


def _plain_block(
    spec: BlockSpec, values: Tensor, anchor: Tensor, *tensors: Tensor | None
) -> Tensor:
    features = [values + anchor]
    x = features[0]
    for index, (step, own) in enumerate(zip(spec.steps, group_tensors(tensors))):
        if spec.stem is not None:
            x = _convolve(x, own, spec.stem.arguments)
        x = plain_norm(x, own.norm_weight, own.norm_bias, own.mean, own.var, step.eps)
        x = step.activation(x)
        if not step.weight_size:
            assert spec.window is not None
            return apply_window(x, spec.window)
        assert own.conv_weight is not None
        x = _convolve(x, own, Filter(own.conv_weight, step.dilation).arguments)
        if own.keep is not None:
            x = x * own.keep * step.keep_scale
        if not spec.bottleneck or index % 2 == 1:
            features.append(x)
            x = torch.cat(features, 1)
    return x


def _convolve(x: Tensor, own: StepTensors, arguments: tuple) -> Tensor:
    assert own.conv_weight is not None
    bias = None if own.conv_bias is None else own.conv_bias.to(x.dtype)
    return torch.convolution(x, own.conv_weight.to(x.dtype), bias, *arguments)
