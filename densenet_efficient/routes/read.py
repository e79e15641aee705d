"""Reads modules into records, if the fused operator computes exactly what they would.

The kernels rely on these checks for every shape, dtype and device that they are given. The checks
run on every call, since a module can be modified at any time, so they must be fast.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from .. import _torch
from .._device import convolves_channels_last
from ..functional.peers import ProcessGroup
from ..guards.context import ORDINARY_TENSORS, autocast_dtype
from ..guards.layout import is_channels_last, per_axis
from ..guards.modules import checking_each_class_once, is_stock, qualified_name
from ..kernels.interface import Window, same_padding, takes_filter
from .computed import Convolution, read_conv
from .records import BatchNorm, Conv, Dropout, Layers, Pooling, Step, Unit
from .registry import read_chain, read_layer, read_norm_act

# The module classes, by the input's number of dimensions.
CONVS = {3: (nn.Conv1d,), 4: (nn.Conv2d,), 5: (nn.Conv3d,)}
AVG_POOLS = {3: (nn.AvgPool1d,), 4: (nn.AvgPool2d,), 5: (nn.AvgPool3d,)}
MAX_POOLS = {3: (nn.MaxPool1d,), 4: (nn.MaxPool2d,), 5: (nn.MaxPool3d,)}
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_MAX_POOL_CLASSES = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
_DROPOUT_CLASSES = (Dropout, *DROPOUTS)
_POOL_CLASSES = (*_MAX_POOL_CLASSES, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)


def _class_of(module: nn.Module) -> str:
    return qualified_name(type(module))


class Reader:
    """Reads modules for the fused operator, given input `x`. Failures are returned as strings."""

    def __init__(self, x: Tensor, group: ProcessGroup | None = None) -> None:
        self.x, self.group = x, group
        self.dimensions, self.dtype, self.device = x.dim(), x.dtype, x.device
        self.ones = (1,) * (x.dim() - 2)
        self.autocast = autocast_dtype(x)
        # The common kernel sizes and paddings, which skip the slower check.
        self.usual = (self.ones, (0,) * len(self.ones)), ((3,) * len(self.ones), self.ones)
        self.one_value = math.prod([*x.shape[:1], *x.shape[2:]]) == 1
        self.computed: dict[int, Convolution] = {}  # computed weights, by step index
        self.refusal = None  # why nothing can be fused on this input
        if x.dim() not in CONVS:
            self.refusal = f"the input has {x.dim()} dimensions"
        elif _torch.has_global_hooks():
            self.refusal = "a global module hook or a parametrization cache is active"

    def layers(self, block: nn.Module) -> Layers | str:
        """Read a block whose children are dense layers."""
        if self.refusal:
            return self.refusal
        layers: dict[str, list[Step]] = {}
        norms: list[int] = []
        with checking_each_class_once():
            for name, layer in _torch.children(block).items():
                units = read_layer(layer)
                if units is None:
                    return f"{name}, a {_class_of(layer)}, has a hook or is not a standard layer"
                layers[name] = []
                for unit in units:
                    step = self._step(unit, len(norms))
                    if isinstance(step, str):
                        return f"in {name}, {step}"
                    layers[name].append(step)
                    norms.append(id(unit.norm))
        return "layers share a norm" if len(set(norms)) < len(norms) else self.checked(layers)

    def with_computed_weights(self, layers: Layers) -> Layers:
        """Replace placeholder weights with computed ones. Computing may have side effects."""
        steps = list(layers.steps)
        for index, conv in self.computed.items():
            steps[index] = steps[index]._replace(conv=self.computed_conv(conv))
        return layers._replace(steps=steps)

    def computed_conv(self, conv: Convolution) -> Conv:
        weight, bias = conv.weights()
        record = conv.record()._replace(weight=weight, bias=bias)
        why = self.weights_misfit(record, conv.weight.shape[1])
        if why or weight.shape != conv.weight.shape:
            raise RuntimeError(
                f"the weight that {conv.stock} has computed does not match its parameters: "
                f'{why or "it has a different shape"}. Add `with use_route("recipes"):`'
            )
        return record

    def checked(self, layers: Mapping[str, list[Step]]) -> Layers | str:
        """Check that the kernels can take each named layer's tensors and settings."""
        if self.autocast not in (None, self.dtype):
            return f"the input is {self.dtype} but autocast makes new features {self.autocast}"
        depths = {len(steps) for steps in layers.values()}
        if len(depths) > 1:
            return "only some layers have a bottleneck"
        channels = self.x.shape[1]
        for name, steps in layers.items():
            width = channels
            for step in steps:
                assert step.conv is not None
                if why := self._norm_misfit(step.norm, width) or self._conv_misfit(
                    step.conv, width
                ):
                    return f"in {name}, {why}"
                width = step.conv.weight.shape[0]
            channels += width
        steps = [step for own in layers.values() for step in own]
        if self.group is not None and len({step.norm.eps for step in steps}) > 1:
            return "its SyncBatchNorms differ in eps"
        if any(step.dropout is not None for step in steps) and not self._formats_known(steps):
            return "its dropout masks depend on memory formats that cannot be predicted"
        return Layers(steps, depths == {2}, channels)

    def pooling(self, modules: Sequence[nn.Module], channels: int | None = None) -> Pooling | None:
        """Read the transition, or the stem's norm, activation and pool, that `modules` starts with.

        A transition is one Sequential, or the same modules in a row. Its input has `channels`
        channels, by default as many as `x`.
        """
        if self.refusal or not modules:
            return None
        chain = read_chain(modules[0])
        parts = list(modules[:4]) if chain is None else chain
        # The activation is either inside the norm or the next module.
        for start in (1, 2):
            if len(parts) > start and (
                head := read_norm_act(
                    parts[0], parts[1] if start == 2 else None, self.dimensions, self.group
                )
            ):
                break
        else:
            return None
        found = read_conv(parts[start], CONVS[self.dimensions])
        conv = None if isinstance(found, str) else found.stock
        count = start + 1 + (conv is not None)
        if len(parts) < count or (chain is not None and len(chain) > count):
            return None
        window = self._window(parts[count - 1], maximum=conv is None)
        if window is None or self._norm_misfit(head[0], channels or self.x.shape[1]):
            return None
        if conv is not None and not (
            (conv.kernel_size, conv.stride) == (self.ones, self.ones) and not any(conv.padding)
        ):
            return None
        module = None if conv is None else parts[start]
        return Pooling(Step(*head), window, module, count if chain is None else 1)

    def _window(self, pool: nn.Module, maximum: bool) -> Window | None:
        axes = len(self.ones)
        if not maximum and is_stock(pool, (nn.Identity,)):
            return Window(False, self.ones, self.ones, (0,) * axes)
        if not is_stock(pool, (MAX_POOLS if maximum else AVG_POOLS)[self.dimensions]):
            return None
        assert isinstance(pool, _POOL_CLASSES)
        geometry = (per_axis(n, axes) for n in (pool.kernel_size, pool.stride, pool.padding))
        window = Window(maximum, *geometry)
        if isinstance(pool, _MAX_POOL_CLASSES):
            usual = not pool.return_indices and per_axis(pool.dilation, axes) == self.ones
        else:
            usual = getattr(pool, "divisor_override", None) is None
        return window if usual and not pool.ceil_mode and window.fits(self.x.shape[2:]) else None

    def _step(self, unit: Unit, index: int) -> Step | str:
        parts = read_norm_act(unit.norm, unit.act, self.dimensions, self.group)
        if parts is None:
            kind = "batch norm" if self.group is None else "SyncBatchNorm in training"
            held = [unit.norm, *unit.norm.children()] if unit.act is None else [unit.norm, unit.act]
            names = " or ".join(f"a {_class_of(module)}" for module in held)
            return f"{names} has a hook or is not a standard {kind} or activation"
        conv = read_conv(unit.conv, CONVS[self.dimensions])
        if isinstance(conv, str):
            return conv
        if conv.stock.padding_mode != "zeros":
            return f"a {_class_of(unit.conv)} does not pad with zeros"
        if conv.compute is not None:
            self.computed[index] = conv
        record = conv.record()
        dropout = unit.dropout
        if isinstance(dropout, nn.Module) and not is_stock(dropout, DROPOUTS):
            return f"a {_class_of(dropout)} has a hook or is not a standard dropout"
        assert dropout is None or isinstance(dropout, _DROPOUT_CLASSES)
        if dropout is None or not (dropout.training and dropout.p > 0):
            return Step(*parts, record)
        return Step(*parts, record, dropout, dropout.p)

    def _conv_misfit(self, conv: Conv, channels: int) -> str | None:
        size = tuple(conv.weight.shape)[2:]
        keeps_shape = (conv.dilation == self.ones and (size, conv.padding) in self.usual) or (
            isinstance(conv.dilation, tuple)
            and takes_filter(size, conv.dilation)
            and conv.padding in ("same", same_padding(size, conv.dilation))
        )
        if not (keeps_shape and (conv.stride, conv.groups) == (self.ones, 1)):
            return "a convolution is not one of size 1 or 3 that keeps the shape"
        return self.weights_misfit(conv, channels)

    def weights_misfit(self, conv: Conv, channels: int) -> str | None:
        weight, bias, shape = conv.weight, conv.bias, conv.weight.shape
        for x in (weight,) if bias is None else (weight, bias):
            typed = x.dtype == self.dtype or (
                self.autocast == self.dtype and x.dtype != torch.float64
            )
            if not (typed and type(x) in ORDINARY_TENSORS and x.device == self.device):
                return (
                    "a convolution's weight or bias is not an ordinary tensor of its input's dtype"
                )
        if shape[1] != channels or shape[0] < 1 or (bias is not None and bias.shape != shape[:1]):
            return "a convolution's weight or bias does not fit its input"
        return None

    def _norm_misfit(self, norm: BatchNorm, channels: int) -> str | None:
        size, device = (channels,), self.device
        for v in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            if v is not None and (
                type(v) not in ORDINARY_TENSORS or v.shape != size or v.device != device
            ):
                return "a norm's parameters or buffers are not ordinary tensors that fit its input"
        mean, var = norm.running_mean, norm.running_var
        if (mean is None) != (var is None) or (
            mean is not None and var is not None and (mean.requires_grad or var.requires_grad)
        ):
            return "a norm has only one of its running statistics, or one that requires a gradient"
        if norm.eps < 0 or (norm.eps == 0 and norm.uses_batch):
            return "a norm lacks a positive eps"
        if self.one_value and norm.uses_batch:
            return "a norm has only one value per channel"
        return None

    def _formats_known(self, steps: list[Step]) -> bool:
        """Whether the memory format of each convolution's output can be predicted."""
        weights = [step.conv.weight for step in steps if step.conv is not None]
        if not any(is_channels_last(tensor) for tensor in (self.x, *weights)):
            return True
        if self.x.is_cuda and not convolves_channels_last(self.device):
            return True  # every output is contiguous
        supported = self.x.is_cpu or (self.x.is_cuda and self.dtype != torch.float64)
        return supported and self.dimensions == 4 and all(min(w.shape[:2]) > 1 for w in weights)
