"""Which gradients the current backward pass will use."""

import torch

from .. import _torch
from .context import FunctionContext

_FIRST = 8  # a pass that uses the gradients of this many leading inputs is assumed to use all


def wanted_gradients(ctx: FunctionContext) -> list[bool]:
    """`ctx.needs_input_grad`, without gradients that this pass would discard.

    `autograd.grad(loss, x)` and `backward(inputs=...)` ask for only some. torch's own operators
    skip the rest, but a Function is told only which of its inputs require gradients.
    """
    needed = list(ctx.needs_input_grad)
    if torch.compiler.is_compiling():
        return needed
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    if all(map(_is_used, nodes[:_FIRST])) and len(nodes) > _FIRST:
        return needed
    used = map(_is_used, nodes)
    return [need and next(used) for need in needed]


def _is_used(node: object) -> bool:
    try:
        return _torch.will_execute(node)
    except RuntimeError:  # slow, and raised for each leaf that `autograd.grad` asks for
        return True
