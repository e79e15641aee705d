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


def densenet121(*, weights: Pretrained = None, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-121.

    Args:
        weights: anything that `load_weights` takes: "DEFAULT" or torchvision's enum member, a name
            such as "hf-hub:timm/densenet121.ra_in1k", a path or a state dict. The stem is adapted
            to `in_channels`, and 2D filters to `spatial_dims=3`. The classifier is the source's
            unless `num_classes` differs from it. With None the model starts as torchvision's does.
        progress: show the download's progress.
        kwargs: `DenseNet`'s arguments. torchvision's `memory_efficient` and `pretrained` are
            accepted too; the model is efficient either way unless `efficient=False`.
    """
    return _build("densenet121", weights, progress, kwargs)


def densenet161(*, weights: Pretrained = None, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-161, with the arguments of `densenet121`."""
    return _build("densenet161", weights, progress, kwargs)


def densenet169(*, weights: Pretrained = None, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-169, with the arguments of `densenet121`."""
    return _build("densenet169", weights, progress, kwargs)


def densenet201(*, weights: Pretrained = None, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-201, with the arguments of `densenet121`."""
    return _build("densenet201", weights, progress, kwargs)


def densenet264(*, weights: Pretrained = None, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-264, with the arguments of `densenet121`. torchvision has no weights for it."""
    return _build("densenet264", weights, progress, kwargs)


def _build(name: str, weights: Pretrained, progress: bool, kwargs: dict[str, Any]) -> DenseNet:
    # Its purpose is met already, so False, which callers pass by default, is no reason to be slow.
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
    """Draw what torchvision draws, in its order, so that one seed gives both the same weights."""
    convs = [module for name, module in model.named_modules() if re.search(r"\.conv\d?$", name)]
    for module in (*convs, model.classifier):
        if isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)):
            module.reset_parameters()
    for conv in convs:
        nn.init.kaiming_normal_(conv.get_parameter("weight"))
    if isinstance(model.classifier, nn.Linear):
        nn.init.zeros_(model.classifier.bias)
