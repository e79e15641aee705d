"""`densenet-efficient plan`: what fits in a memory budget."""

import argparse
from dataclasses import replace

from ..._text import gib, table
from ...errors import InputError
from ...memory.budget import default_budget
from ...memory.estimate import VARIANTS, Estimate, parameter_count, smallest_side
from ...models.presets import depth_of
from ..benchmark.capacity import Fit, fit
from ..data.augment import SMALL_IMAGE
from ..device import pick_device
from ..keys import as_text
from ..training.budget import state_copies
from ..training.config import Config, overlay, with_named_network
from ..training.config_file import find_config, read_config
from .keys import add_flag, add_keys, given_keys

_KEYS = (
    *("memory_budget", "model", "depth", "block_config", "growth_rate", "bottleneck"),
    *("small_inputs", "image_size", "in_channels", "batch_size", "optimizer", "momentum", "ema"),
    *("precision", "device", "bn_size", "compression", "num_init_features"),
)
_TEXTS = {
    "memory_budget": "GiB, or with a unit as in 512MiB (default: most of the device's free memory)",
    "image_size": "the input's side length (default: 32 for three blocks, else 224, or 96 in 3D)",
    "batch_size": "batch size for the largest image and depth (default: 64, or 2 in 3D)",
    "device": "the device on which a few small steps are measured; auto is the best available",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="take the keys below from this config")
    add_keys(parser.add_argument, _KEYS, _TEXTS)
    parser.add_argument(
        "--budget", dest="memory_budget", metavar="X", help="the same as --memory_budget"
    )
    add_flag(parser, "num_classes", "default: 10, or 1000 above 64 pixels", type=int, metavar="N")
    add_flag(
        parser,
        "spatial_dims",
        "spatial dimensions; 3 for volumes",
        type=int,
        choices=(1, 2, 3),
        default=2,
    )


def run(args: argparse.Namespace) -> int:
    base = overlay({}, read_config(find_config(args.config))) if args.config else {}
    dims = args.spatial_dims
    settings = with_named_network(overlay(base, given_keys(args, _KEYS)))
    if dims == 3:
        settings.setdefault("batch_size", 2)
    config = Config(**{key: value for key, value in settings.items() if key in _KEYS})
    size = config.image_size or (32 if len(config.blocks) < 4 else 96 if dims == 3 else 224)
    if config.small_inputs is None:
        config = replace(config, small_inputs=size <= SMALL_IMAGE)
    if args.num_classes is not None and args.num_classes < 1:
        raise InputError(f"--num_classes is {args.num_classes}; it must be at least 1")
    classes = args.num_classes or (10 if size <= SMALL_IMAGE else 1000)
    network = config.architecture(classes, config.in_channels or 3)
    network["spatial_dims"] = dims
    device = pick_device(config.device)
    budget = int(config.memory_budget * 2**30) if config.memory_budget else default_budget(device)
    if size < smallest_side(network):
        raise InputError(f"--image_size {size} is below this network's {smallest_side(network)}")

    print(f"model    {config.model_name}, {parameter_count(network):,} parameters")
    shape = "x".join(map(str, [config.batch_size, network["in_channels"], *[size] * dims]))
    print(f"step     {shape}, {config.precision}, {config.optimizer}, on {device}")
    counted = "weights, gradients, optimizer, batch, activations"
    waste = "" if device.type == "cpu" else ", and the allocator's fragmentation"
    print(f"budget   {gib(budget)} for {counted}{waste}\n", flush=True)
    # Without bottlenecks there are none to recompute, and torchvision has no such network.
    variants = VARIANTS if config.bottleneck else ("plain", "default")
    step = Estimate(network, size, "plain", config.precision, device, state_copies(config))
    fits = [fit(step._replace(variant=variant), config.batch_size, budget) for variant in variants]
    header = (
        "variant",
        "largest batch",
        f"largest side at batch {config.batch_size}",
        f"deepest at batch {config.batch_size}",
        "its block_config",
    )
    print(table(header, (_row(fit, config.bottleneck) for fit in fits), "<>>><"))
    print("\nBatch sizes are extrapolated from measured steps; sides and depths are estimates.")
    print("The estimates are scaled to match the measured steps.")
    if not all(fit.measured for fit in fits):
        print("~ marks a pure estimate, since no step of that network was run here.")
    return 0


def _row(fit: Fit, bottleneck: bool) -> tuple[str, ...]:
    batch = ("" if fit.measured else "~") + str(fit.largest_batch) if fit.largest_batch else "none"
    start = fit.variant, batch, str(fit.largest_side or "none")
    if fit.deepest is None:
        return *start, "none", ""
    return *start, str(depth_of(fit.deepest, bottleneck)), as_text(fit.deepest)
