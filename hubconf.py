"""Entry points for torch.hub. It compiles nothing, so a bare checkout runs on the torch backend."""

from densenet_efficient import densenet121, densenet161, densenet169, densenet201, densenet264

__all__ = ["densenet121", "densenet161", "densenet169", "densenet201", "densenet264"]
dependencies = ["torch", "torchvision"]
