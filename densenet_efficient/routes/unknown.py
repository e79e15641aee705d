"""Runs dense blocks of classes that this package does not know.

A block that is equivalent to stock layers is fused. Otherwise its own forward runs, and autograd
saves recipes for rebuilding its concatenations instead of the tensors.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from .. import _torch
from ..guards.context import autocast_dtype, transformed
from ..guards.layout import empty_in_format, is_channels_last
from ..guards.modules import has_hooks_within
from ..recompute.snapshot import HOST_GENERATORS, RandomState, Snapshot, torch_generators
from .checkpointed import Lean, can_run_again, run_twice
from .choose import FORCED, call_block, why_plain_operators
from .forcing import forced_route, restore_forced_choices
from .plan import (
    Plan,
    Routed,
    choices,
    fused_plan,
    recipes_plan,
    run_plan,
    warn_of_feature_extraction,
)
from .read import Reader
from .records import Layers
from .sketch import REENTRANT, sketch
from .subclasses import bare, for_subclass

_classes: dict[type, type["UnknownBlock"]] = {}
_failures: WeakKeyDictionary[nn.Module, dict[object, str]] = WeakKeyDictionary()
_MOST_FAILURES = 32
_reentrant: WeakSet[nn.Module] = WeakSet()  # blocks that call a reentrant checkpoint


class Options(NamedTuple):
    """Pickled models name this class."""

    unfusable: str | None  # why `convert` found that the block cannot be fused, or None
    recompute_bottleneck: bool = False
    lean: Lean = "pieces"


class UnknownBlock(Routed):
    """The base class that `efficient_class` adds to the user's own."""

    _dense_options = Options("it is a slice of a block")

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
        # A failed attempt has to be undone, so failures are cached instead of repeated.
        failures = _failures.get(self._identity(), {})
        for training in _grad_modes(x) if failures else ():
            if (known := failures.get((_configuration(self, x), training))) is not None:
                return self._recipes_plan(known)
        if len(failures) >= _MOST_FAILURES:
            return self._recipes_plan(
                f"fusing it failed for {_MOST_FAILURES} configurations, so it is no longer tried"
            )
        attempt, training = _Attempt([self], x), _grad_modes(x)[0]
        with torch.set_grad_enabled(training[0]):
            plan = self._fused_plan(x, following, attempt)
        if not isinstance(plan, str):
            return plan
        attempt.undo()
        _failures.setdefault(self._identity(), {})[_configuration(self, x), training] = plan
        return self._recipes_plan(plan)

    def _fused_plan(
        self, x: Tensor, following: Sequence[nn.Module], attempt: "_Attempt"
    ) -> Plan | str:
        values = bare(x)
        # `explain` runs without gradients, but is to give the route of a training step.
        like = values if choices.value is None else values.detach().clone().requires_grad_()
        read = functools.partial(sketch, self._forward_plain, like, on_draw=attempt.before_a_draw)
        layers = REENTRANT if self._identity() in _reentrant else read()
        if layers == REENTRANT:
            attempt.undo()
            _reentrant.add(self._identity())
            layers = read(checkpoints="any")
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
        size = batch, int(guard_scalar(x.shape[1])), *sides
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
        """Return the modules of the user's model that this block calls, in order."""
        return [self]

    def _plan_of(self, layers: Layers, x: Tensor, following: Sequence[nn.Module]) -> Plan:
        whole = layers.order is None or layers.order.is_permutation()
        pooling = Reader(x).pooling(following, layers.channels) if whole else None
        return fused_plan(x, layers, pooling, self._dense_options.recompute_bottleneck)

    def _recipes_plan(self, reason: str) -> Plan:
        _, recompute, lean = self._dense_options
        if not recompute:
            return recipes_plan(self, reason, "narrow")
        if lean != "checkpoint":
            return recipes_plan(self, reason, lean)
        plan = recipes_plan(self, reason, "inputs")
        if plan.route != "recipes" or forced_route.value is not None or not can_run_again(self):
            return plan
        run = functools.partial(run_twice, self, plan.run) if torch.is_grad_enabled() else plan.run
        return plan._replace(route="checkpoint", run=run)

    def __prepare_scriptable__(self) -> nn.Module:
        raise RuntimeError(
            f"TorchScript cannot compile a converted {type(self).__name__}. Load its state dict "
            "into the unconverted model and script that, or use torch.export"
        )

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return new_block, (self._dense_base,), self.__getstate__()


class _Attempt:
    """A snapshot of the state that tracing a block may change.

    A random generator is restored only if the block is known to be what advanced it.
    """

    def __init__(
        self, modules: Sequence[nn.Module], x: Tensor, others: Sequence[Tensor] = ()
    ) -> None:
        self._modules, self._x = Snapshot(modules, others, shared_generators=False), x
        self._host = RandomState(HOST_GENERATORS if threading.active_count() == 1 else ())
        self._drawn = RandomState(())

    def before_a_draw(self) -> None:
        self._drawn = self._drawn or RandomState(torch_generators([self._x]))

    def undo(self) -> None:
        for state in (self._modules, self._host, self._drawn):
            state.restore()


def _grad_modes(x: Tensor) -> list[tuple[bool, bool]]:
    """Return the possible (grad mode, `x.requires_grad`) pairs. `explain` must allow for two."""
    if choices.value is not None:
        return [(True, True), (True, False)]
    return [(torch.is_grad_enabled(), x.requires_grad)]


@_torch.constant_when_compiled
def _why_not_stock(
    like: tuple[tuple[int, ...], bool, torch.dtype, torch.device, bool], *ids: int
) -> str | None:
    """Return why the block cannot be fused. torch.compile runs this eagerly at compile time.

    In torch 2.11 it can pass only constants, so the modules, which it keeps alive, are passed by
    id.
    """
    modules = [ctypes.cast(address, ctypes.py_object).value for address in ids]
    first, x = modules[0], empty_in_format(*like[:4]).requires_grad_(like[4])
    forward = first._forward_plain if isinstance(first, UnknownBlock) else nn.Sequential(*modules)
    attempt = _Attempt(modules, x, [p for module in modules for p in module.parameters()])
    layers = sketch(forward, x, on_draw=attempt.before_a_draw, checkpoints="none")
    attempt.undo()
    return layers if isinstance(layers, str) else None


def _configuration(block: nn.Module, x: Tensor) -> object:
    """A key of the state that forward may branch on. A missed change only prevents fusing."""
    modules = list(block.modules())
    values = (value for module in modules for value in vars(module).values())
    settings = (v if isinstance(v, (int, float, str)) else id(v) * callable(v) for v in values)
    given = type(x), x.dtype, is_channels_last(x), autocast_dtype(x)
    return *given, *map(type, modules), *settings


def _call(block: UnknownBlock, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    if len(args) == 1 and not kwargs and isinstance(args[0], (Tensor, torch.fx.Proxy)):
        x = args[0]
        if not isinstance(x, Tensor) or x.is_floating_point():
            return call_block(block, x)  # type: ignore[arg-type]
    if proxies := [x for x in (*args, *kwargs.values()) if isinstance(x, torch.fx.Proxy)]:
        warn_of_feature_extraction(proxies[0], block._dense_label)
        return block._forward_plain(*args, **kwargs)
    with restore_forced_choices(block):
        plain = transformed() or why_plain_operators()
        plan = block._recipes_plan("it takes more than one tensor of features")
        if plain is not None:
            plan = Plan.plain(block._forward_plain, plain)
        return run_plan(plan, block, args, kwargs)


def efficient_class(base: type[nn.Module]) -> type[UnknownBlock]:
    """Return a subclass of `base` and `UnknownBlock` with the name and signature of `base`."""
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
    """Create an empty converted block when unpickling. Pickles name this function and `base`."""
    kind = efficient_class(base)
    return kind.__new__(kind)
