"""The plain dense layer and transition. Names and order follow torchvision's."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _arguments as arguments
from ..guards.layout import per_axis

NormLayer = Callable[[int], nn.Module]
ActLayer = Callable[[], nn.Module]


def of_rank(name: str, spatial_dims: int) -> Callable[..., nn.Module]:
    """Return the torch.nn class for that many spatial axes: ("Conv", 2) gives Conv2d."""
    return getattr(nn, f"{name}{arguments.one_of('spatial_dims', spatial_dims, (1, 2, 3))}d")


def make_norm(channels: int, spatial_dims: int, norm_layer: NormLayer | None) -> nn.Module:
    if norm_layer is None:
        return of_rank("BatchNorm", spatial_dims)(channels)
    is_factory = callable(norm_layer) and not isinstance(norm_layer, nn.Module)
    norm = norm_layer(channels) if is_factory else None
    if not isinstance(norm, nn.Module):
        raise ValueError(
            f"norm_layer must be a function from a channel count to a module, not {norm_layer!r}"
        )
    return norm


def make_act(act_layer: ActLayer | None) -> nn.Module:
    if act_layer is None:
        return nn.ReLU(inplace=True)
    act = act_layer() if callable(act_layer) and not isinstance(act_layer, nn.Module) else None
    if not isinstance(act, nn.Module):
        raise ValueError(
            f"act_layer must return a module, as nn.SiLU does, but it is {act_layer!r}"
        )
    return act


def make_conv(
    inputs: int, outputs: int, size: int, spatial_dims: int, stride: int = 1, dilation: int = 1
) -> nn.Module:
    conv = of_rank("Conv", spatial_dims)(
        inputs, outputs, size, stride, size // 2 * dilation, dilation, bias=False
    )
    nn.init.kaiming_normal_(conv.get_parameter("weight"), mode="fan_out", nonlinearity="relu")
    return conv


class DenseLayer(nn.Module):
    """Computes `growth_rate` new channels from the concatenation of all earlier features."""

    def __init__(
        self,
        num_input_features: int,
        growth_rate: int,
        bn_size: int,
        drop_rate: float,
        bottleneck: bool,
        drop_after: str,
        spatial_dims: int,
        norm_layer: NormLayer | None,
        act_layer: ActLayer | None = None,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        self.drop_rate = drop_rate
        self.drop_after = drop_after
        self.bottleneck = bottleneck
        self.norm1 = make_norm(num_input_features, spatial_dims, norm_layer)
        self.relu1 = make_act(act_layer)
        if bottleneck:
            width = bn_size * growth_rate
            self.conv1 = make_conv(num_input_features, width, 1, spatial_dims)
            self.norm2 = make_norm(width, spatial_dims, norm_layer)
            self.relu2 = make_act(act_layer)
            self.conv2 = make_conv(width, growth_rate, 3, spatial_dims, dilation=dilation)
        else:
            self.conv1 = make_conv(
                num_input_features, growth_rate, 3, spatial_dims, dilation=dilation
            )

    def forward(self, input: Tensor | list[Tensor]) -> Tensor:
        if isinstance(input, Tensor):  # noqa: SIM108 (TorchScript narrows types only in statements)
            features = [input]
        else:
            features = input
        x = self.conv1(self.relu1(self.norm1(torch.cat(features, 1))))
        if hasattr(self, "conv2"):
            if self.drop_rate > 0 and self.drop_after == "conv":
                x = F.dropout(x, self.drop_rate, self.training)
            x = self.conv2(self.relu2(self.norm2(x)))
        if self.drop_rate > 0:
            x = F.dropout(x, self.drop_rate, self.training)
        return x


class Transition(nn.Sequential):
    """The layers between two dense blocks: norm, activation, 1x1 convolution and average pooling.

    Args:
        num_input_features: the number of input channels.
        num_output_features: the number of output channels.
        drop_rate: the probability of dropout between the convolution and the pooling.
        spatial_dims: the number of spatial axes: 1 for signals, 2 for images, 3 for volumes.
        pool_stride: the pooling's kernel size and stride, as a number or as one number per axis.
        norm_layer: a function that takes a channel count and returns a normalisation layer. The
            default is batch norm.
        act_layer: a function that returns an activation module, such as `nn.SiLU`. The default is
            ReLU.

    Shape:
        - Input: (N, num_input_features, *), where * is `spatial_dims` axes.
        - Output: (N, num_output_features, *), with each spatial size divided by `pool_stride` and
            rounded down.

    Example:
        >>> import torch
        >>> from densenet_efficient import Transition
        >>> Transition(20, 10)(torch.randn(2, 20, 16, 16)).shape
        torch.Size([2, 10, 8, 8])
    """

    def __init__(
        self,
        num_input_features: int,
        num_output_features: int,
        *,
        drop_rate: float = 0.0,
        spatial_dims: int = 2,
        pool_stride: int | Sequence[int] = 2,
        norm_layer: NormLayer | None = None,
        act_layer: ActLayer | None = None,
    ) -> None:
        super().__init__()
        inputs = arguments.whole("num_input_features", num_input_features)
        outputs = arguments.whole("num_output_features", num_output_features)
        self.norm = make_norm(inputs, spatial_dims, norm_layer)
        self.relu = make_act(act_layer)
        self.conv = make_conv(inputs, outputs, 1, spatial_dims)
        if arguments.fraction("drop_rate", drop_rate) > 0:
            self.drop = nn.Dropout(drop_rate)
        stride = arguments.strides("pool_stride", pool_stride, spatial_dims)
        self.pool = of_rank("AvgPool", spatial_dims)(stride, stride)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            self._check_size(input)
        for module in self:
            input = module(input)
        return input

    def _check_size(self, x: Tensor) -> None:
        pool = getattr(self, "pool", None)
        if not isinstance(x, Tensor) or torch.jit.is_tracing():
            return
        stock = nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d
        if not isinstance(pool, stock) or type(pool) not in stock or pool.ceil_mode:
            return
        shape = tuple(x.shape[2:])
        size, padding = (per_axis(value, len(shape)) for value in (pool.kernel_size, pool.padding))
        if any(n + 2 * pad < least for n, least, pad in zip(shape, size, padding)):
            raise ValueError(
                f"the input is too small: a transition's {size} pool gets a feature map of size "
                f"{shape}. Use larger inputs, fewer blocks, small_inputs=True, or a pool_stride of "
                "1 on a thin axis"
            )
