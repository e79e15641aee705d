"""Refuses bad arguments to `concat_bn_relu` before anything has been written."""

import math
import numbers
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .storage import SharedStorage


def check_arguments(
    inputs: Iterable[Tensor],
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    storage: SharedStorage | None,
    consumer: nn.Module | None,
) -> list[Tensor]:
    """Raise if an argument is wrong. Returns the inputs as a list."""
    if isinstance(inputs, Tensor):
        raise TypeError("inputs must be a sequence of tensors; write [x] for a single one")
    inputs = list(inputs)
    if not inputs:
        raise ValueError("inputs must hold at least one tensor")
    if storage is not None and not isinstance(storage, SharedStorage):
        raise TypeError(f"storage must be a SharedStorage, not {type(storage).__name__}")
    if consumer is not None and not isinstance(consumer, nn.Module):
        raise TypeError(f"consumer must be an nn.Module, not {type(consumer).__name__}")
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var must both be tensors or both be None")
    if running_mean is None and not training:
        raise ValueError("running_mean and running_var are needed unless training=True")
    if not isinstance(momentum, (int, float, numbers.Real)):
        raise TypeError(f"momentum must be a number, not {momentum!r}")
    if eps < 0 or (eps == 0 and training):
        raise ValueError(f"eps must be positive, not {eps}")
    # Under tracing there are no sizes to compare.
    if not torch.jit.is_tracing() and not any(isinstance(x, torch.fx.Proxy) for x in inputs):
        _check_inputs(inputs, training)
        vectors = {"running_mean": running_mean, "running_var": running_var}
        _check_vectors(inputs, {**vectors, "weight": weight, "bias": bias})
    return inputs


def _check_inputs(inputs: list[Tensor], training: bool) -> None:
    first = inputs[0]
    for index, x in enumerate(inputs):
        if not isinstance(x, Tensor):
            raise TypeError(f"inputs[{index}] must be a tensor, not {type(x).__name__}")
        if not x.is_floating_point():
            raise TypeError(f"inputs[{index}] must be floating point, not {x.dtype}")
        if not 2 <= x.dim() <= 5:
            raise ValueError(f"inputs[{index}] must have 2 to 5 dimensions, not {x.dim()}")
        if x.shape[0] != first.shape[0] or x.shape[2:] != first.shape[2:]:
            raise ValueError(
                f"inputs may differ only in channels, but inputs[0] is {tuple(first.shape)} "
                f"and inputs[{index}] is {tuple(x.shape)}"
            )
        if x.device != first.device:
            raise ValueError(f"inputs[0] is on {first.device} but inputs[{index}] on {x.device}")
    if training and first.shape[0] * math.prod(first.shape[2:]) == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got size {tuple(first.shape)}"
        )


def _check_vectors(inputs: list[Tensor], vectors: dict[str, Tensor | None]) -> None:
    channels, device = sum(x.shape[1] for x in inputs), inputs[0].device
    for name, vector in vectors.items():
        if vector is None:
            continue
        if vector.shape != (channels,):
            raise ValueError(
                f"{name} has size {tuple(vector.shape)}, but the inputs have {channels} channels"
            )
        if vector.device != device:
            raise ValueError(f"{name} is on {vector.device} but the inputs are on {device}")
        if name.startswith("running") and vector.requires_grad:
            raise ValueError(f"{name} must not require a gradient")
