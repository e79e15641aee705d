"""DenseNet, from Huang, Liu, van der Maaten and Weinberger, CVPR 2017."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _arguments as arguments
from .. import _torch
from ..routes.plan import label_blocks
from .blocks import DenseBlock, Features
from .layers import ActLayer, NormLayer, Transition, make_act, make_conv, make_norm, of_rank


class DenseNet(nn.Module):
    """A DenseNet with torchvision's module names. The defaults give DenseNet-BC-100 for CIFAR-10.

    Args:
        growth_rate: the number of channels that each layer adds (k in the paper).
        block_config: the number of layers in each block.
        compression: the fraction of its input channels that a transition outputs.
        num_init_features: the number of channels that the stem (the first convolution) outputs.
        bn_size: the number of channels in a bottleneck, as a multiple of `growth_rate`.
        drop_rate: the dropout probability.
        num_classes: the number of classes. With 0, the model returns pooled features.
        small_inputs: if True, the stem is one 3x3 convolution. If False, it is the ImageNet stem,
            which downsamples the input by a factor of 4.
        efficient: if False, run ordinary modules and `torch.cat`, which give the same results and
            use more memory.
        bottleneck: if False, each layer has a single 3x3 convolution and no 1x1 convolution.
        in_channels: the number of input channels.
        recompute_bottleneck: if True, recompute bottlenecks in backward wherever that lowers peak
            memory. This sets each block's `recompute_bottleneck` attribute to "auto"; set that
            attribute to True or False to decide for one block.
        drop_after: "layer" applies dropout after each dense layer. "conv" applies it after every
            convolution except the stem's, as in the paper.
        spatial_dims: the number of spatial axes: 1 for signals, 2 for images, 3 for volumes.
        pool_stride: the stride of every pooling layer, as a number or as one number per axis. A
            list of per-axis strides sets each pooling layer separately, starting with the stem's if
            it has one.
        norm_layer: a function that takes a channel count and returns a normalisation layer. The
            default is batch norm.
        act_layer: a function that returns an activation module, such as `nn.SiLU`. The default is
            ReLU.
        output_stride: the factor by which the last feature map is smaller than the input: 8, 16 or
            32. 8 and 16 need the ImageNet stem; they remove the later pooling layers and dilate the
            blocks that follow them.

    Shape:
        - Input: (N, in_channels, *), where * is `spatial_dims` axes.
        - Output: (N, num_classes), or (N, model.num_features) if `num_classes` is 0.

    Example:
        >>> import torch
        >>> from densenet_efficient import DenseNet
        >>> model = DenseNet(block_config=(2, 2), num_classes=5)
        >>> logits = model(torch.randn(2, 3, 32, 32))
        >>> logits.shape
        torch.Size([2, 5])
        >>> logits.sum().backward()
    """

    def __init__(
        self,
        growth_rate: int = 12,
        block_config: Sequence[int] = (16, 16, 16),
        compression: float = 0.5,
        num_init_features: int = 24,
        bn_size: int = 4,
        drop_rate: float = 0.0,
        num_classes: int = 10,
        small_inputs: bool = True,
        efficient: bool = True,
        *,
        bottleneck: bool = True,
        in_channels: int = 3,
        recompute_bottleneck: bool = False,
        drop_after: str = "layer",
        spatial_dims: int = 2,
        pool_stride: int | Sequence[int] | Sequence[Sequence[int]] = 2,
        norm_layer: NormLayer | None = None,
        act_layer: ActLayer | None = None,
        output_stride: int = 32,
    ) -> None:
        super().__init__()
        depths = list(block_config) if isinstance(block_config, Iterable) else []
        if not depths:
            raise ValueError(f"block_config must list the layer counts, not {block_config!r}")
        depths = [arguments.whole("each entry of block_config", depth) for depth in depths]
        compression = arguments.fraction("compression", compression)
        channels = arguments.whole("num_init_features", num_init_features)
        in_channels = arguments.whole("in_channels", in_channels)
        small_inputs = arguments.flag("small_inputs", small_inputs)
        self.spatial_dims = arguments.one_of("spatial_dims", spatial_dims, (1, 2, 3))
        pools = iter(_pool_strides(pool_stride, len(depths) - small_inputs, spatial_dims))

        kept_pools = _transitions_that_pool(output_stride, len(depths), small_inputs, pool_stride)
        dilation = 1

        children: OrderedDict[str, nn.Module] = OrderedDict()
        if small_inputs:
            children["conv0"] = make_conv(in_channels, channels, 3, spatial_dims)
        else:
            children["conv0"] = make_conv(in_channels, channels, 7, spatial_dims, stride=2)
            children["norm0"] = make_norm(channels, spatial_dims, norm_layer)
            children["relu0"] = make_act(act_layer)
            children["pool0"] = of_rank("MaxPool", spatial_dims)(3, next(pools), padding=1)
        for number, depth in enumerate(depths, 1):
            children[f"denseblock{number}"] = block = DenseBlock(
                depth,
                channels,
                bn_size,
                growth_rate,
                drop_rate,
                efficient,
                bottleneck=bottleneck,
                recompute_bottleneck=recompute_bottleneck,
                drop_after=drop_after,
                spatial_dims=spatial_dims,
                norm_layer=norm_layer,
                act_layer=act_layer,
                dilation=dilation,
            )
            if block.recompute_bottleneck:
                block.recompute_bottleneck = "auto"
            channels += depth * int(growth_rate)
            if number < len(depths):
                kept = int(channels * compression)
                if kept == 0:
                    raise ValueError(f"compression={compression} keeps none of {channels} channels")
                rate = drop_rate if drop_after == "conv" else 0.0
                children[f"transition{number}"] = Transition(
                    channels,
                    kept,
                    drop_rate=rate,
                    pool_stride=next(pools),
                    spatial_dims=spatial_dims,
                    norm_layer=norm_layer,
                    act_layer=act_layer,
                )
                if number > kept_pools:
                    children[f"transition{number}"].pool = nn.Identity()
                    dilation *= 2
                channels = kept
        children["norm5"] = make_norm(channels, spatial_dims, norm_layer)

        self.features = Features(children) if efficient else nn.Sequential(children)
        if act_layer is not None:
            self.act = make_act(act_layer)
        self.num_features = channels
        self.classifier: nn.Module
        self.reset_classifier(num_classes)
        label_blocks(self)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_features(self, x: Tensor) -> Tensor:
        """Run the network without its global pooling and classifier.

        Args:
            x: a batch of shape (N, in_channels, *).

        Returns:
            The last feature map, after the final norm and activation: (N, num_features, *).

        Example:
            >>> import torch
            >>> from densenet_efficient import DenseNet
            >>> model = DenseNet(block_config=(2, 2))
            >>> model.forward_features(torch.randn(2, 3, 32, 32)).shape
            torch.Size([2, 48, 16, 16])
        """
        if not torch.jit.is_scripting():
            self._check_input(x)
        return self._activate(self.features(x))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Apply global average pooling and the classifier.

        Args:
            x: a feature map from `forward_features`.
            pre_logits: if True, skip the classifier.

        Returns:
            The logits (N, num_classes), or with `pre_logits` the pooled features (N, num_features).

        Example:
            >>> import torch
            >>> from densenet_efficient import DenseNet
            >>> model = DenseNet(block_config=(2, 2))
            >>> features = model.forward_features(torch.randn(2, 3, 32, 32))
            >>> model.forward_head(features, pre_logits=True).shape
            torch.Size([2, 48])
        """
        # These calls give a traced graph torchvision's node names.
        if self._pools:
            if self.spatial_dims == 2:
                x = F.adaptive_avg_pool2d(x, (1, 1))
            else:
                x = x.mean(list(range(2, 2 + self.spatial_dims)), keepdim=True)
            x = torch.flatten(x, 1)
        return x if pre_logits else self.classifier(x)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | Sequence[int] | None = None,
        *,
        stop_early: bool = False,
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Run `forward_features` and also return the outputs of stages, numbered as in timm.

        The stages are the ImageNet stem before its pooling layer, if the model has that stem, and
        then each block. The last block's output is taken after the final norm and activation.

        Args:
            x: a batch of shape (N, in_channels, *).
            indices: the stages to return: None for all, a number n for the last n, or a list.
            stop_early: if True, and with `intermediates_only`, stop after the last requested stage.
            intermediates_only: if True, return only the list of stage outputs.

        Returns:
            The last feature map and the list of stage outputs, or only the list.

        Example:
            >>> import torch
            >>> from densenet_efficient import DenseNet
            >>> model = DenseNet(block_config=(2, 2))
            >>> last, stages = model.forward_intermediates(torch.randn(2, 3, 32, 32))
            >>> [tuple(stage.shape) for stage in stages]
            [(2, 48, 32, 32), (2, 48, 16, 16)]
        """
        self._check_input(x)
        names = list(_torch.children(self.features))
        ends = [i + 1 for i, name in enumerate(names) if name.startswith(("relu0", "denseblock"))]
        ends[-1] = len(names)
        wanted = [ends[stage] for stage in _stages(indices, len(ends))]
        stops = {*wanted} if stop_early and intermediates_only else {*wanted, len(names)}
        outputs, start = {}, 0
        for stop in sorted(stops):
            x = self.features[start:stop](x)
            outputs[stop] = x = self._activate(x) if stop == len(names) else x
            start = stop
        stages = [outputs[stop] for stop in wanted]
        return stages if intermediates_only else (x, stages)

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replace the classifier with a newly initialised one.

        Args:
            num_classes: the number of classes. With 0, the classifier is `nn.Identity`.
            global_pool: "avg" or None for global average pooling. If `num_classes` is 0, "" turns
                the pooling off, so that the model returns its last feature map.

        Returns:
            None. The model is changed in place.

        Example:
            >>> from densenet_efficient import DenseNet
            >>> model = DenseNet(block_config=(2, 2))
            >>> model.reset_classifier(3)
            >>> model.classifier
            Linear(in_features=48, out_features=3, bias=True)
        """
        num_classes = arguments.whole("num_classes", num_classes, least=0)
        pools = (None, "avg") if num_classes else (None, "avg", "")
        self._pools = arguments.one_of("global_pool", global_pool, pools) != ""
        self.num_classes = num_classes
        if self.num_classes == 0:
            self.classifier = nn.Identity()
        else:
            like = next(self.features.parameters())
            self.classifier = nn.Linear(
                self.num_features, self.num_classes, device=like.device, dtype=like.dtype
            )
            nn.init.zeros_(self.classifier.bias)
        self.classifier.train(self.training)

    def _activate(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips a branch only on this exact test
            x = x.clone() if self._is_hooked_in_backward() else x
        if hasattr(self, "act"):
            return self.act(x)
        # In place as in torchvision, so that hooks on norm5 (Grad-CAM) see the same values.
        return F.relu(x, inplace=True)

    def _is_hooked_in_backward(self) -> bool:
        last = list(_torch.children(self.features).values())[-1:]
        return any(_torch.has_backward_hooks(module) for module in (self.features, *last))

    def _check_input(self, x: Tensor) -> None:
        if isinstance(x, Tensor) and x.dim() != self.spatial_dims + 2:
            raise ValueError(
                f"the input must have {self.spatial_dims + 2} dimensions (batch, channels and "
                f"{self.spatial_dims} spatial), but its size is {tuple(x.shape)}"
            )


def _pool_strides(value: object, pools: int, axes: int) -> list[int | tuple[int, ...]]:
    if not (isinstance(value, Sequence) and any(isinstance(v, (list, tuple)) for v in value)):
        return [arguments.strides("pool_stride", value, axes)] * pools
    if len(value) != pools:
        raise ValueError(f"pool_stride lists {len(value)} pools, but the network has {pools}")
    return [arguments.strides("pool_stride", stride, axes) for stride in value]


def _transitions_that_pool(
    stride: int, blocks: int, small_inputs: bool, pool_stride: object
) -> int:
    if arguments.one_of("output_stride", stride, (8, 16, 32)) == 32:
        return blocks
    if small_inputs or pool_stride != 2 or stride > 2 ** (blocks + 1):
        raise ValueError(
            f"output_stride={stride} needs the ImageNet stem (small_inputs=False), pool_stride=2, "
            "and enough blocks to reach that stride"
        )
    return {8: 1, 16: 2}[stride]


def _stages(indices: int | Sequence[int] | None, count: int) -> Sequence[int]:
    if indices is None:
        return range(count)
    if isinstance(indices, int) and 0 < indices <= count:
        return range(count - indices, count)
    if not isinstance(indices, int) and all(-count <= index < count for index in indices):
        return indices
    raise ValueError(f"indices={indices!r} is out of range: the network has {count} stages")
