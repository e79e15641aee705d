"""Infers a DenseNet's architecture from the shapes of its tensors."""

import itertools
import math

import torch

from ..errors import InputError
from ..models.presets import Architecture
from .state_dicts import find_candidates, most_usual

_FIRST = "features.denseblock1.denselayer1.conv1.weight"


def architecture_of(contents: object, origin: object) -> Architecture:
    """Infer all but the classifier from `contents`, which is or contains a state dict."""
    found = [x for x in find_candidates(contents, {_FIRST: torch.empty(0)}) if _FIRST in x.tensors]
    if not found:
        raise InputError(f"{origin} holds no DenseNet")
    shapes = {name: x.shape for name, x in (most_usual(found) or found[0]).tensors.items()}

    def count(template: str) -> int:
        return next(n for n in itertools.count() if template.format(n + 1) not in shapes)

    blocks = range(1, 1 + count("features.denseblock{}.denselayer1.conv1.weight"))
    try:
        channels, in_channels, side, _ = shapes["features.conv0.weight"]
        kept = [shapes[f"features.transition{n}.conv.weight"][:2] for n in blocks[:-1]]
        second = shapes.get(_FIRST.replace("conv1", "conv2"))
        growth_rate = (second or shapes[_FIRST])[0]
        # A transition rounds its channel count down, so each ratio is a lower bound on the
        # compression.
        least = max((math.nextafter(out / wide, 1) for out, wide in kept), default=0.5)
        shares = (0.5 if second else 1.0, 0.5, 1.0, math.ceil(100 * least - 1e-9) / 100)
        fitting = (x for x in shares if all(int(wide * x) == out for out, wide in kept))
        return {
            "growth_rate": growth_rate,
            "block_config": [
                count(f"features.denseblock{n}.denselayer{{}}.conv1.weight") for n in blocks
            ],
            "compression": next(fitting, least),
            "num_init_features": channels,
            "bottleneck": second is not None,
            "bn_size": shapes[_FIRST][0] // growth_rate if second else 4,
            "small_inputs": side == 3,
            "in_channels": in_channels,
        }
    except (KeyError, ValueError, IndexError, ZeroDivisionError):
        raise InputError(
            f"{origin} holds a DenseNet that is not 2D, or has another stem or other transitions"
        ) from None
