"""The ImageNet DenseNets, built as torchvision's functions of the same names build them."""

import math
from typing import Any

from torch import Tensor

from ..models.densenet import DenseNet
from ..models.presets import IMAGENET
from .weights import load_weights


def densenet121(*, weights: Any = None, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-121.

    Args:
        weights: torchvision's enum member or its name, such as "DEFAULT". torchvision downloads
            and caches the file. With another `num_classes` the classifier is new, and with other
            `in_channels` the stem is adapted.
        progress: show the download's progress.
        kwargs: `DenseNet`'s arguments. torchvision's `memory_efficient` and `pretrained` are
            accepted too; the model is efficient either way unless `efficient=False`.
    """
    return _build("densenet121", weights, progress, kwargs)


def densenet161(*, weights: Any = None, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-161, with the arguments of `densenet121`."""
    return _build("densenet161", weights, progress, kwargs)


def densenet169(*, weights: Any = None, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-169, with the arguments of `densenet121`."""
    return _build("densenet169", weights, progress, kwargs)


def densenet201(*, weights: Any = None, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-201, with the arguments of `densenet121`."""
    return _build("densenet201", weights, progress, kwargs)


def densenet264(*, weights: Any = None, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-264, with the arguments of `densenet121`. torchvision has no weights for it."""
    return _build("densenet264", weights, progress, kwargs)


def _build(name: str, weights: Any, progress: bool, kwargs: dict[str, Any]) -> DenseNet:
    # Its purpose is met already, so False, which callers pass by default, is no reason to be slow.
    if kwargs.pop("memory_efficient", False) and not kwargs.get("efficient", True):
        raise ValueError("memory_efficient=True contradicts efficient=False")
    pretrained = kwargs.pop("pretrained", False)
    if weights is None or isinstance(weights, bool):
        weights = "IMAGENET1K_V1" if weights or pretrained else None
    model = DenseNet(**{**IMAGENET[name], **kwargs})
    if weights is None:
        return model
    state = dict(_weights_entry(name, weights).get_state_dict(progress=progress, check_hash=True))
    stem = "features.conv0.weight"
    state[stem] = _adapt_stem(state[stem], kwargs.get("in_channels", 3))
    return load_weights(model, state, head=model.num_classes == len(state["classifier.bias"]))


def _weights_entry(name: str, weights: Any) -> Any:
    from torchvision import models  # slow to import, and needed only here

    enum = getattr(models, f"DenseNet{name.removeprefix('densenet')}_Weights", None)
    if enum is None:
        raise ValueError(f"torchvision has no weights for {name}; load your own with load_weights")
    try:
        return enum.verify(weights)
    except (KeyError, TypeError):
        names = ", ".join(enum.__members__)
        raise ValueError(f"weights for {name} must be one of {names}, not {weights!r}") from None


def _adapt_stem(weight: Tensor, channels: int) -> Tensor:
    """Filters for another number of input channels that answer a grey image as the RGB ones did."""
    if channels == 3:
        return weight
    tiled = weight.repeat(1, math.ceil(channels / 3), 1, 1)[:, :channels]
    return tiled + (weight.sum(1, keepdim=True) - tiled.sum(1, keepdim=True)) / channels
