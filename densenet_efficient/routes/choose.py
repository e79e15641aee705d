"""Chooses a block's route. `run_block` takes the first route in this list that applies.

plain       efficient=False, or `why_plain` finds that the input or torch's state requires it
fused       `Reader` finds only stock (unmodified) layers; `fused_plan` then picks the backend
layerwise   any other block whose layers are of known classes and can safely run twice
recipes     all other blocks: several layers have hooks, or the class is unknown (`unknown.py`);
            `watched.py` is a faster version for blocks whose only hooks are on ReLUs

A frozen block first tries its packed weights. With SyncBatchNorm, all processes agree on a route.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from .. import _torch
from ..functional.peers import ProcessGroup
from ..guards.context import Fallback, needs_plain, operators_observed
from ..guards.modules import is_patched, patched_function
from . import sync_norm
from .forcing import forced_route, restore_forced_choices
from .layerwise import layers_that_run_plain, run_layerwise, what_runs_again
from .plan import (
    Plan,
    Routed,
    fused_plan,
    recipes_plan,
    run_plan,
    warn_of_feature_extraction,
    watched_plan,
)
from .read import Reader
from .subclasses import bare, for_subclass

FORCED = "use_route forces it"
_SUBCLASS = Fallback(
    "its input is of a tensor subclass that changes the arithmetic, or that a hook must see",
    "Pass x.as_subclass(torch.Tensor), or remove the hook",
)
_UNLIKE = Fallback(
    "the processes that share its SyncBatchNorms cannot all take the same route",
    "Give them all the same hooks and settings",
)
_SEVERAL_GROUPS = Fallback("its SyncBatchNorms are in several process groups", "Put them in one")


class RoutedBlock(Routed):
    """A block whose children are dense layers, run on the best route that is exact for them."""

    efficient = True
    # "auto" acts like True, but keeps the bottlenecks that `headroom.py` finds memory for.
    recompute_bottleneck: bool | Literal["auto"] = False

    def forward(self, init_features: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return call_block(self, init_features)
        return self._forward_plain(init_features)

    _dense_forward = forward

    def _wants_saving(self) -> bool:
        return self.efficient

    def _plain_plan(self, why: Fallback | None) -> Plan | None:
        """A plan for the plain modules, if `why` or the block's own settings require them."""
        if why is None and forced_route.value is None and not self.efficient:
            why = Fallback("efficient=False")
        if (base := self._dense_base) is not None and is_patched(base):
            why = why or Fallback(f"{base.__name__}.forward has been replaced", "Restore it")
            return Plan.plain(base.forward.__get__(self), why)
        return super()._plain_plan(why)

    def _plan(
        self, x: Tensor, following: Sequence[nn.Module], group: ProcessGroup | None = None
    ) -> Plan:
        if (values := bare(x)) is not x:
            plan = for_subclass(self._plan(values, following, group), self, following, x)
            return plan or Plan.plain(self._forward_plain, _SUBCLASS)
        reader, forced = Reader(x, group), forced_route.value
        recompute = bool(self.recompute_bottleneck)
        layers = FORCED if forced in ("layerwise", "recipes") else reader.layers(self)
        if not isinstance(layers, str):
            pooling = reader.pooling(following, layers.channels)
            if group is not None and pooling and pooling.step.norm.eps != layers.steps[0].norm.eps:
                pooling = None
            return fused_plan(x, layers, pooling, recompute, reader)
        lost = layers_that_run_plain(self)
        may_watch = lost is not None and forced is None and not recompute
        if may_watch and (watched := watched_plan(self, x, layers)):
            return watched
        if forced == "recipes" or (lost is not None and forced is None):
            plan = recipes_plan(self, layers, "pieces" if recompute else "narrow")
            if plan.route == "recipes" or forced:
                return plan
        return Plan(
            "layerwise", "torch", layers, lambda x: run_layerwise(self, x, recompute), fallback=lost
        )


def call_block(block: Routed, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) and forced_route.value is None and block._wants_saving():
        leaf = "DenseBlock" if block._dense_base is None else None
        warn_of_feature_extraction(x, block._dense_label, leaf)
    with restore_forced_choices(block):
        return run_block(block, x, (), why_plain(x, [block]))[0]


def why_plain(x: Tensor, modules: Sequence[nn.Module]) -> Fallback | None:
    """Return the reason why this call must run the plain modules, or None."""
    if plain := needs_plain(bare(x)):
        return plain
    if name := patched_function(modules):
        return Fallback(f"{name} has been replaced", "Replace the modules that call it instead")
    return why_plain_operators()


def why_plain_operators() -> Fallback | None:
    """Return a reason if `use_route` or a dispatch mode requires the plain network's operators."""
    if forced_route.value == "plain":
        return Fallback(FORCED)
    if forced_route.value is None and operators_observed():
        return Fallback(
            "a TorchDispatchMode is active, and must see the plain network's operators",
            'If it changes no result, add `with use_route("fused"):`',
        )
    return None


def run_block(
    block: Routed, x: Tensor, following: Sequence[nn.Module], plain: Fallback | None, kept: int = 0
) -> tuple[Tensor, int]:
    """Return the block's output, and how many of the `following` modules were fused with it.

    If the block is fused, its last `kept` layers keep their bottleneck even if the others recompute
    theirs.
    """
    run = block._dense_packed  # a shallow copy of a frozen block still refers to the original
    if run is not None and run.modules[0] is block and (out := run(x)) is not None:
        return out, 0
    if isinstance(block, RoutedBlock) and (groups := sync_norm.groups_in(block, x)):
        return _run_synchronised(block, x, following, plain, groups)
    plan = block._plain_plan(plain) or block._plan(x, following)
    options: dict[str, object] = {"kept": kept} if kept and plan.route == "fused" else {}
    return run_plan(plan, block, (x,), options), plan.neighbours


@_torch.never_compiled  # the vote is a blocking collective, which cannot be traced
def _run_synchronised(
    block: RoutedBlock,
    x: Tensor,
    following: Sequence[nn.Module],
    plain: Fallback | None,
    groups: list[ProcessGroup],
) -> tuple[Tensor, int]:
    """`run_block` on the best route that every process can take."""
    group, given = groups[0], x
    if len(groups) > 1:
        plain = _SEVERAL_GROUPS
    elif len(x) == 0 and block.efficient and block._plain_plan(None) is None:
        # A dummy image with zero weight lets this process join the same collectives.
        given = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
        plain = why_plain(given, [block])
    plan = block._plain_plan(plain) or block._plan(given, following, group)

    fuses = plan.route == "fused"
    # The layer-wise route runs norms again in backward, which adds collectives. The recipes route
    # runs the same collectives as the plain modules.
    layerwise = given is x and plan.route in ("fused", "layerwise")
    replays = layerwise and what_runs_again(block, bool(block.recompute_bottleneck))
    otherwise = replays, forced_route.value == "fused"
    peers, paired, alike = sync_norm.vote(group, x, fuses, plan.neighbours, otherwise)
    if peers is not None:
        plan = plan if paired else block._plan(given, (), group)
        plan = plan._replace(reason=f"{plan.reason}; SyncBatchNorm shares only new channels")
        out = run_plan(plan, block, (given,), {"peers": peers})
        return out if given is x else out[:0], plan.neighbours

    if plan.route != "plain" and alike and given is x:
        reason = "another process cannot fuse it" if fuses else plan.reason
        plan = block._plan(x, ())._replace(reason=reason)
    elif plan.route != "plain":
        plan = Plan.plain(block._forward_plain, _UNLIKE)
    return run_plan(plan, block, (x,), {}), 0
