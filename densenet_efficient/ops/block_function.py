"""The fused block as an autograd Function."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.torch_backend import apply_window, conv_arguments
from .block import BlockPass
from .block_operator import compiled_block
from .block_spec import BlockSpec, group_tensors
from .context import needs_plain_backward, no_autocast
from .rebuild import plain_backward, plain_norm_relu


def fused_block(
    spec: BlockSpec, x: Tensor, tensors: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor]:
    """The block's output, and the means and variances of its channels as `lay_out` places them."""
    save = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *tensors))
    if torch.compiler.is_compiling():
        return compiled_block(spec, x, tensors, save)
    if save:
        return _Block.apply(spec, x.detach(), _Anchor.apply(x), *tensors)
    with no_autocast(x):
        out, moments = BlockPass(spec, x.shape, x, tensors).forward(x, save=False)
    return out, moments


class _Anchor(torch.autograd.Function):
    """Zeros that take no memory and hold a tensor's place in the graph.

    A double backward needs the block's input. Its values are already among the saved features,
    so saving its anchor is enough.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spec: BlockSpec, x: Tensor, anchor: Tensor, *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        with no_autocast(x):
            out, *saved = BlockPass(spec, x.shape, x, tensors).forward(x, save=True)
        ctx.spec, ctx.size, ctx.count = spec, x.shape, len(tensors)
        ctx.save_for_backward(anchor, *tensors, *saved)
        ctx.layouts = [_layout(tensor) for tensor in (*tensors, *saved)]
        ctx.mark_non_differentiable(saved[0])
        return out, saved[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        anchor, *rest = ctx.saved_tensors
        rest = [_as_saved(tensor, layout) for tensor, layout in zip(rest, ctx.layouts)]
        tensors, saved = rest[: ctx.count], rest[ctx.count :]
        needed = ctx.needs_input_grad[2:]
        block = BlockPass(ctx.spec, ctx.size, anchor, tensors)
        if needs_plain_backward(grad):
            with torch.no_grad():
                values = block.read_input(saved[1])
            plain = functools.partial(_plain_block, ctx.spec, values)
            return None, None, *plain_backward(plain, [anchor, *tensors], needed, grad)
        with no_autocast(grad):
            return None, None, *block.backward(grad, saved, needed[1:])


def _layout(x: Tensor | None) -> Any:
    return None if x is None else (x.shape, x.dtype, x.device, x.stride())


def _as_saved(x: Any, layout: Any) -> Any:
    """Kernels read raw memory, and a saved-tensor hook or `.data =` can change what comes back."""
    now = _layout(x)
    if now == layout:
        return x
    size, dtype, device, strides = layout
    if now[:3] != layout[:3]:
        raise RuntimeError(
            f"a dense block saved a {dtype} tensor of size {tuple(size)} on {device} for backward, "
            f"but it is now {x.dtype} of size {tuple(x.shape)} on {x.device}"
        )
    return torch.empty_strided(size, strides, dtype=dtype, device=device).copy_(x)


def _plain_block(
    spec: BlockSpec, values: Tensor, anchor: Tensor, *tensors: Tensor | None
) -> Tensor:
    features = [values + anchor]
    x = features[0]
    for index, (step, own) in enumerate(zip(spec.steps, group_tensors(tensors))):
        x = plain_norm_relu(x, own.norm_weight, own.norm_bias, own.mean, own.var, step.eps)
        if own.conv_weight is None:
            assert spec.window is not None
            return apply_window(x, spec.window)
        weight = own.conv_weight.to(x.dtype)
        x = torch.convolution(x, weight, None, *conv_arguments(weight))
        if own.keep is not None:
            x = x * own.keep * step.keep_scale
        if not spec.bottleneck or index % 2 == 1:
            features.append(x)
            x = torch.cat(features, 1)
    return x
