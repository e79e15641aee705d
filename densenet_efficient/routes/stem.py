"""Reads a stem's convolution, norm, activation and max pool, so that they can be fused."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..guards.context import autocast_dtype
from ..kernels import accelerator
from ..kernels.interface import Stem
from .computed import read_conv
from .plan import Plan, fused_plan
from .read import CONVS, Reader
from .records import Layers

# The most weights per output channel. A larger convolution is too expensive to recompute.
MOST_TAPS = 4096


def stem_plan(modules: Sequence[nn.Module], x: Tensor) -> Plan | None:
    """A fused plan for the first modules, or None if they are not a stem that can be fused."""
    found = read_conv(modules[0], CONVS.get(x.dim(), ()))
    if isinstance(found, str) or not _worth_recomputing(modules, x):
        return None
    weight, _, stride, padding, dilation, _ = conv = found.record()
    if isinstance(padding, str):
        return None
    axes = stride, padding, dilation
    if not (
        (found.stock.padding_mode, conv.groups, weight.dim()) == ("zeros", 1, x.dim())
        and all(isinstance(axis, tuple) and len(axis) == x.dim() - 2 for axis in axes)
        and min(stride + dilation + tuple(weight.shape)) >= 1
        and min(padding) >= 0
        and x.shape[1] < weight.shape[0]
        and math.prod(weight.shape[1:]) <= MOST_TAPS
    ):
        return None
    stem = Stem(tuple(weight.shape), *axes)
    size = stem.output(x.shape)
    if any(n < 1 for n in size):
        return None

    convolved = x.new_empty((), dtype=autocast_dtype(x) or x.dtype).expand(size)
    reader = Reader(convolved)
    pooling = reader.pooling(modules[1:])
    if pooling is None or not pooling.window.maximum or reader.weights_misfit(conv, x.shape[1]):
        return None
    plan = fused_plan(convolved, Layers([], False, size[1]), pooling, False)

    def run(x: Tensor) -> Tensor:
        own = conv if found.compute is None else reader.computed_conv(found)
        # Backward recomputes the convolution from the input. If the weight is frozen, the plain
        # network would allow the input to be modified before backward, so copy it.
        x = x.to(convolved.dtype, copy=torch.is_grad_enabled() and not own.weight.requires_grad)
        return plan.run(x, stem=(stem, own))

    return plan._replace(run=run, neighbours=plan.neighbours + 1)


def _worth_recomputing(modules: Sequence[nn.Module], x: Tensor) -> bool:
    """On an accelerator recomputing adds kernel launches, so it needs `recompute_bottleneck`."""
    return not accelerator.runs_on(x) or any(
        getattr(m, "recompute_bottleneck", False) for m in modules
    )
