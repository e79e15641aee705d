"""Scaling vectors to unit length."""

import numbers

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.normalize import normalize


class Normalize(nn.Module):
    """`F.normalize(x, p, dim, eps)`, keeping only its output and the norms for backward.

    Args:
        p: the norm's exponent: at least 1, or `math.inf`.
        dim: the axis along which the vectors lie. A single vector needs 0 or -1.
        eps: the least divisor, which keeps a zero vector zero.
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
        return normalize(x, self.p, self.dim, self.eps)

    def extra_repr(self) -> str:
        return f"p={self.p}, dim={self.dim}, eps={self.eps}"


class L2Normalize(Normalize):
    """`Normalize` to Euclidean length 1."""

    def __init__(self, dim: int = 1, eps: float = 1e-12) -> None:
        super().__init__(2.0, dim, eps)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, eps={self.eps}"
