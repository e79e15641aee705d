"""How a tensor was made, saved for backward in the tensor's place. `recorder` writes these."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .context import no_autocast
from .versions import Version

# A layer's backward asks for its activation twice and then for its concatenation, so rebuilt
# tensors are kept. One goes with the last graph node that saved it, or when four newer ones exist.
_KEPT = 4
_rebuilt: deque[weakref.ref["Recipe"]] = deque()


class Source:
    """A tensor that recipes start from, with the values that it had when they read it."""

    def __init__(self, x: Tensor) -> None:
        self.values = x.detach()
        self.origin: Tensor | None = x  # until the values are out of everyone else's reach
        self.version = _torch.version(x)
        self.needed = False
        self._guard: Version | None = None
        self._packed: tuple[Callable[..., Tensor], object] | None = None
        self._unpacked_in = -1

    def copy(self) -> None:
        """The plain network's `cat` has copied it, so it may be written from here on.

        After a write that was not seen it is too late, and backward will say so.
        """
        if self.origin is not None and _torch.version(self.origin) == self.version:
            self.values, self.origin = self.values.clone(), None

    def release(self) -> weakref.ref[Tensor] | None:
        """Let go of the original. If it lives on, someone can write to it unseen."""
        origin, self.origin = self.origin, None
        if origin is None:
            return None
        self._guard = Version(origin, self.version)
        return weakref.ref(_torch.base_of(origin))

    def settle(self, reachable: bool, outer: _torch.Hooks | None) -> None:
        if reachable and self._guard is not None and self._guard.holds():
            self.values, self._guard = self.values.clone(), None
        if outer is not None:
            self._packed, self.values = (outer[1], outer[0](self.values)), torch.empty(0)

    def read(self) -> Tensor:
        if self._guard is not None:
            self._guard.check()
        # A checkpoint lets each tensor be unpacked only once in a backward pass.
        if self._packed is not None and not self._unpacked_in == _torch.graph_task() >= 0:
            self.values, self._unpacked_in = self._packed[0](self._packed[1]), _torch.graph_task()
        return self.values


class Recipe:
    """An operator's call that fills a whole storage. Tensors among its arguments are `Part`s."""

    def __init__(
        self,
        operator: _torch.Operator,
        args: Sequence[object],
        kwargs: dict[str, object],
        out: Tensor,
    ) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.size, self.strides, self.dtype = out.shape, out.stride(), out.dtype
        flat = (part for arg in args for part in (arg if isinstance(arg, list) else [arg]))
        self.parts = [part for part in flat if isinstance(part, (Source, View))]
        earlier = [part.recipe for part in self.parts if isinstance(part, View)]
        for recipe in earlier:
            recipe.readers += 1
        self.depth: int = 1 + max((recipe.depth for recipe in earlier), default=0)
        self.joins: bool = self.is_cat or any(recipe.joins for recipe in earlier)
        self.in_place, self.needed = False, False
        self.readers: int = 0  # the recipes and graph nodes that read it
        self._kept: tuple[Tensor, int] | None = None

    @property
    def is_cat(self) -> bool:
        return self.operator is torch.ops.aten.cat.default

    def need(self, sources: list[Source]) -> None:
        """Add the sources that it starts from, and that are not there yet."""
        if self.needed:
            return
        self.needed = True
        for part in self.parts:
            if isinstance(part, View):
                part.recipe.need(sources)
            elif not part.needed:
                part.needed = True
                sources.append(part)

    def build(self, to_overwrite: bool = False) -> Tensor:
        kept = self._kept
        if kept is not None and _torch.version(kept[0]) == kept[1]:
            return kept[0].clone() if to_overwrite else kept[0]
        out = self._run()
        if self.readers <= 1 and to_overwrite:
            return out
        self._kept = out, _torch.version(out)
        _rebuilt.append(weakref.ref(self))
        while len(_rebuilt) > _KEPT:
            if (oldest := _rebuilt.popleft()()) is not None:
                oldest._kept = None
        return out.clone() if to_overwrite else out

    def _run(self) -> Tensor:
        if self.in_place:
            target = self.parts[0]
            assert isinstance(target, View)
            out = target.recipe.build(to_overwrite=True)
            with no_autocast(out):
                self.operator(target.of(out), *map(_resolve, self.args[1:]), **self.kwargs)
            return out
        args = [_resolve(arg) for arg in self.args]
        first = args[0][0] if isinstance(args[0], list) else self._device_of(args)
        with no_autocast(first):
            if self.is_cat:
                return torch.cat(*args, out=self._empty(first))
            out = self.operator(*args, **self.kwargs)
        out = out[0] if isinstance(out, tuple) else out
        return out if out.stride() == self.strides else self._empty(out).copy_(out)

    @staticmethod
    def _device_of(args: Sequence[object]) -> Tensor:
        return max((arg for arg in args if isinstance(arg, Tensor)), key=Tensor.numel)

    def _empty(self, like: Tensor) -> Tensor:
        return like.new_empty_strided(self.size, self.strides, dtype=self.dtype)


class View(NamedTuple):
    """A tensor that lies in a recipe's storage."""

    recipe: Recipe
    size: torch.Size
    strides: tuple[int, ...]
    offset: int

    def of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.size, self.strides, self.offset)

    def is_whole(self) -> bool:
        return (self.size, self.strides, self.offset) == (self.recipe.size, self.recipe.strides, 0)

    def read(self) -> Tensor:
        return self.of(self.recipe.build())


Part = Source | View


def _resolve(arg: object) -> Any:
    if isinstance(arg, list):
        return [_resolve(item) for item in arg]
    return arg.read() if isinstance(arg, (Source, View)) else arg
