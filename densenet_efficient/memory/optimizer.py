"""Measures an optimizer's memory on a copy of it that has separate parameters."""

import copy
from collections import defaultdict

import torch
from torch.optim import LBFGS, Optimizer

from .._trees import tensors_in
from ..errors import InputError, is_out_of_memory
from .measure import measure_memory


def optimizer_bytes(optimizer: Optimizer, device: torch.device) -> tuple[int, int]:
    """Return the bytes of the optimizer's state, and the extra bytes that one update needs."""
    optimizer = _unwrapped(optimizer)
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    if isinstance(optimizer, LBFGS):
        # LBFGS's history takes many steps to fill, so compute its size. Its other vectors stay
        # allocated during each forward, so they count as state.
        vectors = 2 * optimizer.param_groups[0]["history_size"] + 10
        return vectors * sum(x.nbytes for x in parameters), 0
    memo: dict[int, object] = {}
    for x in parameters:
        zeros = memo[id(x)] = torch.zeros_like(x, requires_grad=x.requires_grad)
        zeros.grad = zeros.detach() if x.requires_grad else None
    try:
        copies = _copies(optimizer, memo)
        # Lookahead makes its slow weights at the end of its first cycle.
        for _ in range(optimizer.defaults.get("lookahead_k", 1)):
            copies[0].step(lambda: 0.0)
        update = measure_memory(lambda: copies[0].step(lambda: 0.0), device)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _refusal(optimizer, f"a step on a copy of it raised {error!r}") from error
    state = {id(x): x.nbytes for x in tensors_in([own.state for own in copies])}
    return sum(state.values()), update


def _inner(optimizer: Optimizer) -> list[Optimizer]:
    return [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside a wrapper, such as accelerate's or Lightning's.

    These wrappers have no `param_groups` of their own, and their `step` has side effects.
    """
    if not isinstance(optimizer, Optimizer):
        raise _refusal(optimizer, "it is not a torch.optim.Optimizer")
    if "param_groups" in vars(optimizer):
        return optimizer
    if len(inner := _inner(optimizer)) != 1:
        raise _refusal(optimizer, f"it wraps {len(inner)} optimizers; pass the one that steps")
    return _unwrapped(inner[0])


def _copies(optimizer: Optimizer, memo: dict[int, object]) -> list[Optimizer]:
    """Return deep copies, without state or hooks, of the optimizer and of those that it wraps.

    `copy.deepcopy` alone would drop a subclass's attributes.
    """
    new = memo[id(optimizer)] = object.__new__(type(optimizer))
    inside = [x for inner in _inner(optimizer) for x in _copies(_unwrapped(inner), memo)]
    memo.update({id(inner): memo[id(_unwrapped(inner))] for inner in _inner(optimizer)})
    memo.setdefault(id(optimizer.state), defaultdict(dict))
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks"):
            vars(new)[name] = type(value)()
        elif not callable(getattr(type(optimizer), name, None)):  # a scheduler replaces `step`
            vars(new)[name] = copy.deepcopy(value, memo)
    return [new, *inside]


def _refusal(optimizer: object, why: str) -> InputError:
    return InputError(
        f"largest_batch cannot measure the optimizer {type(optimizer).__name__}: {why}. "
        "Leave out optimizer=, and subtract its state from the budget"
    )
