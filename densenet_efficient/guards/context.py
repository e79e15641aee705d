"""Detects the modes and transforms that are active, and whether a fast path is exact under them."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from .. import _torch
from .._trees import tensors_in

ORDINARY_TENSORS = (Tensor, nn.Parameter)
# An autograd Function's `ctx`, on which any attribute can be set.
FunctionContext: TypeAlias = Any
# The arguments of an operator that is known only at run time.
Args = Sequence[Any]
Kwargs = dict[str, Any]
Output = Tensor | tuple[Tensor, ...] | list[Tensor]  # of an operator that computes tensors


class Fallback(NamedTuple):
    """Why the plain network must run.

    `cure` is the advice shown in the warning. None means that the fallback is expected, so there
    is no warning.
    """

    reason: str
    cure: str | None = None


class OwnMode(_torch.TorchDispatchMode):
    """The base class of this package's dispatch modes, which tells them apart from the user's."""

    def __torch_dispatch__(
        self, func: _torch.Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self.run(func, args, kwargs or {})

    def run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> object:
        raise NotImplementedError


def written_by(func: _torch.Operator, args: Args, kwargs: Kwargs) -> list[Tensor]:
    values = (
        args[place] if place < len(args) else kwargs.get(name) for place, name in writes(func)
    )
    return list(tensors_in(list(values)))


@functools.cache
def writes(func: _torch.Operator) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that `func` writes to.

    Batch norm's schema does not declare that it writes the running statistics, so names are used.
    """
    return tuple(
        (place, argument.name)
        for place, argument in enumerate(_torch.schema(func).arguments)
        if (argument.alias_info and argument.alias_info.is_write) or "running_" in argument.name
    )


def needs_plain(x: object) -> Fallback | None:
    """Return the reason why `x` must take the plain route, or None if a fast path can run."""
    if not isinstance(x, Tensor):
        return Fallback("the input is not a tensor, as under symbolic tracing")
    if plain := transformed():
        return plain
    if x.is_meta or (x.layout == torch.strided and not x.is_nested and x.numel() == 0):
        return Fallback("the input holds no data")
    if type(x) not in ORDINARY_TENSORS or x.layout != torch.strided or x.is_nested:
        return Fallback("the input is not an ordinary dense tensor", "Pass a dense torch.Tensor")
    if not x.is_floating_point():
        return Fallback(f"the input is {x.dtype}", "Pass a real floating-point tensor")
    return None


def transformed() -> Fallback | None:
    """Return a reason to take the plain route if torch is tracing or transforming this code."""
    if _torch.is_exporting() or torch.jit.is_tracing():
        return Fallback("the model is being exported or traced")
    if name := _torch.missing_name():
        return Fallback(f"this torch has no {name}", "Upgrade densenet_efficient")
    eager = not torch.compiler.is_compiling()
    if eager and any(mode.is_infra_mode() for mode in _torch.dispatch_modes()):
        return Fallback("the model is being traced")
    if _torch.transforms_active():
        return Fallback("a torch.func transform is active", "Use torch.autograd.grad instead")
    if _torch.forward_ad_active():
        cure = "Run it under torch.no_grad(), which forward mode does not need"
        return Fallback("forward-mode differentiation is active", cure)
    if eager and _torch.function_mode_active():
        return Fallback("a torch function mode is active", "Call the model outside that mode")
    return None


def operators_observed() -> bool:
    """Whether a user's dispatch mode is active. Such a mode cannot see inside our kernels."""
    if torch.compiler.is_compiling():
        return False
    return any(not isinstance(mode, OwnMode) for mode in _torch.dispatch_modes())


def needs_plain_backward(grad: Tensor) -> bool:
    """Whether this backward pass is itself differentiated, batched or otherwise transformed."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or not _torch.has_storage(grad) or bool(needs_plain(grad))


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype in which autocast runs a convolution of `x`, or None if it does not cast `x`."""
    if x.dtype != torch.float64 and _autocasts(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return None


def no_autocast(where: Tensor | torch.device) -> AbstractContextManager[object]:
    kind = (where.device if isinstance(where, Tensor) else where).type
    return torch.autocast(kind, enabled=False) if _autocasts(kind) else nullcontext()


def _autocasts(kind: str) -> bool:
    has_autocast = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return has_autocast and torch.is_autocast_enabled(kind)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, so that the host cannot read the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def may_use_tf32(device: torch.device) -> bool:
    """Whether float32 matmuls and convolutions on `device` may use reduced precision."""
    if device.type != "cuda":
        return device.type != "cpu"
    settings = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return any(setting.fp32_precision == "tf32" for setting in settings)
