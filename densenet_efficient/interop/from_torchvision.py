"""torchvision's dense block, and how to read its layers."""

from ..models.blocks import DenseBlock as _Ours
from ..routes.registry import LAYERS, LayerKind, functional_dropout, numbered_units
from .library import block_adapter

LAYERS["torchvision.models.densenet._DenseLayer"] = LayerKind(
    lambda layer: numbered_units(layer, [None, functional_dropout(layer)])
)
__getattr__ = block_adapter(
    __name__, "torchvision.models.densenet._DenseBlock", _Ours._forward_plain
)
