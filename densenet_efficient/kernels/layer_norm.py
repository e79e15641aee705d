"""Layer norm's second derivative, in torch operations.

For a row x let r = 1 / sqrt(var(x) + eps) and z = r (x - mean(x)), so that y = w z + bias. The
Jacobian of z is symmetric: J(a) = r (a - mean(a) - z mean(a z)). Given y's gradient g, and with
a = g w, backward returns J(a), and the sums over rows of g z and of g.

If those three have the gradients u, v and s, then

    dg = w J(u) + v z + s
    dw = the sum over rows of g J(u)
    dx = J(g v) - r (mean(a z) J(u) + mean(u z) J(a) + mean(a J(u)) z)
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .interface import sum_dtype


class Second(NamedTuple):
    """The operands: contiguous matrices of one dtype, then vectors of its `sum_dtype` or None."""

    x: Tensor
    g: Tensor
    u: Tensor
    w: Tensor | None
    v: Tensor | None
    s: Tensor | None


def second_derivative(
    operands: Second, eps: float, want_dx: bool, want_dg: bool
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """Return dx, dg and dw, as derived above."""
    dtype, (w, v, s) = operands.x.dtype, operands[3:]
    x, g, u = (matrix.to(sum_dtype(dtype)) for matrix in operands[:3])
    width = x.shape[1]
    z, mean, r = torch.native_layer_norm(x, [width], None, None, eps)

    def jacobian(a: Tensor, weight: Tensor | None) -> Tensor:
        backward = torch.ops.aten.native_layer_norm_backward
        return backward(a, x, [width], mean, r, weight, None, [True, False, False])[0]

    def row_means(a: Tensor, weight: Tensor | None) -> Tensor:
        return (a.sum(1) if weight is None else a @ weight).unsqueeze(1) / width

    ju = jacobian(u, None)
    spare = g * ju
    dx, dg, dw = None, None, spare.sum(0)
    if want_dx:
        a_ju = row_means(spare, w)
        a_z = row_means(torch.mul(g, z, out=spare), w)
        u_z = row_means(torch.mul(u, z, out=spare), None)
        del spare
        dx = jacobian(g, w).mul_(-r * u_z).addcmul_(ju, -r * a_z).addcmul_(z, -r * a_ju)
        dx = (dx if v is None else dx.add_(jacobian(g, v))).to(dtype)
    if want_dg:
        dg = ju if w is None else ju.mul_(w)
        dg = dg if v is None else dg.addcmul_(z, v)
        dg = (dg if s is None else dg.add_(s)).to(dtype)
    return dx, dg, dw
