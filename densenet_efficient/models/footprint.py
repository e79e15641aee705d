"""The size of a DenseNet, worked out without building it."""

from collections.abc import Iterator
from typing import NamedTuple

from .presets import Architecture

VARIANTS = ("plain", "checkpointed", "default", "recompute_bottleneck")


class _Block(NamedTuple):
    layers: int
    reads: int  # the channels that its layers read, added up
    channels: int
    kept: int  # by the transition after it


def _blocks(network: Architecture) -> Iterator[_Block]:
    inputs, growth, blocks = (
        network["num_init_features"],
        network["growth_rate"],
        network["block_config"],
    )
    for number, layers in enumerate(blocks, 1):
        channels = inputs + layers * growth
        kept = int(channels * network["compression"]) if number < len(blocks) else 0
        yield _Block(layers, layers * inputs + growth * layers * (layers - 1) // 2, channels, kept)
        inputs = kept


def _bottleneck(network: Architecture) -> int:
    return network.get("bn_size", 4) * network["growth_rate"] if network["bottleneck"] else 0


def parameter_count(network: Architecture) -> int:
    growth, middle = network["growth_rate"], _bottleneck(network)
    dims = network.get("spatial_dims", 2)
    filters = network["in_channels"] * (3 if network["small_inputs"] else 7) ** dims
    count = network["num_init_features"] * (filters if network["small_inputs"] else filters + 2)
    for block in _blocks(network):
        count += block.reads * (2 + (middle or 3**dims * growth))
        count += block.layers * middle * (2 + 3**dims * growth) + block.channels * (2 + block.kept)
    return count + (block.channels + 1) * network["num_classes"]


def smallest_side(network: Architecture) -> int:
    halvings = len(network["block_config"]) - 1
    return 2**halvings if network["small_inputs"] else 4 * 2**halvings - 3


def values_an_image(network: Architecture, size: int, variant: str) -> int:
    """About how many values a training step holds for each image at its peak."""
    growth, middle = network["growth_rate"], _bottleneck(network)
    dims = network.get("spatial_dims", 2)
    held = network["in_channels"] * size**dims
    peak = 0
    if not network["small_inputs"]:
        size = (size + 1) // 2
        stem = network["num_init_features"] * size**dims
        peak = held + 3 * stem
        held += stem * 5 // 2 if variant in ("plain", "checkpointed") else stem
        size = (size + 1) // 2
    for block in _blocks(network):
        if variant == "plain":  # a concatenation and its norm for each layer
            saved = 2 * block.reads + 2 * block.layers * middle + 2 * block.channels + block.kept
            passing = block.channels
        elif variant == "checkpointed":
            saved = 2 * block.layers * middle + 3 * block.channels + block.kept
            passing = block.channels
        else:
            saved = block.channels + (block.layers * middle if variant == "default" else 0)
            passing = block.channels * 5 // 4 + middle * (1 if variant == "default" else 2)
        held += saved * size**dims
        peak = max(peak, held + (passing + growth) * size**dims)
        size //= 2
    return peak
