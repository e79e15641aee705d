"""The ImageNet DenseNets, built as torchvision's functions of the same names build them."""

import os
import re
import warnings
from enum import Enum
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from torch import nn

from ..errors import InputError
from ..models.densenet import DenseNet
from ..models.presets import IMAGENET
from .weights import load_adapted

Pretrained = Enum | str | os.PathLike[str] | bool | None


def densenet121(*, weights: Pretrained = None, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-121.

    Args:
        weights: torchvision's enum member or its name, such as "DEFAULT", to download and cache;
            or the path of anything that `load_weights` reads. The stem is adapted to
            `in_channels`, and 2D filters to `spatial_dims=3`. The classifier is the file's unless
            `num_classes` differs from it. With None the model starts as torchvision's does.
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
        file = _file(name, weights, progress)
        _, notes = load_adapted(model, file, resize_head="num_classes" not in kwargs)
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


def _file(name: str, weights: Pretrained, progress: bool) -> Path:
    if isinstance(weights, os.PathLike):
        return Path(weights)
    from torchvision import models  # slow to import, and needed only here

    enum = getattr(models, f"DenseNet{name.removeprefix('densenet')}_Weights", None)
    try:
        url = enum.verify(weights).url if enum else None
    except (KeyError, TypeError):
        url = None
    if url:
        return _download(url, progress)
    if isinstance(weights, str) and os.path.exists(os.path.expanduser(weights)):
        return Path(weights)
    if enum is None:
        raise InputError(f"torchvision has no weights for {name}, and there is no file {weights!r}")
    raise InputError(
        f"weights for {name} must be one of {', '.join(enum.__members__)} or a path that exists, "
        f"not {weights!r}"
    )


def _download(url: str, progress: bool) -> Path:
    """Download into torchvision's cache. Its own function would go on to call torch.load."""
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        digest = torch.hub.HASH_REGEX.search(path.name)
        torch.hub.download_url_to_file(url, str(path), digest[1] if digest else None, progress)
    return path
