"""The dense block, and the Sequential that runs a block and its transition as one."""

import torch
from torch import Tensor, nn

from ..ops.context import globally_watched, needs_plain, runs_code_of, watched
from . import arguments
from .layers import DenseLayer, NormLayer
from .routing import run_block, run_pooling


class RoutedBlock(nn.Module):
    """A module whose children are dense layers, run on the best route that is exact for them."""

    efficient: bool
    recompute_bottleneck: bool

    def forward(self, init_features: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return run_block(self, init_features)[0]
        return self._plain(init_features)

    def _plain(self, init_features: Tensor) -> Tensor:
        """The reference: what the block computes, in ordinary operations."""
        features = [init_features]
        for layer in self.values():  # type: ignore[operator]
            features.append(layer(features))
        return torch.cat(features, 1)

    def _only_adds(self, layer: nn.Module) -> bool:
        """Whether this child leaves the earlier features as they are."""
        return True

    def _new_features(self, layer: nn.Module, features: list[Tensor]) -> Tensor:
        """Call such a child for the channels that it adds."""
        return layer(features)

    def _call_layer(self, layer: nn.Module, features: list[Tensor]) -> list[Tensor]:
        """Call a layer exactly as `_plain` does, for the features that the next one reads."""
        features.append(layer(features))
        return features


class DenseBlock(RoutedBlock, nn.ModuleDict):
    """`num_layers` dense layers; the output is the input and all their channels, concatenated.

    The positional arguments are those of torchvision's block. `DenseNet` describes them all.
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
            )


class Features(nn.Sequential):
    """A Sequential that fuses neighbours when no hook could see what passes between them."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._run_fused(input)
        for module in self:
            input = module(input)
        return input

    def _run_fused(self, x: Tensor) -> Tensor:
        rest = list(self)
        while rest:
            child, used = rest[0], 1
            if _may_bypass(child, x):
                x, paired = run_block(child, x, rest[1] if len(rest) > 1 else None)
                used += paired
            elif (pooled := run_pooling(rest, x)) is not None:
                x, used = pooled
            else:
                x = child(x)
            rest = rest[used:]
        return x


def _may_bypass(module: nn.Module, x: Tensor) -> bool:
    """Whether this is a block that can be run without being called."""
    return (
        isinstance(module, RoutedBlock)
        and runs_code_of(module, __name__)
        and not watched(module)
        and not globally_watched()
        and needs_plain(x) is None  # tracers record which module made each operation
    )
