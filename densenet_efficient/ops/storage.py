"""Pickled models name this module."""

from ..recompute.storage import SharedStorage as SharedStorage
