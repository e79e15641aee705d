"""A DenseNet with the plain network's numbers, memory linear in depth, and more speed."""

from . import nn as nn
from .errors import MemoryFallbackWarning
from .frozen.freeze import freeze
from .interop.builders import densenet121, densenet161, densenet169, densenet201, densenet264
from .interop.convert import convert
from .interop.weights import load_weights
from .kernels.selection import use_backend
from .memory.largest import largest_batch
from .memory.measure import measure_memory
from .models.blocks import DenseBlock
from .models.densenet import DenseNet
from .models.layers import Transition
from .recompute.concat import concat_bn_relu
from .recompute.storage import SharedStorage
from .routes.explain import explain
from .routes.forcing import use_route

__all__ = [
    "DenseBlock",
    "DenseNet",
    "MemoryFallbackWarning",
    "SharedStorage",
    "Transition",
    "concat_bn_relu",
    "convert",
    "densenet121",
    "densenet161",
    "densenet169",
    "densenet201",
    "densenet264",
    "explain",
    "freeze",
    "largest_batch",
    "load_weights",
    "measure_memory",
    "use_backend",
    "use_route",
]
