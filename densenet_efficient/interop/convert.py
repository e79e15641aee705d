"""Makes another library's DenseNet efficient in place."""

from typing import TypeVar

from torch import nn

from .. import _arguments as arguments
from ..models.blocks import Features
from ..ops.modules import qualified_name
from ..routes.choose import RoutedBlock, label_blocks
from .library import ADAPTERS

M = TypeVar("M", bound=nn.Module)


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
    for module in model.modules():
        if adapter := ADAPTERS.get(qualified_name(type(module))):
            module.__class__ = adapter()
    blocks = [module for module in model.modules() if isinstance(module, RoutedBlock)]
    if not blocks:
        raise ValueError(
            f"found nothing to convert: {type(model).__name__} holds no dense block of "
            "torchvision, timm or MONAI (subclasses of those blocks are left alone)"
        )
    for block in blocks:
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
    label_blocks(model)
    return model
