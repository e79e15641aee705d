"""Runs the Sequential that holds the blocks, so that a block can be fused with its transition."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import _torch
from .._device import breaks_channels_last_norms
from ..guards.modules import is_patched
from .choose import run_block, why_plain
from .forcing import forced_route, restore_forced_choices
from .headroom import kept_bottlenecks
from .plan import Plan, Routed, fused_plan, warn_of_feature_extraction
from .read import Reader
from .records import Layers
from .stem import stem_plan
from .subclasses import bare, for_subclass


def run_sequence(sequence: nn.Sequential, x: Tensor) -> Tensor:
    """Run modules in turn, fusing neighbours where no hook could see what passes between them."""
    runs = getattr(sequence, "_dense_runs", None)
    if runs is not None:
        warn_of_feature_extraction(x, runs.label)
    if is_patched(nn.Sequential):
        return nn.Sequential.forward(sequence, x)
    with restore_forced_choices(sequence):
        rest = list(sequence) if runs is None else runs.grouped(sequence, x)
        kept: dict[nn.Module, int] = {}  # how many bottlenecks each block keeps
        while rest:
            child, used = rest[0], 1
            if isinstance(x, Tensor) and breaks_channels_last_norms(x.device):
                x = x.contiguous()  # the child may be a batch norm, or begin with one
            if not _may_skip_calls(x, rest[:5]):
                x = child(x)
            elif isinstance(child, Routed) and child._only_routes():
                if not kept and _may_keep_some(rest, x):
                    kept = kept_bottlenecks(rest, x)
                x, neighbours = run_block(child, x, rest[1:5], None, kept.get(child, 0))
                used += neighbours
            elif (plan := _pooling_plan(rest[:5], x)) is not None:
                x, used = plan.run(x), plan.neighbours
            else:
                x = child(x)
            rest = rest[used:]
    return x


def _may_keep_some(modules: Sequence[nn.Module], x: Tensor) -> bool:
    """Whether to look for bottlenecks to keep. The estimate needs backward to reach `x`."""
    automatic = any(vars(module).get("recompute_bottleneck") == "auto" for module in modules)
    return automatic and torch.is_grad_enabled() and x.requires_grad and bare(x) is x


def _pooling_plan(modules: Sequence[nn.Module], x: Tensor) -> Plan | None:
    """A fused plan for a stem, or for a transition with no block before it."""
    if forced_route.value in ("layerwise", "recipes"):
        return None
    values = bare(x)
    if (plan := stem_plan(modules, values)) is None:
        if (pooling := Reader(values).pooling(modules)) is None:
            return None
        plan = fused_plan(values, Layers([], False, x.shape[1]), pooling, False)
    return plan if values is x else for_subclass(plan, None, modules, x)


def _may_skip_calls(x: Tensor, modules: Sequence[nn.Module]) -> bool:
    """Whether the modules' `__call__` may be bypassed. Tracers and global hooks must see it."""
    return why_plain(x, modules) is None and not _torch.has_global_hooks()
