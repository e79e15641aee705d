"""Linear memory for any dense connectivity, by saving recipes instead of tensors.

Between a concatenation and the next piece (a layer's output, which later concatenations take), a
saved tensor whose size grows with the concatenation is recomputed in backward by the operators that
computed it. A tensor whose size does not grow is kept.

While the user's forward runs unmodified, a dispatch mode records a recipe for each such tensor, and
saved-tensor hooks save the recipe instead. No module runs twice. Tensors are identified by their
storage, so views need no recipe. A "product" here is a convolution, a matmul or attention.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from .. import _torch
from .._trees import tensors_in
from ..guards.context import Args, Kwargs, Output, OwnMode, is_capturing, written_by
from . import draws
from .growth import Growth
from .operators import Kind, Operator, describe, with_known_statistics
from .recipes import Layout, Piece, Recipe, View, pieces_of
from .shadows import Shadows
from .sources import Ledger, Source, saved_with_its_version, storage_of

T = TypeVar("T")
# What is kept for backward besides a block's inputs: all tensors that do not grow with depth, only
# the pieces, or nothing. Each setting takes less memory and more time than the one before.
Keep = Literal["narrow", "pieces", "inputs"]

# For the first product after a concatenation, the second and so on: the output widths seen so
# far, each mapped to the number of elements in the first output of that width.
_Widths = dict[int, dict[int, int]]

# A tensor is not worth a recipe if it is this many times smaller than its operand or, where it
# grows with depth, than its concatenation.
_SMALL, _TINY = 8, 64
# The most operators that backward runs again in a row: after a concatenation, and elsewhere.
_LONGEST, _LONGEST_ELSEWHERE = 96, 16


def with_recipes(forward: Callable[[], T], keep: Keep = "narrow") -> tuple[T, nn.Module | None]:
    """Return the result of `forward`, and any module that still keeps memory quadratic in depth."""
    recorder = _Recorder(keep)
    with recorder, torch.autograd.graph.saved_tensors_hooks(recorder.pack, lambda read: read()):
        out = forward()
    return out, recorder.finish(out)


@dataclass
class _Layer:
    """The operators between one concatenation and the next."""

    elements: int  # of the concatenation
    widths: _Widths  # shared by the layers of a chain
    products: int = 0  # how many have run so far

    def grows(self, width: int, elements: int) -> bool:
        """Whether the layer's next product, whose result has this size, widens with depth."""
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
    holds: bool = False  # whether only this recipe keeps an operand of a similar size alive
    recurs: bool = False  # whether it is a cheap function of a feature that many layers read

    @property
    def is_new(self) -> bool:
        """Whether no operator has written to the tensor yet, though an extension may have."""
        return self.kind is Kind.FACTORY


class _Recorder(OwnMode):
    def __init__(self, keep: Keep) -> None:
        super().__init__()
        self.keep, self.paused, self.count = keep, False, 0
        self.ledger, self.shadows, self.growth = Ledger(), Shadows(), Growth()
        self.facts: WeakKeyDictionary[Recipe, _Facts] = WeakKeyDictionary()
        self.widths: WeakKeyDictionary[Source, _Widths] = WeakKeyDictionary()  # of its chain
        # The first layer in which a cheap operator read each tensor.
        self.first_read: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        # Held until the next concatenation, which shows whether they were a layer's last product.
        self.recent: list[Tensor] = []

    @property
    def layers(self) -> int:
        return len(self.growth.joined)

    def run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> object:
        operator = describe(func)
        if func is _DETACH and storage_of(args[0]) is not None:
            self.ledger.note_detached(args[0], args[0] in self.shadows)
        if operator.kind is Kind.VIEW or (self.paused and not operator.writes):
            return func(*args, **kwargs)
        self._before_write(self.ledger.newly_exposed())
        if operator.random:
            args, kwargs = draws.with_named_generator(args, kwargs)
        operands = _operands((*args, *kwargs.values()))
        storages = [storage_of(x) for x in operands]
        dense = [x for x, storage in zip(operands, storages) if storage is not None]
        views = {id(x): view for x in dense if (view := self.shadows.view(x)) is not None}
        sealed = [x for x in dense if id(x) in views and _torch.is_sealed(x)]
        if operator.in_place and not operator.overwrites and self._filled_unseen(args[0], views):
            del views[id(args[0])]
        if operator.writes:
            self._before_write(written := written_by(func, args, kwargs))
            if operator.increments_versions:
                torch.autograd.graph.increment_version(written)

        repeatable = len(dense) == len(operands) and not self.paused
        repeatable &= operator.kind is not Kind.UNREPEATABLE
        if not (torch.is_grad_enabled() or func is _SYNC_NORM):
            # In an autograd Function a kernel may write through a pointer. Only a seal detects it.
            repeatable &= bool(sealed) and operator.kind is not Kind.CAT
        again: Callable[..., Output] = func
        if operator.random and repeatable:
            device = draws.device_of(args, kwargs)
            repeatable = device.type != "meta" and not is_capturing(device)
        if operator.random and repeatable:
            result, again = draws.draw(func, args, kwargs)
        else:
            result = func(*args, **kwargs)

        results = result if isinstance(result, (tuple, list)) else [result]
        made = [x for x in results if storage_of(x) is not None]
        from_weights = bool(dense) and all(map(self.ledger.is_weight, dense))
        # A result computed only from weights is kept: an optimizer may change them before backward.
        if repeatable and made and made[0] is results[0] and not from_weights:
            if operator.kind is Kind.CAT and made[0].numel() > 1:
                self._note_cat(args, kwargs, views, made[0])
            elif made[0].numel() > 1:
                self._note(again, operator, args, kwargs, operands, views, results)
        joins = operator.kind is Kind.CAT and not from_weights
        grows = joins or not operands or self.growth.descends(storages)
        for x in made:
            self.ledger.note_made(x, from_weights)
            if grows:
                self.growth.note(x, x in self.shadows and operator.kind is not Kind.FACTORY)
        if operator.kind is not Kind.UNREPEATABLE:
            self.shadows.seal_again(sealed)
        return result

    def _filled_unseen(self, x: Tensor, views: dict[int, View]) -> bool:
        """Whether an extension may have written to this new tensor. Zeros can be checked."""
        if id(x) not in views or not self.facts[recipe := views[id(x)].recipe].is_new:
            return False
        return "zeros" not in str(recipe.operator) or is_capturing(x.device) or bool(x.any())

    def _note(
        self,
        func: Callable[..., Output],
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
        operands: list[Tensor],
        views: dict[int, View],
        results: Sequence[Tensor],
    ) -> None:
        """Record a recipe for `results` if they should be recomputed and can be."""
        out, kind, lean = results[0], operator.kind, self.keep != "narrow"
        cheap = not (kind is Kind.PRODUCT or operator.in_place)
        features = [x for x in operands if cheap and self._recurs(x, views.get(id(x)), out)]
        target = views.get(id(args[0])) if operator.in_place else None
        views = {k: v for k, v in views.items() if v is target or not self.facts[v.recipe].is_new}
        facts = [self.facts[view.recipe] for view in views.values()]
        layer = next((fact.layer for fact in facts if fact.layer is not None), None)
        recurs = kind is not Kind.PRODUCT and (bool(features) or any(f.recurs for f in facts))
        others = [x for x in operands if id(x) not in views and all(x is not f for f in features)]
        largest = max((x.numel() for x in operands if id(x) in views or lean), default=0)
        expands = not operator.in_place and out.nbytes > sum(x.nbytes for x in operands)
        large = (x for x in others if x.numel() * _SMALL > out.numel())
        holds = kind is not Kind.PRODUCT and not all(map(self.ledger.is_kept, large))
        if operator.in_place and target is None:
            return
        if kind is Kind.PRODUCT:
            # A product of rebuilt tensors alone, as in attention, is rebuilt with them.
            unweighted = sum(fact.layer is not None for fact in facts) > 1
            width = out.shape[operator.channel_axis] if out.dim() else 1
            if layer and not (unweighted or layer.grows(width, out.numel())):
                layer = None
            if layer is None and not lean:
                return
        elif not operator.in_place and out.numel() * _SMALL < largest:
            if not (recurs or (layer and out.numel() * _TINY >= layer.elements)):
                return
        elif layer is None and not lean:
            # A norm saves its input anyway, so its result can be rebuilt from that.
            starts = expands or (kind is Kind.NORM and self.ledger.outer is None)
            if not starts and (holds or not (views or recurs)):
                return
        depth = 1 + max((fact.depth for fact in facts), default=0)
        if not lean and depth > (_LONGEST if layer else _LONGEST_ELSEWHERE):
            return
        if any(x.dim() and x.device != out.device for x in operands):
            return

        if target is not None:
            wanted, layouts = {0: out}, {0: target.recipe.layouts[target.result]}
        else:
            given = [x.untyped_storage() for x in operands]
            wanted = {
                index: x
                for index, x in enumerate(results[:1] if kind is Kind.NORM else results)
                if x is out or (storage_of(x) is not None and x.numel() * _SMALL >= out.numel())
                if x.untyped_storage() not in given and not x.storage_offset()
            }
            layouts = {index: Layout.of(x) for index, x in wanted.items()}
        if 0 not in wanted:
            return
        args = with_known_statistics(func, args, results) or args
        parts = [self._part(arg, views, out) for arg in args]
        keywords = {name: self._part(arg, views, out) for name, arg in kwargs.items()}
        recipe = Recipe(func, parts, keywords, layouts, out.device, target is not None)
        costly = kind is Kind.PRODUCT or any(fact.costly for fact in facts)
        expands &= kind is Kind.OTHER
        holds = holds and not expands and kind is Kind.OTHER
        self._add(recipe, _Facts(layer, depth, costly, expands, kind, holds, recurs), wanted)
        if kind is Kind.PRODUCT and not lean:
            self.recent.append(out)
        elif kind is Kind.PRODUCT and self.keep == "inputs":
            recipe.stays_if_saved = True
        elif expands and self.keep != "inputs" and (costly or layer is None):
            self.recent += (x for x in operands if id(x) in views)

    def _recurs(self, x: Tensor, view: View | None, out: Tensor) -> bool:
        """Whether an earlier layer has also read the feature map `x`. If so, keep `x`."""
        if x.dim() < 2 or x.numel() * _SMALL < out.numel() or self.ledger.is_weight(x):
            return False
        if view is not None and (self.facts[view.recipe].layer or self.facts[view.recipe].is_new):
            return False
        if self.first_read.setdefault(x.untyped_storage(), self.layers) == self.layers:
            return False
        if view is not None and not view.recipe.is_read:
            if self.keep == "inputs":
                view.recipe.stays = True
                self.facts[view.recipe] = _Facts(None, 1)
            else:
                self.recent.append(x)
                self._keep_recent([view.recipe])
        return True

    def _part(self, arg: object, views: dict[int, View], out: Tensor) -> object:
        if isinstance(arg, (list, tuple)):
            return [self._part(item, views, out) for item in arg]
        if not isinstance(arg, Tensor):
            return arg
        if id(arg) in views:
            return views[id(arg)]
        # Copy vectors, because running statistics change without incrementing their version.
        is_vector = arg.numel() == max(arg.shape, default=1) and arg.numel() < out.numel()
        return arg.detach().clone() if is_vector else self._source(arg)

    def _note_cat(self, args: Args, kwargs: Kwargs, views: dict[int, View], out: Tensor) -> None:
        axis = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % out.dim()
        given = [(x, views.get(id(x))) for x in args[0] if x.numel()]
        facts = [None if view is None else self.facts[view.recipe] for _, view in given]
        # A concatenation that only joins branches within a layer does not start a new layer.
        within = all(fact and fact.layer and not fact.is_new for fact in facts)
        within = within and not any(view and view.recipe.is_cat for _, view in given)
        pieces: list[Piece] = []
        for (x, view), fact in zip(given, facts):
            # Replace a nested concatenation by its own pieces, so that memory stays linear.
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
        known = [self.widths.get(source) for source in recipe.sources]
        known += [fact.layer.widths for fact in earlier if fact.layer]
        widths: _Widths = next((one for one in known if one is not None), {})
        for source in recipe.sources:
            self.widths[source] = widths
        self.growth.note_cat(out, axis)
        self.recent = []
        return self._add(recipe, _Facts(_Layer(out.numel(), widths), depth), {0: out})

    def _as_piece(self, x: Tensor, view: View | None, fact: _Facts | None) -> Source | View:
        """Keep the piece `x`, unless it is cheap to rebuild from tensors that are kept anyway."""
        if view is not None and fact is not None and not (fact.is_new or view.recipe.is_read):
            cheap = not (fact.costly or fact.holds) and fact.depth < _LONGEST // 3
            if cheap and (fact.layer or fact.recurs):
                return view
            if self.keep == "inputs":
                for recipe in view.recipe.earlier if fact.expands else [view.recipe]:
                    recipe.stays = True
                return view
            if fact.expands and self._keep_recent(view.recipe.earlier):
                return view
            self.recent.append(x)
            self._keep_recent([view.recipe])
        source = self._source(x)
        if x.untyped_storage().nbytes() > x.nbytes:
            source.copy()  # a slice would keep its whole storage alive
        return source

    def _keep_recent(self, recipes: Iterable[Recipe]) -> bool:
        """Keep the results of `recipes` and of the last product before them, to avoid rerunning it.

        Returns whether all the results of `recipes` were still available.
        """
        views = ((self.shadows.view(x), x) for x in self.recent)
        available = {view.recipe: x for view, x in views if view is not None and view.is_whole()}
        complete = all(recipe in available or recipe.is_read for recipe in recipes)
        pending, seen = list(recipes), set()
        while pending:
            if (recipe := pending.pop()) in seen:
                continue
            seen.add(recipe)
            fact = self.facts[recipe]
            if fact.costly and fact.kind is not Kind.PRODUCT:
                pending += recipe.earlier
            if recipe in available and len(recipe.layouts) == 1:
                recipe.read_from(self._source(available[recipe]))
                self.facts[recipe] = _Facts(None, 1)
        return complete

    def _add(self, recipe: Recipe, facts: _Facts, results: dict[int, Tensor]) -> None:
        self.count += 1
        recipe.number, recipe.layer, self.facts[recipe] = self.count, self.layers, facts
        for index, x in results.items():
            self.shadows.add(x, recipe, index)

    def _source(self, x: Tensor) -> Source:
        self.growth.note_source(source := self.ledger.source(x))
        return source

    def _before_write(self, written: Iterable[Tensor]) -> None:
        for x in written:
            if x.layout == torch.strided and _torch.has_storage(x):
                self.shadows.drop(x)
                self.ledger.before_write(x)

    def pack(self, x: Tensor) -> Callable[[], Tensor]:
        """Save `x` or its recipe."""
        with _torch.without_subclasses():
            with _torch.without_dispatch_modes():
                self._before_write(self.ledger.newly_exposed())
                view = None if storage_of(x) is None else self.shadows.view(x)
                if view is not None and not self.facts[view.recipe].is_new:
                    self.ledger.note_saved(x)
                    return self.shadows.save(x, view, self.count)
                if (outer := self.ledger.outer) is None and storage_of(x) is not None:
                    return self.ledger.save(x)
            if outer is None:
                return saved_with_its_version(x)
            if storage_of(x) is not None:
                self.ledger.note_saved(x)
            paused, self.paused = self.paused, True
            try:
                return functools.partial(outer[1], outer[0](x))
            finally:
                self.paused = paused

    def finish(self, out: object) -> nn.Module | None:
        with _torch.without_subclasses(), torch.no_grad():
            self._before_write(self.ledger.newly_exposed())
            if self.keep == "narrow":
                views = (self.shadows.view(x) for x in tensors_in(out) if storage_of(x) is not None)
                self._keep_recent([view.recipe for view in views if view is not None])
            self.recent = []
            self.ledger.finalize(self.shadows.close())
        return self.growth.culprit()


_CAT, _DETACH = torch.ops.aten.cat.default, torch.ops.aten.detach.default
_SYNC_NORM = torch.ops.aten.batch_norm_elemt.default  # the last step of SyncBatchNorm's Function


def _operands(args: Args) -> list[Tensor]:
    flat = (x for arg in args for x in (arg if isinstance(arg, (list, tuple)) else (arg,)))
    return [x for x in flat if isinstance(x, Tensor)]
