"""Which backend runs a call."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch

from .._setting import Setting
from ..errors import InputError
from .interface import Backend, LayerKernels
from .native.backend import NativeBackend, announced_missing
from .torch_backend import TorchBackend
from .triton.backend import TritonBackend

VARIABLE = "DENSENET_EFFICIENT_BACKEND"
BACKENDS: dict[str, type[Backend]] = {
    "native": NativeBackend,
    "torch": TorchBackend,
    "triton": TritonBackend,  # never chosen unless forced: it has not yet run on a GPU
}

forced_backend: Setting[str] = Setting()


def use_backend(name: str) -> AbstractContextManager[None]:
    """Force the backend of the fused forward passes that this thread runs inside the context.

    Backward, and a checkpoint's second forward, use the first forward's backend. This
    overrides the environment variable DENSENET_EFFICIENT_BACKEND. A backend that is not installed
    is an error.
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
    """The backend's name, and why it was chosen. `layers` asks for `densenet_efficient.nn`."""
    name, source = forced_backend.value, "use_backend"
    if name is None:
        name, source = os.environ.get(VARIABLE), VARIABLE
    if name:
        _require(name, source)
        if layers and BACKENDS[name].layers is None:
            return "torch", f"{name} has no kernels for these layers"
        if reason := _refusal(BACKENDS[name], device, dtype, activations):
            raise RuntimeError(f"{source} forces the {name} backend, but {reason}")
        return name, f"{source} forces {name}"
    if reason := _refusal(NativeBackend, device, dtype, activations) or announced_missing():
        return "torch", f"not native: {reason}"
    return "native", "native is the fastest backend here"


def _refusal(
    backend: type[Backend], device: torch.device, dtype: torch.dtype, activations: Iterable[str]
) -> str | None:
    unknown = [kind for kind in activations if kind not in backend.activations]
    return f"it has no kernel for {unknown[0]}" if unknown else backend.refuses(device, dtype)


def layer_backend(x: torch.Tensor) -> str:
    return choose_backend(x.device, x.dtype, layers=True)[0]


def layer_kernels(backend: str) -> LayerKernels:
    kernels = BACKENDS[backend].layers
    assert kernels is not None
    return kernels
