"""A DenseNet with the plain network's numbers, memory linear in depth, and more speed."""

from . import _moved
from . import nn as nn
from .conversion.convert import convert
from .errors import MemoryFallbackWarning
from .frozen.freeze import freeze
from .functional.concat import concat_bn_relu
from .functional.storage import SharedStorage
from .kernels.selection import use_backend
from .memory.largest import largest_batch
from .memory.measure import measure_memory
from .models.blocks import DenseBlock
from .models.builders import densenet121, densenet161, densenet169, densenet201, densenet264
from .models.densenet import DenseNet
from .models.layers import Transition
from .routes.explain import explain
from .routes.forcing import use_route
from .weights.load import load_weights

_moved.register()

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
