"""Layer norm with torch's forward and backward, and a closed-form double backward."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..functional.plain_backward import plain_backward
from ..guards.context import (
    ORDINARY_TENSORS,
    FunctionContext,
    autocast_dtype,
    needs_plain,
    needs_plain_backward,
    no_autocast,
    operators_observed,
)
from ..guards.wanted import wanted_gradients
from ..kernels.interface import dense, sum_dtype
from ..kernels.layer_norm import Second
from ..kernels.selection import layer_backend, layer_kernels

_first_derivative = torch.ops.aten.native_layer_norm_backward.default


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` with a double backward that is faster and uses less memory.

    The double backward stores the input and the output's gradient, and allocates only their
    gradients; the torch backend needs one more tensor of that size. Higher derivatives and
    `torch.func` transforms are exact, unlike those of `F.layer_norm` in torch 2.14.

    Args:
        normalized_shape: the sizes of the trailing dimensions to normalise over.
        eps: a value added to the variance for numerical stability.
        elementwise_affine: if False, the layer has no learnable weight or bias.
        bias: if False, the layer has no learnable bias.
        device: the device of the parameters.
        dtype: the dtype of the parameters.

    Shape:
        - Input: (*, *normalized_shape).
        - Output: the same shape as the input.

    Example:
        >>> import torch
        >>> from densenet_efficient.nn import LayerNorm
        >>> x = torch.randn(4, 16, requires_grad=True)
        >>> (grad,) = torch.autograd.grad(LayerNorm(16)(x)[:, 0].sum(), x, create_graph=True)
        >>> grad.square().sum().backward()  # a gradient penalty
        >>> x.grad.shape
        torch.Size([4, 16])
    """

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._normalise(input)
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    @torch.jit.unused
    def _normalise(self, x: Tensor) -> Tensor:
        shape = tuple(self.normalized_shape)
        if _has_shape(x) and (not shape or tuple(x.shape[-len(shape) :]) != shape):
            # torch.nn.LayerNorm raises RuntimeError for this too.
            raise RuntimeError(
                f"LayerNorm needs an input whose size ends in its normalized_shape {shape}, "
                f"but got one of size {tuple(x.shape)}"
            )
        return layer_norm(x, shape, self.weight, self.bias, self.eps)


class LayerNorm2d(nn.LayerNorm):
    """Layer norm over the channels of an image, separately at each position.

    It has the double backward of `LayerNorm`, and the state dict of `torch.nn.LayerNorm`.

    Args:
        normalized_shape: the number of channels, C.
        eps: a value added to the variance for numerical stability.
        elementwise_affine: if False, the layer has no learnable weight or bias.
        bias: if False, the layer has no learnable bias.
        device: the device of the parameters.
        dtype: the dtype of the parameters.

    Shape:
        - Input: (N, C, H, W).
        - Output: (N, C, H, W), in the channels-last memory format.

    Example:
        >>> import torch
        >>> from densenet_efficient.nn import LayerNorm2d
        >>> LayerNorm2d(8)(torch.randn(2, 8, 4, 4)).shape
        torch.Size([2, 8, 4, 4])
    """

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._normalise(input)
        x = input.permute(0, 2, 3, 1)
        x = F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
        return x.permute(0, 3, 1, 2)

    @torch.jit.unused
    def _normalise(self, x: Tensor) -> Tensor:
        shape = tuple(self.normalized_shape)
        if _has_shape(x) and (x.dim() != 4 or (x.shape[1],) != shape):
            raise RuntimeError(
                "LayerNorm2d needs an input of size (batch, channels, height, width) with its "
                f"normalized_shape {shape} as the channels, but got one of size {tuple(x.shape)}"
            )
        return layer_norm(x, shape, self.weight, self.bias, self.eps, channels_first=True)


def _has_shape(x: Tensor) -> bool:
    return isinstance(x, Tensor) and not x.is_nested and not torch.jit.is_tracing()


class _Spec(NamedTuple):
    shape: tuple[int, ...]
    eps: float
    channels_first: bool
    backend: str


def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    channels_first: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`F.layer_norm`. With `channels_first`, normalise over dim 1 and return channels-last."""
    x = x.movedim(1, -1) if channels_first else x
    tensors = [t for t in (x, weight, bias) if t is not None]
    if _needs_torch_layer_norm(tensors):
        out = F.layer_norm(x, list(shape), weight, bias, eps)
        return out.movedim(-1, 1) if channels_first else out

    if x.device.type != "cpu" and autocast_dtype(x) is not None:  # as autocast treats F.layer_norm
        x, weight, bias = (t if t is None else t.float() for t in (x, weight, bias))  # type: ignore[assignment]
    if needs_plain(x):
        out = _plain(tuple(shape), eps, x, weight, bias)
    elif torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        backend = backend or layer_backend(x)
        return _LayerNorm.apply(_Spec(tuple(shape), eps, channels_first, backend), x, weight, bias)
    else:
        out = F.layer_norm(x, list(shape), weight, bias, eps)
    return out.movedim(-1, 1) if channels_first else out


def _needs_torch_layer_norm(tensors: Sequence[Tensor]) -> bool:
    """Whether to call `F.layer_norm`: while compiling or tracing, or for unusual tensors."""
    x = tensors[0]
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or any(type(t) not in ORDINARY_TENSORS for t in tensors)
        or x.is_nested
        or x.layout != torch.strided
        or not x.is_floating_point()
        or x.numel() == 0
    )


def _standardise(x: Tensor, axes: list[int], eps: float) -> tuple[Tensor, Tensor]:
    centred = x.to(sum_dtype(x.dtype))
    centred = centred - centred.mean(axes, keepdim=True)
    scale = (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    return centred * scale, scale


def _plain(
    shape: Sequence[int], eps: float, x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Layer norm from elementary operations, because `F.layer_norm`'s third derivative is wrong."""
    out, _ = _standardise(x, list(range(-len(shape), 0)), eps)
    out = out if weight is None else out * weight
    return (out if bias is None else out + bias).to(x.dtype)


def _plain_grads(spec: _Spec, grad: Tensor, x: Tensor, weight: Tensor | None) -> Tensor:
    """Return the input, weight and bias gradients, stacked as the rows of one matrix."""
    width = math.prod(spec.shape)
    z, scale = _standardise(x.reshape(-1, width), [1], spec.eps)
    g = grad.reshape(-1, width).to(z.dtype)
    a = g if weight is None else g * weight.flatten()
    dx = scale * (a - a.mean(1, keepdim=True) - z * (a * z).mean(1, keepdim=True))
    return torch.cat([dx, (g * z).sum(0, keepdim=True), g.sum(0, keepdim=True)])


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionContext, spec: _Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        out, mean, scale = torch.native_layer_norm(x, spec.shape, weight, bias, spec.eps)
        ctx.spec = spec
        ctx.save_for_backward(x, weight, bias, mean, scale)
        # If the result were a view, an in-place ReLU after it would copy its gradient.
        return out.movedim(-1, 1).detach() if spec.channels_first else out

    @staticmethod
    def backward(ctx: FunctionContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        spec, needed = ctx.spec, wanted_gradients(ctx)[1:]
        x, weight, bias, mean, scale = ctx.saved_tensors
        grad = grad.movedim(1, -1) if spec.channels_first else grad
        with torch.no_grad():
            transformed = needs_plain_backward(grad)
        if transformed:
            plain = functools.partial(_plain, spec.shape, spec.eps)
            return None, *plain_backward(plain, [x, weight, bias], needed, grad)
        arguments = grad, x, spec.shape, mean, scale, weight, bias, needed
        if torch.is_grad_enabled():
            return None, *_Backward.apply(spec, arguments, grad, x, weight)
        return None, *_first_derivative(*arguments)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionContext,
        spec: _Spec,
        arguments: tuple[object, ...],
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        ctx.spec = spec
        ctx.save_for_backward(grad, x, weight)
        ctx.set_materialize_grads(False)
        return _first_derivative(*arguments)

    @staticmethod
    def backward(ctx: FunctionContext, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        spec, needed = ctx.spec, wanted_gradients(ctx)[2:]
        grad, x, weight = ctx.saved_tensors
        width, real = math.prod(spec.shape), sum_dtype(x.dtype)
        u, v, s = incoming
        u = torch.zeros_like(x) if u is None else u
        if any(t is not None and needs_plain_backward(t) for t in (u, v, s)):
            rows = (x.new_zeros(width) if t is None else t for t in (u, v, s))
            joined = torch.cat([t.reshape(-1, width).to(real) for t in rows])
            plain = functools.partial(_plain_grads, spec)
            return None, None, *plain_backward(plain, [grad, x, weight], needed, joined)

        matrices = [dense(t.to(x.dtype)).view(-1, width) for t in (x, grad, u)]
        vectors = [t if t is None else dense(t.to(real)).view(width) for t in (weight, v, s)]
        operands = Second._make(matrices + vectors)
        kernels = layer_kernels("torch" if operators_observed() else spec.backend)
        with no_autocast(x):
            dx, dg, dw = kernels.second_derivative(operands, spec.eps, needed[1], needed[0])
        dg, dx = (t if t is None else t.view(x.shape) for t in (dg, dx))
        return None, None, dg, dx, dw.view(spec.shape) if needed[2] else None
