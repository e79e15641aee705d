"""MONAI's dense block, and how to read its layers."""

from torch import Tensor, nn

from .. import _torch
from ..exact.modules import is_stock
from ..routes.records import Unit
from ..routes.registry import LAYERS, numbered_units
from .library import block_adapter

_CHILDREN = ["norm1", "relu1", "conv1", "norm2", "relu2", "conv2"]


def _read_layer(layer: nn.Module) -> list[Unit] | None:
    chain = _torch.children(layer)["layers"]
    children = _torch.children(chain)
    usual = list(children) in (_CHILDREN, [*_CHILDREN, "dropout"])
    if not (usual and is_stock(chain, (nn.Sequential,))):
        return None
    return numbered_units(chain, [None, children.get("dropout")])


def _forward_plain(self: nn.Sequential, init_features: Tensor) -> Tensor:
    x = init_features
    for layer in self:
        x = layer(x)
    return x


LAYERS["monai.networks.nets.densenet._DenseLayer"] = _read_layer
__getattr__ = block_adapter(__name__, "monai.networks.nets.densenet._DenseBlock", _forward_plain)
