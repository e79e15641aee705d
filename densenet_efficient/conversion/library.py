"""torchvision's, timm's and MONAI's dense blocks, and how to read their layers and norms."""

import functools
import pkgutil
from collections.abc import Callable

from torch import Tensor, nn

from .. import _torch
from ..guards.modules import LIBRARIES, METHODS, is_stock
from ..kernels.activations import Activation
from ..models.blocks import DenseBlock
from ..routes import registry
from ..routes.choose import RoutedBlock
from ..routes.records import Unit
from ..routes.registry import NormKind, batch_norm_of, functional_dropout, numbered_units

ADAPTERS: dict[str, Callable[[], type]] = {}  # by the name of the library's own class


def _register(block: str, plain: Callable[..., Tensor]) -> None:
    """Register a library's block class, and the function that computes it without optimisations.

    The adapter is a subclass of the block's class. It is created on first use, so that importing
    this package does not import the library.
    """
    library = block.partition(".")[0]

    @functools.cache
    def adapter() -> type:
        base = pkgutil.resolve_name(block)
        members = {"__module__": __name__, "__qualname__": f"{library}_block"}
        methods = {"_forward_plain": plain, "_dense_base": base}
        return type("DenseBlock", (RoutedBlock, base), members | methods)

    ADAPTERS[block] = adapter
    LIBRARIES.append(f"{library}.")


def __getattr__(name: str) -> type:
    """Pickles name the adapters `torchvision_block`, `timm_block` and `monai_block`."""
    for block, adapter in ADAPTERS.items():
        if name == f"{block.partition('.')[0]}_block":
            return adapter()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _read_timm_norm(norm: nn.Module, always_eval: bool = False) -> registry.NormParts:
    held = [getattr(norm, name) for name in ("drop", "act") if hasattr(norm, name)]
    return batch_norm_of(norm, always_eval), held


def _read_monai_layer(layer: nn.Module) -> list[Unit] | None:
    chain = _torch.children(layer)["layers"]
    children, usual = _torch.children(chain), ["norm1", "relu1", "conv1", "norm2", "relu2", "conv2"]
    if list(children) not in (usual, [*usual, "dropout"]) or not is_stock(chain, (nn.Sequential,)):
        return None
    return numbered_units(chain, [None, children.get("dropout")])


def _forward_plain(self: nn.Sequential, init_features: Tensor) -> Tensor:
    """MONAI's loop. TorchScript needs the function's name to match the method's name."""
    x = init_features
    for layer in self:
        x = layer(x)
    return x


_register("torchvision.models.densenet._DenseBlock", DenseBlock._forward_plain)
_register("timm.models.densenet.DenseBlock", DenseBlock._forward_plain)
_register("monai.networks.nets.densenet._DenseBlock", _forward_plain)

METHODS += ["bn_function", "bottleneck_fn"]  # which torchvision's and timm's layers call
registry.LAYERS |= {
    "torchvision.models.densenet._DenseLayer": lambda layer: numbered_units(
        layer, [None, functional_dropout(layer)]
    ),
    "timm.models.densenet.DenseLayer": lambda layer: numbered_units(
        layer, [None, functional_dropout(layer)], relu=False
    ),
    "monai.networks.nets.densenet._DenseLayer": _read_monai_layer,
}
registry.NORMS |= {
    "torchvision.ops.misc.FrozenBatchNorm2d": NormKind(
        lambda norm: (batch_norm_of(norm, always_eval=True), []), 4
    ),
    "timm.layers.norm_act.BatchNormAct2d": NormKind(_read_timm_norm, 4),
    "timm.layers.norm_act.FrozenBatchNormAct2d": NormKind(
        lambda norm: _read_timm_norm(norm, always_eval=True), 4
    ),
    "timm.layers.norm_act.SyncBatchNormAct": NormKind(_read_timm_norm, None),
}
registry.ACTIVATIONS |= {
    "timm.layers.activations.GELU": lambda _: Activation("gelu", ("none",)),
    "timm.layers.activations.GELUTanh": lambda _: Activation("gelu", ("tanh",)),
}
