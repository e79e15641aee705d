"""Batch norm and its activation in separable steps, on tensors with the channel on axis 1."""

import torch
from torch import Tensor

from .._device import takes_channels_last
from .activations import RELU
from .interface import Norm, Pending, Statistics, sum_dtype


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - 2))


def statistics(x: Tensor, overwrite: bool = False) -> Statistics:
    """Compute each channel's mean and variance. With `overwrite`, `x` is used as scratch space."""
    if x.is_cuda or (x.is_cpu and x.dtype != sum_dtype(x.dtype)):
        # Passing float32 running statistics makes the results float32 for a 16-bit input too.
        unused = x.new_zeros(2, x.shape[1], dtype=sum_dtype(x.dtype))
        return Statistics(*torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0))
    # torch's CPU batch norm sums a channels-last input naively, which loses precision if the mean
    # is large.
    axes = [0, *range(2, x.dim())]
    x = x.to(sum_dtype(x.dtype))
    mean = x.mean(axes, keepdim=True)
    centred = x.sub_(mean) if overwrite else x - mean
    return Statistics(mean.flatten(), centred.square_().mean(axes))


def normalise(x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
    arguments = x, norm.weight, norm.bias, norm.mean, norm.var, False, 0.0, norm.eps
    if out is not None:
        unused = norm.mean.new_empty(0), norm.mean.new_empty(0)
        return torch.native_batch_norm(*arguments, out=(out, *unused))[0]
    return torch.native_batch_norm(*arguments)[0]


def activate(x: Tensor, norm: Norm, in_place: bool = False) -> Tensor:
    return norm.activation.apply_(normalise(x, norm, x if in_place else None))


def reduce(
    grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, inverse_std: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of a norm's weight and bias. `weight` only sets their dtype."""
    if takes_channels_last(x.device):
        return torch.ops.aten.native_batch_norm_backward.default(
            grad, x, weight, None, None, mean, inverse_std, True, 0.0, [False, True, True]
        )[1:]
    axes = [0, *range(2, x.dim())]
    products = (x - per_channel(mean, x)).mul_(grad)
    return products.sum(axes).mul_(inverse_std), grad.sum(axes, dtype=mean.dtype)


class NormBackward:
    """The backward of `activate`, which can be applied to a batch one slice at a time."""

    def __init__(self, norm: Norm) -> None:
        self.norm = norm
        self.inverse_std = (norm.var + norm.eps).rsqrt_()
        self.weight = torch.ones_like(norm.var) if norm.weight is None else norm.weight
        self.scale = self.weight * self.inverse_std
        self.sums: list[Tensor] = []

    def mask(self, grad: Tensor, x: Tensor, activation: Tensor, out: Tensor) -> Tensor:
        """Write the gradient of the norm's output to `out`, and accumulate parameter gradients."""
        norm = self.norm
        if norm.activation == RELU:
            torch.ops.aten.threshold_backward.grad_input(grad, activation, 0, grad_input=out)
        else:
            out.copy_(norm.activation.backward(grad, normalise(x, norm)))
        sums = list(reduce(out, x, self.weight, norm.mean, self.inverse_std))
        self.sums = [a.add_(b) for a, b in zip(self.sums, sums)] or sums
        return out

    def absorb(self, grad: Tensor, x: Tensor, activation: Tensor, sums: Tensor, add: bool) -> None:
        """Apply `mask` in place, then add the scaled gradient to `sums` or overwrite `sums`."""
        self.mask(grad, x, activation, out=grad)
        if add:
            sums.addcmul_(grad, per_channel(self.scale, grad))
        else:
            torch.mul(grad, per_channel(self.scale, grad), out=sums)

    def close(self, into: Pending) -> tuple[Tensor, Tensor]:
        """Add this norm's terms to `p` and `q`, and return its weight and bias gradients."""
        weight_grad, bias_grad = self.sums
        if self.norm.batch:
            share = into.values.shape[1] / into.values.numel()
            into.p.addcmul_(self.scale, bias_grad, value=share)
            into.q.addcmul_(self.scale * self.inverse_std, weight_grad, value=share)
        return weight_grad, bias_grad


def finish(grad: Pending) -> Tensor:
    """Evaluate the pending gradient in place in `grad.sums`, and return it."""
    mean, p, q = (per_channel(vector, grad.sums) for vector in (grad.mean, grad.p, grad.q))
    return grad.sums.sub_(p).addcmul_(grad.values - mean, q, value=-1)
