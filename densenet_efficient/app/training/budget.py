"""Checks that a run fits in memory, and chooses the number of micro-batches."""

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
    """Raise if the run clearly cannot fit. This is an estimate, so it is quick for any network.

    `images` is one process's share of a batch, or 0 while the image size is still unknown.
    """
    step = _estimate(config, device)
    available, source = (
        memory_of(device)[1] // _processes_sharing(device),
        f"the memory of {device} is",
    )
    needed = step.fixed_bytes
    if config.memory_budget:
        available, source = int(config.memory_budget * 2**30), "--memory_budget is"
    elif device.type == "cpu":
        needed *= 2  # a checkpoint is serialized in memory before it is written
    if needed > available:
        flag = _costliest_key(config, device)
        raise InputError(
            f"--{flag} {as_text(getattr(config, flag))} gives {config.model_name} "
            f"{parameter_count(step.network):,} parameters. Training them takes {gib(needed)} "
            f"at any batch size, and {source} {gib(available)}. Lower --{flag}"
        )

    micro_batch = (
        math.ceil(images / config.micro_batches) if config.accumulation_steps else min(images, 1)
    )
    # The gradients may not exist yet when the activations peak, so they are not counted.
    weights, image = step.fixed_bytes - step.weight_bytes, step.image_bytes
    if weights + 0.85 * micro_batch * image <= available:
        return
    flags, advice = f"--batch_size {config.batch_size} at ", "Add --accumulation_steps auto"
    if weights + image > available:
        flags, advice, micro_batch = "", "Lower --image_size or --depth", 1
    if not config.recompute_bottleneck:
        advice += ", or try " + ("--recompute_bottleneck" if config.efficient else "--efficient")
    raise InputError(
        f"{flags}--image_size {config.image_size} takes about "
        f"{gib(weights + micro_batch * image)} in {config.model_name}, {micro_batch} at a time, "
        f"and {source} {gib(available)}. {advice}"
    )


def fewest_micro_batches(
    model: nn.Module, example: Tensor, config: Config, images: int, processes: int
) -> int:
    """The fewest micro-batches in which one process's `images` fit, from small measured steps."""
    device, step = example.device, _estimate(config, example.device)
    weights = step.weight_bytes
    if config.memory_budget:
        budget = int(config.memory_budget * 2**30)
    else:  # the weights are already allocated, and count towards the budget
        budget = default_budget(device) // _processes_sharing(device) + weights
    # DDP keeps a copy of the gradients. With accumulation, the gradients of earlier micro-batches
    # also stay in memory while the later ones run.
    room = budget - weights * (step.state_copies + (processes > 1))
    if not can_measure(device):  # leave a margin, since the estimate may be poor
        micro_batch = (room - 2 * weights) // (2 * step.image_bytes)
    else:
        with autocast(device, config.precision):
            micro_batch = largest_batch(model, example, max(room, 1), limit=images)
            if micro_batch < images:
                micro_batch = largest_batch(model, example, max(room - weights, 1), limit=images)
    if micro_batch < 1:
        waste = "" if device.type == "cpu" else " plus the allocator's fragmentation"
        raise InputError(
            f"--image_size {config.image_size}: {config.model_name} takes about "
            f"{gib(budget - room + 2 * weights + step.image_bytes)}{waste} for one image, "
            f"and the budget is {gib(budget)}. Lower --image_size or --depth, or try "
            "--recompute_bottleneck"
        )
    return math.ceil(images / micro_batch)


def _costliest_key(config: Config, device: torch.device) -> str:
    """The config key that would remove the most parameters if it were reset to its default."""
    shallow = replace(config, block_config=None, depth=Config.depth)
    narrow = replace(config, growth_rate=min(config.growth_rate, Config.growth_rate))
    if _estimate(shallow, device).weight_bytes < _estimate(narrow, device).weight_bytes:
        return "block_config" if config.block_config else "depth"
    return "growth_rate"


def _processes_sharing(device: torch.device) -> int:
    return max(1, integer_variable("LOCAL_WORLD_SIZE", 1)) if device.type == "cpu" else 1


def state_copies(config: Config) -> int:
    """The number of weight-sized tensors that the optimizer and the moving average keep."""
    return (2 if config.optimizer == "adamw" else bool(config.momentum)) + bool(config.ema)


def _estimate(config: Config, device: torch.device) -> Estimate:
    """Estimate the memory of a step. The image size is 0 until the data has been read."""
    variant = "recompute_bottleneck" if config.recompute_bottleneck else "default"
    network, side = config.architecture(2, config.in_channels or 3), config.image_size or 0
    variant = variant if config.efficient else "plain"
    return Estimate(network, side, variant, config.precision, device, state_copies(config))
