"""The `densenet-efficient` command."""

from .entry import main

__all__ = ["main"]
