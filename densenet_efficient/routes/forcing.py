"""`use_route`, and the record that lets a checkpoint's recomputation take the same route."""

import types
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .. import _torch
from .._setting import Setting
from ..kernels.selection import forced_backend

ROUTES = ("fused", "layerwise", "plain", "recipes")

forced_route: Setting[str] = Setting()

Forced = tuple[str | None, str | None]  # the route and the backend


def use_route(name: str) -> AbstractContextManager[None]:
    """Force dense blocks to take one route in the forward passes that this thread runs.

    If activation checkpointing recomputes such a pass, it takes the same route, even on another
    thread or after the context has exited. Tracing, export and `torch.func` always take the plain
    route.

    Args:
        name: one of "fused" (one operator for the whole block), "layerwise" (call each layer's
            modules and recompute the concatenations), "recipes" (run the block's own forward and
            rebuild its large saved tensors in backward) and "plain" (save no memory). With
            "fused", calling a block that cannot be fused raises a RuntimeError.

    Returns:
        A context manager, inside which the route is forced.

    Raises:
        ValueError: if `name` is not a route.

    Example:
        >>> import torch
        >>> from densenet_efficient import DenseNet, explain, use_route
        >>> model = DenseNet(growth_rate=4, block_config=(2, 2), efficient=True)
        >>> with use_route("layerwise"):
        ...     explain(model, torch.randn(2, 3, 8, 8))[0].route
        'layerwise'
    """
    if name not in ROUTES:
        raise ValueError(f"use_route: unknown route {name!r}; choose from {', '.join(ROUTES)}")
    return forced_route.set(name)


@dataclass
class _Forwards:
    """The routes and backends forced in a module's forward passes that may be recomputed."""

    # A checkpoint has an unpack hook of its own, which lives as long as its graph does.
    by_hook: WeakKeyDictionary[object, Forced] = field(default_factory=WeakKeyDictionary)
    without_grad: Forced = (None, None)  # a reentrant checkpoint runs forward under no_grad


_forwards: WeakKeyDictionary[nn.Module, _Forwards] = WeakKeyDictionary()


def restore_forced_choices(module: nn.Module) -> AbstractContextManager[None]:
    """During recomputation, restore the route and backend that the original forward forced.

    A choice that the current thread forces takes precedence.
    """
    if torch.compiler.is_compiling() or _torch.missing_name():
        return nullcontext()
    own, hooks = (forced_route.value, forced_backend.value), _torch.saved_tensor_hooks()
    forced, forwards = own, _forwards.get(module)
    if forwards is not None and _torch.graph_task() >= 0:
        route, backend = _being_repeated(forwards, under_hooks=hooks is not None)
        forced = own[0] or route, own[1] or backend
    if not torch.is_grad_enabled():
        _forwards.setdefault(module, _Forwards()).without_grad = forced
    elif hooks is not None and isinstance(hooks[1], types.FunctionType):
        _forwards.setdefault(module, _Forwards()).by_hook[hooks[1]] = forced
    return nullcontext() if forced == own else _forcing(forced)


def _being_repeated(forwards: _Forwards, under_hooks: bool) -> Forced:
    if not under_hooks:
        return forwards.without_grad
    live = dict(forwards.by_hook)
    for hook in _torch.unpack_hooks_of_current_node():
        if isinstance(hook, types.FunctionType) and hook in live:
            return live[hook]
    choices = set(live.values())
    return choices.pop() if len(choices) == 1 else (None, None)


@contextmanager
def _forcing(forced: Forced) -> Iterator[None]:
    with forced_route.set(forced[0]), forced_backend.set(forced[1]):
        yield
