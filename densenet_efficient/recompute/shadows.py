"""Tracks which live tensors equal a recipe's result, and gives autograd the recipe to save.

An extension, a Triton kernel or a DLPack consumer writes through a pointer, which no dispatch mode
sees. So each such tensor is sealed with `_torch.seal`, and a tensor whose seal is broken is
compared with its recipe's result.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

from .. import _torch
from ..guards.context import is_capturing, no_autocast
from .recipes import Builder, Recipe, View
from .sources import Source
from .versions import Version

# Shared by the saved views of a storage, and filled if the storage is modified after the save.
# If the version does not change, as for a write through `.data`, backward reads the new values.
_Later = list[Recipe | UntypedStorage]


class _Shadow(NamedTuple):
    recipe: Recipe
    result: int
    version: int
    was_sealed: bool


class Shadows:
    def __init__(self) -> None:
        self._builder = Builder()
        self._shadows: WeakKeyDictionary[UntypedStorage, _Shadow] = WeakKeyDictionary()
        self._later: WeakKeyDictionary[UntypedStorage, _Later] = WeakKeyDictionary()
        self._saved: WeakSet[Recipe] = WeakSet()
        # The state of the last dropped tensor, which an in-place operator's recipe takes over.
        self._dropped: tuple[bool, _Later | None] = False, None

    def __contains__(self, x: Tensor) -> bool:
        return x.untyped_storage() in self._shadows

    def add(self, x: Tensor, recipe: Recipe, result: int) -> None:
        storage = x.untyped_storage()
        if not recipe.in_place:
            self._shadows[storage] = _Shadow(recipe, result, 0, _torch.seal(x))
            return
        was_sealed, later = self._dropped
        # torch increments the version only after the operator has returned.
        self._shadows[storage] = _Shadow(recipe, result, _torch.version(x) + 1, was_sealed)
        if later is not None:
            later[:], self._later[storage], recipe.saved = [recipe], later, True
            self._saved.add(recipe)

    def drop(self, x: Tensor) -> None:
        """Forget the recipe of `x`, which is about to be modified."""
        shadow = self._shadows.pop(storage := x.untyped_storage(), None)
        if (later := self._later.pop(storage, None)) is not None:
            later[:] = [storage]
        self._dropped = shadow is not None and shadow.was_sealed, later

    def seal_again(self, tensors: Iterable[Tensor]) -> None:
        """Seal the operands again after a built-in operator, which keeps no pointer to them."""
        self._dropped = False, None
        for x in tensors:
            if not _torch.is_sealed(x) and x in self:
                _torch.seal(x)

    def view(self, x: Tensor) -> View | None:
        shadow = self._shadows.get(x.untyped_storage())
        if shadow is None or x.dtype != shadow.recipe.layouts[shadow.result].dtype:
            return None
        view = View(shadow.recipe, shadow.result, x.shape, x.stride(), int(x.storage_offset()))
        if _torch.is_sealed(x):
            return view
        if _torch.version(x) == shadow.version and (not shadow.was_sealed or _equals(view, x)):
            return view
        self.drop(x)
        return None

    def save(self, x: Tensor, view: View, recipes_before: int) -> Callable[[], Tensor]:
        """Return a function that rebuilds `x` and checks its version, as torch would have."""
        view.recipe.saved = True
        self._saved.add(view.recipe)
        later = self._later.setdefault(x.untyped_storage(), [])
        return functools.partial(_rebuild, self._builder, view, recipes_before, Version(x), later)

    def close(self) -> list[Source]:
        """Return the saved recipes' sources, in a fixed order that outer checkpoints rely on."""
        for storage, shadow in list(self._shadows.items()):
            if shadow.was_sealed:
                storage.data_ptr()  # unseal it, or CUDA's allocator would ignore `record_stream`
        self._shadows.clear()
        self._dropped = False, None
        needed, pending = set(), list(self._saved)
        while pending:
            if (recipe := pending.pop()) not in needed:
                needed.add(recipe)
                pending += recipe.earlier
        in_order = sorted(needed, key=lambda recipe: recipe.number)
        return list({source: None for recipe in in_order for source in recipe.sources})


def _equals(view: View, x: Tensor) -> bool:
    if is_capturing(x.device):
        return False
    builder = Builder()
    with _torch.without_dispatch_modes():
        same = torch.equal(_build(builder, view, view.recipe.number), x)
    builder.forget()
    return same


@_torch.never_compiled
def _rebuild(
    builder: Builder, view: View, recipes_before: int, version: Version, later: _Later
) -> Tensor:
    version.check()
    if not later:
        return _build(builder, view, recipes_before)
    if isinstance(later[0], Recipe):
        return _build(builder, view._replace(recipe=later[0], result=0), later[0].number)
    x = torch.empty(0, dtype=view.recipe.layouts[view.result].dtype, device=view.recipe.device)
    return x.set_(later[0], view.offset, view.size, view.strides)


def _build(builder: Builder, view: View, recipes_before: int) -> Tensor:
    with _torch.without_subclasses(), torch.no_grad(), no_autocast(view.recipe.device):
        return builder.build(view, recipes_before)
