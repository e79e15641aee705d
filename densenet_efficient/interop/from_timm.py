"""timm's dense block, and how to read its layers and norms."""

from ..exact.modules import METHODS
from ..kernels.activations import Activation
from ..models.blocks import DenseBlock as _Ours
from ..routes.registry import (
    ACTIVATIONS,
    LAYERS,
    NORMS,
    NormKind,
    batch_norm_of,
    functional_dropout,
    numbered_units,
)
from .library import block_adapter

METHODS.append("bottleneck_fn")
LAYERS["timm.models.densenet.DenseLayer"] = lambda layer: numbered_units(
    layer, [None, functional_dropout(layer)], relu=False
)
NORMS["timm.layers.norm_act.BatchNormAct2d"] = NormKind(
    lambda norm: (batch_norm_of(norm), [norm.drop, norm.act]), 4
)
NORMS["timm.layers.norm_act.FrozenBatchNormAct2d"] = NormKind(
    lambda norm: (batch_norm_of(norm, always_eval=True), [norm.drop, norm.act]), 4
)
NORMS["timm.layers.norm_act.SyncBatchNormAct"] = NormKind(
    lambda norm: (
        batch_norm_of(norm),
        [getattr(norm, n) for n in ("drop", "act") if hasattr(norm, n)],
    ),
    None,
)
ACTIVATIONS["timm.layers.activations.GELU"] = lambda _: Activation("gelu", ("none",))
ACTIVATIONS["timm.layers.activations.GELUTanh"] = lambda _: Activation("gelu", ("tanh",))
__getattr__ = block_adapter(__name__, "timm.models.densenet.DenseBlock", _Ours._forward_plain)
