"""Chooses each block's route and backend, and runs it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from .. import _torch
from .._setting import Setting
from ..kernels.selection import choose_backend
from ..ops.context import needs_plain
from ..ops.modules import has_hooks, home_of
from .fused import run_fused
from .layerwise import run_layerwise
from .read import Reader
from .records import Layers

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


class RoutedBlock(nn.Module):
    """A module whose children are dense layers, run on the best route that is exact for them."""

    efficient: bool
    recompute_bottleneck: bool

    def forward(self, init_features: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return _run_block(self, init_features, needs_plain(init_features))[0]
        return self._forward_plain(init_features)

    def _forward_plain(self, init_features: Tensor) -> Tensor:
        """The reference: what the block computes, in ordinary operations."""
        raise NotImplementedError


def run_sequence(sequence: nn.Sequential, x: Tensor) -> Tensor:
    """Run modules in turn, fusing neighbours where no hook could see what passes between them."""
    rest = list(sequence)
    while rest:
        child, used = rest[0], 1
        if needs_plain(x) or _torch.has_global_hooks():  # tracers note which module ran each op
            x = child(x)
        elif isinstance(child, RoutedBlock) and _runs_only_its_route(child):
            x, paired = _run_block(child, x, None, rest[1:])
            used += paired
        elif _forced.value in (None, "fused") and (pooling := Reader(x).pooling(rest, x.shape[1])):
            backend, _ = choose_backend(x.device, x.dtype, [pooling.step.activation.kind])
            x, used = run_fused(x, Layers([], False, x.shape[1]), pooling, backend), pooling.modules
        else:
            x = child(x)
        rest = rest[used:]
    return x


def _runs_only_its_route(block: RoutedBlock) -> bool:
    return home_of(type(block).forward) == __name__ and not has_hooks(block)


def _run_block(
    block: RoutedBlock, x: Tensor, plain: str | None, following: Sequence[nn.Module] = ()
) -> tuple[Tensor, int]:
    """The output, and how many of the `following` modules have run as one with the block."""
    forced = _forced.value
    if plain is None and forced == "plain":
        plain = "use_route forces it"
    if plain is None and forced is None and not block.efficient:
        plain = "efficient=False"
    if plain is not None:
        _record(block, "plain", "torch", plain)
        return block._forward_plain(x), 0

    reader = Reader(x)
    layers = "use_route forces it" if forced == "layerwise" else reader.layers(block)
    if isinstance(layers, str):
        if forced == "fused":
            raise RuntimeError(f"use_route forces the fused route, but {layers}")
        _record(block, "layerwise", "torch", layers)
        return run_layerwise(block, x, block.recompute_bottleneck), 0

    pooling = reader.pooling(following, layers.channels)
    steps = layers.steps if pooling is None else [*layers.steps, pooling.step]
    backend, why = choose_backend(x.device, x.dtype, {step.activation.kind for step in steps})
    paired = "" if pooling is None else ", run as one with its transition"
    _record(block, "fused", backend, f"stock layers{paired}; {why}")
    out = run_fused(x, layers, pooling, backend, block.recompute_bottleneck)
    return out, 0 if pooling is None else pooling.modules


def _record(block: nn.Module, route: str, backend: str, reason: str) -> None:
    if (log := choices.value) is not None:
        log.append((block, route, backend, reason))
