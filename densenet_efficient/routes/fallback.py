"""Warns when a block loses its memory saving, once for each model and reason."""

import uuid
import warnings
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import _torch
from .._setting import Setting
from .._trees import tensors_in
from ..errors import MemoryFallbackWarning
from ..guards.context import Fallback, needs_plain_backward

_HIGHER_ORDER = Fallback(
    "its backward pass is itself differentiated, batched or transformed",
    "Take that pass over a part of the batch at a time",
)
# While `convert` tries a model, each warning's block name, reason and advice go here instead.
withheld: Setting[list[tuple[str, str, str | None]]] = Setting()
_given: dict[str, set[str]] = {}  # the reasons already warned of, by the key of a live `Warned`


class Warned:
    """Identifies a model, so that it warns once. A copy warns again. Pickles name this class."""

    def __init__(self) -> None:
        self.key = uuid.uuid4().hex  # a string, which torch.compile can treat as a constant
        weakref.finalize(self, _given.pop, self.key, None)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()


Label = tuple[str, Warned]  # a block's name in its model


def warn_of(fallback: Fallback, label: Label, block: nn.Module, inputs: Sequence[Tensor]) -> None:
    """Warn, unless the user asked for this route or the call keeps nothing for backward."""
    if fallback.cure is None or not torch.is_grad_enabled():
        return
    if any(x.requires_grad for x in inputs) or any(p.requires_grad for p in block.parameters()):
        warn_once(label[1].key, label[0], fallback.reason, fallback.cure)


def warn_of_higher_orders(out: object, label: Label, batched_too: bool) -> None:
    """Warn if the backward pass is itself differentiated, since every activation is then kept."""
    if torch.compiler.is_compiling():
        return

    def before_backward(grads: Sequence[Tensor | None]) -> None:
        batched = batched_too and grads[0] is not None and needs_plain_backward(grads[0])
        if torch.is_grad_enabled() or batched:
            warn_once(label[1].key, label[0], *_HIGHER_ORDER)

    for x in tensors_in(out):
        if x.grad_fn is not None:
            x.grad_fn.register_prehook(before_backward)


@_torch.constant_when_compiled
def warn_once(model: str, name: str, reason: str, cure: str | None) -> None:
    given = _given.setdefault(model, set())
    if withheld.value is not None:
        withheld.value.append((name, reason, cure))
    elif reason not in given:
        message = f"{name} needs memory quadratic in its depth, because {reason}. {cure}"
        # With no registry, Python does not hide a second model's warning as a repeat.
        warnings.warn_explicit(message, MemoryFallbackWarning, "densenet_efficient", 0, __name__)
        given.add(reason)
