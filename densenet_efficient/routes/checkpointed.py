"""The checkpoint route: a block saves only its inputs, and its forward runs again in backward.

The recipes route can do the same recomputation, but it adds Python overhead to every operator.
"""

from collections.abc import Callable, Collection, Sequence
from enum import Enum
from numbers import Number
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Literal

import torch
from torch import Tensor, nn

from .. import _torch
from .._trees import map_tensors
from ..guards.context import ORDINARY_TENSORS
from ..guards.modules import METHODS, has_hooks
from ..recompute.recorder import Keep
from ..recompute.replay import replayed
from ..recompute.snapshot import Modules, own_attributes
from ..recompute.sources import storage_of
from .plan import Routed

# How an unfused block implements `recompute_bottleneck`: by recipes, or by this route.
Lean = Keep | Literal["checkpoint"]
_CONSTANTS = (
    *(int, float, str, NoneType, Number, bytes, range, slice, Enum),
    *(FunctionType, BuiltinFunctionType, type, torch.dtype, torch.device),
)


def can_run_again(block: Routed) -> bool:
    """Whether a copy of the block can repeat its forward without side effects.

    A hook must fire only once, and a nested block must not choose another route the second time.
    """
    inner = _torch.modules_within([block])[1:]
    if not all(_is_stateless(own_attributes(module), inner) for module in (block, *inner)):
        return False
    # This runs on every call, so check each class only once.
    kinds = {type(module): module for module in inner}.values()
    if _torch.has_global_hooks() or any(isinstance(m, Routed) or has_hooks(m) for m in kinds):
        return False
    return not any(_torch.has_own_hooks(m) or not vars(m).keys().isdisjoint(METHODS) for m in inner)


def _is_stateless(value: object, modules: Collection[nn.Module]) -> bool:
    """Whether `value` holds only constants and `modules`. Other objects may have state."""
    if type(value) is dict:
        return all(_is_stateless(item, modules) for item in value.values())
    if isinstance(value, tuple) or type(value) in (list, set):
        return all(_is_stateless(item, modules) for item in value)  # type: ignore[attr-defined]
    return (
        isinstance(value, _CONSTANTS) or value is _PLACEHOLDER or any(value is m for m in modules)
    )


@_torch.never_compiled
def run_twice(
    block: Routed, otherwise: Callable[..., Tensor], /, *args: object, **kwargs: object
) -> object:
    """Checkpoint the block, or call `otherwise` if its arguments cannot be saved for backward."""
    inputs: list[Tensor] = []
    # The template must not keep the tensors, which saved-tensor hooks may move elsewhere.
    template = map_tensors(lambda x: inputs.append(x) or _PLACEHOLDER, (args, kwargs))  # type: ignore[func-returns-value]
    ordinary = all(type(x) in ORDINARY_TENSORS and storage_of(x) is not None for x in inputs)
    if not (inputs and ordinary and _is_stateless(template, ())):
        return otherwise(*args, **kwargs)
    given = [(args, kwargs)]  # for the first run, which may append to a list among them

    def body(modules: Modules, again: bool, xs: Sequence[Tensor]) -> object:
        rest = iter(xs)
        args, kwargs = map_tensors(lambda _: next(rest), template) if again else given.pop()
        return modules[0]._forward_plain(*args, **kwargs)  # type: ignore[attr-defined]

    return replayed(body, [block], inputs, whole=True)


_PLACEHOLDER = torch.empty(0, device="cpu")
