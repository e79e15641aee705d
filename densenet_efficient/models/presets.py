"""The paper's networks, as arguments of `DenseNet`."""

from collections.abc import Sequence
from typing import TypedDict

from ..errors import InputError


class Architecture(TypedDict, total=False):
    growth_rate: int
    block_config: list[int]
    compression: float
    num_init_features: int
    bottleneck: bool
    num_classes: int
    small_inputs: bool
    in_channels: int
    spatial_dims: int
    bn_size: int
    drop_rate: float
    drop_after: str


def architecture(growth_rate: int, blocks: Sequence[int], bottleneck: bool = True) -> Architecture:
    """Return the arguments of a DenseNet-BC or, without `bottleneck`, of a basic DenseNet."""
    return {
        "growth_rate": growth_rate,
        "block_config": list(blocks),
        "compression": 0.5 if bottleneck else 1.0,
        "num_init_features": 2 * growth_rate if bottleneck else 16,
        "bottleneck": bottleneck,
    }


IMAGENET: dict[str, Architecture] = {
    name: {**architecture(growth_rate, blocks), "num_classes": 1000, "small_inputs": False}
    for name, growth_rate, blocks in (
        ("densenet121", 32, (6, 12, 24, 16)),
        ("densenet161", 48, (6, 12, 36, 24)),
        ("densenet169", 32, (6, 12, 32, 32)),
        ("densenet201", 32, (6, 12, 48, 32)),
        ("densenet264", 32, (6, 12, 64, 48)),
    )
}


def block_config(depth: int, bottleneck: bool) -> tuple[int, ...]:
    """Return the layers per block. `depth` also counts the stem, transitions and classifier."""
    if bottleneck and (named := IMAGENET.get(f"densenet{depth}")):  # none has a depth of 6n + 4
        return tuple(named["block_config"])
    stride = 6 if bottleneck else 3
    layers, rest = divmod(depth - 4, stride)
    if layers >= 1 and rest == 0:
        return (layers,) * 3
    nearest = sorted({4 + stride * max(n, 1) for n in (layers, layers + 1)})
    raise InputError(
        f"depth {depth} is impossible: {'with' if bottleneck else 'without'} bottleneck layers, "
        f"three blocks have depth {stride}n+4. Nearest valid: {' and '.join(map(str, nearest))}"
    )


def depth_of(blocks: Sequence[int], bottleneck: bool) -> int:
    for name, named in IMAGENET.items():  # DenseNet-264 has 265 layers
        if bottleneck and named["block_config"] == list(blocks):
            return int(name.removeprefix("densenet"))
    return sum(blocks) * (2 if bottleneck else 1) + len(blocks) + 1
