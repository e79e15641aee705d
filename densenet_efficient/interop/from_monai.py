"""Pickled models name MONAI's converted block as this module's `DenseBlock`."""

from .library import monai_block as __getattr__  # noqa: F401
