"""A recipe records how a tensor was computed, and is saved for backward instead of the tensor."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..guards.context import Kwargs, Output
from .sources import Source

Results = Sequence[Tensor]


class Layout(NamedTuple):
    size: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(x.shape, x.stride(), x.dtype)

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.size, self.strides, dtype=self.dtype, device=device)


class Recipe:
    """One call of an operator. Each tensor among its arguments is a `Part`, or a private copy."""

    def __init__(
        self,
        operator: Callable[..., Output],
        args: Sequence[object],
        kwargs: Kwargs,
        layouts: dict[int, Layout],
        device: torch.device,
        in_place: bool = False,
    ) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.layouts, self.device = layouts, device  # of the results that can be rebuilt
        self.in_place = in_place
        parts = list(_parts_in((*args, *kwargs.values())))
        self.sources = [part for part in parts if isinstance(part, Source)]
        self.earlier = list({part.recipe: None for part in parts if isinstance(part, View)})
        # The recorder numbers its recipes, and the layers that they belong to, in order.
        self.number = self.layer = 0
        self.saved = False  # whether a node of the autograd graph has saved it
        # Whether to keep the rebuilt result until backward has passed the node that computed it.
        self.stays = False
        self.stays_if_saved = False
        self.kept: list[tuple[Tensor, int]] | None = None  # rebuilt results, with their versions

    @property
    def is_cat(self) -> bool:
        return self.operator is torch.ops.aten.cat.default

    @property
    def is_read(self) -> bool:
        return self.operator is Tensor.detach

    def read_from(self, source: Source) -> None:
        """Read the result from `source`, which is kept anyway, instead of computing it."""
        self.operator, self.args, self.kwargs = Tensor.detach, (source,), {}
        self.sources, self.earlier, self.in_place = [source], [], False

    def still_kept(self) -> Results | None:
        kept = self.kept
        if kept is None or any(_torch.version(x) != version for x, version in kept):
            return None
        return [x for x, _ in kept]

    def run(self, built: dict["Recipe", Results]) -> Results:
        args = [_resolve(arg, built) for arg in self.args]
        kwargs = {name: _resolve(arg, built) for name, arg in self.kwargs.items()}
        if self.is_cat:
            kwargs["out"] = self.layouts[0].empty(self.device)
        out = (torch.cat if self.is_cat else self.operator)(*args, **kwargs)
        if self.in_place:
            return [built[self.earlier[0]][self.args[0].result]]  # type: ignore[attr-defined]
        results = list(out) if isinstance(out, (tuple, list)) else [out]
        for index, layout in self.layouts.items():
            if (results[index].stride(), results[index].storage_offset()) != (layout.strides, 0):
                results[index] = layout.empty(self.device).copy_(results[index])
        unused = results[0].new_empty(0) if len(results) > len(self.layouts) else results[0]
        return [x if index in self.layouts else unused for index, x in enumerate(results)]


class View(NamedTuple):
    """A view of the storage of a recipe's result."""

    recipe: Recipe
    result: int
    size: torch.Size
    strides: tuple[int, ...]
    offset: int

    def of(self, results: Results) -> Tensor:
        return results[self.result].as_strided(self.size, self.strides, self.offset)

    def is_whole(self) -> bool:
        layout = self.recipe.layouts[self.result]
        return (self.size, self.strides, self.offset) == (layout.size, layout.strides, 0)


class Piece(NamedTuple):
    """One input of a concatenation: a whole tensor, or a crop of it."""

    whole: Source | View
    starts: tuple[int, ...]
    size: tuple[int, ...]


Part = Source | View | Piece


def pieces_of(view: View, axis: int, dtype: torch.dtype) -> list[Piece] | None:
    """The pieces of `view`, or None unless it is a concatenation on `axis` or a crop of one."""
    size, strides, own_dtype = view.recipe.layouts[view.result]
    if not view.recipe.is_cat or (view.recipe.args[1], own_dtype) != (axis, dtype):
        return None
    pieces: list[Piece] = view.recipe.args[0]  # type: ignore[assignment]
    if view.is_whole():
        return pieces
    if view.strides != strides:
        return None
    starts, rest = [0] * len(size), view.offset
    for dim in sorted((d for d in range(len(size)) if size[d] > 1), key=lambda d: -strides[d]):
        starts[dim], rest = divmod(rest, strides[dim])
    if rest or any(start + n > most for start, n, most in zip(starts, view.size, size)):
        return None
    cropped, start = [], starts[axis]
    for piece in pieces:
        own_starts, own_size = list(starts), list(view.size)
        own_starts[axis] = max(start, 0)
        own_size[axis] = min(start + view.size[axis], piece.size[axis]) - own_starts[axis]
        if own_size[axis] > 0:
            moved = tuple(a + b for a, b in zip(piece.starts, own_starts))
            cropped.append(Piece(piece.whole, moved, tuple(own_size)))
        start -= piece.size[axis]
    return cropped


class Builder:
    """Rebuilds the tensors of one block's call, and keeps those that backward will ask for soon.

    A kept tensor is freed with the last graph node that saved it. If the graph is retained, it is
    freed once backward, which visits nodes in reverse order, has passed the node that computed it.
    """

    def __init__(self) -> None:
        self._keeping: list[weakref.ref[Recipe]] = []

    def forget(self) -> None:
        for reference in self._keeping:
            if (recipe := reference()) is not None:
                recipe.kept = None

    def build(self, view: View, recipes_before: int) -> Tensor:
        """Rebuild `view`, which was saved when the recorder had `recipes_before` recipes."""
        keeping, self._keeping = self._keeping, []
        for reference in keeping:
            if (recipe := reference()) is not None and recipe.number > recipes_before:
                recipe.kept = None
            elif recipe is not None:
                self._keeping.append(reference)

        built, to_run, pending = {}, set(), [view.recipe]
        while pending:
            if (recipe := pending.pop()) not in to_run and recipe not in built:
                if (kept := recipe.still_kept()) is None:
                    to_run.add(recipe)
                    pending += recipe.earlier
                else:
                    built[recipe] = kept
        readers = Counter(earlier for recipe in to_run for earlier in recipe.earlier)
        for recipe in sorted(to_run, key=lambda recipe: recipe.number):
            given = {earlier: built[earlier] for earlier in recipe.earlier}
            if recipe.in_place:
                target = recipe.earlier[0]
                unshared = target in to_run and readers[target] == 1 and target.kept is None
                if not unshared or target.is_read:
                    given[target] = [x.clone() for x in given[target]]
            built[recipe] = recipe.run(given)
            del given
            if recipe.stays or (
                recipe.saved and (recipe.stays_if_saved or recipe.layer >= view.recipe.layer)
            ):
                recipe.kept = [(x, _torch.version(x)) for x in built[recipe]]
                self._keeping.append(weakref.ref(recipe))
            for earlier in recipe.earlier:
                readers[earlier] -= 1
                if not readers[earlier]:
                    del built[earlier]
        return view.of(built[view.recipe])


def _parts_in(args: Sequence[object]) -> Iterator[Source | View]:
    for arg in args:
        if isinstance(arg, list):
            yield from _parts_in(arg)
        elif isinstance(arg, (Source, View, Piece)):
            yield arg.whole if isinstance(arg, Piece) else arg


def _resolve(arg: object, built: dict[Recipe, Results]) -> Any:
    if isinstance(arg, list):
        return [_resolve(item, built) for item in arg]
    if isinstance(arg, Piece):
        whole = _resolve(arg.whole, built)
        if whole.shape == arg.size:
            return whole
        return whole[tuple(slice(start, start + n) for start, n in zip(arg.starts, arg.size))]
    if isinstance(arg, View):
        return arg.of(built[arg.recipe])
    return arg.read() if isinstance(arg, Source) else arg
