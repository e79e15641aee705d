"""Entry points for torch.hub. torch.hub compiles no kernels, so the torch backend is used."""

from densenet_efficient import densenet121, densenet161, densenet169, densenet201, densenet264

__all__ = ["densenet121", "densenet161", "densenet169", "densenet201", "densenet264"]
dependencies = ["torch", "torchvision"]
