"""Rewrites a norm and its ReLU as one clamp, folding the rest into the next 1x1 convolution.

For a standardised x, `relu(w * x + b)` equals `w * clamp(x, low, high) + b`, where the one finite
bound is the ReLU's threshold, -b / w, called `bend` below. So w can be folded into the
convolution's weights, and b becomes a constant in its output, which the next batch norm removes.
Wherever the gradient is not zero, the clamped value equals x, so the gradients of w and b need no
separate copy of x.

The threshold is only used in comparisons, so it may safely be infinite.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .batch_norm import per_channel


def bounds(weight: Tensor, bias: Tensor, positions: int) -> tuple[Tensor, Tensor]:
    """Return the lower bounds, upper bounds and thresholds as three rows, and the matching bias."""
    size, falls = weight.abs(), weight < 0
    bend = (bias / size).neg_()
    bend = torch.where(falls, -bend, bend)
    rows = [bend.masked_fill(falls, -math.inf), torch.where(falls, bend, math.inf), bend, bias]
    # No standardised value exceeds sqrt(positions). A channel whose ReLU is zero over that whole
    # range is clamped to zero, because its threshold may be infinite or NaN.
    dead = torch.add(bias, size, alpha=2 * math.sqrt(positions)) <= 0
    table = torch.stack(rows).masked_fill_(dead, 0)
    return table[:3], table[3]


def scale_inputs(filters: Sequence[Tensor], scale: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Multiply the input channels of each filter by the next slice of `scale`, as `dtype`."""
    widths = [weight.shape[1] for weight in filters]
    out = [weight.new_empty(weight.shape, dtype=dtype) for weight in filters]
    if filters[0].dtype != dtype:  # each filter needs a cast anyway, so multiply in that kernel
        scales = per_channel(scale, filters[0]).split_with_sizes(widths)
        return [torch.mul(weight, own, out=new) for weight, own, new in zip(filters, scales, out)]
    joined = torch.cat(list(filters), 1).mul_(per_channel(scale, filters[0])).to(dtype)
    torch.split_with_sizes_copy(joined, widths, 1, out=out)
    return out
