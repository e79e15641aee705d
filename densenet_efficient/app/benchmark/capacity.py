"""Finds the largest batch size, image size and depth that fit in a memory budget."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..._device import memory_of
from ...memory.budget import for_tensors
from ...memory.estimate import Estimate, smallest_side
from ...memory.largest import MOST_ELEMENTS, Line, measure_steps
from ..device import autocast, can_measure, memory_format
from .contenders import build

_CONTENDERS = {
    "plain": "plain",
    "checkpointed": "torchvision-checkpoint",
    "default": "efficient",
    "recompute_bottleneck": "efficient-recompute",
}
_LARGEST_PROBE = 2**31  # bytes; a network whose two images take more is only estimated
_ENOUGH_BYTES = 2**27  # above this, a DenseNet's memory is linear in the batch size
_MOST_LAYERS = 5000  # in a block
_LONGEST_SIDE = 2**40
_AIM = 0.96  # the share of the budget that estimates may fill; they omit the running statistics


class Fit(NamedTuple):
    variant: str
    largest_batch: int
    measured: bool
    largest_side: int | None
    deepest: list[int] | None  # the deepest network's block_config, or None if none fits


def fit(step: Estimate, batch_size: int, budget: int) -> Fit:
    """Vary one size of the step at a time. The estimate is scaled to match a measured step."""
    batch, scale = _most_images(step, budget, 1.0), 1.0
    affordable = min(_LARGEST_PROBE, memory_of(step.device)[0] / 2)
    measured = can_measure(step.device) and step.fixed_bytes + 2 * step.image_bytes <= affordable
    if measured:
        line = _measure(step, budget)
        batch = line.largest_batch
        scale = line.bytes_per_image / step.image_bytes if line.bytes_per_image else 1.0

    def largest(most: int, own: int, resized: Callable[[int], Estimate]) -> int:
        def exceeds(size: int) -> bool:
            return _most_images(resized(size), budget, scale) < batch_size

        found = bisect.bisect_left(range(1, most + 1), True, key=exceeds)
        # Stay consistent with the largest batch about whether the given step itself fits.
        return max(found, own) if batch >= batch_size else min(found, own - 1)

    side = largest(_LONGEST_SIDE, step.side, lambda n: step._replace(side=n))
    layers = largest(_MOST_LAYERS, max(step.network["block_config"]), lambda n: _deepened(step, n))
    deepest = _deepened(step, layers).network["block_config"] if layers else None
    longest = side if side >= smallest_side(step.network) else None
    return Fit(step.variant, batch, measured, longest, deepest)


def _most_images(step: Estimate, budget: int, scale: float) -> int:
    # Gradients are allocated during the step.
    room = _AIM * budget - step.fixed_bytes + step.weight_bytes
    room = for_tensors(room, step.device, step.variant == "checkpointed") - step.weight_bytes
    count = int(max(0, room) // (scale * step.image_bytes))
    return count if step.device.type == "cpu" else min(count, MOST_ELEMENTS // step.largest_tensor)


def _measure(step: Estimate, budget: int) -> Line:
    size = (1, step.network["in_channels"], *[step.side] * step.network["spatial_dims"])
    layout = memory_format(step.device, len(size))
    model = build(_CONTENDERS[step.variant], step.network)
    model.to(step.device, memory_format=layout)  # type: ignore[call-overload]
    example = torch.empty(size, device=step.device, memory_format=layout).zero_()
    room = budget - step.state_copies * step.weight_bytes
    with autocast(step.device, step.precision):
        checkpointed = step.variant == "checkpointed"
        return measure_steps(model, example, room, enough=_ENOUGH_BYTES, checkpointed=checkpointed)


def _deepened(step: Estimate, layers: int) -> Estimate:
    """The step with `layers` in its largest block, and the other blocks in proportion."""
    blocks = step.network["block_config"]
    scaled = [max(1, round(block * layers / max(blocks))) for block in blocks]
    return step._replace(network={**step.network, "block_config": scaled})
