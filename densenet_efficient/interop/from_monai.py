"""What `convert` turns MONAI's block into. Pickled models name this class."""

import torch
from monai.networks.nets.densenet import _DenseBlock, _DenseLayer
from torch import Tensor, nn

from ..models.blocks import RoutedBlock
from ..ops.context import runs_code_of


class DenseBlock(RoutedBlock, _DenseBlock):
    """MONAI's layers take the concatenation so far, and return it with their own channels."""

    def _plain(self, init_features: Tensor) -> Tensor:
        x = init_features
        for layer in self:
            x = layer(x)
        return x

    def _only_adds(self, layer: nn.Module) -> bool:
        return type(layer) is _DenseLayer and runs_code_of(layer, _DenseLayer.__module__)

    def _new_features(self, layer: nn.Module, features: list[Tensor]) -> Tensor:
        x = torch.cat(features, 1)
        return layer(x)[:, x.shape[1] :].clone()

    def _call_layer(self, layer: nn.Module, features: list[Tensor]) -> list[Tensor]:
        return [layer(torch.cat(features, 1))]
