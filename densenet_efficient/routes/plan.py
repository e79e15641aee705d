"""The plan for one call of a block, and the warnings and `explain` records that it produces."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .._device import breaks_channels_last_norms
from .._setting import Setting
from .._trees import tensors_in
from ..guards.context import Fallback
from ..guards.layout import is_channels_last
from ..guards.modules import has_hooks
from ..kernels.selection import choose_kernels
from ..recompute.recorder import Keep, with_recipes
from .fallback import Label, Warned, warn_of, warn_of_higher_orders, warn_once
from .forcing import forced_route
from .fused import run_fused
from .read import Reader
from .records import Layers, Pooling
from .watched import run_watched, watched_layers

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_ONE_GRAPH = Fallback(
    "it cannot be fused, and torch.compile may not break the graph to run it eagerly",
    "Compile without fullgraph=True",
)


class Plan(NamedTuple):
    """The route and backend of one call, the reason for them, and the function that runs it."""

    route: str
    backend: str
    reason: str
    run: Callable[..., Tensor]
    neighbours: int = 0  # how many of the modules after the block are fused with it
    fallback: Fallback | None = None  # why memory is quadratic in depth, if it is

    @classmethod
    def plain(cls, run: Callable[..., Tensor], why: Fallback) -> "Plan":
        return cls("plain", "torch", why.reason, run, fallback=why)


# While `explain` runs: each block called, with its route, its backend and the reason.
choices: Setting[list[tuple["Routed", str, str, str]]] = Setting()
# While `convert` measures: a context in which each block is to run, given its route.
meter: Setting[Callable[["Routed", str], AbstractContextManager[None]]] = Setting()


class Routed(nn.Module):
    """A module with dense connectivity, which chooses a route on every call.

    A `choose.RoutedBlock` has layers of known classes, and an `unknown.UnknownBlock` does not.
    """

    __jit_ignored_attributes__ = ("_dense_label", "_dense_packed", "recompute_bottleneck")
    _dense_label: Label = ("a dense block", Warned())
    # Set by `freeze`. It returns the output, or None if the modules must be called instead.
    _dense_packed: ClassVar[Any] = None
    # The block's class before conversion, and this package's unpatched forward.
    _dense_base: ClassVar[Any] = None
    _dense_forward: ClassVar[object] = None

    def _forward_plain(self, init_features: Tensor) -> Tensor:
        """The reference: what the block computes, in ordinary operations."""
        raise NotImplementedError

    def _plain_plan(self, why: Fallback | None) -> Plan | None:
        return None if why is None else Plan.plain(self._forward_plain, why)

    def _plan(self, x: Tensor, following: Sequence[nn.Module]) -> Plan:
        """The best route for `x`, given that the plain one is not required."""
        raise NotImplementedError

    def _wants_saving(self) -> bool:
        return True

    def _identity(self) -> nn.Module:
        """Return a module that persists between calls, to use as this block's cache key."""
        return self

    def _only_routes(self) -> bool:
        """Whether the block has no hooks or overridden forward, so `run_block` can replace it."""
        return type(self).forward is type(self)._dense_forward and not has_hooks(self)


def label_blocks(model: nn.Module) -> Warned:
    """Give each block its name in `model`, and a shared `Warned` so that the model warns once."""
    warned = Warned()
    for name, module in model.named_modules():
        if isinstance(module, Routed):
            module._dense_label = name or type(module).__name__, warned
        if (runs := vars(module).get("_dense_runs")) is not None:
            runs.label = name or type(module).__name__, warned
    return warned


def warn_of_feature_extraction(x: object, label: Label, leaf: str | None = None) -> None:
    """Warn if torchvision's tracer, which timm uses too, is about to trace through a block."""
    if isinstance(x, torch.fx.Proxy) and hasattr(x.tracer, "leaf_modules"):
        leaf = leaf or f'type(model.get_submodule("{label[0]}"))'
        cure = f'Pass tracer_kwargs={{"leaf_modules": [{leaf}]}}'
        warn_once(label[1].key, label[0], "create_feature_extractor traces through it", cure)


def run_plan(
    plan: Plan, block: Routed, args: tuple[object, ...], kwargs: dict[str, object]
) -> Tensor:
    """Run a plan, record it for `explain`, and warn if it loses the memory saving."""
    forced = forced_route.value
    if forced == "fused" and plan.route not in ("fused", "plain"):
        raise RuntimeError(f"use_route forces the fused route, but {plan.reason}")
    if plan.route != "fused" and torch.is_grad_enabled():
        _refuse_wrong_norm_gradients(block, plan, args)
    if (log := choices.value) is not None:
        log.append((block, plan.route, plan.backend, plan.reason))
    warns = forced is None and block._wants_saving()
    if warns and plan.fallback is not None:
        warn_of(plan.fallback, block._dense_label, block, list(tensors_in((args, kwargs))))
    with nullcontext() if meter.value is None else meter.value(block, plan.route):
        out = plan.run(*args, **kwargs)
    if warns and plan.route != "plain":
        warn_of_higher_orders(out, block._dense_label, batched_too=plan.route == "fused")
    return out


def _refuse_wrong_norm_gradients(block: Routed, plan: Plan, args: tuple[object, ...]) -> None:
    """Raise if torch's batch norm would get channels-last input where its gradients are wrong."""
    x = args[0] if args else None
    if not (isinstance(x, Tensor) and breaks_channels_last_norms(x.device)):
        return
    has_norm = any(isinstance(module, _BATCH_NORMS) for module in block.modules())
    if has_norm and any(map(is_channels_last, (x, *block.parameters()))):
        raise RuntimeError(
            f"{block._dense_label[0]} must run torch's batch norm ({plan.reason}), whose gradients "
            f"are wrong for channels-last tensors on {x.device.type} in torch {torch.__version__}. "
            "Upgrade torch, or give the model and its input torch.contiguous_format"
        )


def fused_plan(
    x: Tensor,
    layers: Layers,
    pooling: Pooling | None,
    recompute: bool,
    reader: Reader | None = None,
) -> Plan:
    """Plan the fused route. Pass the `reader` of `layers` if they may have computed weights."""
    steps = layers.steps if pooling is None else [*layers.steps, pooling.step]
    synchronised = reader is not None and reader.group is not None
    kernels = choose_kernels(x, {step.activation.kind for step in steps}, synchronised)
    paired = "" if pooling is None else ", fused with its transition"
    run = functools.partial(run_fused, layers, pooling, kernels, recompute, reader)
    reason = f"standard layers{paired}; {kernels.reason}"
    return Plan("fused", kernels.backend, reason, run, 0 if pooling is None else pooling.modules)


def recipes_plan(block: Routed, reason: str, keep: Keep) -> Plan:
    """Run the block's own forward and save recipes for wide tensors, outside any compiled graph."""
    if not torch.is_grad_enabled():
        return Plan("recipes", "torch", reason, block._forward_plain)
    if torch.compiler.is_compiling() and _torch.needs_one_graph():
        return Plan.plain(block._forward_plain, _ONE_GRAPH)
    run = functools.partial(_run_with_recipes, block, keep, block._forward_plain)
    return Plan("recipes", "torch", reason, run)


def watched_plan(block: Routed, x: Tensor, reason: str) -> Plan | None:
    """Plan `run_watched` for a block whose only hooks are on its ReLUs, or return None."""
    if (layers := watched_layers(block, x)) is None:
        return None
    if not torch.is_grad_enabled():
        return Plan("recipes", "torch", reason, block._forward_plain)
    rest = functools.partial(_run_with_recipes, block, "narrow")
    return Plan("recipes", "torch", reason, lambda x: run_watched(layers, x, rest))


@_torch.never_compiled
def _run_with_recipes(
    block: Routed, keep: Keep, forward: Callable[..., Tensor], /, *args: object, **kwargs: object
) -> Tensor:
    out, culprit = with_recipes(lambda: forward(*args, **kwargs), keep)
    if culprit is not None and forced_route.value is None and block._wants_saving():
        name = next((name for name, module in block.named_modules() if module is culprit), "")
        maker = f"{name} ({type(culprit).__name__})" if name else "its own forward"
        lost = Fallback(
            f"what {maker} computes from its concatenations cannot be rebuilt",
            "Use torch's operators there in place of NumPy or an extension, "
            "or put that layer and its concatenation in torch.utils.checkpoint",
        )
        warn_of(lost, block._dense_label, block, list(tensors_in(out)))
    return out
