"""`DenseNet`'s arguments for the paper's networks."""

from typing import Any


def _imagenet(growth_rate: int, block_config: tuple[int, ...]) -> dict[str, Any]:
    return {
        "growth_rate": growth_rate,
        "block_config": block_config,
        "num_init_features": 2 * growth_rate,
        "num_classes": 1000,
        "small_inputs": False,
    }


IMAGENET = {
    "densenet121": _imagenet(32, (6, 12, 24, 16)),
    "densenet161": _imagenet(48, (6, 12, 36, 24)),
    "densenet169": _imagenet(32, (6, 12, 32, 32)),
    "densenet201": _imagenet(32, (6, 12, 48, 32)),
    "densenet264": _imagenet(32, (6, 12, 64, 48)),
}
