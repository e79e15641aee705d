"""One network and input to measure."""

from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from ..errors import InputError
from ..models.densenet import DenseNet
from ..models.presets import IMAGENET, Architecture, architecture, depth_of

Json = dict[str, Any]  # a result, as it passes between processes and into files
MIB = 2**20


class Workload(NamedTuple):
    architecture: Architecture
    batch_size: int
    image_size: int
    precision: str = "float32"  # or the type of autocast
    device: str = "cpu"
    training: bool = True  # forward and backward, rather than an eval forward with no gradients

    @property
    def depth(self) -> int:
        return depth_of(self.architecture["block_config"], self.architecture["bottleneck"])

    @property
    def title(self) -> str:
        cifar = "BC" if self.architecture["bottleneck"] else "L"
        family = cifar if self.architecture["small_inputs"] else "DenseNet"
        return f"{family}-{self.depth} (k={self.architecture['growth_rate']})"

    @property
    def input_size(self) -> tuple[int, ...]:
        return (self.batch_size, 3, *[self.image_size] * self.architecture.get("spatial_dims", 2))

    def describe(self) -> str:
        step = "forward and backward" if self.training else "eval forward"
        size = "x".join(map(str, self.input_size))
        return f"{self.title}, input {size}, {self.precision}, {step}"

    def with_network(self, changes: Architecture) -> "Workload":
        return self._replace(architecture=self.architecture | changes)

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
PRESETS = {"bc100": Workload(_BC100, 64, 32)}
PRESETS |= {name: Workload(network, 16, 224) for name, network in IMAGENET.items()}
# The two steps that `check` times and `counts` counts.
WORKLOADS = {name: PRESETS[name] for name in ("bc100", "densenet121")}
