"""Blocks of a class that the package has never seen: fused if they amount to stock layers, and
otherwise run unchanged with recipes saved in place of their concatenations."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .. import _torch
from ..exact.context import autocast_dtype, transformed
from ..exact.layout import empty_in_format, is_channels_last
from ..exact.modules import has_hooks_within
from ..recompute.recorder import Keep
from ..recompute.snapshot import Snapshot
from .choose import FORCED, call_block, why_plain_operators
from .forcing import forced_route, restore_forced_choices
from .plan import Plan, Routed, fused_plan, recipes_plan, run_plan
from .read import Reader
from .records import Layers
from .sketch import sketch
from .subclasses import bare, for_subclass

_classes: dict[type, type["UnknownBlock"]] = {}
_failures: WeakKeyDictionary[nn.Module, dict[object, str]] = WeakKeyDictionary()
_MOST_FAILURES = 32


class Options(NamedTuple):
    """Pickled models name this class."""

    unfusable: str | None  # why it was not a copy of the stock block when it was converted
    recompute_bottleneck: bool = False
    lean: Keep = "pieces"  # what recipes then keep


class UnknownBlock(Routed):
    """The base class that `efficient_class` adds to the user's own."""

    _dense_options = Options("it is a part of a block")

    def _forward_plain(self, *args: object, **kwargs: object) -> Tensor:
        return self._dense_base.forward(self, *args, **kwargs)

    def _plan(self, x: Tensor, following: Sequence[nn.Module]) -> Plan:
        forced = forced_route.value in ("layerwise", "recipes")
        reason = FORCED if forced else self._dense_options.unfusable
        if reason is None and has_hooks_within(self.children()):
            reason = "a module in it has a hook"
        if reason is not None:
            return self._recipes_plan(reason)
        if torch.compiler.is_compiling():
            return self._compiled_plan(x, following)
        # A failed attempt is undone by rewinding random state, so it is not made on every call.
        failures = _failures.get(self._identity(), {})
        if failures and (known := failures.get(_circumstances(self, x))) is not None:
            return self._recipes_plan(known)
        if len(failures) >= _MOST_FAILURES:
            return self._recipes_plan("it has too often not been made of stock layers")
        before = Snapshot([self])
        plan = self._fused_plan(x, following, before)
        if not isinstance(plan, str):
            return plan
        before.restore()
        _failures.setdefault(self._identity(), {})[_circumstances(self, x)] = plan
        return self._recipes_plan(plan)

    def _fused_plan(
        self, x: Tensor, following: Sequence[nn.Module], before: Snapshot
    ) -> Plan | str:
        values = bare(x)
        layers = _read(self._forward_plain, values, before)
        if isinstance(layers, str):
            return layers
        plan = self._plan_of(layers, values, following)
        if values is x:
            return plan
        with Snapshot([self], buffers=False):
            rewrapped = for_subclass(plan, self, following, x)
        return rewrapped or "its input's class changes the arithmetic"

    def _compiled_plan(self, x: Tensor, following: Sequence[nn.Module]) -> Plan:
        from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

        batch, _, *sides = [n if has_static_value(n) else 8 for n in x.shape]
        size = batch, guard_scalar(x.shape[1]), *sides
        like = size, is_channels_last(x), x.dtype, x.device, x.requires_grad
        if reason := _why_not_stock(like, *[id(module) for module in self._in_turn()]):
            return self._recipes_plan(reason)
        layers = sketch(self._forward_plain, x, traced=True)
        if isinstance(layers, str):
            raise RuntimeError(
                f"{self._dense_label[0]} cannot be compiled for inputs of this size, because "
                f"{layers}. Compile with dynamic=False"
            )
        return self._plan_of(layers, x, following)

    def _in_turn(self) -> Sequence[nn.Module]:
        """The modules of the user's model that it amounts to calling, one after another."""
        return [self]

    def _plan_of(self, layers: Layers, x: Tensor, following: Sequence[nn.Module]) -> Plan:
        whole = layers.order is None or layers.order.is_permutation()
        pooling = Reader(x).pooling(following, layers.channels) if whole else None
        return fused_plan(x, layers, pooling, self._dense_options.recompute_bottleneck)

    def _recipes_plan(self, reason: str) -> Plan:
        options = self._dense_options
        return recipes_plan(
            self, reason, options.lean if options.recompute_bottleneck else "narrow"
        )

    def __prepare_scriptable__(self) -> nn.Module:
        raise RuntimeError(
            f"TorchScript cannot compile a converted {type(self).__name__}. Load its state dict "
            "into the unconverted model and script that, or use torch.export"
        )

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return new_block, (self._dense_base,), self.__getstate__()


def _read(forward: Callable[[Tensor], object], x: Tensor, before: Snapshot) -> Layers | str:
    layers = sketch(forward, x)
    if not isinstance(layers, str) and any(s.dropout for s in layers.steps) and before.torch_drew():
        return "it draws random numbers between those of its dropout"
    return layers


@_torch.constant_when_compiled
def _why_not_stock(like: tuple[Any, ...], *ids: int) -> str | None:
    """Why the block cannot be fused. The compiler runs this untraced, whenever it compiles.

    That of torch 2.11 passes only constants, so the modules, which it holds, come by their ids.
    """
    modules = [ctypes.cast(address, ctypes.py_object).value for address in ids]
    first, x = modules[0], empty_in_format(*like[:4]).requires_grad_(like[4])
    forward = first._forward_plain if isinstance(first, UnknownBlock) else nn.Sequential(*modules)
    with (before := Snapshot(modules, [p for module in modules for p in module.parameters()])):
        layers = _read(forward, x, before)
    return layers if isinstance(layers, str) else None


def _circumstances(block: nn.Module, x: Tensor) -> object:
    """A key of what a forward may branch on. If it misses a change, the block stays unfused."""
    modules = list(block.modules())
    values = (value for module in modules for value in vars(module).values())
    settings = (v if isinstance(v, (int, float, str)) else id(v) * callable(v) for v in values)
    given = type(x), x.dtype, x.requires_grad, is_channels_last(x), autocast_dtype(x)
    return *given, torch.is_grad_enabled(), *map(type, modules), *settings


def _call(block: UnknownBlock, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    if len(args) == 1 and not kwargs and isinstance(args[0], (Tensor, torch.fx.Proxy)):
        x = args[0]
        if not isinstance(x, Tensor) or x.is_floating_point():
            return call_block(block, x)  # type: ignore[arg-type]
    if any(isinstance(value, torch.fx.Proxy) for value in (*args, *kwargs.values())):
        return block._forward_plain(*args, **kwargs)
    with restore_forced_choices(block):
        plain = transformed() or why_plain_operators()
        plan = block._recipes_plan("it takes more than one tensor of features")
        if plain is not None:
            plan = Plan.plain(block._forward_plain, plain)
        return run_plan(plan, block, args, kwargs)


def efficient_class(base: type[nn.Module]) -> type[UnknownBlock]:
    """A subclass with the same name and signature."""
    if base in _classes:
        return _classes[base]

    @functools.wraps(base.forward)
    def forward(self: UnknownBlock, *args: object, **kwargs: object) -> object:
        return _call(self, args, kwargs)

    # It is this class's own method, and `has_hooks` must not take it for a replaced one.
    forward.__qualname__ = f"{base.__name__}.forward"
    members: dict[str, object] = {
        "forward": forward,
        "_dense_forward": forward,
        "_dense_base": base,
    }
    made = type(base.__name__, (UnknownBlock, base), {**members, "__module__": __name__})
    return _classes.setdefault(base, made)


def new_block(base: type[nn.Module]) -> UnknownBlock:
    """Pickled models name this function, and the user's own class."""
    kind = efficient_class(base)
    return kind.__new__(kind)
