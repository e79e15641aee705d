"""What torch is doing around a call, and which modules are exactly what they seem.

The package's questions to torch's private API are gathered here.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.nn.utils import parametrize
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from .. import _torch

ORDINARY_TENSORS = (Tensor, nn.Parameter)
CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def needs_plain(x: Any) -> str | None:
    """Why only ordinary torch operations will do for this input, if that is so."""
    if not isinstance(x, Tensor):
        return "the input is not a tensor, as under symbolic tracing"
    if _torch.is_exporting() or torch.jit.is_tracing():
        return "the model is being exported or traced"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if not torch.compiler.is_compiling():
        if _making_a_graph():
            return "the model is being traced"
        # `with torch.device(...)` is such a mode too, but it changes no result.
        if any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()):
            return "a torch function mode is active"
    if type(x) not in ORDINARY_TENSORS or x.layout != torch.strided or x.is_nested:
        return "the input is not an ordinary dense tensor"
    if x.is_meta or x.numel() == 0:
        return "the input holds no data"
    if not x.is_floating_point():
        return f"the input is {x.dtype}"
    return None


def _making_a_graph() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


def needs_plain_backward(grad: Tensor) -> bool:
    """Whether this backward pass is itself differentiated, batched or otherwise transformed."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or not torch._C._has_storage(grad) or bool(needs_plain(grad))


def conv_dtype(x: Tensor) -> torch.dtype | None:
    """The type that autocast gives a convolution of `x`, or None where it leaves it alone."""
    kind = x.device.type
    if x.dtype != torch.float64 and _has_autocast(kind) and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if conv_dtype(x) is None else torch.autocast(x.device.type, enabled=False)


def _has_autocast(kind: str) -> bool:
    return kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)


def globally_watched() -> bool:
    """Whether something outside the modules depends on each being called once, as itself."""
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or parametrize._cache_enabled
    )


def watched(module: nn.Module) -> bool:
    """Whether this module has a hook, or a `forward` or `_conv_forward` set on the instance."""
    own = module.__dict__
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or "_conv_forward" in own
    )


def watched_within(modules: Iterable[nn.Module]) -> bool:
    return globally_watched() or any(watched(m) for root in modules for m in root.modules())


def runs_code_of(module: nn.Module, home: str) -> bool:
    """Whether the class's `forward` is still one written in the Python module `home`."""
    return _home_of(type(module).forward) == home


def _home_of(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "")


def all_familiar(roots: Iterable[nn.Module]) -> bool:
    """Whether these run only torch.nn's code and ours, which keeps no input and hides no state."""
    homes = (_home_of(type(module).forward) for root in roots for module in root.modules())
    return all(home.startswith(("torch.nn.", "densenet_efficient.")) for home in homes)


def is_stock(module: nn.Module, types: tuple[type, ...]) -> bool:
    """Whether it is exactly one of these torch classes, unpatched and with no hook of its own."""
    kind: Any = type(module)
    if kind not in types or watched(module) or _home_of(kind.forward) != kind.__module__:
        return False
    return kind not in CONVS or _home_of(kind._conv_forward) == kind.__module__
