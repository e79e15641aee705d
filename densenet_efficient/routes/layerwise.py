"""The layer-wise route: real modules are called, and only concatenations are recomputed."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import _torch
from ..functional.concat import run_concat_bn_relu
from ..functional.concat_checks import check_arguments
from ..functional.storage import SharedStorage
from ..guards.context import Fallback
from ..guards.layout import has_either_format
from ..guards.modules import has_hooks_within
from ..kernels.activations import RELU
from ..recompute.prefix import Prefix
from ..recompute.replay import Modules, replayed, updates_a_weight
from .records import BatchNorm, Dropout, Unit
from .registry import is_known_layer, read_layer, read_norm_act


def run_layerwise(block: nn.Module, x: Tensor, recompute_bottleneck: bool) -> Tensor:
    layers, storage = list(_torch.children(block).values()), SharedStorage()
    readable = [_units_of(layer) for layer in layers]
    if layers and not (recompute_bottleneck or torch.compiler.is_compiling()):
        _reserve(storage, layers[-1], x)

    if all(readable) and not (torch.compiler.is_compiling() or has_either_format(x)):
        prefix = Prefix(x, len(layers))
        for units in readable:
            prefix.append(_run_units(units, [prefix.value], storage, recompute_bottleneck, prefix))
        features = [prefix.value]
    else:
        # Save a copy, as torch.cat would, so that the caller and hooks cannot modify it.
        features = [x.clone()]
        for layer, units in zip(layers, readable):
            if units:
                new = _run_units(units, features, storage, recompute_bottleneck)
                features.append(new.clone() if has_hooks_within([layer]) else new)
            elif _can_run_again(block, layer):
                features.append(
                    replayed(_added_channels if _nests(block) else _call, [layer], features)
                )
            elif _nests(block):
                features = [layer(torch.cat(features, 1)).clone()]
            else:
                features.append(layer(features).clone())
    del storage
    return torch.cat(features, 1)


def layers_that_run_plain(block: nn.Module) -> Fallback | None:
    """Return why this route needs quadratic memory, or None. A single plain layer is fine."""
    layers, cure = list(_torch.children(block).values()), "Compile without fullgraph=True"
    if sum([not (_units_of(layer) or _can_run_again(block, layer)) for layer in layers]) > 1:
        return Fallback(
            "several of its layers have a hook (as pruning adds) or replaced code", cure
        )
    if torch.compiler.is_compiling() and sum([updates_a_weight([m]) for m in layers]) > 1:
        return Fallback(
            "torch.compile cannot recompute a layer with state, such as spectral_norm's", cure
        )
    return None


def what_runs_again(block: nn.Module, recompute_bottleneck: bool) -> list[int]:
    """For each layer, how many of its units backward runs again, or -1 for the layer as a whole."""
    counts = []
    for layer in _torch.children(block).values():
        if units := _units_of(layer):
            counts.append(len(units) if _recomputes(units, recompute_bottleneck) else 1)
        else:
            counts.append(-_can_run_again(block, layer))
    return counts


def _recomputes(units: list[Unit], recompute: bool) -> bool:
    return recompute and len(units) > 1 and not has_hooks_within(units[1].head())


def _units_of(layer: nn.Module) -> list[Unit]:
    """The layer's units, or none if it must be called as a whole."""
    units = read_layer(layer)
    return [] if units is None or has_hooks_within(units[0].head()) else units


def _nests(block: nn.Module) -> bool:
    """Whether each layer takes all features so far and returns them with its own appended."""
    return isinstance(block, nn.Sequential)


def _can_run_again(block: nn.Module, layer: nn.Module) -> bool:
    only_adds = not _nests(block) or is_known_layer(layer)
    return only_adds and not has_hooks_within([layer])


def _reserve(storage: SharedStorage, last_layer: nn.Module, x: Tensor) -> None:
    """Allocate the storage once, for the last layer's input, instead of growing it per layer."""
    units = read_layer(last_layer)
    norm = None if units is None else _norm_before_relu(units[0], x)
    vector = None if norm is None else norm.running_mean if norm.weight is None else norm.weight
    if vector is not None:
        storage._take((x.shape[0], len(vector), *x.shape[2:]), False, x.dtype, x.device)


def _norm_before_relu(unit: Unit, x: Tensor) -> BatchNorm | None:
    parts = read_norm_act(unit.norm, unit.act, x.dim())
    return parts[0] if parts is not None and parts[1] == RELU else None


def _run_units(
    units: list[Unit],
    features: list[Tensor],
    storage: SharedStorage,
    recompute: bool,
    prefix: Prefix | None = None,
) -> Tensor:
    first, *rest = units
    tail: list[Dropout | nn.Module | None] = [first.dropout, *(m for unit in rest for m in unit)]
    if _recomputes(units, recompute):
        # The last dropout stays outside: random numbers cannot be redrawn in a batched backward.
        inside, tail = [*first.head(), *tail[:-1]], tail[-1:]
        new = replayed(_in_turn, [m for m in inside if m is not None], features)  # type: ignore[misc]
    else:
        new = _read_features(first, features, storage, prefix)
    for module in tail:
        new = new if module is None else module(new)
    return new


def _read_features(
    unit: Unit, features: list[Tensor], storage: SharedStorage, prefix: Prefix | None
) -> Tensor:
    """Concatenate, normalise, activate and convolve, keeping none of it for backward."""
    norm = _norm_before_relu(unit, features[0])
    # If the memory format is ambiguous, let torch choose it: later dropout masks depend on it.
    if norm is None or has_either_format(features[0]) or torch.compiler.is_compiling():
        return replayed(_in_turn, unit.head(), features)

    momentum = norm.momentum
    if momentum is None:
        momentum = 0.0 if norm.counter is None else 1 / (float(norm.counter) + 1)
    untracked = norm.training and not norm.tracks
    mean, var = (None, None) if untracked else (norm.running_mean, norm.running_var)
    arguments = mean, var, norm.weight, norm.bias, norm.uses_batch, momentum, norm.eps
    features = check_arguments(features, *arguments, storage, unit.conv)
    measure = None if prefix is None else prefix.statistics
    out = run_concat_bn_relu(
        features, *arguments, storage, unit.conv, checksums=False, measure=measure
    )
    if norm.counter is not None:
        norm.counter.add_(1)
    return out


def _in_turn(modules: Modules, _: bool, inputs: Sequence[Tensor]) -> Tensor:
    x = torch.cat(list(inputs), 1)
    for module in modules:
        x = module(x)
    return x


def _call(layer: Modules, _: bool, inputs: Sequence[Tensor]) -> Tensor:
    return layer[0](list(inputs))


def _added_channels(layer: Modules, _: bool, inputs: Sequence[Tensor]) -> Tensor:
    x = torch.cat(list(inputs), 1)
    return layer[0](x)[:, x.shape[1] :].clone()
