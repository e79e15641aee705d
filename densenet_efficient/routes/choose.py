"""Chooses each block's route and backend, and runs it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .._setting import Setting
from .._trees import tensors_in
from ..kernels.selection import choose_backend, triton_is_default
from ..ops.context import Fallback, needs_plain, operators_observed
from ..ops.modules import has_hooks, has_hooks_within, is_patched, patched_function
from ..ops.peers import Group
from ..ops.snapshot import Snapshot
from . import fallback, together
from .forcing import as_first_forced, forced_route
from .fused import run_fused
from .layerwise import layers_that_run_plain, run_layerwise, what_runs_again
from .read import Reader
from .records import Layers, Pooling
from .subclasses import bare, is_python_subclass, rewrapper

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


class Plan(NamedTuple):
    """How one call runs."""

    route: str
    backend: str
    reason: str
    run: Callable[..., Tensor]
    neighbours: int = 0  # how many of the modules that follow the block run as one with it
    loses: Fallback | None = None  # why memory is quadratic in depth, if it is


# While `explain` runs: each block called, with its route, its backend and the reason.
choices: Setting[list[tuple["Routed", str, str, str]]] = Setting()


class Routed(nn.Module):
    """A module with dense connectivity, which chooses a route on every call."""

    __jit_ignored_attributes__ = ("_dense_label",)
    _dense_label: fallback.Label = ("a dense block", fallback.Warned())

    def _forward_plain(self, init_features: Tensor) -> Tensor:
        """The reference: what the block computes, in ordinary operations."""
        raise NotImplementedError

    def _plan(self, x: Tensor, following: Sequence[nn.Module]) -> Plan:
        """For an input that nothing sends down the plain route."""
        raise NotImplementedError


class RoutedBlock(Routed):
    """A block whose children are dense layers, run on the best route that is exact for them."""

    efficient = True
    recompute_bottleneck = False

    def forward(self, init_features: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return call_block(self, init_features)
        return self._forward_plain(init_features)

    def _plan(self, x: Tensor, following: Sequence[nn.Module], group: Group | None = None) -> Plan:
        if is_python_subclass(x):
            plan = self._plan(bare(x), following, group)
            dressed = for_subclass(plan, self, following[: plan.neighbours], x)
            return dressed or Plan(
                "plain", "torch", _SUBCLASS.reason, self._forward_plain, 0, _SUBCLASS
            )
        reader = Reader(x, group)
        layers = FORCED if forced_route.value == "layerwise" else reader.layers(self)
        if not isinstance(layers, str):
            pooling = reader.pooling(following, layers.channels)
            if group is not None and pooling and pooling.step.norm.eps != layers.steps[0].norm.eps:
                pooling = None
            return fused_plan(x, layers, pooling, self.recompute_bottleneck)
        recompute, loses = self.recompute_bottleneck, layers_that_run_plain(self)
        return Plan(
            "layerwise", "torch", layers, lambda x: run_layerwise(self, x, recompute), 0, loses
        )


def label_blocks(model: nn.Module) -> None:
    """Tell each block its name, and which others belong to the same model."""
    warned = fallback.Warned()
    for name, module in model.named_modules():
        if isinstance(module, Routed):
            module._dense_label = name or type(module).__name__, warned
        if (runs := vars(module).get("_dense_runs")) is not None:
            runs.label = name or type(module).__name__, warned


def run_sequence(sequence: nn.Sequential, x: Tensor) -> Tensor:
    """Run modules in turn, fusing neighbours where no hook could see what passes between them."""
    if is_patched(nn.Sequential):
        return nn.Sequential.forward(sequence, x)
    with as_first_forced(sequence):
        runs = getattr(sequence, "_dense_runs", None)
        rest = list(sequence) if runs is None else runs.grouped(sequence, x)
        while rest:
            child, used = rest[0], 1
            if not _may_skip_calls(x, rest[:5]):
                x = child(x)
            elif isinstance(child, Routed) and _may_bypass(child):
                x, neighbours = run_block(child, x, rest[1:5], None)
                used += neighbours
            elif (plan := _pooling_plan(rest[:4], x)) is not None:
                x, used = plan.run(x), plan.neighbours
            else:
                x = child(x)
            rest = rest[used:]
    return x


def call_block(block: Routed, x: Tensor) -> Tensor:
    with as_first_forced(block):
        return run_block(block, x, (), why_plain(x, [block]))[0]


def why_plain(x: Tensor, modules: Sequence[nn.Module]) -> Fallback | None:
    """What, around this call, only the plain modules are exact under."""
    if plain := needs_plain(bare(x) if is_python_subclass(x) else x):
        return plain
    if name := patched_function(modules):
        return Fallback(f"{name} has been replaced", "Replace the modules that call it instead")
    return observed()


def observed() -> Fallback | None:
    """Whether the user, or a dispatch mode, wants the plain network's own operators."""
    if forced_route.value == "plain":
        return Fallback(FORCED)
    if forced_route.value is None and operators_observed():
        return Fallback(
            "a TorchDispatchMode is active, and must see the plain network's operators",
            'If it only watches, add `with use_route("fused"):`',
        )
    return None


def run_block(
    block: Routed, x: Tensor, following: Sequence[nn.Module], plain: Fallback | None
) -> tuple[Tensor, int]:
    """The output, and how many of the `following` modules have run as one with the block."""
    run_plain = block._forward_plain
    if isinstance(block, RoutedBlock):
        if plain is None and forced_route.value is None and not block.efficient:
            plain = Fallback("efficient=False")
        if (library := _patched_base(block)) is not None:
            run_plain = library.forward.__get__(block)
            plain = plain or Fallback(f"{library.__name__}.forward has been replaced", "Restore it")
    if isinstance(block, RoutedBlock) and (groups := together.groups_in(block, x)):
        # The compiler cannot wait for a vote, so the graph breaks around such a block.
        run = (
            torch.compiler.disable(_run_together)
            if torch.compiler.is_compiling()
            else _run_together
        )
        return run(block, x, following, plain, run_plain, groups)
    if plain is None:
        plan = block._plan(x, following)
    else:
        plan = Plan("plain", "torch", plain.reason, run_plain, 0, plain)
    return follow(plan, block, (x,), {}), plan.neighbours


def _run_together(
    block: RoutedBlock,
    x: Tensor,
    following: Sequence[nn.Module],
    plain: Fallback | None,
    run_plain: Callable[[Tensor], Tensor],
    groups: list[Group],
) -> tuple[Tensor, int]:
    """`run_block` on the best route that every process can take."""
    group, given = groups[0], x
    if len(groups) > 1:
        plain = _SEVERAL_GROUPS
    elif len(x) == 0 and block.efficient and _patched_base(block) is None:
        # A blank image, which counts for nothing, lets this process make the same exchanges.
        given = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
        plain = why_plain(given, [block])
    plan = None if plain else block._plan(given, following, group)

    fuses = plan is not None and plan.route == "fused"
    peers, paired = together.vote_to_fuse(group, x, fuses, plan.neighbours if plan else 0)
    if plan is not None and peers is not None:
        plan = plan if paired else block._plan(given, (), group)
        if plan.backend == "triton" and triton_is_default(x.device, x.dtype, ()):
            plan = plan._replace(backend="torch", reason="stock layers; not triton unless forced")
        plan = plan._replace(reason=f"{plan.reason}; SyncBatchNorm shares only new channels")
        with together.agreed.set(peers):
            out = follow(plan, block, (given,), {})
        return out if given is x else out[:0], plan.neighbours

    if plan is not None:
        reason = "another process cannot fuse it" if fuses else plan.reason
        plan = block._plan(x, ())._replace(reason=reason) if given is x else None
    replays = (
        plan and plan.route == "layerwise" and what_runs_again(block, block.recompute_bottleneck)
    )
    alike = together.all_alike(group, x.device, (replays, forced_route.value == "fused"))
    if plan is None or not alike:
        plain = plain or _UNLIKE
        plan = Plan("plain", "torch", plain.reason, run_plain, 0, plain)
    return follow(plan, block, (x,), {}), 0


def follow(
    plan: Plan, block: Routed, args: tuple[object, ...], kwargs: dict[str, object]
) -> Tensor:
    """Run a plan, and tell `explain` and the user what they should know of it."""
    forced = forced_route.value
    if forced == "fused" and plan.route not in ("fused", "plain"):
        raise RuntimeError(f"use_route forces the fused route, but {plan.reason}")
    if (log := choices.value) is not None:
        log.append((block, plan.route, plan.backend, plan.reason))
    warns = forced is None and not (isinstance(block, RoutedBlock) and not block.efficient)
    if warns and plan.loses is not None:
        fallback.warn_of(plan.loses, block._dense_label, block, list(tensors_in((args, kwargs))))
    out = plan.run(*args, **kwargs)
    if warns and plan.route != "plain":
        fallback.warn_of_higher_orders(out, block._dense_label, batched_too=plan.route == "fused")
    return out


def fused_plan(x: Tensor, layers: Layers, pooling: Pooling | None, recompute: bool) -> Plan:
    steps = layers.steps if pooling is None else [*layers.steps, pooling.step]
    backend, why = choose_backend(x.device, x.dtype, {step.activation.kind for step in steps})
    paired = "" if pooling is None else ", run as one with its transition"

    def run(x: Tensor) -> Tensor:
        return run_fused(x, layers, pooling, backend, recompute)

    neighbours = 0 if pooling is None else pooling.modules
    return Plan("fused", backend, f"stock layers{paired}; {why}", run, neighbours)


def _pooling_plan(modules: Sequence[nn.Module], x: Tensor) -> Plan | None:
    """For a transition, or the stem's norm, activation and pool, with no block before it."""
    values = bare(x) if is_python_subclass(x) else x
    pooling = None if forced_route.value == "layerwise" else Reader(values).pooling(modules)
    if pooling is None:
        return None
    plan = fused_plan(values, Layers([], False, x.shape[1]), pooling, False)
    return plan if values is x else for_subclass(plan, None, modules[: plan.neighbours], x)


def for_subclass(
    plan: Plan, block: Routed | None, others: Sequence[nn.Module], x: Tensor
) -> Plan | None:
    """`plan` with a bare tensor going in and a subclass coming out, if that is exact."""
    modules = [*(() if block is None else block.children()), *others]
    if plan.route != "fused" and has_hooks_within(modules):
        return None  # they would fire for the trial runs

    def plain(x: Tensor) -> Tensor:
        x = x if block is None else block._forward_plain(x)
        for module in others:
            x = module(x)
        return x

    with (
        Snapshot(modules if plan.route != "fused" else [], buffers=False),
        together.unshared(modules),
    ):
        rewrap = rewrapper(plain, others if block is None else [block, *others], x)
    return None if rewrap is None else plan._replace(run=lambda x: rewrap(plan.run(bare(x))))


def _may_skip_calls(x: Tensor, modules: Sequence[nn.Module]) -> bool:
    """Tracers note which module made each operation, and global hooks see every call."""
    return why_plain(x, modules) is None and not _torch.has_global_hooks()


def _may_bypass(block: Routed) -> bool:
    routing = getattr(type(block), "_dense_forward", RoutedBlock.forward)
    return type(block).forward is routing and not has_hooks(block)


def _patched_base(block: RoutedBlock) -> type[nn.Module] | None:
    """The other library's class behind a converted block, if its code has been replaced."""
    library = getattr(type(block), "library_class", None)
    return library if library is not None and is_patched(library) else None
