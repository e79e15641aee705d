"""timm's dense block, and how to read its layers and norms."""

from typing import Any

from torch import nn

from ..models.blocks import DenseBlock as _Ours
from ..ops.modules import is_stock
from ..routes import registry
from ..routes.registry import LayerKind, NormKind, NormParts
from .library import block_adapter


def _read_norm_act(norm: Any) -> NormParts | None:
    return (registry.batch_norm_of(norm), norm.act) if is_stock(norm.drop, (nn.Identity,)) else None


registry.LAYERS["timm.models.densenet.DenseLayer"] = LayerKind(
    lambda layer: registry.numbered_units(layer, [None, registry.functional_dropout(layer)], False)
)
registry.NORMS["timm.layers.norm_act.BatchNormAct2d"] = NormKind(_read_norm_act, (4,))
__getattr__ = block_adapter(__name__, "timm.models.densenet.DenseBlock", _Ours._forward_plain)
