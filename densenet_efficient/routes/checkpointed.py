"""The checkpoint route: a block keeps only its inputs, and its forward runs again in backward.

Recipes that keep only the inputs do the same arithmetic, but cost some Python for each operator.
"""

from collections.abc import Callable, Collection, Sequence
from enum import Enum
from numbers import Number
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any, Literal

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

# What a block that is not fused keeps with `recompute_bottleneck`: as recipes do, or this route.
Lean = Keep | Literal["checkpoint"]
_CONSTANTS = (
    *(int, float, str, NoneType, Number, bytes, range, slice, Enum),
    *(FunctionType, BuiltinFunctionType, type, torch.dtype, torch.device),
)


def can_run_again(block: Routed) -> bool:
    """Whether a copy of the block can repeat its forward, and change nothing by that.

    A hook must fire once, and an inner block must not choose another route the second time.
    """
    inner = _torch.modules_within([block])[1:]
    if not all(_is_plain(own_attributes(module), inner) for module in (block, *inner)):
        return False
    # What is true of a class is asked once for each class, as this runs on every call.
    kinds = {type(module): module for module in inner}.values()
    if _torch.has_global_hooks() or any(isinstance(m, Routed) or has_hooks(m) for m in kinds):
        return False
    return not any(_torch.has_own_hooks(m) or not vars(m).keys().isdisjoint(METHODS) for m in inner)


def _is_plain(value: object, modules: Collection[nn.Module]) -> bool:
    """Whether it holds only constants and these modules. Any other object may have state."""
    if type(value) is dict:
        return all(_is_plain(item, modules) for item in value.values())
    if isinstance(value, tuple) or type(value) in (list, set):
        return all(_is_plain(item, modules) for item in value)  # type: ignore[attr-defined]
    return isinstance(value, _CONSTANTS) or value is _BLANK or any(value is m for m in modules)


@_torch.never_compiled
def run_twice(block: Routed, otherwise: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """Call the block, or `otherwise` if its arguments cannot be kept for a second call."""
    inputs: list[Tensor] = []
    # The template must not keep the tensors, which saved-tensor hooks may move elsewhere.
    template = map_tensors(lambda x: inputs.append(x) or _BLANK, (args, kwargs))  # type: ignore[func-returns-value]
    ordinary = all(type(x) in ORDINARY_TENSORS and storage_of(x) is not None for x in inputs)
    if not (inputs and ordinary and _is_plain(template, ())):
        return otherwise(*args, **kwargs)
    given = [(args, kwargs)]  # for the first run, which may append to a list among them

    def body(modules: Modules, again: bool, xs: Sequence[Tensor]) -> object:
        rest = iter(xs)
        args, kwargs = map_tensors(lambda _: next(rest), template) if again else given.pop()
        return modules[0]._forward_plain(*args, **kwargs)  # type: ignore[attr-defined]

    return replayed(body, [block], inputs, whole=True)


_BLANK = torch.empty(0, device="cpu")
