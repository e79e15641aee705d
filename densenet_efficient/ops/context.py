"""What torch is doing around a call, and whether a fast path is exact under it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .. import _torch

ORDINARY_TENSORS = (Tensor, nn.Parameter)
# An autograd Function's `ctx`, which takes any attribute.
FunctionContext: TypeAlias = Any


def needs_plain(x: object) -> str | None:
    """Why only ordinary torch operations will do for this input, if that is so."""
    if not isinstance(x, Tensor):
        return "the input is not a tensor, as under symbolic tracing"
    if _torch.is_exporting() or torch.jit.is_tracing():
        return "the model is being exported or traced"
    if _torch.transforms_active():
        return "a torch.func transform is active"
    if _torch.forward_ad_active():
        return "forward-mode differentiation is active"
    if not torch.compiler.is_compiling():
        if any(mode.is_infra_mode() for mode in _torch.dispatch_modes()):
            return "the model is being traced"
        if _torch.function_mode_active():
            return "a torch function mode is active"
    if type(x) not in ORDINARY_TENSORS or x.layout != torch.strided or x.is_nested:
        return "the input is not an ordinary dense tensor"
    if x.is_meta or x.numel() == 0:
        return "the input holds no data"
    if not x.is_floating_point():
        return f"the input is {x.dtype}"
    return None


def needs_plain_backward(grad: Tensor) -> bool:
    """Whether this backward pass is itself differentiated, batched or otherwise transformed."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or not _torch.has_storage(grad) or bool(needs_plain(grad))


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The type that autocast gives a convolution of `x`, or None where it leaves it alone."""
    kind = x.device.type
    has_autocast = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    if x.dtype != torch.float64 and has_autocast and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    if autocast_dtype(x) is None:
        return nullcontext()
    return torch.autocast(x.device.type, enabled=False)
