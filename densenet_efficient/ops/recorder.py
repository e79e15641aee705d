"""Linear memory for any dense connectivity: save a recipe, not a tensor.

While the user's forward runs unchanged, a dispatch mode notes how concatenations, and norms and
activations of them, were made. Saved-tensor hooks save that note in the tensor's place, and
backward rebuilds the tensor when it asks for it. No module runs twice.

Tensors are known by their storage, so views need no recipe of their own.
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from .. import _torch
from .._trees import tensors_in
from .context import Args, Kwargs, OwnMode, writes, written_by
from .recipes import Part, Recipe, Source, View
from .versions import Version, changed_in_place

T = TypeVar("T")

_LONGEST = 16  # operators in a row that backward runs again for one tensor
_SMALL = 8  # an operand this many times smaller than the result is a parameter, and is copied
_NORMS = {
    *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "native_group_norm"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_no_training", "native_layer_norm"),
    *("_batch_norm_with_update", "_batch_norm_no_update"),
}
# Those that torch does not tag as pointwise in every release.
_CHEAP = {
    *("leaky_relu", "hardtanh", "elu", "celu", "gelu", "silu", "mish", "softplus", "threshold"),
    *("hardswish", "hardsigmoid", "_prelu_kernel", "relu", "clone", "_to_copy", "constant_pad_nd"),
    *(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2, 3)),
}


class _Kind(enum.Enum):
    CAT = enum.auto()
    NORM = enum.auto()
    CHEAP = enum.auto()
    VIEW = enum.auto()
    OTHER = enum.auto()


class _Operator(NamedTuple):
    name: str
    kind: _Kind
    writes: bool


@functools.cache
def _classify(func: _torch.Operator) -> _Operator:
    schema = _torch.schema(func)
    space, _, name = schema.name.partition("::")
    has_out = any(argument.is_out for argument in schema.arguments)
    if func.is_view or name == "_unsafe_view":
        kind = _Kind.VIEW
    elif space != "aten" or has_out or torch.Tag.nondeterministic_seeded in func.tags:
        kind = _Kind.OTHER
    elif func is torch.ops.aten.cat.default:
        kind = _Kind.CAT
    elif name in _NORMS:
        kind = _Kind.NORM
    else:
        cheap = torch.Tag.pointwise in func.tags or name.removesuffix("_") in _CHEAP
        kind = _Kind.CHEAP if cheap else _Kind.OTHER
    return _Operator(name, kind, bool(writes(func)))


def _storage(x: object) -> UntypedStorage | None:
    """None for anything but a dense floating-point tensor whose values are at its address."""
    if not isinstance(x, Tensor) or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if x.layout != torch.strided or x.is_nested or not x.is_floating_point() or x.is_neg():
        return None
    return None if x.is_inference() or _torch.is_symbolic_zero(x) else x.untyped_storage()


def with_recipes(forward: Callable[[], T]) -> tuple[T, str | None]:
    """Its result, and an operator whose results were kept at many depths for want of a recipe."""
    recorder = _Recorder()
    with recorder, torch.autograd.graph.saved_tensors_hooks(recorder.pack, lambda read: read()):
        out = forward()
    return out, recorder.finish()


class _Recorder(OwnMode):
    def __init__(self) -> None:
        super().__init__()
        self.outer = _torch.saved_tensor_hooks()
        self.paused = False
        # With the version that the tensor has unless something has written to it unseen.
        self.recipes: WeakKeyDictionary[UntypedStorage, tuple[Recipe, int]] = WeakKeyDictionary()
        self.sources: WeakKeyDictionary[UntypedStorage, WeakValueDictionary[object, Source]]
        self.sources = WeakKeyDictionary()
        self.needed: list[Source] = []
        # Saved as usual, and at which version. The plain network refuses a write to those too.
        self.guarded: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        # What has a concatenation's channels and comes from one, yet has no recipe.
        self.lost: WeakKeyDictionary[UntypedStorage, str] = WeakKeyDictionary()
        self.kept: dict[str, set[torch.Size]] = {}

    def run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> object:
        operator = _classify(func)
        if operator.kind is _Kind.VIEW or (self.paused and not operator.writes):
            return func(*args, **kwargs)
        target = self._view(args[0]) if operator.writes and args else None
        if operator.writes:
            written = written_by(func, args, kwargs)
            self._before_write(written, keep=target)
            if operator.name.startswith(("_foreach", "_fused")):
                # These count their own writes, but not beneath a dispatch mode.
                torch.autograd.graph.increment_version(written)
        result = func(*args, **kwargs)
        out = result[0] if isinstance(result, tuple) and result else result
        if (storage := _storage(out)) is None:
            return result
        recipe = None
        if torch.is_grad_enabled() and not self.paused and out.numel():
            recipe = self._recipe(func, operator, args, kwargs, out)
        if operator.writes and args and out is args[0]:
            lost = target is not None and target.recipe.joins
            self.recipes.pop(storage, None)
            version = _torch.version(out) + 1  # torch counts the write once this has returned
        else:
            lost, version = None, 0
            if target is not None and operator.kind is not _Kind.NORM:
                self.recipes.pop(args[0].untyped_storage(), None)
        if recipe is not None and recipe.depth <= _LONGEST:
            self.recipes[storage] = recipe, version
        elif cause := (lost and operator.name) or self._loses(operator, args, out):
            self.lost[storage] = cause
        return result

    def pack(self, x: Tensor) -> Callable[[], Tensor]:
        """Hooks switch torch's check of versions off, so it is made here."""
        paused, self.paused = self.paused, True
        try:
            with _torch.without_subclasses():
                return self._pack(x)
        finally:
            self.paused = paused

    def finish(self) -> str | None:
        """Writes are unseen from now on, so copy what the caller or a hook can still reach."""
        self.recipes.clear()
        with _torch.without_subclasses(), torch.no_grad():
            originals = [source.release() for source in self.needed]
            for source, original in zip(self.needed, originals):
                guarded = self.guarded.get(source.values.untyped_storage()) == source.version
                reachable = original is not None and original() is not None
                source.settle(reachable and not guarded, self.outer)
        self.needed = []
        return next((name for name, sizes in self.kept.items() if len(sizes) > 2), None)

    def _pack(self, x: Tensor) -> Callable[[], Tensor]:
        if (view := self._view(x)) is not None:
            view.recipe.readers += 1
            view.recipe.need(self.needed)
            return functools.partial(_rebuild, view, Version(x))
        self._note_kept(x)
        if self.outer is not None:
            return functools.partial(self.outer[1], self.outer[0](x))
        if (storage := _storage(x)) is not None:
            self.guarded[storage] = _torch.version(x)
        # An output that held itself would never be freed.
        return functools.partial(_checked, x if x.is_leaf else x.detach(), _torch.version(x))

    def _note_kept(self, x: Tensor) -> None:
        if (storage := _storage(x)) is not None and storage in self.lost:
            self.kept.setdefault(self.lost[storage], set()).add(x.shape)

    def _view(self, x: object) -> View | None:
        storage = _storage(x)
        known = None if storage is None else self.recipes.get(storage)
        if known is None or not isinstance(x, Tensor):
            return None
        if (x.dtype, _torch.version(x)) != (known[0].dtype, known[1]):
            return None
        return View(known[0], x.shape, x.stride(), int(x.storage_offset()))

    def _source(self, x: Tensor) -> Source:
        readers = self.sources.setdefault(x.untyped_storage(), WeakValueDictionary())
        key = x.shape, x.stride(), x.storage_offset(), x.dtype, _torch.version(x)
        source = readers.get(key)
        if source is None:
            source = readers[key] = Source(x)
        return source

    def _before_write(self, written: list[Tensor], keep: View | None) -> None:
        for x in written:
            if x.layout != torch.strided or not _torch.has_storage(x):
                continue
            storage = x.untyped_storage()
            for source in list(self.sources.pop(storage, {}).values()):
                source.copy()
            known = self.recipes.get(storage)
            if known is not None and (keep is None or known[0] is not keep.recipe):
                del self.recipes[storage]

    def _recipe(
        self,
        func: _torch.Operator,
        operator: _Operator,
        args: Args,
        kwargs: Kwargs,
        out: Tensor,
    ) -> Recipe | None:
        if operator.kind is _Kind.OTHER or any(True for _ in tensors_in(kwargs)):
            return None
        if operator.kind is _Kind.CAT:
            axis = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % out.dim()
            if not all(_storage(x) is not None for x in args[0]):
                return None
            pieces = [part for x in args[0] if x.numel() for part in self._pieces(x, axis, out)]
            return Recipe(func, (pieces, axis), {}, out)

        x = args[0]
        views = [self._view(arg) for arg in args]
        in_place = out is x
        # A norm saves its input anyway, and autocast widens each piece anew for every `cat`.
        starts = _storage(x) is not None and x.device == out.device and (
            (operator.kind is _Kind.NORM and self.outer is None)
            or (operator.name == "_to_copy" and out.element_size() > x.element_size())
        )  # fmt: skip
        if not (starts or any(views)) or (in_place and views[0] is None):
            return None
        parts: list[object] = []
        for place, (arg, view) in enumerate(zip(args, views)):
            written = in_place and place > 0 and view is not None and view.recipe is views[0].recipe  # type: ignore[union-attr]
            if written or (isinstance(arg, Tensor) and arg.dim() and arg.device != out.device):
                return None
            # A small slice is not worth rebuilding, or keeping, all that it was cut from.
            if view is not None and (
                (in_place and place == 0) or 2 * arg.numel() >= math.prod(view.recipe.size)
            ):
                parts.append(view)
            elif place == 0 and starts and view is None:
                parts.append(self._source(arg))
            elif not isinstance(arg, Tensor):
                parts.append(arg)
            elif (place > 0 and operator.kind is _Kind.NORM) or arg.numel() * _SMALL <= out.numel():
                parts.append(arg.detach().clone())
            else:
                return None
        if not any(isinstance(part, (Source, View)) for part in parts):
            return None
        recipe = Recipe(func, parts, kwargs, out)
        if in_place and views[0] is not None:
            base = views[0].recipe
            recipe.in_place, recipe.size, recipe.strides = True, base.size, base.strides
        return recipe

    def _pieces(self, x: Tensor, axis: int, out: Tensor) -> list[Part]:
        """A piece that is itself a concatenation gives its own, so that nesting stays linear."""
        view = self._view(x)
        if view is not None and view.is_whole():
            recipe = view.recipe
            if recipe.is_cat and (recipe.args[1], recipe.dtype) == (axis, out.dtype):
                return recipe.parts
            if recipe.joins or (
                _classify(recipe.operator).name == "_to_copy" and recipe.depth == 1
            ):
                return [view]
        self._note_kept(x)
        source = self._source(x)
        if x.untyped_storage().nbytes() > x.numel() * x.element_size():
            source.copy()  # or it would keep alive all that it was cut from
        return [source]

    def _loses(self, operator: _Operator, args: Sequence[object], out: Tensor) -> str | None:
        for x in args[:2]:
            if (
                isinstance(x, Tensor)
                and (x.dim(), x.shape[:2]) == (out.dim(), out.shape[:2])
                and (storage := _storage(x)) is not None
            ):
                known = self.recipes.get(storage)
                if cause := operator.name if known and known[0].joins else self.lost.get(storage):
                    return cause
        return None


def _rebuild(view: View, version: Version) -> Tensor:
    version.check()
    with _torch.without_subclasses(), torch.no_grad():
        return view.read()


def _checked(x: Tensor, version: int) -> Tensor:
    with _torch.without_subclasses():
        if (now := _torch.version(x)) != version:
            raise changed_in_place(tuple(x.shape), version, now)
    return x
