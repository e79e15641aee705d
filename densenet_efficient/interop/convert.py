"""Makes another library's DenseNet efficient in place."""

import importlib
from typing import Any, TypeVar

from torch import nn

from ..models import arguments
from ..models.blocks import Features, RoutedBlock

M = TypeVar("M", bound=nn.Module)

# Each library's block, and the module here that subclasses it. Those import their library, so
# they are loaded only when one of its blocks turns up.
_ADAPTERS = {
    ("torchvision.models.densenet", "_DenseBlock"): "from_torchvision",
    ("timm.models.densenet", "DenseBlock"): "from_timm",
    ("monai.networks.nets.densenet", "_DenseBlock"): "from_monai",
}


def convert(model: M, *, recompute_bottleneck: bool | None = None) -> M:
    """Make each torchvision, timm or MONAI dense block in `model` efficient, and return `model`.

    Only the classes of the blocks, and of the Sequentials that hold them, change. Every module,
    parameter, buffer and hook stays the object that it was. Unless `recompute_bottleneck` is given,
    a block that already has that setting keeps it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes an nn.Module, not {type(model).__name__}")
    if recompute_bottleneck is not None:
        recompute_bottleneck = arguments.flag("recompute_bottleneck", recompute_bottleneck)
    blocks: list[Any] = [m for m in model.modules() if isinstance(m, RoutedBlock) or _adapter(m)]
    if not blocks:
        raise ValueError(
            f"found nothing to convert: {type(model).__name__} holds no dense block of "
            "torchvision, timm or MONAI (subclasses of those blocks are left alone)"
        )
    for block in blocks:
        if name := _adapter(block):
            block.__class__ = importlib.import_module(f"{__package__}.{name}").DenseBlock
            block.recompute_bottleneck = False
        block.efficient = True
        if recompute_bottleneck is not None:
            block.recompute_bottleneck = recompute_bottleneck
        for layer in block.children():
            # The library's own checkpointing would fire hooks and move statistics twice.
            for switch in ("memory_efficient", "grad_checkpointing"):
                if switch in vars(layer):
                    setattr(layer, switch, False)
    for module in model.modules():
        if type(module) is nn.Sequential and any(isinstance(m, RoutedBlock) for m in module):
            module.__class__ = Features
    return model


def _adapter(module: nn.Module) -> str | None:
    return _ADAPTERS.get((type(module).__module__, type(module).__name__))
