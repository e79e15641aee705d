"""The fused block as a pair of torch operators, which torch.compile calls as they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Window, wide
from .block import BlockPass
from .block_spec import BlockSpec, StepSpec
from .context import no_autocast
from .layout import empty_in_format

# An operator takes only tensors, numbers, strings and flat lists, so the spec travels in pieces.
_SPEC = (
    "bool[] present, float[] eps, bool[] batch, float[] keep, int[] window, bool[] flags, str on"
)


def compiled_block(
    spec: BlockSpec, x: Tensor, tensors: Sequence[Tensor | None], save: bool
) -> tuple[Tensor, Tensor]:
    window = spec.window
    out = _forward(
        x,
        [tensor for tensor in tensors if tensor is not None],
        save,
        [tensor is not None for tensor in tensors],
        [step.eps for step in spec.steps],
        [step.batch for step in spec.steps],
        [step.keep_scale for step in spec.steps],
        []
        if window is None
        else [int(window.maximum), *window.size, *window.stride, *window.padding],
        [spec.bottleneck, spec.recompute_bottleneck, spec.channels_last],
        spec.backend,
    )
    return out[0], out[1].detach()


def _unpack(size: Sequence[int], like: Tensor, given: Sequence[Tensor], pieces: Any) -> BlockPass:
    present, eps, batch, keep, numbers, (bottleneck, recompute, channels_last), backend = pieces
    window, axes = None, len(size) - 2
    if numbers:
        parts = (tuple(numbers[start : start + axes]) for start in range(1, len(numbers), axes))
        window = Window(bool(numbers[0]), *parts)
    steps = tuple(map(StepSpec, eps, batch, keep))
    spec = BlockSpec(steps, bottleneck, window, recompute, backend, channels_last)
    return BlockPass(spec, size, like, _spread(given, present))


def _spread(values: Sequence[Any], where: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if here else None for here in where]


@torch.library.custom_op(
    "densenet_efficient::block",
    mutates_args=(),
    schema=f"(Tensor x, Tensor[] tensors, bool save, {_SPEC}) -> Tensor[]",
)
def _forward(x: Tensor, tensors: list[Tensor], save: bool, *pieces: Any) -> list[Tensor]:
    with no_autocast(x):
        return _unpack(x.shape, x, tensors, pieces).forward(x, save)


@_forward.register_fake
def _(x: Tensor, tensors: list[Tensor], save: bool, *pieces: Any) -> list[Tensor]:
    return _unpack(x.shape, x, tensors, pieces).placeholders(save)


@torch.library.custom_op(
    "densenet_efficient::block_backward",
    mutates_args=(),
    schema=(
        "(Tensor grad, SymInt[] size, Tensor[] tensors, Tensor[] saved, bool[] needed, "
        f"{_SPEC}) -> Tensor[]"
    ),
)
def _backward(
    grad: Tensor,
    size: list[int],
    tensors: list[Tensor],
    saved: list[Tensor],
    needed: list[bool],
    *pieces: Any,
) -> list[Tensor]:
    wanted = [bool(need) for need in _spread(needed, pieces[0])]
    with no_autocast(grad):
        first, *rest = _unpack(size, grad, tensors, pieces).backward(grad, saved, wanted)
    assert first is not None
    # The compiler relies on the strides promised below.
    pairs = zip(_blank_grads(tensors, needed), (g for g in rest if g is not None))
    return [first, *(g if g.stride() == blank.stride() else blank.copy_(g) for blank, g in pairs)]


def _blank_grads(tensors: list[Tensor], needed: list[bool]) -> Any:
    return (torch.empty_like(t, dtype=wide(t.dtype)) for t, need in zip(tensors, needed) if need)


@_backward.register_fake
def _(
    grad: Tensor,
    size: list[int],
    tensors: list[Tensor],
    saved: list[Tensor],
    needed: list[bool],
    *pieces: Any,
) -> list[Tensor]:
    channels_last = _unpack(size, grad, tensors, pieces).spec.channels_last
    first = empty_in_format(size, channels_last, grad.dtype, grad.device)
    return [first, *_blank_grads(tensors, needed)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, tensors, _, *ctx.pieces = inputs
    ctx.size, ctx.needed = x.shape, [tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    saved, count = list(ctx.saved_tensors), len(ctx.needed)
    arguments = grads[0], ctx.size, saved[:count], saved[count:], ctx.needed
    first, *rest = _backward(*arguments, *ctx.pieces)
    # An empty list counts as a list of tensors, and wants an empty list of gradients.
    unused: Any = ([] if piece == [] else None for piece in ctx.pieces)
    return first, _spread(rest, ctx.needed), None, *unused


_forward.register_autograd(_differentiate, setup_context=_remember)
