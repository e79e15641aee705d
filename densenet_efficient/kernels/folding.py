"""A norm and its ReLU as one clamp, with the rest folded into the 1x1 convolution after it.

For a standardised x, `relu(w * x + b)` is `w * clamp(x, low, high) + b`, where the one finite
bound is the x at which the ReLU bends. So w goes into the convolution's weights, and b becomes a
constant in its output, which the batch norm that follows removes. Wherever a gradient passes, the
clamped value is x itself, so the gradients of w and b need no other copy of it.

The bend is -b / w. It is only ever compared with, so an infinite one does no harm.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .batch_norm import per_channel


def bounds(weight: Tensor, bias: Tensor, positions: int) -> tuple[Tensor, Tensor]:
    """Three rows, of the low bounds, the high ones and the bends, and the bias that suits them."""
    size, falls = weight.abs(), weight < 0
    bend = (bias / size).neg_()
    bend = torch.where(falls, -bend, bend)
    rows = [bend.masked_fill(falls, -math.inf), torch.where(falls, bend, math.inf), bend, bias]
    # No standardised value passes sqrt(positions). A channel that is zero even there is clamped to
    # zero, since its bend may be infinite or undefined.
    dead = torch.add(bias, size, alpha=2 * math.sqrt(positions)) <= 0
    table = torch.stack(rows).masked_fill_(dead, 0)
    return table[:3], table[3]


def scale_inputs(filters: Sequence[Tensor], scale: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Filters with the same outputs, their input channels multiplied by consecutive `scale`s."""
    widths = [weight.shape[1] for weight in filters]
    out = [weight.new_empty(weight.shape, dtype=dtype) for weight in filters]
    if filters[0].dtype != dtype:  # each needs a cast anyway, which may as well multiply
        scales = per_channel(scale, filters[0]).split_with_sizes(widths)
        return [torch.mul(weight, own, out=new) for weight, own, new in zip(filters, scales, out)]
    joined = torch.cat(list(filters), 1).mul_(per_channel(scale, filters[0])).to(dtype)
    torch.split_with_sizes_copy(joined, widths, 1, out=out)
    return out
