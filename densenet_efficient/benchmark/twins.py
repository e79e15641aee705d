"""The two networks that `counts` and `check` measure, and torchvision's with their weights."""

import copy
from typing import NamedTuple

from torch import nn

from ..models.densenet import DenseNet
from ..models.presets import IMAGENET, Architecture, architecture


class Network(NamedTuple):
    architecture: Architecture
    batch_size: int
    image_size: int
    smallest_image: int


NETWORKS = {
    "bc100": Network({**architecture(12, [16] * 3), "num_classes": 10}, 64, 32, 4),
    "densenet121": Network(IMAGENET["densenet121"], 16, 224, 32),
}


def torchvision_twin(ours: DenseNet, shape: Architecture, checkpointed: bool = False) -> nn.Module:
    from torchvision.models import DenseNet as Torchvision

    arguments = shape["growth_rate"], tuple(shape["block_config"]), shape["num_init_features"]
    twin = Torchvision(*arguments, num_classes=shape["num_classes"], memory_efficient=checkpointed)
    if not hasattr(ours.features, "pool0"):
        del twin.features.norm0, twin.features.relu0, twin.features.pool0
        twin.features.conv0 = copy.deepcopy(ours.features.conv0)
    twin.load_state_dict(ours.state_dict())
    return twin
