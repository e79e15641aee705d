"""What it takes to rebuild a trained network and feed it: the contents of `model.json`."""

import math
from dataclasses import dataclass
from typing import Any

from ..models.densenet import DenseNet
from .config import MAX_IMAGE_SIZE, Config, block_config


@dataclass(frozen=True)
class ModelSpec:
    architecture: dict[str, Any]  # keyword arguments of DenseNet
    classes: list[str]
    image_size: int
    mean: list[float]
    std: list[float]

    @classmethod
    def of(cls, config: Config, classes: list[str]) -> "ModelSpec":
        """From a config that has been resolved against its data."""
        assert config.image_size and config.mean and config.std
        arguments = architecture(config, len(classes), len(config.mean))
        return cls(arguments, classes, config.image_size, list(config.mean), list(config.std))

    def check(self) -> None:
        """For one read from a file. DenseNet checks the architecture itself."""
        channels = self.architecture["in_channels"]
        if [type(name) for name in self.classes] != [str] * self.architecture["num_classes"]:
            raise ValueError("classes must have one name for each output")
        if not (isinstance(self.image_size, int) and 1 <= self.image_size <= MAX_IMAGE_SIZE):
            raise ValueError(f"image_size must be from 1 to {MAX_IMAGE_SIZE}")
        finite = all(map(math.isfinite, (*self.mean, *self.std)))
        if not (finite and len(self.mean) == len(self.std) == channels and min(self.std) > 0):
            raise ValueError("mean and std must have one number a channel, and std be above 0")

    def build(self, efficient: bool = True, recompute_bottleneck: bool = False) -> DenseNet:
        return DenseNet(
            **self.architecture, efficient=efficient, recompute_bottleneck=recompute_bottleneck
        )


def architecture(config: Config, num_classes: int, in_channels: int) -> dict[str, Any]:
    return {
        "growth_rate": config.growth_rate,
        "block_config": list(block_config(config.depth, config.bottleneck)),
        "compression": 0.5 if config.bottleneck else 1.0,
        "num_init_features": 2 * config.growth_rate if config.bottleneck else 16,
        "bn_size": 4,
        "drop_rate": config.drop_rate,
        "num_classes": num_classes,
        "small_inputs": config.small_inputs is not False,
        "bottleneck": config.bottleneck,
        "in_channels": in_channels,
        "drop_after": config.drop_after,
    }
