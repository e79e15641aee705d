"""What it takes to rebuild a trained network and feed it: the contents of `model.json`."""

from dataclasses import dataclass
from typing import Any

from densenet_efficient import DenseNet

from .config import Config, block_config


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
