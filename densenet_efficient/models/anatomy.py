"""Reads a dense layer or a transition, ours or another library's, as a chain of its children."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.context import is_stock, runs_code_of, watched

NORMS = {3: (nn.BatchNorm1d,), 4: (nn.BatchNorm2d,), 5: (nn.BatchNorm3d,)}  # by dimensions
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)

# Classes are known by name, so that none of these libraries has to be imported.
OURS = "densenet_efficient.models.layers"
TIMM_NORM = ("timm.layers.norm_act", "BatchNormAct2d")
_LAYERS = {
    (OURS, "DenseLayer"): "ours",
    ("torchvision.models.densenet", "_DenseLayer"): "torchvision",
    ("timm.models.densenet", "DenseLayer"): "timm",
    ("monai.networks.nets.densenet", "_DenseLayer"): "monai",
}
_CHILDREN = ["norm1", "relu1", "conv1", "norm2", "relu2", "conv2"]


class Dropout(NamedTuple):
    """The dropout that a layer calls as a function. It is immutable, so it can be run again."""

    p: float
    training: bool

    def __call__(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p, self.training)


class Unit(NamedTuple):
    """Norm, activation, convolution, dropout. timm's norms hold their own activation."""

    norm: nn.Module
    act: nn.Module | None
    conv: nn.Module
    dropout: Any  # a Dropout, a module or None

    def head(self) -> list[nn.Module]:
        return [m for m in (self.norm, self.act, self.conv) if m is not None]


def _exact_name(module: nn.Module) -> tuple[str, str] | None:
    """The class's home and name, if the module has no hook and runs the code written there."""
    kind = type(module)
    if watched(module) or not runs_code_of(module, kind.__module__):
        return None
    return kind.__module__, kind.__name__


def read_layer(layer: Any) -> list[Unit] | None:
    """What the layer would run, or None if only calling it can tell."""
    name = _exact_name(layer)
    library = None if name is None else _LAYERS.get(name)
    if library is None:
        return None
    if library == "monai":
        chain = layer.layers
        children = chain._modules
        expected = (_CHILDREN, [*_CHILDREN, "dropout"])
        if not is_stock(chain, (nn.Sequential,)) or list(children) not in expected:
            return None
        dropout = children.get("dropout")
    else:
        children = layer._modules
        dropout = Dropout(layer.drop_rate, layer.training) if layer.drop_rate > 0 else None

    # A child that was swapped for a function is not among the modules.
    expected_count = (
        4 if library == "timm" else 3 if library == "ours" and not layer.bottleneck else 6
    )
    if sum(children.get(name) is not None for name in _CHILDREN) != expected_count:
        return None

    def unit(number: str, dropout: Any) -> Unit:
        act = None if library == "timm" else children["relu" + number]
        return Unit(children["norm" + number], act, children["conv" + number], dropout)

    if library == "ours" and not layer.bottleneck:
        return [unit("1", dropout)]
    inner = dropout if library == "ours" and layer.drop_after == "conv" else None
    return [unit("1", inner), unit("2", dropout)]


def read_transition(module: nn.Module) -> tuple[Unit, nn.Module] | None:
    """The unit and the pool of a module that is just those in a row."""
    if not isinstance(module, nn.Sequential) or watched(module):
        return None
    if not (runs_code_of(module, nn.Sequential.__module__) or runs_code_of(module, OURS)):
        return None
    children = list(module)
    if len(children) not in (3, 4):
        return None
    act = children[1] if len(children) == 4 else None
    return Unit(children[0], act, children[-2], None), children[-1]


def is_norm_relu(norm: Any, act: nn.Module | None, dimensions: int) -> bool:
    """Whether these are exactly a batch norm and a ReLU, with no hook."""
    if act is not None:
        return is_stock(norm, NORMS.get(dimensions, ())) and is_stock(act, (nn.ReLU,))
    return (
        dimensions == 4
        and _exact_name(norm) == TIMM_NORM
        and is_stock(norm.drop, (nn.Identity,))
        and is_stock(norm.act, (nn.ReLU,))
    )
