"""Whether a run fits in memory, and in how many pieces its batch does."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..._device import memory_of
from ..._text import gib
from ...errors import InputError
from ...memory.budget import default_budget
from ...memory.estimate import Estimate, parameter_count
from ...memory.largest import largest_batch
from ..device import autocast, can_measure
from ..keys import as_text, integer_variable
from .config import Config


def check_fits(config: Config, device: torch.device, images: int) -> None:
    """Refuse what clearly cannot fit. It is arithmetic, and so quick however large the network.

    `images` is a process's share of a batch, or 0 while their size is unknown.
    """
    step = _estimate(config, device)
    there_is, source = memory_of(device)[1] // _sharers(device), f"the memory of {device} is"
    needed = step.fixed_bytes
    if config.memory_budget:
        there_is, source = int(config.memory_budget * 2**30), "--memory_budget is"
    elif device.type == "cpu":
        needed *= 2  # a checkpoint is put together in memory
    if needed > there_is:
        flag = _most_to_blame(config, device)
        raise InputError(
            f"--{flag} {as_text(getattr(config, flag))} gives {config.model_name} "
            f"{parameter_count(step.network):,} parameters. Training them takes {gib(needed)} "
            f"whatever the batch, and {source} {gib(there_is)}. Lower --{flag}"
        )

    piece = math.ceil(images / config.pieces) if config.accumulation_steps else min(images, 1)
    # At the activations' peak there may be no gradients yet.
    weights, image = step.fixed_bytes - step.weight_bytes, step.image_bytes
    if weights + 0.85 * piece * image <= there_is:
        return
    flags, cure = f"--batch_size {config.batch_size} at ", "Add --accumulation_steps auto"
    if weights + image > there_is:
        flags, cure, piece = "", "Lower --image_size or --depth", 1
    if not config.recompute_bottleneck:
        cure += ", or try " + ("--recompute_bottleneck" if config.efficient else "--efficient")
    raise InputError(
        f"{flags}--image_size {config.image_size} takes about {gib(weights + piece * image)} in "
        f"{config.model_name}, {piece} at a time, and {source} {gib(there_is)}. {cure}"
    )


def fewest_pieces(
    model: nn.Module, example: Tensor, config: Config, images: int, processes: int
) -> int:
    """For a process's `images`, by measuring steps of a few."""
    device, step = example.device, _estimate(config, example.device)
    weights = step.weight_bytes
    if config.memory_budget:
        budget = int(config.memory_budget * 2**30)
    else:  # the weights are there already, and count towards a budget
        budget = default_budget(device) // _sharers(device) + weights
    # DDP has a copy of the gradients, and those of earlier pieces wait through the later ones.
    room = budget - weights * (step.state_copies + (processes > 1))
    if not can_measure(device):  # allow for a poor estimate
        piece = (room - 2 * weights) // (2 * step.image_bytes)
    else:
        with autocast(device, config.precision):
            piece = largest_batch(model, example, max(room, 1), limit=images)
            if piece < images:
                piece = largest_batch(model, example, max(room - weights, 1), limit=images)
    if piece < 1:
        waste = "" if device.type == "cpu" else " plus the allocator's fragmentation"
        raise InputError(
            f"--image_size {config.image_size}: {config.model_name} takes about "
            f"{gib(budget - room + 2 * weights + step.image_bytes)}{waste} for one image, "
            f"and the budget is {gib(budget)}. Lower --image_size or --depth, or try "
            "--recompute_bottleneck"
        )
    return math.ceil(images / piece)


def _most_to_blame(config: Config, device: torch.device) -> str:
    """The key whose default would leave the fewest weights."""
    shallow = replace(config, block_config=None, depth=Config.depth)
    narrow = replace(config, growth_rate=min(config.growth_rate, Config.growth_rate))
    if _estimate(shallow, device).weight_bytes < _estimate(narrow, device).weight_bytes:
        return "block_config" if config.block_config else "depth"
    return "growth_rate"


def _sharers(device: torch.device) -> int:
    return max(1, integer_variable("LOCAL_WORLD_SIZE", 1)) if device.type == "cpu" else 1


def state_copies(config: Config) -> int:
    """Tensors of the weights' size that the optimizer and the moving average keep."""
    return (2 if config.optimizer == "adamw" else bool(config.momentum)) + bool(config.ema)


def _estimate(config: Config, device: torch.device) -> Estimate:
    """The image's size is known only once the data has been read."""
    variant = "recompute_bottleneck" if config.recompute_bottleneck else "default"
    network, side = config.architecture(2, config.in_channels or 3), config.image_size or 0
    variant = variant if config.efficient else "plain"
    return Estimate(network, side, variant, config.precision, device, state_copies(config))
