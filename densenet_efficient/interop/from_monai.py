"""What `convert` turns MONAI's block into. Pickled models name this class."""

import torch
from monai.networks.nets.densenet import _DenseBlock
from torch import Tensor, nn

from ..models.blocks import RoutedBlock


class DenseBlock(RoutedBlock, _DenseBlock):
    """MONAI's layers take the concatenation so far, and return it with their own channels."""

    def plain(self, init_features: Tensor) -> Tensor:
        x = init_features
        for layer in self:
            x = layer(x)
        return x

    def new_features(self, layer: nn.Module, features: list[Tensor]) -> Tensor:
        x = torch.cat(features, 1)
        return layer(x)[:, x.shape[1] :].clone()

    def call_layer(self, layer: nn.Module, features: list[Tensor]) -> list[Tensor]:
        return [layer(torch.cat(features, 1))]
