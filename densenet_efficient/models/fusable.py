"""Decides whether the fused operator computes exactly what some modules would.

Each reader returns what the operator needs, or a string that says why it cannot be used. The
native kernels trust these checks for every size, type and device that they are given.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.interface import Window
from ..ops import context
from ..ops.layout import is_channels_last
from . import anatomy
from .anatomy import Unit, per_axis

CONVS = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}
AVG_POOLS = {3: nn.AvgPool1d, 4: nn.AvgPool2d, 5: nn.AvgPool3d}
MAX_POOLS = {3: nn.MaxPool1d, 4: nn.MaxPool2d, 5: nn.MaxPool3d}


class Step(NamedTuple):
    norm: Any
    vectors: tuple[Tensor | None, ...]  # the norm's weight, bias, running mean and variance
    conv_weight: Tensor | None
    dropout: Any  # None unless it is active


class Layers(NamedTuple):
    steps: list[Step]
    bottleneck: bool
    channels: int  # after the last layer


class Pooling(NamedTuple):
    step: Step
    window: Window
    conv: nn.Module | None  # a transition's, which runs after the pool that it commutes with


def read_input(x: Tensor) -> str | None:
    if x.dim() not in CONVS:
        return f"the input has {x.dim()} dimensions"
    if context.globally_watched():
        return "a global module hook or a parametrization cache is active"
    return None


def read_layers(block: nn.Module, x: Tensor) -> Layers | str:
    if reason := read_input(x):
        return reason
    autocast = context.conv_dtype(x)
    if autocast not in (None, x.dtype):
        return f"the input is {x.dtype} but autocast makes new features {autocast}"
    steps: list[Step] = []
    channels, depth = x.shape[1], 0
    for name, layer in block._modules.items():
        units = anatomy.read_layer(layer)
        if units is None:
            return f"{name} has a hook or is not a stock layer"
        if depth not in (0, len(units)):
            return "only some layers have a bottleneck"
        depth, width = len(units), channels
        for unit in units:
            step = _read_unit(unit, x, width, autocast is not None)
            if isinstance(step, str):
                return f"in {name}, {step}"
            assert step.conv_weight is not None
            steps.append(step)
            width = step.conv_weight.shape[0]
        channels += width
    if len({id(step.norm) for step in steps}) < len(steps):
        return "layers share a norm"
    if any(step.dropout is not None for step in steps) and not _formats_known(steps, x):
        return "dropout masks follow memory formats that only running the layers reveals"
    return Layers(steps, depth == 2, channels)


def read_transition(module: nn.Module, x: Tensor, channels: int) -> Pooling | None:
    parts = anatomy.read_transition(module)
    if parts is None:
        return None
    (norm, act, conv, _), pool = parts
    any_conv: Any = conv
    if not context.is_stock(conv, (CONVS[x.dim()],)) or isinstance(any_conv.padding, str):
        return None
    if any(n != 1 for n in (*any_conv.kernel_size, *any_conv.stride)) or any(any_conv.padding):
        return None
    return _read_pooling(norm, act, pool, conv, x, channels)


def read_stem(modules: Sequence[nn.Module], x: Tensor) -> tuple[Pooling, int] | None:
    """A norm, ReLU and max pool at the start of `modules`, and how many modules they are."""
    for count in (2, 3):
        if len(modules) >= count and type(modules[count - 1]) is MAX_POOLS[x.dim()]:
            act = modules[1] if count == 3 else None
            pooling = _read_pooling(modules[0], act, modules[count - 1], None, x, x.shape[1])
            return None if pooling is None else (pooling, count)
    return None


def _read_pooling(
    norm: nn.Module,
    act: nn.Module | None,
    pool: Any,
    conv: nn.Module | None,
    x: Tensor,
    channels: int,
) -> Pooling | None:
    maximum, axes = conv is None, x.dim() - 2
    if not context.is_stock(pool, ((MAX_POOLS if maximum else AVG_POOLS)[x.dim()],)):
        return None
    size, stride, padding = (
        per_axis(v, axes) for v in (pool.kernel_size, pool.stride, pool.padding)
    )
    if pool.ceil_mode or any(len(v) != axes for v in (size, stride, padding)):
        return None
    if maximum:
        usual = not pool.return_indices and per_axis(pool.dilation, axes) == (1,) * axes
    else:
        usual = not any(padding) and getattr(pool, "divisor_override", None) is None
    if (
        not usual
        or min(size + stride) < 1
        or any(not 0 <= 2 * p <= n for p, n in zip(padding, size))
    ):
        return None
    window = Window(maximum, size, stride, padding)
    vectors = _read_norm(norm, act, x, channels)
    if isinstance(vectors, str) or any(n < 1 for n in window.pooled(x.shape[2:])):
        return None
    return Pooling(Step(norm, vectors, None, None), window, conv)


def _read_unit(unit: Unit, x: Tensor, channels: int, autocast: bool) -> Step | str:
    norm, act, _, dropout = unit
    conv: Any = unit.conv
    vectors = _read_norm(norm, act, x, channels)
    if isinstance(vectors, str):
        return vectors
    if not context.is_stock(conv, (CONVS[x.dim()],)):
        return "a convolution has a hook or is not stock"
    weight = conv.weight
    shape, ones = weight.shape, (1,) * (x.dim() - 2)
    padding = tuple({1: 0, 3: 1}.get(size) for size in shape[2:])
    geometry = (conv.stride, conv.dilation, conv.padding, conv.groups, conv.padding_mode)
    if conv.bias is not None or geometry != (ones, ones, padding, 1, "zeros"):
        return "a convolution is not an unbiased one of size 1 or 3 that keeps the shape"
    fits = weight.dtype == x.dtype or (autocast and context.conv_dtype(weight) == x.dtype)
    if not fits or not _ordinary(weight, x) or shape[1] != channels or shape[0] == 0:
        return "a convolution's weight is not an ordinary tensor that fits its input"
    if isinstance(dropout, nn.Module) and not context.is_stock(dropout, anatomy.DROPOUTS):
        return "a dropout has a hook or is not stock"
    active = dropout is not None and dropout.training and dropout.p > 0
    return Step(norm, vectors, weight, dropout if active else None)


def _read_norm(
    norm: Any, act: nn.Module | None, x: Tensor, channels: int
) -> tuple[Tensor | None, ...] | str:
    if not anatomy.is_norm_relu(norm, act, x.dim()):
        return "a norm or activation has a hook or is not a stock batch norm or ReLU"
    vectors = _, _, mean, var = norm.weight, norm.bias, norm.running_mean, norm.running_var
    for vector in vectors:
        if vector is not None and not (_ordinary(vector, x) and vector.shape == (channels,)):
            return "a norm's vectors are not ordinary tensors that fit its input"
    if (mean is None) != (var is None) or norm.eps <= 0:
        return "a norm lacks one running statistic or a positive eps"
    if (norm.training or mean is None) and x.shape[0] * math.prod(x.shape[2:]) == 1:
        return "a norm has one value a channel"
    return vectors


def _ordinary(tensor: Tensor, x: Tensor) -> bool:
    return type(tensor) in context.ORDINARY_TENSORS and tensor.device == x.device


def _formats_known(steps: list[Step], x: Tensor) -> bool:
    """Whether each convolution is sure to answer in channels-last if its input or weight is."""
    weights = [step.conv_weight for step in steps if step.conv_weight is not None]
    if not any(is_channels_last(tensor) for tensor in (x, *weights)):
        return True
    supported = x.is_cpu or (x.is_cuda and x.dtype != torch.float64)
    return supported and x.dim() == 4 and all(min(w.shape[:2]) > 1 for w in weights)
