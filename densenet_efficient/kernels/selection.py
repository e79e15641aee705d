"""Chooses the backend for a call."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from .._setting import Setting
from ..errors import InputError
from . import accelerator
from .interface import LayerKernels
from .native import abi
from .native.backend import NativeBackend
from .torch_backend import TorchBackend
from .triton import default as triton_default
from .triton.backend import TritonBackend

VARIABLE = "DENSENET_EFFICIENT_BACKEND"
BACKENDS: dict[str, type[TorchBackend]] = {
    "native": NativeBackend,
    "torch": TorchBackend,
    "triton": TritonBackend,
}

forced_backend: Setting[str] = Setting()


def use_backend(name: str) -> AbstractContextManager[None]:
    """Choose the backend of the fused forward passes that this thread runs in a `with` block.

    This overrides the environment variable DENSENET_EFFICIENT_BACKEND. Backward, and the
    recomputation of an activation checkpoint, use the backend that the original forward pass used.

    Args:
        name: "native" for the C++ kernels on a CPU, "triton" for the Triton kernels on an NVIDIA
            GPU, or "torch" for torch's own operators on any device.

    Returns:
        A context manager.

    Raises:
        ValueError: if the name is unknown.
        RuntimeError: if the backend is not installed.

    Example:
        >>> import torch
        >>> from densenet_efficient import DenseNet, use_backend
        >>> model = DenseNet(block_config=(2, 2))
        >>> with use_backend("torch"):
        ...     logits = model(torch.randn(2, 3, 32, 32))
        >>> logits.shape
        torch.Size([2, 10])
    """
    _require(name, "use_backend")
    return forced_backend.set(name)


def _require(name: str, source: str) -> None:
    if name not in BACKENDS:
        raise InputError(f"{source}: unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    if reason := BACKENDS[name].missing():
        raise RuntimeError(f"{source}: the {name} backend is missing: {reason}")


def choose_backend(
    device: torch.device, dtype: torch.dtype, activations: Iterable[str] = (), layers: bool = False
) -> tuple[str, str]:
    """Return the backend's name and the reason. `layers` is set for `densenet_efficient.nn`."""
    name, source = _forced()
    if name:
        _require(name, source)
        if layers and BACKENDS[name].layers is None:
            return "torch", f"{name} has no kernels for these layers"
        if reason := _refusal(BACKENDS[name], device, dtype, activations):
            raise RuntimeError(f"{source} forces the {name} backend, but {reason}")
        return name, f"{source} forces {name}"
    if not layers:
        reason = _why_not_triton(device, dtype, activations)
        if reason is None and triton_default.failure() is None:
            return "triton", f"{triton_default.COMMAND} found triton exact and faster here"
        if reason is None or device.type != "cpu":
            return "torch", f"not triton: {reason or triton_default.failure()}"
    if reason := _refusal(NativeBackend, device, dtype, activations) or abi.missing(announce=True):
        return "torch", f"not native: {reason}"
    return "native", "native is the fastest backend here"


def _forced() -> tuple[str | None, str]:
    """Return the forced backend, if any, and the name of the setting that forces it."""
    if forced_backend.value is not None:
        return forced_backend.value, "use_backend"
    return os.environ.get(VARIABLE), VARIABLE


class BlockKernels(NamedTuple):
    """The kernels chosen for a fused block. The first three fields are those of `BlockSpec`."""

    backend: str
    accelerator: bool
    falls_back: bool
    reason: str


def choose_kernels(x: torch.Tensor, activations: set[str], synchronised: bool) -> BlockKernels:
    """Choose a fused block's kernels, once per call. `synchronised` is set for SyncBatchNorm."""
    backend, why = choose_backend(x.device, x.dtype, activations)
    # This stays true after Triton has failed, so that a repeated forward saves the same tensors.
    triton_is_default = not _forced()[0] and not _why_not_triton(x.device, x.dtype, activations)
    falls_back = triton_is_default and not synchronised
    if triton_is_default and synchronised:
        # If Triton failed after processes had exchanged statistics, the pass could not be
        # restarted.
        backend, why = "torch", "not triton unless forced"
    whole_batch = backend == "torch" and (falls_back or accelerator.runs_on(x))
    return BlockKernels(backend, whole_batch, falls_back, why)


def _why_not_triton(
    device: torch.device, dtype: torch.dtype, activations: Iterable[str]
) -> str | None:
    refusal = _refusal(TritonBackend, device, dtype, activations) or TritonBackend.missing()
    return refusal or triton_default.why_not_recorded(device, dtype)


def _refusal(
    backend: type[TorchBackend],
    device: torch.device,
    dtype: torch.dtype,
    activations: Iterable[str],
) -> str | None:
    unknown = [kind for kind in activations if kind not in backend.activations]
    return f"it has no kernel for {unknown[0]}" if unknown else backend.refuses(device, dtype)


def layer_backend(x: torch.Tensor) -> str:
    return choose_backend(x.device, x.dtype, layers=True)[0]


def layer_kernels(backend: str) -> LayerKernels:
    kernels = BACKENDS[backend].layers
    assert kernels is not None
    return kernels
