"""Reads modules into records, if the fused operator computes exactly what they would.

The kernels trust these checks for every size, type and device that they are given. They run on
every call, since a module can be edited at any time, so they are written to be quick.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..kernels.interface import Window, takes_filter
from ..ops.context import ORDINARY_TENSORS, autocast_dtype
from ..ops.layout import is_channels_last, per_axis
from ..ops.modules import is_stock
from .records import BatchNorm, Layers, Pooling, Step, Unit
from .registry import read_chain, read_layer, read_norm

# By the input's dimensions.
CONVS = {3: (nn.Conv1d,), 4: (nn.Conv2d,), 5: (nn.Conv3d,)}
AVG_POOLS = {3: (nn.AvgPool1d,), 4: (nn.AvgPool2d,), 5: (nn.AvgPool3d,)}
MAX_POOLS = {3: (nn.MaxPool1d,), 4: (nn.MaxPool2d,), 5: (nn.MaxPool3d,)}
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def read_norm_relu(norm: nn.Module, act: nn.Module | None, dimensions: int) -> BatchNorm | None:
    """The norm's record, if these are exactly a batch norm and a ReLU."""
    parts = read_norm(norm, dimensions)
    if parts is None:
        return None
    acts = [module for module in (parts[1], act) if module is not None]
    return parts[0] if len(acts) == 1 and is_stock(acts[0], (nn.ReLU,)) else None


class Reader:
    """Reads modules for what the operator needs to run them on `x`. A string says why it cannot."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.dimensions, self.dtype, self.device = x.dim(), x.dtype, x.device
        self.ones = (1,) * (x.dim() - 2)
        self.one_value = math.prod([*x.shape[:1], *x.shape[2:]]) == 1
        self.refusal = None  # why nothing can be fused on this input
        if x.dim() not in CONVS:
            self.refusal = f"the input has {x.dim()} dimensions"
        elif _torch.has_global_hooks():
            self.refusal = "a global module hook or a parametrization cache is active"

    def layers(self, block: nn.Module) -> Layers | str:
        if self.refusal:
            return self.refusal
        if (autocast := autocast_dtype(self.x)) not in (None, self.dtype):
            return f"the input is {self.dtype} but autocast makes new features {autocast}"
        steps: list[Step] = []
        channels, depth, norms = self.x.shape[1], 0, set()
        for name, layer in _torch.children(block).items():
            units = read_layer(layer)
            if units is None:
                return f"{name} has a hook or is not a stock layer"
            if depth not in (0, len(units)):
                return "only some layers have a bottleneck"
            depth, width = len(units), channels
            for unit in units:
                step = self._step(unit, width)
                if isinstance(step, str):
                    return f"in {name}, {step}"
                assert step.conv_weight is not None
                steps.append(step)
                norms.add(id(unit.norm))
                width = step.conv_weight.shape[0]
            channels += width
        if len(norms) < len(steps):
            return "layers share a norm"
        if any(step.dropout is not None for step in steps) and not self._formats_known(steps):
            return "dropout masks follow memory formats that only running the layers reveals"
        return Layers(steps, depth == 2, channels)

    def pooling(self, modules: Sequence[nn.Module], channels: int) -> Pooling | None:
        """The transition, or the stem's norm, ReLU and max pool, that `modules` starts with."""
        if self.refusal or not modules:
            return None
        if (chain := read_chain(modules[0])) is not None and len(chain) in (3, 4):
            return self._pooling(chain[:-2], chain[-2], chain[-1], channels, 1)
        for count in (2, 3):
            if len(modules) >= count and type(modules[count - 1]) in MAX_POOLS[self.dimensions]:
                return self._pooling(
                    modules[: count - 1], None, modules[count - 1], channels, count
                )
        return None

    def _pooling(
        self, head: Sequence[nn.Module], conv: Any, pool: Any, channels: int, count: int
    ) -> Pooling | None:
        """`head` is a norm and its activation, or a norm that holds one."""
        maximum, axes = conv is None, len(self.ones)
        if not is_stock(pool, (MAX_POOLS if maximum else AVG_POOLS)[self.dimensions]):
            return None
        if conv is not None and not (
            is_stock(conv, CONVS[self.dimensions])
            and (conv.kernel_size, conv.stride, conv.padding) == (self.ones, self.ones, (0,) * axes)
        ):
            return None
        geometry = (per_axis(n, axes) for n in (pool.kernel_size, pool.stride, pool.padding))
        window = Window(maximum, *geometry)
        if maximum:
            usual = not pool.return_indices and per_axis(pool.dilation, axes) == self.ones
        else:
            usual = getattr(pool, "divisor_override", None) is None
        if pool.ceil_mode or not usual or not window.fits(self.x.shape[2:]):
            return None
        norm = self._norm(head[0], head[1] if head[1:] else None, channels)
        return None if isinstance(norm, str) else Pooling(Step(norm), window, conv, count)

    def _step(self, unit: Unit, channels: int) -> Step | str:
        norm = self._norm(unit.norm, unit.act, channels)
        if isinstance(norm, str):
            return norm
        conv: Any = unit.conv
        if not is_stock(conv, CONVS[self.dimensions]):
            return "a convolution has a hook or is not stock"
        weight = _torch.tensor_attribute(conv, "weight")
        assert weight is not None
        shape = tuple(weight.shape)
        geometry = (conv.stride, conv.dilation, conv.padding, conv.groups, conv.padding_mode)
        if (
            _torch.tensor_attribute(conv, "bias") is not None
            or not takes_filter(shape[2:])
            or geometry != (self.ones, self.ones, tuple(n // 2 for n in shape[2:]), 1, "zeros")
        ):
            return "a convolution is not an unbiased one of size 1 or 3 that keeps the shape"
        typed = weight.dtype == self.dtype or autocast_dtype(weight) == self.dtype
        ordinary = type(weight) in ORDINARY_TENSORS and weight.device == self.device
        if not (typed and ordinary and shape[1] == channels and shape[0] > 0):
            return "a convolution's weight is not an ordinary tensor that fits its input"
        dropout: Any = unit.dropout
        if isinstance(dropout, nn.Module) and not is_stock(dropout, DROPOUTS):
            return "a dropout has a hook or is not stock"
        if dropout is None or not (dropout.training and dropout.p > 0):
            return Step(norm, weight)
        return Step(norm, weight, dropout, dropout.p)

    def _norm(self, module: nn.Module, act: nn.Module | None, channels: int) -> BatchNorm | str:
        norm = read_norm_relu(module, act, self.dimensions)
        if norm is None:
            return "a norm or activation has a hook or is not a stock batch norm or ReLU"
        size, device = (channels,), self.device
        for v in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            if v is not None and (
                type(v) not in ORDINARY_TENSORS or v.shape != size or v.device != device
            ):
                return "a norm's vectors are not ordinary tensors that fit its input"
        if (norm.running_mean is None) != (norm.running_var is None) or norm.eps <= 0:
            return "a norm lacks one running statistic or a positive eps"
        if self.one_value and norm.uses_batch:
            return "a norm has one value a channel"
        return norm

    def _formats_known(self, steps: list[Step]) -> bool:
        """Whether each convolution is sure to answer in channels-last if its input or weight is."""
        weights = [step.conv_weight for step in steps if step.conv_weight is not None]
        if not any(is_channels_last(tensor) for tensor in (self.x, *weights)):
            return True
        supported = self.x.is_cpu or (self.x.is_cuda and self.dtype != torch.float64)
        return supported and self.dimensions == 4 and all(min(w.shape[:2]) > 1 for w in weights)
