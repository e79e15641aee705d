"""Layer norms whose second derivative is cheap."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.layer_norm import layer_norm


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, with a faster and smaller double backward."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._normalise(input)
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    @torch.jit.unused
    def _normalise(self, x: Tensor) -> Tensor:
        shape = tuple(self.normalized_shape)
        if _has_shape(x) and (not shape or tuple(x.shape[-len(shape) :]) != shape):
            # The type that torch.nn.LayerNorm raises.
            raise RuntimeError(
                f"LayerNorm needs an input whose size ends in its normalized_shape {shape}, "
                f"but got one of size {tuple(x.shape)}"
            )
        return layer_norm(x, shape, self.weight, self.bias, self.eps)


class LayerNorm2d(nn.LayerNorm):
    """Layer norm over the channels at each position of a [batch, channels, height, width] input.

    The arguments and the state dict are `torch.nn.LayerNorm`'s, with the number of channels as
    `normalized_shape`. The output is channels-last.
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
