"""Normalisation layers for a DenseNet used as a critic, an embedding network or an encoder."""

from .layer_norm import LayerNorm, LayerNorm2d
from .lstm import LayerNormLSTM, LayerNormLSTMCell
from .normalize import L2Normalize, Normalize

__all__ = [
    "L2Normalize",
    "LayerNorm",
    "LayerNorm2d",
    "LayerNormLSTM",
    "LayerNormLSTMCell",
    "Normalize",
]
