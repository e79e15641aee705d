"""Decides whether the fused operator computes exactly what some modules would.

The native kernels trust these checks for every size, type and device that they are given. They
run on every call, since a module can be edited at any time, so they are written to be quick.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.interface import Window
from ..ops.context import ORDINARY_TENSORS, conv_dtype, globally_watched, is_stock
from ..ops.layout import is_channels_last, per_axis
from . import anatomy
from .anatomy import Unit

# By the input's dimensions.
CONVS = {3: (nn.Conv1d,), 4: (nn.Conv2d,), 5: (nn.Conv3d,)}
AVG_POOLS = {3: (nn.AvgPool1d,), 4: (nn.AvgPool2d,), 5: (nn.AvgPool3d,)}
MAX_POOLS = {3: (nn.MaxPool1d,), 4: (nn.MaxPool2d,), 5: (nn.MaxPool3d,)}
# The filter sizes that the backends take, and the padding with which each keeps the shape.
_PADDINGS = {
    size: tuple(n // 2 for n in size)
    for axes in (1, 2, 3)
    for size in itertools.product((1, 3), repeat=axes)
}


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


def objection(x: Tensor) -> str | None:
    """Why nothing can be fused on this input, if that is so."""
    if x.dim() not in CONVS:
        return f"the input has {x.dim()} dimensions"
    if globally_watched():
        return "a global module hook or a parametrization cache is active"
    return None


class Reader:
    """Reads modules for what the operator needs to run them on `x`, which has no `objection`."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.dimensions, self.dtype, self.device = x.dim(), x.dtype, x.device
        self.ones = (1,) * (x.dim() - 2)
        self.autocast = conv_dtype(x)
        self.one_value = math.prod([*x.shape[:1], *x.shape[2:]]) == 1

    def layers(self, block: nn.Module) -> Layers | str:
        """A block's layers, or why they cannot be fused."""
        if self.autocast not in (None, self.dtype):
            return f"the input is {self.dtype} but autocast makes new features {self.autocast}"
        steps: list[Step] = []
        channels, depth = self.x.shape[1], 0
        for name, layer in block._modules.items():
            units = anatomy.read_layer(layer)
            if units is None:
                return f"{name} has a hook or is not a stock layer"
            if depth not in (0, len(units)):
                return "only some layers have a bottleneck"
            depth, width = len(units), channels
            for unit in units:
                found = self._unit(unit, width)
                if isinstance(found, str):
                    return f"in {name}, {found}"
                steps.append(found[0])
                width = found[1]
            channels += width
        if len({id(step.norm) for step in steps}) < len(steps):
            return "layers share a norm"
        if any(step.dropout is not None for step in steps) and not self._formats_known(steps):
            return "dropout masks follow memory formats that only running the layers reveals"
        return Layers(steps, depth == 2, channels)

    def transition(self, module: nn.Module, channels: int) -> Pooling | None:
        parts = anatomy.read_transition(module)
        if parts is None:
            return None
        unit, pool = parts
        conv: Any = unit.conv
        if not is_stock(conv, CONVS[self.dimensions]):
            return None
        if (conv.kernel_size, conv.stride, conv.padding) != (
            self.ones,
            self.ones,
            _PADDINGS[self.ones],
        ):
            return None
        return self._pooling(unit.norm, unit.act, pool, conv, channels)

    def stem(self, modules: Sequence[nn.Module]) -> tuple[Pooling, int] | None:
        """A norm, ReLU and max pool at the start of `modules`, and how many modules they are."""
        for count in (2, 3):
            if len(modules) >= count and type(modules[count - 1]) in MAX_POOLS[self.dimensions]:
                act = modules[1] if count == 3 else None
                pooling = self._pooling(modules[0], act, modules[count - 1], None, self.x.shape[1])
                return None if pooling is None else (pooling, count)
        return None

    def _pooling(
        self,
        norm: nn.Module,
        act: nn.Module | None,
        pool: Any,
        conv: nn.Module | None,
        channels: int,
    ) -> Pooling | None:
        maximum, axes = conv is None, len(self.ones)
        if not is_stock(pool, (MAX_POOLS if maximum else AVG_POOLS)[self.dimensions]):
            return None
        geometry = [
            per_axis(value, axes) for value in (pool.kernel_size, pool.stride, pool.padding)
        ]
        size, stride, padding = geometry
        if (
            pool.ceil_mode
            or any(len(value) != axes for value in geometry)
            or min(size + stride) < 1
        ):
            return None
        if maximum:
            usual = not pool.return_indices and per_axis(pool.dilation, axes) == self.ones
        else:
            usual = not any(padding) and getattr(pool, "divisor_override", None) is None
        if not usual or any(not 0 <= 2 * pad <= n for pad, n in zip(padding, size)):
            return None
        window = Window(maximum, size, stride, padding)
        vectors = self._norm(norm, act, channels)
        if isinstance(vectors, str) or any(n < 1 for n in window.pooled(self.x.shape[2:])):
            return None
        return Pooling(Step(norm, vectors, None, None), window, conv)

    def _unit(self, unit: Unit, channels: int) -> tuple[Step, int] | str:
        """The step and its output's channels."""
        norm, act, _, dropout = unit
        conv: Any = unit.conv
        vectors = self._norm(norm, act, channels)
        if isinstance(vectors, str):
            return vectors
        if not is_stock(conv, CONVS[self.dimensions]):
            return "a convolution has a hook or is not stock"
        weight, bias = _weight_and_bias(conv)
        shape = tuple(weight.shape)
        geometry = (conv.stride, conv.dilation, conv.padding, conv.groups, conv.padding_mode)
        if bias is not None or geometry != (
            self.ones,
            self.ones,
            _PADDINGS.get(shape[2:]),
            1,
            "zeros",
        ):
            return "a convolution is not an unbiased one of size 1 or 3 that keeps the shape"
        typed = weight.dtype == self.dtype or conv_dtype(weight) == self.dtype
        ordinary = type(weight) in ORDINARY_TENSORS and weight.device == self.device
        if not (typed and ordinary and shape[1] == channels and shape[0] > 0):
            return "a convolution's weight is not an ordinary tensor that fits its input"
        if dropout is not None:
            if isinstance(dropout, nn.Module) and not is_stock(dropout, anatomy.DROPOUTS):
                return "a dropout has a hook or is not stock"
            dropout = dropout if dropout.training and dropout.p > 0 else None
        return Step(norm, vectors, weight, dropout), shape[0]

    def _norm(self, norm: Any, act: nn.Module | None, channels: int) -> tuple[Any, ...] | str:
        if not anatomy.is_norm_relu(norm, act, self.dimensions):
            return "a norm or activation has a hook or is not a stock batch norm or ReLU"
        own = norm._buffers
        if "running_mean" in own and "running_var" in own:
            mean, var = own["running_mean"], own["running_var"]
        else:
            mean, var = norm.running_mean, norm.running_var
        vectors, size, device = (*_weight_and_bias(norm), mean, var), (channels,), self.device
        for v in vectors:
            if v is not None and (
                type(v) not in ORDINARY_TENSORS or v.shape != size or v.device != device
            ):
                return "a norm's vectors are not ordinary tensors that fit its input"
        if (mean is None) != (var is None) or norm.eps <= 0:
            return "a norm lacks one running statistic or a positive eps"
        if self.one_value and (norm.training or mean is None):
            return "a norm has one value a channel"
        return vectors

    def _formats_known(self, steps: list[Step]) -> bool:
        """Whether each convolution is sure to answer in channels-last if its input or weight is."""
        weights = [step.conv_weight for step in steps if step.conv_weight is not None]
        if not any(is_channels_last(tensor) for tensor in (self.x, *weights)):
            return True
        supported = self.x.is_cpu or (self.x.is_cuda and self.dtype != torch.float64)
        return supported and self.dimensions == 4 and all(min(w.shape[:2]) > 1 for w in weights)


def _weight_and_bias(module: Any) -> tuple[Any, Any]:
    own = module._parameters  # several times quicker than attributes, which wrappers may set
    if "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return module.weight, module.bias
