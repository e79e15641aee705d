"""The dense block, and the Sequential that holds a network's blocks."""

import torch
from torch import Tensor, nn

from .. import _arguments as arguments
from ..routes.choose import RoutedBlock, call_block
from ..routes.plan import label_blocks
from ..routes.sequence import run_sequence
from .layers import ActLayer, DenseLayer, NormLayer


class DenseBlock(RoutedBlock, nn.ModuleDict):
    """A stack of dense layers, each of which reads the input and all earlier layers' outputs.

    The output is the input followed by every layer's new channels. The positional arguments are
    those of torchvision's dense block.

    Args:
        num_layers: the number of dense layers.
        num_input_features: the number of input channels.
        bn_size: the number of channels in a bottleneck, as a multiple of `growth_rate`.
        growth_rate: the number of channels that each layer adds (k in the paper).
        drop_rate: the dropout probability.
        efficient: if False, run ordinary modules and `torch.cat`, which give the same results and
            use more memory.
        bottleneck: if False, each layer has a single 3x3 convolution and no 1x1 convolution.
        recompute_bottleneck: if True, recompute each bottleneck in backward instead of storing it,
            which saves memory and takes more time.
        drop_after: "layer" applies dropout after each dense layer, and "conv" after each
            convolution.
        spatial_dims: the number of spatial axes: 1 for signals, 2 for images, 3 for volumes.
        norm_layer: a function that takes a channel count and returns a normalisation layer. The
            default is batch norm.
        act_layer: a function that returns an activation module, such as `nn.SiLU`. The default is
            ReLU.
        dilation: the dilation of the 3x3 convolutions.

    Shape:
        - Input: (N, num_input_features, *), where * is `spatial_dims` axes.
        - Output: (N, num_input_features + num_layers * growth_rate, *).

    Example:
        >>> import torch
        >>> from densenet_efficient import DenseBlock
        >>> block = DenseBlock(num_layers=3, num_input_features=8, growth_rate=4)
        >>> block(torch.randn(2, 8, 16, 16)).shape
        torch.Size([2, 20, 16, 16])
    """

    def __init__(
        self,
        num_layers: int,
        num_input_features: int,
        bn_size: int = 4,
        growth_rate: int = 12,
        drop_rate: float = 0.0,
        efficient: bool = True,
        *,
        bottleneck: bool = True,
        recompute_bottleneck: bool = False,
        drop_after: str = "layer",
        spatial_dims: int = 2,
        norm_layer: NormLayer | None = None,
        act_layer: ActLayer | None = None,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        self.efficient = arguments.flag("efficient", efficient)
        self.recompute_bottleneck = arguments.flag("recompute_bottleneck", recompute_bottleneck)
        channels = arguments.whole("num_input_features", num_input_features)
        growth_rate = arguments.whole("growth_rate", growth_rate)
        for index in range(arguments.whole("num_layers", num_layers)):
            self[f"denselayer{index + 1}"] = DenseLayer(
                channels + index * growth_rate,
                growth_rate,
                arguments.whole("bn_size", bn_size),
                arguments.fraction("drop_rate", drop_rate),
                arguments.flag("bottleneck", bottleneck),
                arguments.one_of("drop_after", drop_after, ("layer", "conv")),
                spatial_dims,
                norm_layer,
                act_layer,
                arguments.whole("dilation", dilation),
            )
        label_blocks(self)

    def forward(self, init_features: Tensor) -> Tensor:
        """Compute `_forward_plain`'s result by the exact route that needs the least memory.

        The work is done by `routes.choose.run_block`. `Features` calls that function directly, and
        not this method, so that a block and its transition can run as one. A hook on the block, or
        a subclass with its own `forward`, makes `Features` call the block as usual.
        """
        if not torch.jit.is_scripting():
            return call_block(self, init_features)
        return self._forward_plain(init_features)

    def _forward_plain(self, init_features: Tensor) -> Tensor:
        features = [init_features]
        for layer in self.values():
            features.append(layer(features))
        return torch.cat(features, 1)

    _dense_forward = forward


class Features(nn.Sequential):
    """A Sequential that can fuse a block with the transition that follows it."""

    __jit_ignored_attributes__ = ("_dense_runs",)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return run_sequence(self, input)
        for module in self:
            input = module(input)
        return input

    def __getitem__(self, index: slice | int) -> nn.Module:  # type: ignore[override]
        part = super().__getitem__(index)
        if isinstance(index, slice) and "_dense_runs" in vars(self):
            part._dense_runs = self._dense_runs
        return part
