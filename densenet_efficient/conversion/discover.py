"""Finds the dense connectivity in a model by watching it run on an example."""

import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from .. import _torch
from .._trees import tensors_in
from ..guards.context import Args, Kwargs, OwnMode, autocast_dtype, needs_plain
from ..guards.modules import has_hooks_within, qualified_name
from ..models.blocks import Features
from ..recompute.operators import Kind, describe
from ..recompute.snapshot import Snapshot
from ..routes.checkpointed import Lean
from ..routes.forcing import use_route
from ..routes.plan import Routed
from ..routes.sketch import REENTRANT, sketch
from ..routes.subclasses import bare
from .library import ADAPTERS

_HOOKED = "it has hooks"


@dataclass(eq=False)
class _Call:
    module: nn.Module
    parent: "_Call | None"
    input: Tensor | None = None  # zeros shaped like the call's argument, if that is one tensor
    autocast: torch.dtype | None = None
    children: list["_Call"] = field(default_factory=list)
    cats: int = 0  # concatenations made by this call and the calls inside it

    def lineage(self) -> Iterator["_Call"]:
        call: _Call | None = self
        while call is not None:
            yield call
            call = call.parent


@dataclass(eq=False)
class _Cat:
    call: _Call
    pieces: list["int | _Cat"]
    size: torch.Size
    read: bool = False  # by something other than another concatenation


class Block(NamedTuple):
    """What to convert: a module, or the children of a Sequential that `span` names."""

    module: nn.Module
    unfusable: str | None = None  # why it is not a copy of the stock block
    span: tuple[str, ...] | None = None
    lean: Lean = "pieces"  # what it keeps with `recompute_bottleneck`
    group: nn.Module | None = None  # its parent, if the model has several parents of several blocks


def discover(model: nn.Module, run: Callable[[], object]) -> list[Block]:
    """Call `run`, and return the dense blocks whose classes the package does not know."""
    watcher = _Watcher(_Call(model, None))
    with Snapshot([model], list(model.parameters())), ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(
                    module.register_forward_pre_hook(watcher.enter, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(watcher.leave, always_call=True))
        with torch.no_grad(), use_route("plain"), watcher:
            run()

    reasons: dict[nn.Module, str | None] = {}
    stock = dict(_stock_blocks(watcher.root.children, reasons))
    scopes = _scopes(watcher, set(stock))
    groups = _groups(scopes, stock)
    unread = "it takes more than one tensor of features"
    blocks = {
        call.module: Block(call.module, reasons.get(call.module) or unread, group=groups.get(call))
        for call in scopes
    }
    # A block with hooks may become fusable when they are removed, so it is not marked unfusable.
    blocks |= {module: Block(module) for module in blocks if reasons.get(module) == _HOOKED}
    # A Sequential that saves recipes calls its children itself.
    copies = (block for block in stock.values() if block and block.module not in blocks)
    return [*blocks.values(), *dict.fromkeys(copies)]


def is_known(module: nn.Module) -> bool:
    converted = isinstance(module, Routed) or hasattr(module, "_dense_runs")
    return converted or qualified_name(type(module)) in ADAPTERS


def _stock_blocks(
    calls: list[_Call], reasons: dict[nn.Module, str | None]
) -> Iterator[tuple[_Call, Block | None]]:
    """Yield the outermost calls that compute standard dense layers, with None for a known class."""
    for call in calls:
        module = call.module
        if is_known(module):
            yield call, None
            continue
        if call.cats and call.input is not None and module not in reasons:
            reasons[module] = _why_not_stock(module, call)
        if reasons.get(module, "") is None:
            yield call, Block(module)
        elif call.cats:
            inner = dict(_stock_blocks(call.children, reasons))
            yield from inner.items()
            yield from _runs(call, inner) if type(module) in (nn.Sequential, Features) else ()


def _runs(call: _Call, taken: Container[_Call]) -> Iterator[tuple[_Call, Block]]:
    """Yield consecutive children of a Sequential that together compute standard dense layers."""
    named = zip(_torch.children(call.module), call.children)
    for joins, row in itertools.groupby(named, lambda one: one[1].cats > 0 and one[1] not in taken):
        names, calls = zip(*row)
        if joins and len(calls) > 1 and calls[0].input is not None:
            layers = nn.Sequential(*(child.module for child in calls))
            if _why_not_stock(layers, calls[0]) is None:
                yield from ((child, Block(call.module, span=names)) for child in calls)


def _why_not_stock(module: nn.Module, call: _Call) -> str | None:
    x = call.input
    if x is None or any(map(is_known, module.modules())) or needs_plain(x):
        return "it is not made of standard layers"
    if has_hooks_within(module.children()):
        return _HOOKED
    autocast = torch.autocast(x.device.type, call.autocast, enabled=call.autocast is not None)
    x = x.detach().requires_grad_()
    for checkpoints in ("non-reentrant", "any"):
        with Snapshot([module], list(module.parameters())), torch.enable_grad(), autocast:
            if (layers := sketch(module.forward, x, checkpoints=checkpoints)) != REENTRANT:
                break
    return layers if isinstance(layers, str) else None


def _scopes(watcher: "_Watcher", opaque: set[_Call]) -> list[_Call]:
    """For each chain of concatenations that share pieces, the innermost call around it."""
    pieces: dict[_Cat, set[int]] = {}
    holders: dict[int, list[_Call]] = {}
    for cat in watcher.cats:
        if opaque.isdisjoint(cat.call.lineage()):
            nested = (pieces.get(p, {id(p)}) if isinstance(p, _Cat) else {p} for p in cat.pieces)
            pieces[cat] = set().union(*nested)
            for piece in pieces[cat] if cat.read else ():
                holders.setdefault(piece, []).append(cat.call)

    def spanning(calls: list[_Call]) -> _Call:
        last = set(calls[-1].lineage())  # a call that spans the first and the last spans all
        return next(call for call in calls[0].lineage() if call in last)

    def outermost(call: _Call) -> _Call | None:
        return next((one for one in reversed([*call.lineage()]) if one in scopes), None)

    scopes: dict[_Call, None] = {}
    shared = {piece: spanning(calls) for piece, calls in holders.items() if len(calls) > 1}
    for piece in sorted(shared, key=lambda piece: -len([*shared[piece].lineage()])):
        if outermost(shared[piece]) is None:
            # Blocks that share an input, or that a skip connection joins, stay apart.
            inner = [outermost(call) for call in holders[piece]]
            producer = watcher.producer_of.get(piece)
            passed_on = producer and outermost(producer) and len(set(inner)) > 2
            if inner.count(None) > 1 or passed_on:
                scopes[shared[piece]] = None
    return [call for call in scopes if outermost(call) is call]


def _groups(scopes: list[_Call], stock: Iterable[_Call]) -> dict[_Call, nn.Module]:
    """The parents of blocks that come in several groups, as ESRGAN's do in threes."""
    sizes = Counter(call.parent for call in scopes)
    taken = {one for call in stock for one in call.lineage()}
    taken |= {one for call in scopes for one in [*call.lineage()][2:]}
    groups = {call for call, size in sizes.items() if size > 1 and call not in taken}
    if len(groups) < 2:
        return {}
    return {call: call.parent.module for call in scopes if call.parent and call.parent in groups}


class _Watcher(OwnMode):
    """Records the tree of module calls, and which tensors each concatenation joins."""

    def __init__(self, root: _Call) -> None:
        super().__init__()
        self.root = self.call = root
        self.cats: list[_Cat] = []
        self.values: WeakKeyDictionary[UntypedStorage, dict[object, int | _Cat]] = (
            WeakKeyDictionary()
        )
        self.numbers = itertools.count()
        self.made_by: WeakKeyDictionary[UntypedStorage, _Call] = WeakKeyDictionary()
        self.producer_of: dict[int, _Call | None] = {}  # the call that computed each piece
        # How many concatenations had been made when a cheap operator first read each tensor.
        self.first_read: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()

    def enter(self, module: nn.Module, args: tuple[object, ...], kwargs: object) -> None:
        call = _Call(module, self.call)
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and _is_dense(args[0]):
            call.input = bare(args[0]).new_zeros(()).expand(args[0].shape)
            call.autocast = autocast_dtype(call.input)
        self.call.children.append(call)
        self.call = call

    def leave(self, module: nn.Module, *_: object) -> None:
        if self.call.module is module and self.call.parent is not None:
            self.call = self.call.parent

    def run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> object:
        out = func(*args, **kwargs)
        given = [x for x in tensors_in((args, kwargs)) if _is_dense(x) and x.is_floating_point()]
        if not given or func.is_view:
            return out
        kind, results = describe(func).kind, [x for x in tensors_in(out) if _is_dense(x)]
        if kind is Kind.CAT and results:
            pieces = [self._value(x) for x in given if x.numel()]
            self.cats.append(_Cat(self.call, pieces, results[0].shape))
            self._set(results[0], self.cats[-1])
            for call in self.call.lineage():
                call.cats += 1
        elif _torch.schema(func).name == "aten::_to_copy" and results:  # as by autocast
            self._set(results[0], self._value(given[0]))
        else:
            if results and self._is_read_again(given[0], kind, results[0]):
                self._set(results[0], self._value(given[0]))
            for x in given:
                for cat in self._cats_in(x):
                    cat.read = True
                    # Scaled, normalised or dropped out, it still counts as the concatenation.
                    carries = kind in (Kind.NORM, Kind.OTHER) and x.shape == cat.size
                    if carries and results and results[0].shape == x.shape:
                        self._set(results[0], cat)
        for x in results:
            self.made_by.setdefault(x.untyped_storage(), self.call)
        return out

    def _is_read_again(self, x: Tensor, kind: Kind, out: Tensor) -> bool:
        """Whether `out` is a feature that is scaled or dropped out again for each concatenation."""
        if kind not in (Kind.NORM, Kind.OTHER) or x.shape != out.shape or self._cats_in(x):
            return False
        return self.first_read.setdefault(x.untyped_storage(), len(self.cats)) < len(self.cats)

    def _cats_in(self, x: Tensor) -> list[_Cat]:
        return [v for v in self.values.get(x.untyped_storage(), {}).values() if isinstance(v, _Cat)]

    def _set(self, x: Tensor, value: int | _Cat) -> None:
        self.values.setdefault(x.untyped_storage(), {})[x.storage_offset(), x.numel()] = value

    def _value(self, x: Tensor) -> int | _Cat:
        for cat in self._cats_in(x):
            if x.dim() == len(cat.size):  # whole, cropped, or some of its channels
                return cat
        values = self.values.setdefault(x.untyped_storage(), {})
        value = values.setdefault((x.storage_offset(), x.numel()), next(self.numbers))
        if isinstance(value, int):
            self.producer_of[value] = self.made_by.get(x.untyped_storage())
        return value


def _is_dense(x: Tensor) -> bool:
    ordinary = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    return ordinary and x.layout == torch.strided and not x.is_nested
