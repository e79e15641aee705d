"""Linear memory for any dense connectivity: save a recipe, not a tensor.

Between a concatenation and the next piece, a saved tensor that grows with the concatenation is
rebuilt in backward, by whatever operators made it. What does not grow is kept.

While the user's forward runs unchanged, a dispatch mode notes how each such tensor was made, and
saved-tensor hooks save that note in its place. No module runs twice. Tensors are known by their
storage, so views need no recipe of their own.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from .. import _torch
from .._trees import tensors_in
from ..exact.context import Args, Kwargs, OwnMode, is_capturing, no_autocast, written_by
from .operators import Kind, Operator, describe, with_the_same_draws, without_measuring
from .recipes import Builder, Layout, Piece, Recipe, Source, View, Widths, pieces_of
from .versions import Version, changed_in_place

T = TypeVar("T")
# What is kept for backward beside a block's inputs. Each takes less memory and more time.
Keep = Literal["narrow", "pieces", "inputs"]

_SMALL = 8  # a tensor this many times smaller than another is not worth a recipe
# The most operators that backward runs again in a row: after a concatenation, and elsewhere.
_LONGEST, _LONGEST_ELSEWHERE = 96, 16


def with_recipes(forward: Callable[[], T], keep: Keep = "narrow") -> tuple[T, nn.Module | None]:
    """Run `forward` with recipes. Also returns any module that kept memory quadratic in depth."""
    recorder = _Recorder(keep)
    with recorder, torch.autograd.graph.saved_tensors_hooks(recorder.pack, lambda read: read()):
        out = forward()
    return out, recorder.finish(out)


@dataclass
class _Layer:
    """What follows one concatenation."""

    elements: int  # of the concatenation
    widths: Widths  # shared by the layers of a chain
    products: int = 0  # so far

    def grows(self, width: int, elements: int) -> bool:
        """Whether its next product, with a result of this size, is one that widens with depth."""
        earlier = self.widths.setdefault(self.products, {})
        self.products += 1
        constant = width in earlier and len(earlier) <= 2
        wider = width > min(earlier, default=width)
        if elements > earlier.setdefault(width, elements):
            return True  # the concatenation's channels lie along another axis
        return not constant and (wider or elements >= self.elements)


class _Facts(NamedTuple):
    """What the recorder knows of a recipe."""

    layer: _Layer | None  # None if it does not come from a concatenation
    depth: int
    costly: bool = False  # whether a product lies between it and the concatenation
    expands: bool = False  # whether it is larger than its operands, as a widening cast is
    kind: Kind = Kind.OTHER
    holds: bool = False  # whether it alone keeps an operand of about its own size alive

    @property
    def is_new(self) -> bool:
        """Whether no operator has written to it yet. Code that torch does not see may have."""
        return self.kind is Kind.FACTORY


class _Recorder(OwnMode):
    def __init__(self, keep: Keep) -> None:
        super().__init__()
        self.keep, self.outer, self.paused = keep, _torch.saved_tensor_hooks(), False
        self.builder, self.count, self.layers = Builder(), 0, 0
        # A recipe, which of its results, and the version unless something has written unseen.
        self.recipes: WeakKeyDictionary[UntypedStorage, tuple[Recipe, int, int]]
        self.recipes = WeakKeyDictionary()
        self.facts: WeakKeyDictionary[Recipe, _Facts] = WeakKeyDictionary()
        self.sources: WeakKeyDictionary[UntypedStorage, WeakValueDictionary[object, Source]]
        self.sources = WeakKeyDictionary()
        self.saved: WeakSet[Recipe] = WeakSet()
        # Shared by a storage's saved views. It gets the storage itself once that is written.
        self.written: WeakKeyDictionary[UntypedStorage, list[UntypedStorage]] = WeakKeyDictionary()
        # Detached since the last operator, perhaps for NumPy, with copies of their sources.
        self.detached: list[tuple[Tensor, dict[Source, Tensor]]] = []
        # Held until the next concatenation, which shows whether they were a layer's last product.
        self.recent: list[Tensor] = []
        # What the plain network saves too, and at which version. It refuses a write to those.
        self.guarded: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        # What grows with a concatenation and has no recipe, with the module that made it.
        self.lost: WeakKeyDictionary[UntypedStorage, nn.Module] = WeakKeyDictionary()
        self.kept: dict[type, dict[torch.Size, nn.Module]] = {}

    def run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> object:
        operator = describe(func)
        if func is _DETACH:
            self._note_detached(args[0])
        if operator.kind is Kind.VIEW or (self.paused and not operator.writes):
            return func(*args, **kwargs)
        self._drop_exposed()
        if operator.random and args and isinstance(args[-1], torch.Generator):
            args, kwargs = args[:-1], {**kwargs, "generator": args[-1]}
        operands = _operands((*args, *kwargs.values()))
        views = {id(x): view for x in operands if (view := self._view(x)) is not None}
        if operator.in_place and not operator.overwrites and self._filled_unseen(args[0], views):
            del views[id(args[0])]
        if operator.writes:
            self._before_write(written := written_by(func, args, kwargs))
            if operator.counts_its_writes:
                torch.autograd.graph.increment_version(written)
        # Inside an autograd Function, where gradients are off, kernels may write unseen.
        repeatable = (torch.is_grad_enabled() or func is _SYNC_NORM) and not self.paused
        repeatable &= operator.kind is not Kind.UNREPEATABLE
        first: Callable[..., Any] = func
        again = first
        if operator.random and repeatable:
            device = operands[0].device if operands else kwargs.get("device") or torch.device("cpu")
            repeatable = device.type != "meta" and not is_capturing(device)
            if repeatable and (views or not operands or self.keep != "narrow"):
                first, again = with_the_same_draws(func, kwargs, device)
            else:
                repeatable = False
        result = first(*args, **kwargs)

        results = result if isinstance(result, (tuple, list)) else [result]
        if not results or _storage(out := results[0]) is None or out.numel() < 2:
            return result
        if repeatable and all(_storage(x) is not None for x in operands):
            if operator.kind is Kind.CAT:
                self._note_cat(args, kwargs, views, out)
                return result
            if self._note(again, operator, args, kwargs, operands, views, results):
                return result
        self._note_lost(operands, views, out)
        return result

    def _filled_unseen(self, x: Tensor, views: dict[int, View]) -> bool:
        """Whether an extension may have written to this new tensor. Zeros can be checked."""
        if id(x) not in views or not self.facts[recipe := views[id(x)].recipe].is_new:
            return False
        return "zeros" not in str(recipe.operator) or is_capturing(x.device) or bool(x.any())

    def _note(
        self,
        func: Callable[..., Any],
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
        operands: list[Tensor],
        views: dict[int, View],
        results: Sequence[Any],
    ) -> bool:
        """Write a recipe if the rule asks for one. Returns False if that is not possible."""
        out, kind, lean = results[0], operator.kind, self.keep != "narrow"
        target = views.get(id(args[0])) if operator.in_place else None
        views = {k: v for k, v in views.items() if v is target or not self.facts[v.recipe].is_new}
        facts = [self.facts[view.recipe] for view in views.values()]
        layer = next((fact.layer for fact in facts if fact.layer is not None), None)
        others = [x for x in operands if id(x) not in views]
        largest = max((x.numel() for x in operands if id(x) in views or lean), default=0)
        expands = not operator.in_place and out.nbytes > sum(x.nbytes for x in operands)
        large = (x for x in others if x.numel() * _SMALL > out.numel())
        holds = kind is not Kind.PRODUCT and not all(map(self._is_kept, large))
        if operator.in_place and target is None:
            return False
        if kind is Kind.PRODUCT:
            # A product of rebuilt tensors alone, as in attention, is rebuilt with them.
            unweighted = sum(fact.layer is not None for fact in facts) > 1
            width = out.shape[operator.channel_axis] if out.dim() else 1
            if layer and not (unweighted or layer.grows(width, out.numel())):
                layer = None
            if layer is None and not lean:
                return True
        elif not operator.in_place and out.numel() * _SMALL < largest:
            return True
        elif layer is None and not lean:
            # A norm saves its input anyway, so its result can be rebuilt from that.
            starts = expands or (kind is Kind.NORM and self.outer is None)
            if not starts and (holds or not views):
                return False
        depth = 1 + max((fact.depth for fact in facts), default=0)
        if not lean and depth > (_LONGEST if layer else _LONGEST_ELSEWHERE):
            return False
        if any(x.dim() and x.device != out.device for x in operands):
            return False

        if target is not None:
            wanted, layouts = {0: out}, {0: target.recipe.layouts[target.result]}
        else:
            given = [x.untyped_storage() for x in operands]
            wanted = {
                index: x
                for index, x in enumerate(results[:1] if kind is Kind.NORM else results)
                if x is out or (_storage(x) is not None and x.numel() * _SMALL >= out.numel())
                if x.untyped_storage() not in given and not x.storage_offset()
            }
            layouts = {index: Layout.of(x) for index, x in wanted.items()}
        if 0 not in wanted:
            return False
        args = without_measuring(func, args, results) or args
        parts = [self._part(arg, views, out) for arg in args]
        keywords = {name: self._part(arg, views, out) for name, arg in kwargs.items()}
        recipe = Recipe(func, parts, keywords, layouts, out.device, target is not None)
        costly = kind is Kind.PRODUCT or any(fact.costly for fact in facts)
        expands &= kind is Kind.OTHER
        holds = holds and not expands and kind is Kind.OTHER
        self._add(recipe, _Facts(layer, depth, costly, expands, kind, holds), wanted)
        if kind is Kind.PRODUCT and not lean:
            self.recent.append(out)
        elif expands and self.keep != "inputs" and (costly or layer is None):
            self.recent += (x for x in operands if id(x) in views)
        return kind is not Kind.FACTORY

    def _part(self, arg: object, views: dict[int, View], out: Tensor) -> object:
        if isinstance(arg, (list, tuple)):
            return [self._part(item, views, out) for item in arg]
        if not isinstance(arg, Tensor):
            return arg
        if id(arg) in views:
            return views[id(arg)]
        # A norm's vectors and the like may change unseen, as running statistics do.
        is_vector = arg.numel() == max(arg.shape, default=1) and arg.numel() < out.numel()
        return arg.detach().clone() if is_vector else self._source(arg)

    def _note_cat(self, args: Args, kwargs: Kwargs, views: dict[int, View], out: Tensor) -> None:
        axis = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % out.dim()
        given = [(x, views.get(id(x))) for x in args[0] if x.numel()]
        facts = [None if view is None else self.facts[view.recipe] for _, view in given]
        # One that only joins branches of a layer is an operator like any other.
        within = all(fact and fact.layer and not fact.is_new for fact in facts)
        within = within and not any(view and view.recipe.is_cat for _, view in given)
        pieces: list[Piece] = []
        for (x, view), fact in zip(given, facts):
            # A concatenation gives its own pieces, so that nesting stays linear.
            if view and fact and not fact.costly and (own := pieces_of(view, axis, out.dtype)):
                pieces += own
            else:
                whole = view if within and view else self._as_piece(x, view, fact)
                pieces.append(Piece(whole, (0,) * x.dim(), x.shape))
        recipe = Recipe(_CAT, (pieces, axis), {}, {0: Layout.of(out)}, out.device)
        earlier = [self.facts[one] for one in recipe.earlier]
        depth = 1 + max((fact.depth for fact in earlier), default=0)
        if within:
            costly = any(fact.costly for fact in earlier)
            return self._add(recipe, _Facts(earlier[0].layer, depth, costly), {0: out})
        known = [source.widths for source in recipe.sources]
        known += [fact.layer.widths for fact in earlier if fact.layer]
        widths: Widths = next((one for one in known if one is not None), {})
        for source in recipe.sources:
            source.widths = widths
        self.layers += 1
        self.recent = []
        return self._add(recipe, _Facts(_Layer(out.numel(), widths), depth), {0: out})

    def _as_piece(self, x: Tensor, view: View | None, fact: _Facts | None) -> Source | View:
        """A piece is kept, unless it is a cheap function of a concatenation or of less than it."""
        if view is not None and fact is not None and not (fact.is_new or view.recipe.is_read):
            if fact.layer and not (fact.costly or fact.holds) and fact.depth < _LONGEST // 3:
                return view
            if self.keep == "inputs":
                for recipe in view.recipe.earlier if fact.expands else [view.recipe]:
                    recipe.is_piece = True
                return view
            if fact.expands and self._keep_recent(view.recipe.earlier):
                return view
            if fact.layer and not fact.holds and 2 * x.numel() > fact.layer.elements:
                self._blame(x)
            self.recent.append(x)
            self._keep_recent([view.recipe])
        source = self._source(x)
        if x.untyped_storage().nbytes() > x.nbytes:
            source.copy()  # or it would keep alive all that it was cut from
        return source

    def _keep_recent(self, recipes: Iterable[Recipe]) -> bool:
        """Keep these results, and that of the last product before them, which is then not run
        again. Returns whether all of these were still at hand."""
        views = ((self._view(x), x) for x in self.recent)
        at_hand = {view.recipe: x for view, x in views if view is not None and view.is_whole()}
        complete = all(recipe in at_hand or recipe.is_read for recipe in recipes)
        pending, seen = list(recipes), set()
        while pending:
            if (recipe := pending.pop()) in seen:
                continue
            seen.add(recipe)
            fact = self.facts[recipe]
            if fact.costly and fact.kind is not Kind.PRODUCT:
                pending += recipe.earlier
            if recipe in at_hand and len(recipe.layouts) == 1:
                recipe.read_from(self._source(at_hand[recipe]))
                self.facts[recipe] = _Facts(None, 1)
        return complete

    def _add(self, recipe: Recipe, facts: _Facts, results: dict[int, Tensor]) -> None:
        self.count += 1
        recipe.number, recipe.layer, self.facts[recipe] = self.count, self.layers, facts
        for index, x in results.items():
            # torch counts a write once the operator has returned.
            version = _torch.version(x) + 1 if recipe.in_place else 0
            self.recipes[x.untyped_storage()] = recipe, index, version

    def _view(self, x: Tensor) -> View | None:
        known = self.recipes.get(x.untyped_storage()) if _torch.has_storage(x) else None
        if known is None or _storage(x) is None:
            return None
        recipe, index, version = known
        if (x.dtype, _torch.version(x)) != (recipe.layouts[index].dtype, version):
            return None
        return View(recipe, index, x.shape, x.stride(), int(x.storage_offset()))

    def _source(self, x: Tensor) -> Source:
        self._note_kept(x)
        readers = self.sources.setdefault(x.untyped_storage(), WeakValueDictionary())
        key = x.shape, x.stride(), x.storage_offset(), x.dtype, _torch.version(x)
        source = readers.get(key)
        exposed = _is_exposed(x) and not _is_weight(x)
        if source is None or (exposed and not torch.equal(source.values, x)):
            source = readers[key] = Source(x)
            if exposed:
                source.copy()
        return source

    def _is_kept(self, x: Tensor) -> bool:
        return _is_weight(x) or self.guarded.get(x.untyped_storage()) == _torch.version(x)

    def _before_write(self, written: list[Tensor]) -> None:
        for x in written:
            if x.layout == torch.strided and _torch.has_storage(x):
                known = self.recipes.pop(storage := x.untyped_storage(), None)
                # Where the version does not move, as under `.data`, backward reads the new values.
                if (shared := self.written.pop(storage, None)) is not None:
                    shared.append(storage)
                if known and self.facts[known[0]].layer and (shared or _is_exposed(x)):
                    self._blame(x)
                for source in list(self.sources.pop(storage, {}).values()):
                    source.copy()

    def _note_detached(self, x: Tensor) -> None:
        """`numpy()` detaches first. Only afterwards does the storage show that it was called."""
        storage = _storage(x)
        if storage is not None and x.is_cpu and storage.resizable():
            sources = [s for s in self.sources.get(storage, {}).values() if s.original is not None]
            if sources or storage in self.recipes:
                self.detached.append((x.detach(), {s: s.values.clone() for s in sources}))

    def _drop_exposed(self) -> None:
        """NumPy writes unseen, so what it can reach counts as written."""
        detached, self.detached = self.detached, []
        for x, copies in detached:
            if _is_exposed(x):
                for source, values in copies.items():
                    source.copy(values)
                self._before_write([x])

    # What autograd saves.

    def pack(self, x: Tensor) -> Callable[[], Tensor]:
        """Save `x` or its recipe. Under such hooks torch checks no version, so this does."""
        with _torch.without_subclasses():
            self._drop_exposed()
            view = self._view(x)
            if view is not None and not self.facts[view.recipe].is_new:
                view.recipe.saved = True
                self.saved.add(view.recipe)
                self.guarded[x.untyped_storage()] = _torch.version(x)
                written = self.written.setdefault(x.untyped_storage(), [])
                with _torch.without_dispatch_modes():  # for speed
                    version = Version(x)
                return functools.partial(_rebuild, self.builder, view, self.count, version, written)
            self._note_kept(x)
            if self.outer is not None:
                paused, self.paused = self.paused, True
                try:
                    return functools.partial(self.outer[1], self.outer[0](x))
                finally:
                    self.paused = paused
            if (storage := _storage(x)) is not None:
                self.guarded[storage] = _torch.version(x)
            # An output that held itself would never be freed.
            return functools.partial(_checked, x if x.is_leaf else x.detach(), _torch.version(x))

    def finish(self, out: object) -> nn.Module | None:
        """Writes are unseen from now on, so copy what the caller or a hook can still reach."""
        with _torch.without_subclasses(), torch.no_grad():
            self._drop_exposed()
            if self.keep == "narrow":
                self._keep_recent([v.recipe for x in tensors_in(out) if (v := self._view(x))])
            self.recent = []
            self.recipes.clear()
            sources = self._needed_sources()
            originals = [source.release() for source in sources]
            for source, original in zip(sources, originals):
                tensor = None if original is None else original()
                if tensor is None or not _is_weight(tensor):
                    guarded = self.guarded.get(source.values.untyped_storage()) == source.version
                    source.settle(tensor is not None and not guarded, self.outer)
        return next(
            (next(iter(kept.values())) for kept in self.kept.values() if len(kept) > 2), None
        )

    def _needed_sources(self) -> list[Source]:
        """The sources of the saved recipes, in a fixed order that an outer checkpoint relies on."""
        needed, pending = set(), list(self.saved)
        while pending:
            if (recipe := pending.pop()) not in needed:
                needed.add(recipe)
                pending += recipe.earlier
        in_order = sorted(needed, key=lambda recipe: recipe.number)
        return list({source: None for recipe in in_order for source in recipe.sources})

    # What cannot be rebuilt.

    def _note_lost(self, operands: list[Tensor], views: dict[int, View], out: Tensor) -> None:
        for x in operands if views or self.lost else ():
            if (storage := _storage(x)) is not None and out.numel() * 2 >= x.numel():
                if storage in self.lost:
                    self.lost[out.untyped_storage()] = self.lost[storage]
                elif id(x) in views and self.facts[views[id(x)].recipe].layer is not None:
                    self._blame(out)

    def _blame(self, x: Tensor) -> None:
        self.lost[x.untyped_storage()] = _torch.running_module() or nn.Module()

    def _note_kept(self, x: Tensor) -> None:
        if self.lost and (storage := _storage(x)) is not None and storage in self.lost:
            self.kept.setdefault(type(self.lost[storage]), {}).setdefault(
                x.shape, self.lost[storage]
            )


_CAT, _DETACH = torch.ops.aten.cat.default, torch.ops.aten.detach.default
_SYNC_NORM = torch.ops.aten.batch_norm_elemt.default  # the last step of SyncBatchNorm's Function


def _operands(args: Args) -> list[Tensor]:
    flat = (x for arg in args for x in (arg if isinstance(arg, (list, tuple)) else (arg,)))
    return [x for x in flat if isinstance(x, Tensor)]


def _storage(x: object) -> UntypedStorage | None:
    """None for anything but a dense tensor whose values are at its address."""
    if not isinstance(x, Tensor) or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if x.layout != torch.strided or x.is_nested or x.is_quantized or x.is_neg() or x.is_conj():
        return None
    return None if x.is_inference() or _torch.is_symbolic_zero(x) else x.untyped_storage()


def _is_exposed(x: Tensor) -> bool:
    """Whether its memory is shared with something other than torch, such as a NumPy array."""
    return x.is_cpu and not x.untyped_storage().resizable()


def _is_weight(x: Tensor) -> bool:
    """A weight is never copied. Its version is checked, as when torch saves it."""
    return isinstance(_torch.base_of(x), nn.Parameter)


@_torch.never_compiled
def _rebuild(
    builder: Builder,
    view: View,
    recipes_before: int,
    version: Version,
    written: list[UntypedStorage],
) -> Tensor:
    version.check()
    if written:
        x = torch.empty(0, dtype=view.recipe.layouts[view.result].dtype, device=view.recipe.device)
        return x.set_(written[0], view.offset, view.size, view.strides)
    with _torch.without_subclasses(), torch.no_grad(), no_autocast(view.recipe.device):
        return builder.build(view, recipes_before)


def _checked(x: Tensor, version: int) -> Tensor:
    with _torch.without_subclasses():
        if (now := _torch.version(x)) != version:
            raise changed_in_place(tuple(x.shape), version, now)
    return x
