"""`F.normalize` with a backward that needs only the output and the norms.

With n the p-norm of x and y = x / max(n, eps), n's own gradient depends on y alone: it is
d = sign(y) |y|^(p - 1). So dx = (dy - d sum(dy y)) / n, or dy / eps where n <= eps.
"""

import math
import numbers

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..guards.context import (
    FunctionContext,
    autocast_dtype,
    needs_plain,
    needs_plain_backward,
    operators_observed,
)
from ..kernels.interface import sum_dtype
from ..kernels.selection import layer_backend, layer_kernels


class Normalize(nn.Module):
    """`F.normalize(x, p, dim, eps)`, saving only its output and the norms for backward.

    float16 inputs, and bfloat16 inputs unless `p` is 2, are computed and saved in float32, so a
    zero float16 vector stays zero. If the sum of the p-th powers overflows, the output is zero, as
    in torch, but the gradient is NaN. In float32 this happens for entries of about 2e19 with p=2,
    and of about 85 with p=20.

    Args:
        p: the exponent of the norm: at least 1, or `math.inf`.
        dim: the dimension to normalise over. For a single vector, use 0 or -1.
        eps: a lower bound on the divisor, so that a zero vector stays zero.

    Shape:
        - Input: any shape that has the dimension `dim`.
        - Output: the same shape as the input.

    Example:
        >>> import torch
        >>> from densenet_efficient.nn import Normalize
        >>> Normalize(p=1)(torch.tensor([[1.0, 3.0]]))
        tensor([[0.2500, 0.7500]])
    """

    def __init__(self, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> None:
        super().__init__()
        if not (isinstance(p, numbers.Real) and p >= 1):
            raise ValueError(f"p must be a number of at least 1, or math.inf, not {p!r}")
        if not hasattr(dim, "__index__"):
            raise ValueError(f"dim must be one axis, not {dim!r}")
        if not (isinstance(eps, numbers.Real) and eps >= 0):
            raise ValueError(f"eps must be a number of at least 0, not {eps!r}")
        self.p: float = float(p)
        self.dim: int = int(dim)
        self.eps: float = float(eps)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._normalise(input)
        return F.normalize(input, self.p, self.dim, self.eps)

    @torch.jit.unused
    def _normalise(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and not -x.dim() <= self.dim < x.dim():
            hint = "; use dim=-1 for a single vector" if x.dim() == 1 else ""
            raise ValueError(
                f"{type(self).__name__} has dim={self.dim}, which an input of size "
                f"{tuple(x.shape)} lacks{hint}"
            )
        return _normalize(x, self.p, self.dim, self.eps)

    def extra_repr(self) -> str:
        return f"p={self.p}, dim={self.dim}, eps={self.eps}"


class L2Normalize(Normalize):
    """Scales vectors to a Euclidean length of 1. This is `Normalize` with p=2.

    Args:
        dim: the dimension to normalise over. For a single vector, use 0 or -1.
        eps: a lower bound on the divisor, so that a zero vector stays zero.

    Shape:
        - Input: any shape that has the dimension `dim`.
        - Output: the same shape as the input.

    Example:
        >>> import torch
        >>> from densenet_efficient.nn import L2Normalize
        >>> L2Normalize()(torch.tensor([[3.0, 4.0]]))
        tensor([[0.6000, 0.8000]])
    """

    def __init__(self, dim: int = 1, eps: float = 1e-12) -> None:
        super().__init__(2.0, dim, eps)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, eps={self.eps}"


def _normalize(x: Tensor, p: float, dim: int, eps: float) -> Tensor:
    is_plain = torch.compiler.is_compiling() or needs_plain(x) or operators_observed()
    if is_plain and not (isinstance(x, Tensor) and x.dtype == torch.float16):
        return F.normalize(x, p, dim, eps)
    if x.device.type != "cpu" and autocast_dtype(x) is not None:  # as autocast treats F.normalize
        x = x.float()
    # float16 cannot represent eps, and a power of y would magnify the rounding error of either
    # 16-bit dtype.
    source = x if p == 2 and x.dtype == torch.bfloat16 else x.to(sum_dtype(x.dtype))
    if is_plain:
        return F.normalize(source, p, dim, eps).to(x.dtype)
    rows = p == 2 and source.movedim(dim, -1).is_contiguous()
    backend = layer_backend(source) if rows else "torch"
    return _Normalize.apply(source, p, dim, eps, backend)[0].to(x.dtype)


class _Normalize(torch.autograd.Function):
    """Also outputs the norms, which lets autograd differentiate backward to any order."""

    @staticmethod
    def forward(
        ctx: FunctionContext, x: Tensor, p: float, dim: int, eps: float, backend: str
    ) -> tuple[Tensor, Tensor]:
        if unit_rows := layer_kernels(backend).unit_rows:
            y, norms = unit_rows(x, dim, eps)
        else:
            norms = torch.linalg.vector_norm(x, p, dim, keepdim=True)
            y = x / norms.clamp_min(eps)
            # Checkpointing may recompute this on another backend, so all save the same dtype.
            norms = norms.to(sum_dtype(x.dtype))
        ctx.settings = p, dim, eps, backend
        ctx.save_for_backward(y, norms)
        return y, norms

    @staticmethod
    def backward(ctx: FunctionContext, dy: Tensor, d_norms: Tensor) -> tuple[Tensor | None, ...]:
        p, dim, eps, backend = ctx.settings
        kernel = layer_kernels(backend).unit_rows_backward
        y, norms = ctx.saved_tensors
        plain = needs_plain_backward(dy) or needs_plain_backward(d_norms) or operators_observed()
        if kernel and not plain:
            return kernel(y, norms, dy, d_norms, dim, eps), None, None, None, None
        norms = norms if kernel else norms.to(y.dtype)
        clamped = norms <= eps
        divisor = norms.masked_fill(clamped, eps)
        products = dy * y if plain else torch.mul(dy, y, out=torch.empty_like(y))
        along = (d_norms * divisor - products.sum(dim, keepdim=True)).to(y.dtype)
        along = along.masked_fill(clamped, 0)
        if plain:
            dx = (dy + _slope(y, clamped, p, dim) * along) / divisor
        else:
            dx = torch.addcmul(dy, _slope(y, clamped, p, dim), along, out=products).div_(divisor)
        return dx, None, None, None, None


def _slope(y: Tensor, clamped: Tensor, p: float, dim: int) -> Tensor:
    """The gradient of the p-norm at a vector of norm 1."""
    if p == 2:
        return y
    if p == 1:
        return y.sign()
    if p == math.inf:
        peaks = y.detach().trunc()  # only a largest entry divides to exactly 1 or -1
        return peaks.div_(peaks.abs().sum(dim, keepdim=True).clamp_min_(1))
    # The slope of a vector whose norm was clamped is not used, but it and its derivative must stay
    # finite. So must the derivative at a zero entry, which for p < 2 would spread NaN to the whole
    # vector through the norm.
    return y.sign() * y.abs().masked_fill_(clamped | (y == 0), 1).pow(p - 1)
