"""Decides which bottlenecks `recompute_bottleneck="auto"` can keep without raising peak memory.

Backward frees the last block first, so memory usually peaks in the first block, whose feature maps
are the largest. Later blocks can keep bottlenecks as long as they stay below that peak. Their
budget is a lower bound on the peak minus an upper bound on what they need.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import _torch
from ..kernels import accelerator
from ..kernels.interface import sum_dtype
from ..kernels.native.abi import TILE
from .choose import RoutedBlock
from .computed import read_conv
from .read import CONVS, Reader


@_torch.constant_when_compiled
def _most_scratch_bytes() -> int:
    return torch.get_num_threads() * 2**20


def kept_bottlenecks(modules: Sequence[nn.Module], x: Tensor) -> dict[nn.Module, int]:
    """Map each block to the number of its final layers that may keep their bottleneck.

    `modules` must be fusable blocks separated by transitions and followed by the classifier's norm.
    The memory of other modules is unknown, so for other sequences the result is empty.
    """
    size, on_accelerator = list(x.shape), accelerator.runs_on(x)
    wide = 1 if on_accelerator else sum_dtype(x.dtype).itemsize // x.dtype.itemsize
    held = peak = 0  # all sizes are in elements of x's dtype
    needs, costs = [], []
    for index in range(0, len(modules), 2):
        block, is_last = modules[index], index + 2 >= len(modules)
        if not (isinstance(block, RoutedBlock) and block.efficient and block._only_routes()):
            return {}
        reader = Reader(x.new_empty(()).expand(size))
        layers = reader.layers(block)
        if isinstance(layers, str) or not layers.bottleneck or index + 1 == len(modules):
            return {}
        pooling = reader.pooling(modules[index + 1 : index + 2], layers.channels)
        if pooling is None and not (is_last and len(list(modules[-1].parameters())) <= 2):
            return {}
        filters = [step.conv.weight for step in layers.steps if step.conv is not None]
        widths, weights = [w.shape[0] for w in filters], sum(w.numel() for w in filters)
        masks = sum(width for width, step in zip(widths, layers.steps) if step.dropout is not None)
        channels, positions = layers.channels, size[0] * math.prod(size[2:])
        padded = (positions + TILE - 1) // TILE * TILE
        if pooling is not None and not is_last and pooling.conv is not None:
            conv = read_conv(pooling.conv, CONVS[x.dim()])
            assert not isinstance(conv, str)
            size = [size[0], conv.weight.shape[0], *pooling.window.pooled(size[2:])]
        output = channels * size[0] * math.prod(size[2:])

        held += padded * channels + positions * masks // x.dtype.itemsize
        narrowest, widest = min(widths[::2]), max(widths[::2])
        if not block.recompute_bottleneck:
            held += padded * sum(widths[::2])
            narrowest //= 2
        # Backward also holds one bottleneck and the gradients of the bottleneck, the features and
        # the output. On an accelerator it holds the bottleneck's activation too.
        inner = (3 if on_accelerator else 2) * narrowest
        peak = max(peak, held + output + positions * (wide * channels + inner))
        held += weights * (on_accelerator or filters[0].dtype != x.dtype)  # copies for backward
        in_layers = padded * (1 + wide) * widest + weights * 4 // x.dtype.itemsize
        if on_accelerator:
            in_layers += padded * (channels * 3 // 2 + 2 * widest) + 2 * weights
        else:
            in_layers += min(_most_scratch_bytes() // x.dtype.itemsize, 2 * padded * channels)
        before_layers = output * (2 if is_last else 1)
        needs.append(held + output + padded * wide * channels + max(in_layers, before_layers))
        keepable = widths[::2] if block.recompute_bottleneck == "auto" else []
        costs.append([padded * width for width in keepable])
        held += output

    # The last layers read the most channels, so they are the slowest to recompute.
    kept: dict[nn.Module, int] = {}
    room = peak
    for block, need, own in reversed(list(zip(modules[::2], needs, costs))):
        room, count = min(room, peak - need), 0
        while count < len(own) and own[-1 - count] <= room:
            room, count = room - own[-1 - count], count + 1
        kept[block] = min(count, kept.get(block, count))  # the same block may be called twice
    return kept
