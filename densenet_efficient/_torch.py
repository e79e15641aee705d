"""Access to torch's private names, any of which a release of torch may remove.

The names in `PROBED` are looked up on import. If an essential one is missing, `missing_name()`
returns it. Blocks then take the plain route, which gives the same results but needs memory
quadratic in depth, `freeze` packs nothing, and `convert` refuses `example_inputs`.

Not every private name is probed. Those of the compiler and the profiler's event tree, and a few
attributes such as `_raw_saved_*` and `_post_accumulate_grad_hooks`, are read where they are needed,
and most would go missing without a warning. Other modules also match private names as strings,
such as ATen operators in `recompute/` and the functions that checkpoint files name in `weights/`.
"""

import functools
import importlib
import inspect
import operator
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.nn.utils import parametrize
from torch.utils.checkpoint import CheckpointFunction

if TYPE_CHECKING:
    from torch._ops import OpOverload as Operator
else:
    Operator = object

Hooks = tuple[Callable[[Tensor], object], Callable[..., Tensor]]  # pack and unpack
F = TypeVar("F", bound=Callable[..., object])

PROBED: dict[str, bool] = {}  # each name, and whether this torch has it
_MISSING: list[str] = []  # the essential names that this torch lacks


def _probe(home: str, path: str, essential: bool = True) -> Any:
    """Return the attribute `path` of the Python module `home`, or None if it is missing."""
    name = f"{home}:{path}"
    try:
        found = functools.reduce(getattr, path.split("."), importlib.import_module(home))
    except (ImportError, AttributeError):
        found = None
    PROBED[name] = found is not None
    if essential and found is None:
        _MISSING.append(name.replace(":", "."))
    return found


def constant_when_compiled(function: F) -> F:
    """Like `torch.compiler.assume_constant_result`, but does not import the compiler.

    A compiler that ignored the mark would trace the function or break the graph. The results
    would be the same.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@functools.cache
def _warn_once(name: str) -> None:
    warnings.warn(
        f"torch {torch.__version__} has no {name}, so densenet_efficient takes a slower route "
        "that gives the same results but may need much more memory. Upgrade densenet_efficient, "
        "or install an earlier torch",
        RuntimeWarning,
        stacklevel=2,
    )


@constant_when_compiled
def missing_name() -> str | None:
    """Return an essential name that this torch lacks, or None. Warns once about that name."""
    if not _MISSING:
        return None
    _warn_once(_MISSING[0])
    return _MISSING[0]


# The modes, transforms and hooks that are active during a call.

transforms_active = _probe("torch._C", "_are_functorch_transforms_active")
has_storage = _probe("torch._C", "_has_storage")
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = _probe("torch.utils._python_dispatch", "TorchDispatchMode") or object
dispatch_modes = _probe("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack")
_pop_dispatch_mode = _probe("torch.utils._python_dispatch", "_pop_mode")
without_subclasses = _probe("torch._C", "DisableTorchFunctionSubclass")
without_dispatch_modes = _probe("torch._C", "_DisableTorchDispatch")
_function_modes = _probe("torch.overrides", "_get_current_function_mode_stack")
_DeviceContext = _probe("torch.utils._device", "DeviceContext")
_top_hooks = _probe("torch._C._autograd", "_top_saved_tensors_default_hooks")
_probe("torch.autograd.forward_ad", "_current_level")

# The compiler of torch 2.11 treats is_exporting() as always true, but reads this flag correctly.
_OLD_COMPILER = torch.__version__ < "2.14"
if _OLD_COMPILER:
    _probe("torch.compiler", "_is_exporting_flag")


def is_exporting() -> bool:
    if _OLD_COMPILER:
        return getattr(torch.compiler, "_is_exporting_flag", False)
    return torch.compiler.is_exporting()


def forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def context_restorer() -> Callable[[], None]:
    """Return a function that exits the modes and hooks that this thread enters from now on.

    A KeyboardInterrupt inside a context's `__enter__` or `__exit__` would otherwise leave it open.
    """
    modes, depth, hooks = dispatch_modes(), len(_function_modes()), saved_tensor_hooks()
    grad_enabled, home = torch.is_grad_enabled(), vars(sys.modules[TorchDispatchMode.__module__])
    flags = {name: value for name, value in home.items() if name.startswith("_is_in_")}

    def restore() -> None:
        while len(dispatch_modes()) > len(modes):
            _pop_dispatch_mode()
        home.update(flags)
        with TorchDispatchMode():  # leaving a mode copies those flags to C++
            pass
        for mode in reversed(_function_modes()[depth:]):
            mode.__exit__(None, None, None)
        while (top := saved_tensor_hooks()) is not None and top != hooks:
            torch.autograd.graph.saved_tensors_hooks(*top).__exit__()
        torch.set_grad_enabled(grad_enabled)

    return restore


def outside_inference_mode() -> AbstractContextManager[object]:
    """Turn inference mode off, entering torch's context only if the mode is on.

    If an interrupt left that context open, it would restore stale state when it is freed.
    """
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def default_device() -> torch.device | None:
    """The device of the innermost `with torch.device(...)`."""
    return next((m.device for m in _function_modes()[::-1] if type(m) is _DeviceContext), None)


def function_mode_active() -> bool:
    # `with torch.device(...)` is a function mode too, but it does not change any result.
    return any(type(mode) is not _DeviceContext for mode in _function_modes())


def saved_tensor_hooks() -> Hooks | None:
    """The pack and unpack hooks that a tensor saved now would go through."""
    return _top_hooks(False)


# Like `torch.compiler.disable`, but it imports the compiler only when the function is called.
never_compiled = getattr(torch, "_disable_dynamo", torch.compiler.disable)


@constant_when_compiled
def needs_one_graph() -> bool:
    """Whether a graph break is an error in the current compilation, as with `fullgraph=True`."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        tracer = InstructionTranslator.current_tx()
        return tracer.one_graph or tracer.error_on_graph_break
    except (ImportError, AttributeError):
        return True


functional_kernels = _probe("torch._C", "_nn")  # the C++ functions behind torch.nn.functional


# The current backward pass.

graph_task = _probe("torch._C", "_current_graph_task_id")  # -1 outside backward
_current_node = _probe("torch._C", "_current_autograd_node")
_probe("torch._C._autograd", "SavedTensor.unpack_hook")


def unpack_hooks_of_current_node() -> list[object]:
    """The unpack hooks of the tensors saved by the node that backward is running."""
    node = _current_node()
    found = (getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_"))
    saved = (one for item in found for one in (item if isinstance(item, tuple) else [item]))
    return [one.unpack_hook for one in saved if one is not None]


# Tensors and operators.

is_symbolic_zero = _probe("torch", "Tensor._is_zerotensor")
_probe("torch", "Tensor._version")
_probe("torch", "Tensor._base")
_probe("torch", "Tensor._backward_hooks")
_probe("torch", "ops.aten.add.Tensor._schema")
_probe("torch", "UntypedStorage._cdata")
_assert_async = _probe("torch", "_assert_async")
_use_count = _probe("torch._C", "_storage_Use_Count")
lazy_clone = _probe("torch", "_lazy_clone")
is_sealed = _probe("torch._C", "_is_cow_tensor")
lerp_all = _probe("torch", "_foreach_lerp_")
add_to_all = _probe("torch", "_foreach_add_")
_copy_all = _probe("torch", "_foreach_copy_")
_cudnn_reserve = _probe("torch._C", "_get_cudnn_batch_norm_reserve_space_size", essential=False)

# A C-level callable, because a frozen model maps it over hundreds of tensors on every call.
version: Callable[[Tensor], int] = operator.attrgetter("_version")


def base_of(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or `x`."""
    return x if x._base is None else x._base


def assert_on_device(condition: Tensor, message: str) -> None:
    """Assert without a host sync, if the device can. A failure makes a CUDA context unusable."""
    try:
        _assert_async(condition, message)
    except NotImplementedError:
        _assert_async(condition.cpu(), message)


def tensors_on(storage: torch.UntypedStorage) -> int:
    """The number of tensors that use `storage`, whether Python, autograd or NumPy holds them."""
    return _use_count(storage._cdata) - 1  # the Python object holds it too


def seal(x: Tensor) -> bool:
    """Mark `x` so that `is_sealed(x)` is True until some code asks for a writable pointer to it.

    This makes the storage copy-on-write. Nothing shares the storage, so a write removes the mark
    without copying or moving the data. Returns False if the allocator does not support the mark.
    """
    try:
        with without_dispatch_modes():
            lazy_clone(x)
    except RuntimeError:
        return False
    return is_sealed(x)


def has_gradient_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks)


def has_hooks_after_accumulation(x: Tensor) -> bool:
    return bool(getattr(x, "_post_accumulate_grad_hooks", None))


def schema(func: Operator) -> torch.FunctionSchema:
    return func._schema


def cudnn_needs_reserve(x: Tensor) -> bool:
    """Whether cuDNN's batch norm backward on `x` needs the reserve space from cuDNN's forward."""
    if x.is_cuda and _cudnn_reserve is None:
        _warn_once("torch._C._get_cudnn_batch_norm_reserve_space_size")
        return True
    return x.is_cuda and _cudnn_reserve(x, True) > 0


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        _copy_all(list(targets), list(sources))


# Modules. Their dictionaries are several times quicker to read than their attributes.

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_METHODS = ("_call_impl", "_conv_forward", "_check_input_dim")  # run by a module's call

for _name in HOOKS:
    _probe("torch.nn.modules.module", f"_global{_name}")
_probe("torch.nn.utils.parametrize", "_cache_enabled")
for _name in ("Conv2d._conv_forward", "BatchNorm2d._check_input_dim", "Module._call_impl"):
    _probe("torch.nn", _name)
_MISSING += [
    f"torch.nn.Module().{name}"
    for name in (*HOOKS, "_modules", "_parameters", "_buffers")
    if name not in vars(nn.Module())
]


def has_global_hooks() -> bool:
    """Whether a global hook or the parametrization cache needs each module to be called once."""
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or parametrize._cache_enabled
    )


def has_own_hooks(module: nn.Module) -> bool:
    own = module.__dict__
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
    )


def has_backward_hooks(module: nn.Module) -> bool:
    """Whether torch may wrap the module's output for a hook, which forbids in-place changes."""
    own = module._backward_hooks or module._backward_pre_hooks
    return bool(own or _module._global_backward_hooks or _module._global_backward_pre_hooks)


def running_module() -> nn.Module | None:
    """The innermost module that this thread is calling."""
    frame = inspect.currentframe()
    # Reading any other frame's locals would keep its tensors alive.
    while frame is not None and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("self")


set_grad_enabled = _probe("torch._C", "_set_grad_enabled")  # a function mode sees `no_grad` as this


def reentrant_checkpoint(directly: bool = False) -> FrameType | None:
    """Return the frame of the reentrant checkpoint's forward that this thread is in, or None.

    Args:
        directly: for use in a function mode. Return the frame only if the checkpoint itself made
            the `no_grad` call that the mode is handling.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not CheckpointFunction.forward.__code__:
        skips = not directly or frame.f_globals is vars(torch.autograd.grad_mode)
        frame = frame.f_back if skips else None
    return frame


def children(module: nn.Module) -> Mapping[str, nn.Module]:
    """The children by name. Unlike `named_children`, this keeps duplicates."""
    return module._modules  # type: ignore[return-value]


def tensor_attribute(module: nn.Module, name: str) -> Tensor | None:
    if name in module._parameters:
        return module._parameters[name]
    return module._buffers[name] if name in module._buffers else getattr(module, name)


def own_tensors(module: nn.Module, kind: Literal["parameters", "buffers"]) -> list[Tensor]:
    held = module._parameters if kind == "parameters" else module._buffers
    return [x for x in held.values() if x is not None]


def modules_within(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """The same modules as `modules()` of each root, in a different order but much faster."""
    seen = dict.fromkeys(roots)
    found = list(seen)
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen[child] = None
                found.append(child)
    return found


def replace_parameters(module: nn.Module, replace: Callable[[Tensor], Any]) -> None:
    """Replace the module's own parameters, without the hooks that `setattr` would fire."""
    for name, parameter in module._parameters.items():
        module._parameters[name] = None if parameter is None else replace(parameter)


def copy_module(
    module: nn.Module,
    copy_buffer: Callable[[Tensor], Tensor],
    copy_child: Callable[[nn.Module], nn.Module],
) -> nn.Module:
    """Return a shallow copy without hooks. `copy.copy` raises for parametrized modules."""
    copy, own = object.__new__(type(module)), module.__dict__.copy()
    own["_parameters"], own["_compiled_call_impl"] = dict(own["_parameters"]), None
    for name in HOOKS:
        own[name] = {}
    for name, copy_one in (("_buffers", copy_buffer), ("_modules", copy_child)):
        held = own[name]
        own[name] = {k: v if v is None else copy_one(v) for k, v in held.items()} if held else {}
    object.__setattr__(copy, "__dict__", own)
    return copy


# Which gradients a backward pass needs, and what has changed since a model was frozen.

will_execute = _probe("torch._C", "_will_engine_execute_node")
dict_version = _probe("torch._C", "_dynamo.guards.dict_version")
_references = _probe("torch", "Tensor._use_count")
_storage_address = _probe("torch._C", "_data_address")


def is_held_elsewhere(x: Tensor) -> bool:
    """Whether another tensor, or another library through DLPack, may share memory with `x`."""
    return _references(x) > 1 or tensors_on(x.untyped_storage()) > 1


def _address(x: Tensor) -> int:
    start = _storage_address(x)
    return start and start + int(x.storage_offset()) * x.itemsize


# `data_ptr` counts as a write, and so moves a copy-on-write tensor. `const_data_ptr` does
# not, but torch 2.11 lacks it.
address = getattr(Tensor, "const_data_ptr", _address)


# The profiler and the compiler.

SHAPES_ONLY = "densenet_efficient: shapes only"  # profiler label for our work on meta tensors
profiler_enabled = _probe("torch.autograd", "_profiler_enabled", essential=False)


def profiled_events(profile: torch.autograd.profiler.profile) -> list[Any]:
    """The roots of the profiler's event tree. No public API gives an allocation's address."""
    results = profile.kineto_results
    if results is None or not hasattr(results, "experimental_event_tree"):
        raise RuntimeError(f"torch {torch.__version__} does not report the CPU's allocations")
    return list(results.experimental_event_tree())


def is_compiler_failure(error: BaseException) -> bool:
    """Whether torch.compile's backend raised `error`. Comparing names avoids importing it."""
    return any(kind.__name__ == "BackendCompilerFailed" for kind in type(error).__mro__)
