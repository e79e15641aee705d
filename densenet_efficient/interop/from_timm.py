"""Pickled models name timm's converted block as this module's `DenseBlock`."""

from .library import timm_block as __getattr__  # noqa: F401
