"""Checks that a module has no hooks or patched code, so that a kernel can replace its call."""

import types
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import nn

from .. import _torch
from .._setting import Setting
from ..kernels.activations import KINDS

CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# The libraries whose modules are known, and the methods that calling such a module runs.
# `conversion/library.py` adds to both.
LIBRARIES = ["torch.nn.", "densenet_efficient.", "peft.tuners.lora.layer"]
METHODS = ["forward", "__call__", "_check_size", *_torch.MODULE_METHODS]

_verdicts: dict[type, tuple[list[object], bool]] = {}
_unpatched: Setting[set[type]] = Setting()


def qualified_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def home_of(function: object) -> str:
    """The name of the Python module that defines `function`. `functools.wraps` cannot change it."""
    return getattr(function, "__globals__", {}).get("__name__", "")


@_torch.constant_when_compiled
def is_patched(kind: type) -> bool:
    """Whether a method of this class, or of a base class, has been replaced.

    In an unknown class only a closure counts as a patch, because its state cannot be restored.
    """
    for owner in kind.__mro__:
        for name in vars(owner).keys() & METHODS:
            method = vars(owner)[name]
            assigned = getattr(method, "__qualname__", "") != f"{owner.__qualname__}.{name}"
            if not owner.__module__.startswith(tuple(LIBRARIES)):
                closure = set(getattr(getattr(method, "__code__", None), "co_freevars", ()))
                if assigned and closure - {"__class__"}:
                    return True
            elif home_of(method) != owner.__module__ or (assigned and owner is not nn.Module):
                return True
    return False


def runs_a_patch(kind: type[nn.Module]) -> bool:
    """A cached `is_patched`, which is recomputed only when one of the `METHODS` has changed."""
    if torch.compiler.is_compiling():
        return not home_of(kind.forward) or is_patched(kind)  # reading `forward` adds a guard
    owners = map(vars, kind.__mro__[:-1])  # super() can call a method of any base class
    methods = [own[name] for own in owners for name in METHODS if name in own]
    known = _verdicts.get(kind)
    if known is None or known[0] != methods:
        if not kind.__module__.startswith(tuple(LIBRARIES)) or "parametrize" in kind.__module__:
            return is_patched(kind)  # such classes may be temporary, so they are not cached
        known = _verdicts[kind] = methods, is_patched(kind)
    return known[1]


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` has a hook, or a method has been replaced on it or on its class."""
    return _torch.has_own_hooks(module) or has_replaced_code(module)


def checking_each_class_once() -> AbstractContextManager[None]:
    """Check each class for patches only once in this context. No user code may run in it."""
    return nullcontext() if torch.compiler.is_compiling() else _unpatched.set(set())


def has_replaced_code(module: nn.Module) -> bool:
    own, kind = module.__dict__, type(module)
    if torch.compiler.is_compiling():
        return runs_a_patch(kind) or any(name in own for name in METHODS)
    unpatched = _unpatched.value
    if unpatched is None or kind not in unpatched:
        if runs_a_patch(kind):
            return True
        if unpatched is not None:
            unpatched.add(kind)
    return not own.keys().isdisjoint(METHODS)


def has_hooks_within(roots: Iterable[nn.Module]) -> bool:
    return _torch.has_global_hooks() or any(has_hooks(m) for r in roots for m in r.modules())


def is_stock(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    """Whether the type of `module` is exactly one of `kinds`, with no patch or hook of its own."""
    return type(module) in kinds and not has_hooks(module)


def runs_only_known_code(roots: Iterable[nn.Module]) -> bool:
    """Whether every `forward` is torch.nn's or ours, which keep no inputs and no hidden state."""
    homes = (home_of(type(module).forward) for root in roots for module in root.modules())
    return all(home.startswith(("torch.nn.", "densenet_efficient.")) for home in homes)


def _for_1d_to_3d(*stems: str) -> list[str]:
    return [f"{stem}{axes}d" for stem in stems for axes in (1, 2, 3)]


# The functions that the fused route replaces. `_OTHERS` has the rest of torch.nn.functional, which
# a module that runs again in backward might call.
_FUSED = [
    *((F, name) for name in (*KINDS, "batch_norm", "dropout")),
    *((F, name) for name in _for_1d_to_3d("conv", "dropout", "avg_pool", "max_pool")),
    *((torch, name) for name in ("cat", "relu", "relu_", "batch_norm", *_for_1d_to_3d("max_pool"))),
]
_FUSED += [
    (_torch.functional_kernels, name)
    for name in (kind + suffix for kind in KINDS for suffix in ("", "_"))
    if hasattr(_torch.functional_kernels, name)
]
_OTHERS = [
    (F, name)
    for name, value in vars(F).items()
    if isinstance(value, (types.FunctionType, types.BuiltinFunctionType))
    and not name.startswith("_")
    and (F, name) not in _FUSED
]


def _is_torchs_own(owner: types.ModuleType, name: str) -> bool:
    function = getattr(owner, name, None)
    if (owner, name) in _FUSED and getattr(function, "__name__", "") != name:
        return False
    return isinstance(function, types.BuiltinFunctionType) or home_of(function).startswith("torch.")


_FUNCTIONS = [
    (owner, name, getattr(owner, name) if _is_torchs_own(owner, name) else None)
    for owner, name in _FUSED + _OTHERS
]


def patched_function(roots: Sequence[nn.Module]) -> str | None:
    """The name of a torch function that is patched and that `roots` might call, or None."""
    compiling = torch.compiler.is_compiling()
    for owner, name, original in _FUNCTIONS[: len(_FUSED)] if compiling else _FUNCTIONS:
        if getattr(owner, name, None) is original:
            continue
        patched = original is not None or not _is_torchs_own(owner, name)
        # A patch outside F always counts: F may call that function without a module naming it.
        if compiling or (patched and (owner is not F or name in _names_used(roots))):
            return f"{owner.__name__}.{name}"
    return None


def _names_used(roots: Sequence[nn.Module]) -> set[str]:
    kinds = {kind for root in roots for module in root.modules() for kind in type(module).__mro__}
    methods = (method for kind in kinds for method in vars(kind).values())
    codes = (method.__code__ for method in methods if isinstance(method, types.FunctionType))
    return {name for code in codes for name in code.co_names}
