"""One network and input to measure."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ..errors import InputError
from ..models.densenet import DenseNet
from ..models.presets import IMAGENET, Architecture, architecture

Json = dict[str, Any]  # a job, an answer or a result: what passes between processes and into files


@dataclass(frozen=True)
class Workload:
    title: str
    depth: int
    architecture: Architecture
    batch_size: int
    image_size: int
    precision: str = "float32"  # or the type of autocast
    device: str = "cpu"
    training: bool = True  # forward and backward, rather than an eval forward with no gradients

    @property
    def input_size(self) -> tuple[int, ...]:
        return (self.batch_size, 3, *[self.image_size] * self.architecture.get("spatial_dims", 2))

    def describe(self) -> str:
        step = "forward and backward" if self.training else "eval forward"
        size = "x".join(map(str, self.input_size))
        return f"{self.title}, input {size}, {self.precision}, {step}"

    def batch(self) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(0)
        images = torch.randn(self.input_size, generator=generator)
        labels = torch.randint(
            self.architecture["num_classes"], (self.batch_size,), generator=generator
        )
        return images.to(self.device), labels.to(self.device)

    def with_layers(self, layers: int) -> "Workload":
        """The three-block network with that many layers in each block."""
        depth = 4 + layers * (6 if self.architecture["bottleneck"] else 3)
        architecture: Architecture = {**self.architecture, "block_config": [layers] * 3}
        title = cifar_title(depth, architecture)
        return dataclasses.replace(self, title=title, depth=depth, architecture=architecture)

    def flops(self) -> int:
        """The plain network's arithmetic in convolutions and the classifier, for one step."""
        with torch.device("meta"):
            model = DenseNet(**self.architecture, efficient=False).train(self.training)
            with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(self.training):
                try:
                    out = model(torch.empty(self.input_size))
                except ValueError as error:
                    raise InputError(f"--image_size and --batch_size: {error}") from None
                if self.training:
                    out.sum().backward()
        return counter.get_total_flops()


_BC100: Architecture = {**architecture(12, [16] * 3), "num_classes": 10, "small_inputs": True}
# The two steps that `check` times and `counts` counts.
WORKLOADS = {
    "bc100": Workload("bc100", 100, _BC100, 64, 32),
    "densenet121": Workload("densenet121", 121, IMAGENET["densenet121"], 16, 224),
}


def cifar_title(depth: int, architecture: Architecture) -> str:
    return (
        f"{'BC' if architecture['bottleneck'] else 'L'}-{depth} (k={architecture['growth_rate']})"
    )
