"""One network and input to measure."""

from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ...errors import InputError
from ...models.densenet import DenseNet
from ...models.presets import IMAGENET, Architecture, architecture, depth_of
from ..data.feed import Feed
from ..data.images import ImageReader
from ..data.listing import Lister

Json = dict[str, Any]  # a result, as it passes between processes and into files
MIB = 2**20


class Preprocessing(NamedTuple):
    """The trainer's keys of the same names. The defaults are ImageNet's."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    fit: str = "crop"
    window: tuple[float, float] | str | None = None
    background: str = "white"


class Workload(NamedTuple):
    architecture: Architecture
    batch_size: int
    image_size: int
    precision: str = "float32"  # or an autocast dtype
    device: str = "cpu"
    training: bool = True  # forward and backward, rather than an eval forward with no gradients
    model: str | None = None  # "package.module:function"; `architecture` then only shapes the input
    weights: str | None = None  # as the user named them
    weights_file: str | None = None
    data: str | None = None  # a folder of images
    preprocessing: Preprocessing = Preprocessing()
    scratch: str = ""  # a folder in which the measuring processes share exported networks

    @property
    def depth(self) -> int:
        return depth_of(self.architecture["block_config"], self.architecture["bottleneck"])

    @property
    def title(self) -> str:
        cifar = "BC" if self.architecture["bottleneck"] else "L"
        family = cifar if self.architecture["small_inputs"] else "DenseNet"
        return self.model or f"{family}-{self.depth} (k={self.architecture['growth_rate']})"

    @property
    def input_size(self) -> tuple[int, ...]:
        sides = [self.image_size] * self.architecture.get("spatial_dims", 2)
        return (self.batch_size, self.architecture.get("in_channels", 3), *sides)

    def describe(self) -> str:
        step = "forward and backward" if self.training else "eval forward"
        size = "x".join(map(str, self.input_size))
        return f"{self.title}, input {size}, {self.precision}, {step}; {sources(self._asdict())}"

    def images(self, generator: torch.Generator | None = None) -> Tensor:
        """Noise, or the first images below `data`, repeated if there are too few for the batch."""
        if self.data is None:
            return torch.randn(self.input_size, generator=generator)
        lister, channels = Lister(), self.input_size[1]
        paths = list(
            islice(cycle(filter(lister.is_image, lister.walk(self.data))), self.batch_size)
        )
        if not paths:
            raise InputError(f"--data {self.data} holds no images")
        mean, std, fit, window, background = self.preprocessing
        reader = ImageReader(self.image_size, channels, fit, window, background)
        feed = Feed(reader, (mean * 3)[:channels], (std * 3)[:channels], torch.device("cpu"), 0)
        return feed.inputs(torch.from_numpy(np.stack([reader.read(x) for x in paths]))).contiguous()

    def with_network(self, changes: Architecture) -> "Workload":
        return self._replace(architecture=self.architecture | changes)

    def flops(self) -> int:
        """The plain network's FLOPs in convolutions and the classifier, for one step."""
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


def sources(workload: Json) -> str:
    """Describe the weights and the images, since speed depends on them."""
    weights = "the model's own weights" if workload.get("model") else "random weights"
    weights = f"weights {workload['weights']}" if workload.get("weights") else weights
    images = f"images in {workload['data']}" if workload.get("data") else "random images"
    return f"{weights}, {images}"


_BC100: Architecture = {**architecture(12, [16] * 3), "num_classes": 10, "small_inputs": True}
PRESETS = {"bc100": Workload(_BC100, 64, 32)}
PRESETS |= {name: Workload(network, 16, 224) for name, network in IMAGENET.items()}
# The two steps that `check` times and `benchmark --counts` counts.
WORKLOADS = {name: PRESETS[name] for name in ("bc100", "densenet121")}
