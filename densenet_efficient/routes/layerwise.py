"""The layer-wise route: real modules are called, and only concatenations are recomputed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..kernels.activations import RELU
from ..ops.concat import concat_bn_relu
from ..ops.modules import has_hooks_within
from ..ops.replay import Modules, replayed
from ..ops.storage import SharedStorage
from .records import BatchNorm, Unit
from .registry import is_known_layer, read_layer, read_norm_act


def run_layerwise(block: nn.Module, x: Tensor, recompute_bottleneck: bool) -> Tensor:
    features, storage = [x], SharedStorage()
    # Such a block's layers take the concatenation so far, and return it with their own channels.
    nests = isinstance(block, nn.Sequential)
    layers = list(_torch.children(block).values())
    if layers and not (recompute_bottleneck or torch.compiler.is_compiling()):
        _reserve(storage, layers[-1], x)
    for layer in layers:
        units = read_layer(layer)
        only_adds = not nests or is_known_layer(layer)
        if units is None and only_adds and not has_hooks_within([layer]):
            features.append(replayed(_added_channels if nests else _call, [layer], features))
        elif units is not None and not has_hooks_within(units[0].head()):
            features.append(_run_units(units, features, storage, recompute_bottleneck))
        elif nests:
            features = [layer(torch.cat(features, 1))]
        else:
            features.append(layer(features))
    del storage
    return torch.cat(features, 1)


def _reserve(storage: SharedStorage, last_layer: nn.Module, x: Tensor) -> None:
    """Grow the storage once, to what the last layer reads, rather than at every layer."""
    units = read_layer(last_layer)
    norm = None if units is None else _norm_before_relu(units[0], x)
    vector = None if norm is None else norm.running_mean if norm.weight is None else norm.weight
    if vector is not None:
        storage._take((x.shape[0], len(vector), *x.shape[2:]), False, x.dtype, x.device)


def _norm_before_relu(unit: Unit, x: Tensor) -> BatchNorm | None:
    parts = read_norm_act(unit.norm, unit.act, x.dim())
    return parts[0] if parts is not None and parts[1] == RELU else None


def _run_units(
    units: list[Unit], features: list[Tensor], storage: SharedStorage, recompute: bool
) -> Tensor:
    first, *rest = units
    tail: list[Any] = [first.dropout, *(m for unit in rest for m in unit)]
    if recompute and rest and not has_hooks_within(rest[0].head()):
        # The last dropout stays outside: random numbers cannot be redrawn in a batched backward.
        inside, tail = [*first.head(), *tail[:-1]], tail[-1:]
        new = replayed(_in_turn, [module for module in inside if module is not None], features)
    else:
        new = _read_features(first, features, storage)
    for module in tail:
        new = new if module is None else module(new)
    return new


def _read_features(unit: Unit, features: list[Tensor], storage: SharedStorage) -> Tensor:
    """Concatenate, normalise, activate and convolve, keeping none of it for backward."""
    norm = _norm_before_relu(unit, features[0])
    if norm is None or torch.compiler.is_compiling():
        return replayed(_in_turn, unit.head(), features)

    momentum = norm.momentum
    if momentum is None:
        momentum = 0.0 if norm.counter is None else 1 / (float(norm.counter) + 1)
    untracked = norm.training and not norm.tracks
    mean, var = (None, None) if untracked else (norm.running_mean, norm.running_var)
    arguments = mean, var, norm.weight, norm.bias, norm.uses_batch, momentum, norm.eps
    out = concat_bn_relu(features, *arguments, storage=storage, consumer=unit.conv)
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
