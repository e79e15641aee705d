"""What it takes to rebuild a trained network and feed it: the contents of `model.json`."""

import math
from dataclasses import dataclass

import torch

from ..data.config import MAX_IMAGE_SIZE
from ..data.feed import Feed
from ..models.densenet import DenseNet
from ..models.presets import Architecture


@dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    classes: list[str]
    image_size: int
    mean: list[float]
    std: list[float]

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

    def feed(self, device: torch.device, workers: int | None = None) -> Feed:
        return Feed(self.image_size, self.mean, self.std, device, workers)
