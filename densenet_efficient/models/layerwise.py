"""The layer-wise route: real modules are called, and only concatenations are recomputed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.concat import concat_bn_relu
from ..ops.context import watched_within
from ..ops.replay import replayed
from ..ops.storage import SharedStorage
from .anatomy import Unit, is_norm_relu, read_layer


def run_layerwise(block: Any, x: Tensor) -> Tensor:
    features, storage = [x], SharedStorage()

    def whole_layer(modules: Sequence[nn.Module], _: bool, inputs: Sequence[Tensor]) -> Tensor:
        return block._new_features(modules[0], list(inputs))

    layers = list(block._modules.values())
    if layers and not (block.recompute_bottleneck or torch.compiler.is_compiling()):
        _reserve(storage, layers[-1], x)
    for layer in layers:
        units = read_layer(layer)
        if units is None and block._only_adds(layer) and not watched_within([layer]):
            features.append(replayed(whole_layer, [layer], features))
        elif units is None or watched_within(units[0].head()):
            features = block._call_layer(layer, features)
        else:
            features.append(_run_units(units, features, storage, block.recompute_bottleneck))
    del storage
    return torch.cat(features, 1)


def _reserve(storage: SharedStorage, last_layer: nn.Module, x: Tensor) -> None:
    """Grow the storage once, to what the last layer reads, rather than at every layer."""
    units = read_layer(last_layer)
    if units is not None and is_norm_relu(units[0].norm, units[0].act, x.dim()):
        norm: Any = units[0].norm
        storage._take((x.shape[0], norm.num_features, *x.shape[2:]), False, x.dtype, x.device)


def _run_units(
    units: list[Unit], features: list[Tensor], storage: SharedStorage, recompute: bool
) -> Tensor:
    first, *rest = units
    tail = [first.dropout, *(module for unit in rest for module in unit)]
    if recompute and rest and not watched_within(rest[0].head()):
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
    norm: Any = unit.norm
    if not is_norm_relu(norm, unit.act, features[0].dim()) or torch.compiler.is_compiling():
        return replayed(_in_turn, unit.head(), features)

    momentum, tracks = norm.momentum, norm.training and norm.track_running_stats
    counter = norm.num_batches_tracked if tracks else None
    if momentum is None:
        momentum = 0.0 if counter is None else 1 / (float(counter) + 1)
    running = (norm.running_mean, norm.running_var) if tracks or not norm.training else (None, None)
    batch = norm.training or norm.running_mean is None
    arguments: Any = (*running, norm.weight, norm.bias, batch, momentum, norm.eps)
    out = concat_bn_relu(features, *arguments, storage=storage, consumer=unit.conv)
    if counter is not None:
        counter.add_(1)
    return out


def _in_turn(modules: Sequence[nn.Module], _: bool, inputs: Sequence[Tensor]) -> Tensor:
    x = torch.cat(list(inputs), 1)
    for module in modules:
        x = module(x)
    return x
