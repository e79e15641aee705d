"""The ImageNet DenseNets, built as torchvision's functions of the same names build them."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..weights.load import Source, load_adapted
from ..weights.sources import existing
from .densenet import DenseNet
from .presets import IMAGENET

Pretrained = Source | bool | None

_SHARED_DOCSTRING = """{summary}

Args:
    weights: the pretrained weights, in any form that `load_weights` accepts: "DEFAULT" or a member
        of torchvision's weights enum, a name such as "hf-hub:timm/densenet121.ra_in1k", a path or
        a state dict. The first convolution is adapted to `in_channels`, and 2D filters are
        inflated for `spatial_dims=3`. The pretrained classifier is kept unless `num_classes`
        differs from its size. With None, the model is initialised as torchvision's is.
    progress: if True, show a progress bar while torchvision's weights download.
    **kwargs: arguments of `DenseNet`. torchvision's `pretrained` and `memory_efficient` are
        accepted too, but only `efficient=False` turns the memory saving off.

Returns:
    A `DenseNet` in training mode.

Example:
    >>> from densenet_efficient import {name}
    >>> model = {name}(num_classes=5)
    >>> model.classifier.out_features
    5
"""


def densenet121(*, weights: Pretrained = None, progress: bool = True, **kwargs: object) -> DenseNet:
    """Build DenseNet-121 for ImageNet."""
    return _build("densenet121", weights, progress, kwargs)


def densenet161(*, weights: Pretrained = None, progress: bool = True, **kwargs: object) -> DenseNet:
    """Build DenseNet-161 for ImageNet."""
    return _build("densenet161", weights, progress, kwargs)


def densenet169(*, weights: Pretrained = None, progress: bool = True, **kwargs: object) -> DenseNet:
    """Build DenseNet-169 for ImageNet."""
    return _build("densenet169", weights, progress, kwargs)


def densenet201(*, weights: Pretrained = None, progress: bool = True, **kwargs: object) -> DenseNet:
    """Build DenseNet-201 for ImageNet."""
    return _build("densenet201", weights, progress, kwargs)


def densenet264(*, weights: Pretrained = None, progress: bool = True, **kwargs: object) -> DenseNet:
    """Build DenseNet-264 for ImageNet. torchvision has no pretrained weights for it."""
    return _build("densenet264", weights, progress, kwargs)


for _builder in (densenet121, densenet161, densenet169, densenet201, densenet264):
    _builder.__doc__ = _SHARED_DOCSTRING.format(summary=_builder.__doc__, name=_builder.__name__)


def _build(name: str, weights: Pretrained, progress: bool, kwargs: dict[str, Any]) -> DenseNet:
    # `memory_efficient` is accepted for compatibility with torchvision. Callers pass False by
    # default, so False does not turn the memory saving off.
    if kwargs.pop("memory_efficient", False) and not kwargs.get("efficient", True):
        raise ValueError("memory_efficient=True contradicts efficient=False")
    pretrained = kwargs.pop("pretrained", False)
    if weights is None or isinstance(weights, bool):
        weights = "IMAGENET1K_V1" if weights or pretrained else None
    with torch.random.fork_rng(devices=[], enabled=weights is None):
        model = DenseNet(**{**IMAGENET[name], **kwargs})
    if weights is None:
        _initialise_as_torchvision(model)
    else:
        if not isinstance(weights, Mapping):
            weights = existing(weights, lambda: name, progress)
        _, notes = load_adapted(model, weights, resize_head="num_classes" not in kwargs)
        for note in notes:
            warnings.warn(note, stacklevel=3)
    return model


def _initialise_as_torchvision(model: DenseNet) -> None:
    """Draw random numbers in torchvision's order, so that the same seed gives the same weights."""
    convs = [module for name, module in model.named_modules() if re.search(r"\.conv\d?$", name)]
    for module in (*convs, model.classifier):
        if isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)):
            module.reset_parameters()
    for conv in convs:
        nn.init.kaiming_normal_(conv.get_parameter("weight"))
    if isinstance(model.classifier, nn.Linear):
        nn.init.zeros_(model.classifier.bias)
