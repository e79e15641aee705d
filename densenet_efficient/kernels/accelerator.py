"""Whole-batch operations built from torch's kernels, for accelerators, where launches are costly.

A feature map is stored as a matrix of positions by channels. In memory that is channels-last, which
convolutions prefer, while batch norm sees an ordinary contiguous 2-D tensor for any number of
spatial axes.
"""

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from .._device import convolves_channels_last, takes_channels_last
from .._setting import Setting
from . import batch_norm
from .activations import RELU
from .interface import Filter, Norm, Statistics, Window, sum_dtype
from .torch_backend import apply_window, channels_last, filter_backward, window_backward

aten = torch.ops.aten

# Overrides `runs_on`, so that the accelerator code can be tested, and its launches counted, on a
# CPU.
as_on_accelerator: Setting[bool] = Setting()
# Makes `has_cudnn` true on a CPU, where the code that counts launches emulates cuDNN's operators.
as_with_cudnn: Setting[bool] = Setting()


def runs_on(x: Tensor) -> bool:
    """Whether the `torch` backend uses this module for `x`, rather than `TorchBackend`."""
    return not x.is_cpu if as_on_accelerator.value is None else as_on_accelerator.value


def statistics(x: Tensor) -> Statistics:
    if x.dtype != sum_dtype(x.dtype) and takes_channels_last(x.device):
        return batch_norm.statistics(x)
    var, mean = torch.var_mean(x.to(sum_dtype(x.dtype)), 0, correction=0)
    return Statistics(mean, var)


def has_cudnn(x: Tensor) -> bool:
    """Whether cuDNN can run on `x`. False on ROCm, where torch's cuDNN flags refer to MIOpen."""
    if not x.is_cuda:
        return bool(as_with_cudnn.value)
    return (
        not torch.version.hip
        and torch.backends.cudnn.enabled
        and torch.backends.cudnn.is_available()
    )


class Maps:
    """Norms, convolutions and pooling on matrices that hold `batch` images of size `shape`.

    Each view is made by a single `as_strided` call, because CPU overhead limits small steps.
    """

    def __init__(self, batch: int, shape: Sequence[int], like: Tensor) -> None:
        self.batch, self.shape = batch, tuple(shape)
        self.positions = batch * math.prod(shape)
        self.channels_last = takes_channels_last(like.device)
        # On devices whose convolutions would transpose channels-last operands, run a 1x1
        # convolution as a matrix product.
        self.multiplies = not convolves_channels_last(like.device)
        self.cudnn = has_cudnn(like) and like.dtype in (torch.float32, torch.float16)

    def view(self, x: Tensor) -> Tensor:
        """View a contiguous matrix as a channels-last feature map."""
        assert x.is_contiguous()
        return x.as_strided(*_layout(self.batch, x.shape[1], self.shape))

    def matrix(self, x: Tensor) -> Tensor:
        """Return a feature map as a contiguous matrix, copying unless it is channels-last."""
        width = x.shape[1]
        if x.stride() != _layout(self.batch, width, self.shape)[1]:
            x = x.movedim(1, -1).contiguous()
        return x.as_strided((self.positions, width), (width, 1))

    def _for_cudnn(self, eps: float, x: Tensor, *others: Tensor | None) -> Tensor | None:
        """View `x` as channels-last images, or return None if cuDNN's batch norm cannot be used.

        cuDNN needs one kernel launch where torch's own batch norm needs three or four. The size
        limits are those that torch uses to choose between the two. The tensors must be aligned
        because cuDNN's kernels load 16 bytes at a time.
        """
        if not (
            self.cudnn
            and eps > 0
            and self.batch < 2**16
            and 0 < x.numel() < 2**31 - 1
            and all(map(_is_aligned, (x, *others)))
        ):
            return None
        rows = math.prod(self.shape[:-1]), self.shape[-1]
        return x.as_strided(*_layout(self.batch, x.shape[1], rows))

    def normalise(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        """Return `norm(x)`, contiguous even if `x` is a slice. It may be written to `out`."""
        vectors = norm.weight, norm.bias, norm.mean, norm.var
        if (images := self._for_cudnn(norm.eps, x, *vectors)) is None:
            return batch_norm.normalise(x, norm, out)
        return _like(x, aten.cudnn_batch_norm.default(images, *vectors, False, 0.0, norm.eps)[0])

    def measure_and_normalise(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Apply batch statistics. Returns the output, the mean and the inverse standard deviation.

        Running statistics are not updated here, because before macOS 15, MPS loses what an operator
        writes to a slice.
        """
        settings = weight, bias, None, None, True, 0.0, eps
        if (images := self._for_cudnn(eps, x, weight, bias)) is None:
            return torch.native_batch_norm(x, *settings)
        out, mean, inverse_std, _ = aten.cudnn_batch_norm.default(images, *settings)
        return _like(x, out), mean, inverse_std

    def norm_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, inverse_std: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the input, weight and bias gradients of a norm that used batch statistics."""
        vectors = weight, None, None, mean, inverse_std
        images = self._for_cudnn(eps, x, grad, weight, mean, inverse_std)
        if images is None or _torch.cudnn_needs_reserve(images):
            return aten.native_batch_norm_backward.default(grad, x, *vectors, True, eps, [True] * 3)
        reserve = x.new_empty(0, dtype=torch.uint8)
        incoming, weight_grad, bias_grad = aten.cudnn_batch_norm_backward.default(
            images, _like(images, grad), *vectors, eps, reserve
        )
        return _like(x, incoming), weight_grad, bias_grad

    def conv(self, x: Tensor, conv: Filter, bias: Tensor | None) -> Tensor:
        if self.multiplies and conv.is_pointwise:
            return F.linear(x, conv.weight.flatten(1), bias)
        return self.matrix(torch.convolution(self._operand(x), conv.weight, bias, *conv.arguments))

    def conv_backward(
        self, grad: Tensor, x: Tensor, conv: Filter, weight_grad: bool
    ) -> tuple[Tensor, Tensor | None]:
        if self.multiplies and conv.is_pointwise:
            filters = (grad.T @ x).view(conv.weight.shape) if weight_grad else None
            return grad @ conv.weight.flatten(1), filters
        grad, filters = filter_backward(self._operand(grad), self._operand(x), conv, weight_grad)
        return self.matrix(grad), filters if weight_grad else None

    def step_backward(
        self, grad: Tensor, x: Tensor, norm: Norm, conv: Filter, weight_grad: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Backward of `conv(activation(norm(x)))`: the gradients of `norm(x)` and the filters."""
        x = self.normalise(x, norm)
        grad, filters = self.conv_backward(grad, norm.activation.apply_(x), conv, weight_grad)
        return norm.activation.backward_(grad, x), filters

    def pool(self, x: Tensor, norm: Norm, window: Window) -> Tensor:
        """`pool(activation(norm(x)))`, as a feature map."""
        x = self.normalise(x, norm)
        if window.maximum and norm.activation == RELU:  # they commute, and the result is smaller
            return apply_window(self._operand(x), window).relu_()
        return apply_window(self._operand(norm.activation.apply_(x)), window)

    def pool_backward(self, grad: Tensor, x: Tensor, norm: Norm, window: Window) -> Tensor:
        """Backward of `pool`. Returns the gradient of `norm(x)`."""
        x = self.normalise(x, norm)
        grad = channels_last(grad) if self.channels_last else grad.contiguous()
        if window.maximum and norm.activation == RELU:
            return self.matrix(window_backward(grad, self._operand(x), window, rectify=True))
        pooled = norm.activation(x) if window.maximum else x  # an average needs only its size
        grad = self.matrix(window_backward(grad, self._operand(pooled), window))
        return norm.activation.backward_(grad, x)

    def _operand(self, x: Tensor) -> Tensor:
        x = self.view(x)
        return x if self.channels_last else x.contiguous()


@functools.lru_cache(maxsize=4096)
def _layout(
    batch: int, width: int, shape: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The size and strides of a channels-last feature map."""
    steps = [width * math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
    return (batch, width, *shape), (steps[0], 1, *steps[1:])


def _is_aligned(x: Tensor | None) -> bool:
    return x is not None and x.is_contiguous() and x.data_ptr() % 16 == 0


def _like(other: Tensor, x: Tensor) -> Tensor:
    """View the memory of `x` with the shape and strides of `other`."""
    return x.as_strided(other.shape, other.stride())
