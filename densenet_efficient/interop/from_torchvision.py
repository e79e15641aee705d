"""Pickled models name torchvision's converted block as this module's `DenseBlock`."""

from .library import torchvision_block as __getattr__  # noqa: F401
