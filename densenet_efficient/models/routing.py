"""Chooses each block's route and backend, and runs it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from .._setting import Setting
from ..kernels.selection import choose_backend
from ..ops.context import needs_plain
from . import fusable
from .fused import run_fused
from .layerwise import run_layerwise

ROUTES = ("fused", "layerwise", "plain")

_forced: Setting[str] = Setting()
# While `explain` runs: each block called, with its route, its backend and the reason.
choices: Setting[list[tuple[nn.Module, str, str, str]]] = Setting()


def use_route(name: str) -> AbstractContextManager[None]:
    """Force the route of the forward passes that this thread runs inside the context.

    Forcing "fused" on a block that cannot be fused is an error. Tracing, export and `torch.func`
    take the plain route whatever is forced.
    """
    if name not in ROUTES:
        raise ValueError(f"use_route: unknown route {name!r}; choose from {', '.join(ROUTES)}")
    return _forced.set(name)


def run_block(block: Any, x: Tensor, following: nn.Module | None = None) -> tuple[Tensor, bool]:
    """The block's output, or else that of the `following` transition; and whether it is that."""
    forced = _forced.value
    reason = needs_plain(x)
    if reason is None and forced == "plain":
        reason = "use_route forces it"
    if reason is None and forced is None and not block.efficient:
        reason = "efficient=False"
    if reason is not None:
        _record(block, "plain", "torch", reason)
        return block._plain(x), False

    reason = "use_route forces it" if forced == "layerwise" else fusable.objection(x)
    reader = fusable.Reader(x)
    layers = reason or reader.layers(block)
    if isinstance(layers, str):
        if forced == "fused":
            raise RuntimeError(f"use_route forces the fused route, but {layers}")
        _record(block, "layerwise", "torch", layers)
        return run_layerwise(block, x), False

    pooling = None if following is None else reader.transition(following, layers.channels)
    backend, why = choose_backend(x.device, x.dtype)
    paired = "" if pooling is None else ", run as one with its transition"
    _record(block, "fused", backend, f"stock layers{paired}; {why}")
    return run_fused(x, layers, pooling, backend, block.recompute_bottleneck), pooling is not None


def run_pooling(modules: Sequence[nn.Module], x: Tensor) -> tuple[Tensor, int] | None:
    """Fuse the transition or the stem's pooling that `modules` starts with, if there is one.

    Returns the output and the number of modules that it stands for.
    """
    if _forced.value in ("layerwise", "plain") or needs_plain(x) or fusable.objection(x):
        return None
    reader = fusable.Reader(x)
    transition = reader.transition(modules[0], x.shape[1])
    found = reader.stem(modules) if transition is None else (transition, 1)
    if found is None:
        return None
    backend, _ = choose_backend(x.device, x.dtype)
    return run_fused(x, fusable.Layers([], False, x.shape[1]), found[0], backend, False), found[1]


def _record(block: nn.Module, route: str, backend: str, reason: str) -> None:
    if (log := choices.value) is not None:
        log.append((block, route, backend, reason))
