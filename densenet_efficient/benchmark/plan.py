"""What fits in a memory budget: a network's largest batch and image, and the deepest like it."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .._device import autocast, can_measure, memory_format, memory_of
from ..errors import InputError
from ..memory.largest import measure_steps
from ..models.footprint import parameter_count, smallest_side, values_an_image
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
_LONGEST_SIDE = 2**40
_AIM = 0.96  # of the budget, for estimates


@dataclass(frozen=True)
class Fit:
    variant: str
    largest_batch: int
    measured: bool
    largest_side: int | None
    deepest: list[int] | None  # its blocks, if any network fits


@dataclass(frozen=True)
class Question:
    """A training step and a budget. `fit` varies one of its sizes at a time."""

    network: Architecture
    image_size: int
    batch_size: int
    budget: int
    state_copies: int  # tensors of the weights' size that the optimizer keeps
    precision: str
    device: torch.device

    def __post_init__(self) -> None:
        if self.image_size < (smallest := smallest_side(self.network)):
            raise InputError(f"--image_size {self.image_size} is below this network's {smallest}")

    def fit(self, variant: str) -> Fit:
        """The formula gives the shape of the cost, and a measured step its scale."""
        network, side = self.network, self.image_size
        image, fixed = self._image_bytes(network, side, variant), self._fixed_bytes(network)
        batch, scale = int(max(0, _AIM * self.budget - fixed) // image), 1.0
        affordable = min(_LARGEST_PROBE, memory_of(self.device)[0] / 2)
        measured = can_measure(self.device) and fixed + 2 * image <= affordable
        if measured:
            batch, slope = self._measure(variant)
            scale = slope / image if slope else 1.0

        def too_large(network: Architecture, side: int) -> bool:
            step = self.batch_size * scale * self._image_bytes(network, side, variant)
            return self._fixed_bytes(network) + step > _AIM * self.budget

        def largest(most: int, own: int, exceeds: Callable[[int], bool]) -> int:
            found = bisect.bisect_left(range(1, most + 1), True, key=exceeds)
            # The answers must agree about this very step.
            return max(found, own) if batch >= self.batch_size else min(found, own - 1)

        layers = max(network["block_config"])
        layers = largest(_MOST_LAYERS, layers, lambda n: too_large(self._with_layers(n), side))
        deepest = self._with_layers(layers)["block_config"] if layers else None
        longest = largest(_LONGEST_SIDE, side, lambda n: too_large(network, n))
        fits = longest >= smallest_side(network)
        return Fit(variant, batch, measured, longest if fits else None, deepest)

    def _measure(self, variant: str) -> tuple[int, float | None]:
        size = (1, self.network["in_channels"], *[self.image_size] * self.network["spatial_dims"])
        layout = memory_format(self.device, len(size))
        model = build(_CONTENDERS[variant], self.network)
        model.to(self.device, memory_format=layout)  # type: ignore[call-overload]
        example = torch.empty(size, device=self.device, memory_format=layout).zero_()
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

    def _image_bytes(self, network: Architecture, side: int, variant: str) -> int:
        itemsize = getattr(torch, self.precision).itemsize
        return values_an_image(network, side, variant) * itemsize
