"""Finds the dense connectivity in a model by watching it run on an example."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from .. import _torch
from .._trees import tensors_in
from ..ops.context import OwnMode, needs_plain
from ..ops.modules import has_hooks_within, qualified_name
from ..ops.snapshot import Snapshot
from ..routes.choose import Routed
from ..routes.forcing import use_route
from ..routes.sketch import sketch
from ..routes.subclasses import bare
from .library import ADAPTERS


@dataclass(eq=False)
class _Call:
    module: nn.Module
    parent: "_Call | None"
    input: Tensor | None = None  # a blank like its argument, if that is one tensor
    children: list["_Call"] = field(default_factory=list)
    cats: int = 0  # made by it and by all that it calls

    def lineage(self) -> Iterator["_Call"]:
        call: _Call | None = self
        while call is not None:
            yield call
            call = call.parent


@dataclass(eq=False)
class _Cat:
    call: _Call
    pieces: list["int | _Cat"]
    read: bool = False  # by something other than another concatenation


def discover(model: nn.Module, run: Callable[[], object]) -> dict[nn.Module, str | None]:
    """The modules to convert, each with why it is not a copy of the stock block, if it is not."""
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
    opaque = set(_copies(watcher.root.children, reasons))
    found = {call.module: None for call in opaque if not _is_known(call.module)}
    scopes = set(_scopes([cat for cat in watcher.cats], opaque))
    outermost = (
        call for call in scopes if not scopes & set(itertools.islice(call.lineage(), 1, None))
    )
    unread = "it takes more than one tensor of features"
    return {call.module: reasons.get(call.module) or unread for call in outermost} | found


def _is_known(module: nn.Module) -> bool:
    return isinstance(module, Routed) or qualified_name(type(module)) in ADAPTERS


def _copies(calls: list[_Call], reasons: dict[nn.Module, str | None]) -> Iterator[_Call]:
    """The outermost calls of blocks that are known already, or amount to stock layers."""
    for call in calls:
        module = call.module
        if call.cats and call.input is not None and not _is_known(module) and module not in reasons:
            reasons[module] = _why_not_stock(module, call.input)
        if _is_known(module) or reasons.get(module, "") is None:
            yield call
        elif call.cats:
            yield from _copies(call.children, reasons)


def _why_not_stock(module: nn.Module, x: Tensor) -> str | None:
    if any(map(_is_known, module.modules())) or needs_plain(x):
        return "it is not made of stock layers"
    if has_hooks_within(module.children()):
        return "a module in it had a hook when it was converted"
    with Snapshot([module], list(module.parameters())), torch.enable_grad():
        layers = sketch(module.forward, x)
    return layers if isinstance(layers, str) else None


def _scopes(cats: list[_Cat], opaque: set[_Call]) -> Iterator[_Call]:
    """For each piece that several concatenations hold, the innermost call that makes them all."""
    pieces: dict[_Cat, set[object]] = {}
    holders: dict[object, list[_Call]] = {}
    for cat in cats:
        if opaque.isdisjoint(cat.call.lineage()):
            pieces[cat] = set().union(*(pieces.get(p, {p}) for p in cat.pieces))  # type: ignore[arg-type]
            for piece in pieces[cat] if cat.read else ():
                holders.setdefault(piece, []).append(cat.call)
    for calls in {(calls[0], calls[-1]) for calls in holders.values() if len(calls) > 1}:
        # A call that spans the first and the last spans all between them.
        last = set(calls[1].lineage())
        yield next(call for call in calls[0].lineage() if call in last)


class _Watcher(OwnMode):
    def __init__(self, root: _Call) -> None:
        super().__init__()
        self.root = self.call = root
        self.cats: list[_Cat] = []
        self.values: WeakKeyDictionary[UntypedStorage, dict[object, int | _Cat]] = (
            WeakKeyDictionary()
        )
        self.numbers = itertools.count()

    def enter(self, module: nn.Module, args: tuple[object, ...], kwargs: object) -> None:
        call = _Call(module, self.call)
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and _is_dense(args[0]):
            call.input = bare(args[0]).new_zeros(()).expand(args[0].shape)
        self.call.children.append(call)
        self.call = call

    def leave(self, module: nn.Module, *_: object) -> None:
        if self.call.module is module and self.call.parent is not None:
            self.call = self.call.parent

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        out = func(*args, **(kwargs or {}))
        given = [x for x in tensors_in((args, kwargs)) if _is_dense(x) and x.is_floating_point()]
        if not given or func.is_view:
            return out
        if func is torch.ops.aten.cat.default and _is_dense(out):
            self.cats.append(_Cat(self.call, [self._value(x) for x in given if x.numel()]))
            self._place(out)[0][self._place(out)[1]] = self.cats[-1]
            for call in self.call.lineage():
                call.cats += 1
        elif _torch.schema(func).name == "aten::_to_copy" and _is_dense(out):  # as by autocast
            self._place(out)[0][self._place(out)[1]] = self._value(given[0])
        else:
            for x in given:
                for value in self.values.get(x.untyped_storage(), {}).values():
                    if isinstance(value, _Cat):
                        value.read = True
        return out

    def _place(self, x: Tensor) -> tuple[dict[object, int | _Cat], object]:
        return self.values.setdefault(x.untyped_storage(), {}), (x.storage_offset(), x.numel())

    def _value(self, x: Tensor) -> int | _Cat:
        values, key = self._place(x)
        return values.setdefault(key, next(self.numbers))


def _is_dense(x: Tensor) -> bool:
    ordinary = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    return ordinary and x.layout == torch.strided and not x.is_nested
