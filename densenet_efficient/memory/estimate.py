"""Estimates the memory of a DenseNet's training step without building the network."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..kernels.native.stem import WIDTH
from ..models.presets import Architecture

VARIANTS = ("plain", "checkpointed", "default", "recompute_bottleneck")


class _Widths(NamedTuple):
    layers: int
    reads: int  # the sum of its layers' input channels
    channels: int
    kept: int  # the output channels of the following transition


def _blocks(network: Architecture) -> Iterator[_Widths]:
    inputs, growth = network["num_init_features"], network["growth_rate"]
    blocks = network["block_config"]
    for number, layers in enumerate(blocks, 1):
        channels = inputs + layers * growth
        kept = int(channels * network["compression"]) if number < len(blocks) else 0
        yield _Widths(layers, layers * inputs + growth * layers * (layers - 1) // 2, channels, kept)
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


def smallest_side(network: Architecture, last: int = 1) -> int:
    """Return the smallest image size for which the last block's feature maps have size `last`."""
    side = last * 2 ** (len(network["block_config"]) - 1)
    return side if network["small_inputs"] else 4 * side - 3


class Estimate(NamedTuple):
    """A step needs `fixed_bytes`, plus `image_bytes` for each image in the batch."""

    network: Architecture
    side: int
    variant: str
    precision: str
    device: torch.device
    state_copies: int  # the number of state tensors that the optimizer keeps per parameter

    @property
    def weight_bytes(self) -> int:
        return 4 * parameter_count(self.network)

    @property
    def fixed_bytes(self) -> int:
        """The weights, their gradients and the optimizer's state."""
        return self.weight_bytes * (2 + self.state_copies)

    @property
    def image_bytes(self) -> int:
        return max(self._live_elements()) * getattr(torch, self.precision).itemsize

    @property
    def largest_tensor(self) -> int:
        """Elements per image in the largest tensor: the stem's output or the first block's."""
        network, dims = self.network, self.network.get("spatial_dims", 2)
        features = next(_blocks(network)).channels
        if network["small_inputs"]:
            return features * self.side**dims
        stem = WIDTH if self.variant == "recompute_bottleneck" else network["num_init_features"]
        return max(stem * ((self.side + 1) // 2) ** dims, features * ((self.side + 3) // 4) ** dims)

    def _live_elements(self) -> Iterator[int]:
        """Yield the elements per image that are live during the backward of each stage."""
        network, side, variant = self[:3]
        growth, middle = network["growth_rate"], _bottleneck(network)
        dims, on_cpu = network.get("spatial_dims", 2), self.device.type == "cpu"
        held = network["in_channels"] * side**dims
        if not network["small_inputs"]:
            width, positions = network["num_init_features"], ((side + 1) // 2) ** dims
            padded, side = network["in_channels"] * (side + 6) ** dims, (side + 3) // 4
            pooled = width * side**dims
            if variant in ("plain", "checkpointed"):  # the pool's indices are 64-bit
                yield held + 3 * width * positions + 3 * pooled
                held += 2 * width * positions + 2 * pooled
            elif variant == "default" and not on_cpu:
                yield held + 4 * width * positions + pooled
                held += width * positions
            else:  # the stem is recomputed, a few channels at a time
                part = WIDTH * (positions + 2 * side**dims)
                yield held + pooled + (padded + part if on_cpu else 4 * part)
        for block in _blocks(network):
            if variant == "plain":  # a concatenation and its norm for each layer
                saved = 2 * (block.reads + block.layers * middle + block.channels) + block.kept
                temporary = block.channels
            elif variant == "checkpointed":
                saved = 2 * block.layers * middle + 3 * block.channels + block.kept
                temporary = block.channels
            elif variant == "default":
                saved = block.channels + block.layers * middle
                temporary = middle + (block.channels * 5 // 4 if on_cpu else 3 * block.channels)
            else:
                saved = block.channels
                temporary = 2 * middle + (block.channels * 5 // 4 if on_cpu else 2 * block.channels)
            held += saved * side**dims
            yield held + (temporary + growth) * side**dims
            side //= 2
