"""What fits in a memory budget: the largest batch of a network, and the deepest like it."""

import bisect
from dataclasses import dataclass

import torch

from .._device import autocast, memory_of
from ..errors import InputError
from ..memory.largest import measure_steps
from ..models.footprint import parameter_count, values_an_image
from ..models.presets import Architecture
from .contenders import build

_CONTENDERS = {
    "plain": "plain",
    "checkpointed": "torchvision-checkpoint",
    "default": "efficient",
    "recompute_bottleneck": "efficient-recompute",
}
_LARGEST_PROBE = 2**31  # bytes; a network whose two images take more is only estimated
_ENOUGH_BYTES = 2**27  # a DenseNet's line is straight from there on
_MOST_LAYERS = 5000  # in a block
_AIM = 0.96  # of the budget, for estimates


@dataclass(frozen=True)
class Fit:
    variant: str
    largest_batch: int
    measured: bool
    deepest: list[int] | None  # its blocks, if any network fits


@dataclass(frozen=True)
class Plan:
    network: Architecture
    image_size: int
    batch_size: int  # at which the deepest network must fit
    budget: int
    state_copies: int  # tensors of the weights' size that the optimizer keeps
    precision: str
    device: torch.device

    def __post_init__(self) -> None:
        halvings = len(self.network["block_config"]) - 1
        smallest = 2**halvings if self.network["small_inputs"] else 4 * 2**halvings - 3
        if self.image_size < smallest:
            raise InputError(f"--image_size {self.image_size} is below this network's {smallest}")

    def fit(self, variant: str) -> Fit:
        """The formula gives the shape of the cost, and a measured step its scale."""
        image, fixed = self._image_bytes(self.network, variant), self._fixed_bytes(self.network)
        batch, scale = int(max(0, _AIM * self.budget - fixed) // image), 1.0
        affordable = min(_LARGEST_PROBE, memory_of(self.device)[0] / 2)
        measured = self.device.type in ("cpu", "cuda") and fixed + 2 * image <= affordable
        if measured:
            batch, slope = self._measure(variant)
            scale = slope / image if slope else 1.0

        def too_large(layers: int) -> bool:
            network = self._with_layers(layers)
            step = self.batch_size * scale * self._image_bytes(network, variant)
            return self._fixed_bytes(network) + step > _AIM * self.budget

        layers = bisect.bisect_left(range(1, _MOST_LAYERS + 1), True, key=too_large)
        if measured:  # the two answers must agree about this very network
            own = max(self.network["block_config"])
            layers = max(layers, own) if batch >= self.batch_size else min(layers, own - 1)
        deepest = self._with_layers(layers)["block_config"] if layers else None
        return Fit(variant, batch, measured, deepest)

    def _measure(self, variant: str) -> tuple[int, float | None]:
        model = build(_CONTENDERS[variant], self.network)
        model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        size = (1, self.image_size, self.image_size, self.network["in_channels"])
        example = torch.zeros(size, device=self.device).permute(0, 3, 1, 2)
        room = self.budget - 4 * self.state_copies * parameter_count(self.network)
        with autocast(self.device, self.precision):
            line = measure_steps(model, example, room, enough=_ENOUGH_BYTES)
        return line.largest_batch, line.bytes_an_image

    def _with_layers(self, layers: int) -> Architecture:
        """Its largest block has that many, and the others keep their proportions."""
        blocks = self.network["block_config"]
        scaled = [max(1, round(block * layers / max(blocks))) for block in blocks]
        return {**self.network, "block_config": scaled}

    def _fixed_bytes(self, network: Architecture) -> int:
        """With the gradients, and the running statistics, which are about 4% of the weights."""
        return int(4 * parameter_count(network) * (2.04 + self.state_copies))

    def _image_bytes(self, network: Architecture, variant: str) -> int:
        itemsize = getattr(torch, self.precision).itemsize
        return values_an_image(network, self.image_size, variant) * itemsize
