"""Translates the stem, the transitions and the last norm, in eval mode, into kernel stages."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..guards.context import ORDINARY_TENSORS
from ..guards.layout import conv_geometry
from ..guards.modules import CONVS, is_stock, patched_function
from ..kernels.activations import KERNEL_KINDS, Activation
from ..kernels.native.frozen import DTYPES, Packed, Pointwise, Stage, pack
from ..routes.plan import Routed
from ..routes.read import Reader
from ..routes.records import BatchNorm, Order
from ..routes.registry import read_norm_act


class Signature(NamedTuple):
    """The channels, spatial axes and dtype of a tensor that passes between two modules."""

    channels: int
    axes: int
    dtype: torch.dtype

    def reader(self) -> Reader:
        # Large enough for any pool. The real sizes are checked on each call.
        one = torch.empty((), dtype=self.dtype, device="cpu")
        return Reader(one.expand(1, self.channels, *[1024] * self.axes))


class Reading(NamedTuple):
    """The packed stages of one or more consecutive modules."""

    stages: list[Packed]
    modules: int  # how many modules the stages replace
    takes: Signature
    gives: Signature
    order: Order | None = None  # the block's output channel order, if the stages' differs
    blocks: tuple[Routed, ...] = ()  # what `explain` reports


def read_neighbours(modules: Sequence[nn.Module], given: Signature | None) -> Reading | None:
    """Pack the stem, transition or last norm that `modules` starts with, or return None."""
    conv = _read_conv(modules[0])
    takes = given if conv is None else input_of(modules[0])
    if takes is None or patched_function(modules[:4]):
        return None
    if conv is None:
        stages, count = _read_norm(modules, takes)
    else:
        assert conv.weight is not None
        stages, count = _read_norm(modules[1:], takes._replace(channels=len(conv.weight)))
        if stages:  # the convolution applies the norm for free; a pool would apply it repeatedly
            conv, stages[0] = conv._replace(after=stages[0].before), stages[0]._replace(before=None)
        stages, count = [conv, *stages], count + 1
    packed = pack(stages, takes.channels, takes.dtype)
    if not packed:
        return None
    return Reading(packed, count, takes, takes._replace(channels=packed[-1].outputs))


def _read_conv(conv: nn.Module) -> Stage | None:
    if not (isinstance(conv, CONVS) and is_stock(conv, CONVS)):
        return None
    takes, weight, bias = input_of(conv), conv.weight, conv.bias
    if takes is None or conv.groups != 1 or conv.padding_mode != "zeros":
        return None
    if bias is not None and not (_is_ordinary(bias) and bias.shape == weight.shape[:1]):
        return None
    stride, padding, dilation = conv_geometry(conv)
    if isinstance(padding, str):
        return None
    stage = Stage(tuple(weight.shape[2:]), stride, padding, dilation, weight, bias)
    sized = all(isinstance(axes, tuple) and len(axes) == takes.axes for axes in stage[:4])
    if not sized or min(stage.stride + stage.dilation) < 1 or min(stage.padding) < 0:
        return None
    return stage


def _read_norm(modules: Sequence[nn.Module], given: Signature) -> tuple[list[Stage], int]:
    """Return the stages for a norm and any activation and pool, and the count of modules used."""
    dimensions, ones = given.axes + 2, (1,) * given.axes
    pooling = given.reader().pooling(modules, given.channels)
    if pooling and (before := pointwise(pooling.step.norm, pooling.step.activation)):
        maximum, size, stride, padding = pooling.window
        pool = Stage(size, stride, padding, ones, maximum=maximum, before=before)
        if pooling.conv is None:
            return [pool], pooling.modules
        if (conv := _read_conv(pooling.conv)) and input_of(pooling.conv) == given:
            return [pool, conv], pooling.modules  # pooling first is equivalent, and cheaper
    if len(modules) > 1 and (parts := read_norm_act(modules[0], modules[1], dimensions)):
        count, before = 2, pointwise(*parts)
    elif modules and (parts := read_norm_act(modules[0], None, dimensions)):
        count, before = 1, pointwise(*parts)
    elif modules and (parts := read_norm_act(modules[0], nn.ReLU(), dimensions)):
        count, before = 1, pointwise(parts[0], None)
    else:
        return [], 0
    if before is None or len(before.scale) != given.channels:
        return [], 0
    return [Stage(ones, ones, (0,) * given.axes, ones, before=before)], count


def pointwise(norm: BatchNorm, activation: Activation | None) -> Pointwise | None:
    mean, var = norm.running_mean, norm.running_var
    has_kernel = activation is None or activation.kind in KERNEL_KINDS
    if norm.uses_batch or mean is None or var is None or not has_kernel:
        return None
    vectors = [v for v in (mean, var, norm.weight, norm.bias) if v is not None]
    if not all(_is_ordinary(v) and v.shape == (mean.numel(),) for v in vectors):
        return None
    scale = (var.double() + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
    bias = torch.zeros_like(scale) if norm.bias is None else norm.bias
    density = None
    if activation is not None and activation.kind == "relu":
        # The share of nonzero outputs for normal inputs. It only affects the choice of kernel.
        density = float(torch.special.ndtr(bias / (scale * var.sqrt()).abs()).nan_to_num().mean())
    return Pointwise(scale, bias - mean * scale, activation, density)


def input_of(conv: nn.Module) -> Signature | None:
    weight = conv.weight
    if not (isinstance(weight, Tensor) and _is_ordinary(weight) and weight.numel()):
        return None
    features = Signature(weight.shape[1], weight.dim() - 2, weight.dtype)
    return features if weight.dtype in DTYPES and 1 <= features.axes <= 3 else None


def _is_ordinary(x: Tensor) -> bool:
    return type(x) in ORDINARY_TENSORS and x.is_cpu and x.layout == torch.strided
