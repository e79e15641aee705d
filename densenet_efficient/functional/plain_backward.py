"""The exact, slower backward: run the plain network again and let autograd differentiate it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..guards.context import no_autocast


def plain_backward(
    plain: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    grad: Tensor,
) -> list[Tensor | None]:
    """The gradients of `plain(*inputs)`, themselves differentiable under `create_graph=True`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), no_autocast(grad):
        # Aliases stop autograd at this call's inputs. Without them, a parameter that the input also
        # depends on, as when a block is used twice, would have its gradient counted twice.
        # `view_as` would change the stride of an axis of size 1, and with it the memory format.
        aliases = [None if x is None else x[...] for x in inputs]
        wanted = [x for x, need in zip(aliases, needed) if need and x is not None]
        grads = iter(torch.autograd.grad(plain(*aliases), wanted, grad, create_graph=create_graph))
    return [next(grads) if need else None for need in needed]


def plain_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    eps: float,
) -> Tensor:
    """Normalise with `mean` and `var`, or with batch statistics if None. Nothing is updated."""
    return torch.nn.functional.batch_norm(x, mean, var, weight, bias, mean is None, 0.0, eps)
