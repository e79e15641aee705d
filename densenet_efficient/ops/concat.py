"""Pickled models name this module."""

from ..recompute.concat import concat_bn_relu as concat_bn_relu
