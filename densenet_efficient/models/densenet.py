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
    """A DenseNet with torchvision's module names. The defaults give BC-100 for CIFAR-10.

    Args:
        growth_rate: the channels that each layer adds, k in the paper.
        block_config: the number of layers in each block.
        compression: the share of its channels that a transition keeps.
        num_init_features: the stem's channels.
        bn_size: a bottleneck's width, in multiples of `growth_rate`.
        drop_rate: the dropout probability.
        num_classes: the classifier's outputs; with 0 the model returns pooled features.
        small_inputs: one 3x3 convolution as the stem, rather than ImageNet's, which shrinks the
            input four times.
        efficient: False runs ordinary modules and `torch.cat`. The numbers are the same.
        bottleneck: False makes each layer a single 3x3 convolution.
        recompute_bottleneck: compute bottlenecks again in backward wherever that lowers the peak
            of memory. It sets each block's attribute of this name to "auto"; set that to True or
            False to decide for one block.
        drop_after: "layer" for dropout after each dense layer, or "conv" for the paper's, after
            every convolution but the stem's.
        spatial_dims: 1 for signals, 2 for images, 3 for volumes.
        pool_stride: the stride of every pool, as a number or one for each axis; or a list with
            one stride for each axis for each pool, the stem's first if it has one.
        norm_layer: makes a norm from a channel count, in place of batch norm.
        act_layer: makes an activation, such as `nn.SiLU`, in place of ReLU.
        output_stride: with the ImageNet stem, 8, 16 or 32: how many times smaller than the input
            the last feature map is. Pools past that are left out, and later blocks dilated.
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
            raise ValueError(f"block_config must list each block's layers, not {block_config!r}")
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
        """The last feature map, after the last norm and activation."""
        if not torch.jit.is_scripting():
            self._check_input(x)
        return self._activate(self.features(x))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """The logits of a last feature map, or with `pre_logits` its pooled features."""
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
        """`forward_features(x)` and the outputs of stages, numbered as in timm.

        The stages are the ImageNet stem before its pool, if there is one, and each block; the last
        block's output is taken after the last norm and activation.

        Args:
            indices: the stages to return: all, the last `indices`, or those listed.
            stop_early: with `intermediates_only`, skip whatever follows the last stage asked for.
            intermediates_only: return the list alone.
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
        """Replace the classifier with a new one, or with none if `num_classes` is 0.

        Args:
            global_pool: "avg", the default; or, with no classes, "" for the last feature map.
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
        if not torch.jit.is_scripting():  # alone, or TorchScript would compile the rest
            x = x.clone() if self._is_hooked_in_backward() else x
        if hasattr(self, "act"):
            return self.act(x)
        # In place as in torchvision, so that hooks on norm5, such as Grad-CAM's, see the same.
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
