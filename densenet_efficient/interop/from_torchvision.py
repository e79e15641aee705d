"""torchvision's dense block, and how to read its layers and its FrozenBatchNorm2d."""

from ..exact.modules import METHODS
from ..models.blocks import DenseBlock as _Ours
from ..routes.registry import (
    LAYERS,
    NORMS,
    NormKind,
    batch_norm_of,
    functional_dropout,
    numbered_units,
)
from .library import block_adapter

METHODS.append("bn_function")
LAYERS["torchvision.models.densenet._DenseLayer"] = lambda layer: numbered_units(
    layer, [None, functional_dropout(layer)]
)
NORMS["torchvision.ops.misc.FrozenBatchNorm2d"] = NormKind(
    lambda norm: (batch_norm_of(norm, always_eval=True), []), 4
)
__getattr__ = block_adapter(
    __name__, "torchvision.models.densenet._DenseBlock", _Ours._forward_plain
)
