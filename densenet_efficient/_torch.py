"""Every private name of torch that the package uses, probed once.

A release of torch may drop any of them. If an essential one is gone, `missing_name()` says so and
only the plain route runs, which uses none. The few others serve only one shortcut or check.
"""

import functools
import importlib
import inspect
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
_ESSENTIAL: list[str] = []


def _probe(home: str, path: str, essential: bool = True) -> Any:
    """The attribute `path` of the Python module `home`, or None."""
    name = f"{home}:{path}"
    try:
        found = functools.reduce(getattr, path.split("."), importlib.import_module(home))
    except (ImportError, AttributeError):
        found = None
    PROBED[name] = found is not None
    if essential and found is None:
        _ESSENTIAL.append(name.replace(":", "."))
    return found


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing the compiler as that does.

    A compiler that ignored the mark would trace the function or break the graph, and stay exact.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@functools.cache
def _warn_once(name: str) -> None:
    warnings.warn(
        f"torch {torch.__version__} has no {name}, so densenet_efficient takes a slower route "
        "with the same results. Upgrade densenet_efficient, or install an earlier torch",
        RuntimeWarning,
        stacklevel=2,
    )


@constant_when_compiled
def missing_name() -> str | None:
    """An essential name that this torch lacks. The first call warns of it."""
    if not _ESSENTIAL:
        return None
    _warn_once(_ESSENTIAL[0])
    return _ESSENTIAL[0]


# What torch is doing around a call.

transforms_active = _probe("torch._C", "_are_functorch_transforms_active")
has_storage = _probe("torch._C", "_has_storage")
TorchDispatchMode: Any = _probe("torch.utils._python_dispatch", "TorchDispatchMode") or object
dispatch_modes = _probe("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack")
_pop_dispatch_mode = _probe("torch.utils._python_dispatch", "_pop_mode")
without_subclasses = _probe("torch._C", "DisableTorchFunctionSubclass")
without_dispatch_modes = _probe("torch._C", "_DisableTorchDispatch")
_function_modes = _probe("torch.overrides", "_get_current_function_mode_stack")
_DeviceContext = _probe("torch.utils._device", "DeviceContext")
_top_hooks = _probe("torch._C._autograd", "_top_saved_tensors_default_hooks")
_probe("torch.autograd.forward_ad", "_current_level")

# The compiler of torch 2.11 takes is_exporting() to be always true, but reads this flag right.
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
    """A function that closes the contexts that this thread opens from now on.

    An interrupt inside the `__enter__` or `__exit__` of one would otherwise leave it open.
    """
    modes, depth, hooks = dispatch_modes(), len(_function_modes()), saved_tensor_hooks()
    grad_enabled, home = torch.is_grad_enabled(), vars(sys.modules[TorchDispatchMode.__module__])
    flags = {name: value for name, value in home.items() if name.startswith("_is_in_")}

    def restore() -> None:
        while len(dispatch_modes()) > len(modes):
            _pop_dispatch_mode()
        home.update(flags)
        with TorchDispatchMode():  # on leaving, it copies those flags to C++
            pass
        for mode in reversed(_function_modes()[depth:]):
            mode.__exit__(None, None, None)
        while (top := saved_tensor_hooks()) is not None and top != hooks:
            torch.autograd.graph.saved_tensors_hooks(*top).__exit__()
        torch.set_grad_enabled(grad_enabled)

    return restore


def outside_inference_mode() -> AbstractContextManager[object]:
    """If an interrupt left torch's context open, it would restore stale state when it is freed."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def default_device() -> torch.device | None:
    """The device of the innermost `with torch.device(...)`."""
    return next((m.device for m in _function_modes()[::-1] if type(m) is _DeviceContext), None)


def function_mode_active() -> bool:
    # `with torch.device(...)` is such a mode too, but it changes no result.
    return any(type(mode) is not _DeviceContext for mode in _function_modes())


def saved_tensor_hooks() -> Hooks | None:
    """The pack and unpack hooks that a tensor saved now would go through."""
    return _top_hooks(False)


# As `torch.compiler.disable`, but it imports the compiler only when the function is called.
never_compiled = getattr(torch, "_disable_dynamo", torch.compiler.disable)


@constant_when_compiled
def needs_one_graph() -> bool:
    """While compiling: whether a graph break would be an error, as with `fullgraph=True`."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        tracer = InstructionTranslator.current_tx()
        return tracer.one_graph or tracer.error_on_graph_break
    except (ImportError, AttributeError):
        return True


functional_kernels = _probe("torch._C", "_nn")  # what torch.nn.functional hands its work to


# The backward pass under way.

graph_task = _probe("torch._C", "_current_graph_task_id")  # -1 outside backward
_current_node = _probe("torch._C", "_current_autograd_node")
_probe("torch._C._autograd", "SavedTensor.unpack_hook")


def unpack_hooks_of_current_node() -> list[object]:
    """The hooks under which the node that backward is running saved its tensors."""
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


def version(x: Tensor) -> int:
    return x._version


def base_of(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or `x`."""
    return x if x._base is None else x._base


def assert_on_device(condition: Tensor, message: str) -> None:
    """Without making the host wait, where the device can. A failure ends a CUDA context."""
    try:
        _assert_async(condition, message)
    except NotImplementedError:
        _assert_async(condition.cpu(), message)


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors lie in it, whether Python, autograd or NumPy holds them."""
    return _use_count(storage._cdata) - 1  # the Python object holds it too


def seal(x: Tensor) -> bool:
    """Have `is_sealed` hold until any code asks for the address of `x` in order to write.

    This marks the storage as copy-on-write. As nothing shares it, the mark comes off with no copy
    and no change of address. Returns False where the allocator does not allow the mark.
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


def schema(operator: Operator) -> torch.FunctionSchema:
    return operator._schema


def cudnn_needs_reserve(x: Tensor) -> bool:
    """Whether cuDNN's batch norm backward on `x` reads space that its own forward has filled."""
    if x.is_cuda and _cudnn_reserve is None:
        _warn_once("torch._C._get_cudnn_batch_norm_reserve_space_size")
        return True
    return x.is_cuda and _cudnn_reserve(x, True) > 0


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        _copy_all(list(targets), list(sources))


# Modules. Their dictionaries are several times quicker to read than their attributes.

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_METHODS = ("_call_impl", "_conv_forward", "_check_input_dim")  # which a call runs

for _name in HOOKS:
    _probe("torch.nn.modules.module", f"_global{_name}")
_probe("torch.nn.utils.parametrize", "_cache_enabled")
for _name in ("Conv2d._conv_forward", "BatchNorm2d._check_input_dim", "Module._call_impl"):
    _probe("torch.nn", _name)
_ESSENTIAL += [
    f"torch.nn.Module().{name}"
    for name in (*HOOKS, "_modules", "_parameters", "_buffers")
    if name not in vars(nn.Module())
]


def has_global_hooks() -> bool:
    """Whether something outside the modules depends on each being called once, as itself."""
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
    """Whether torch may wrap its output for a hook, and then forbid changing that in place."""
    own = module._backward_hooks or module._backward_pre_hooks
    return bool(own or _module._global_backward_hooks or _module._global_backward_pre_hooks)


def running_module() -> nn.Module | None:
    """The innermost module that this thread is calling."""
    frame = inspect.currentframe()
    # Reading any other frame's locals would keep its tensors alive.
    while frame is not None and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("self")


set_grad_enabled = _probe("torch._C", "_set_grad_enabled")  # as a function mode sees `no_grad`


def reentrant_checkpoint(directly: bool = False) -> FrameType | None:
    """The frame of such a checkpoint's forward pass, if this thread is inside one.

    Args:
        directly: from a function mode: only if the checkpoint itself has called `no_grad`.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not CheckpointFunction.forward.__code__:
        skips = not directly or frame.f_globals is vars(torch.autograd.grad_mode)
        frame = frame.f_back if skips else None
    return frame


def children(module: nn.Module) -> Mapping[str, nn.Module]:
    """By name. Unlike `named_children` it lists a module as often as it was added."""
    return module._modules  # type: ignore[return-value]


def tensor_attribute(module: nn.Module, name: str) -> Tensor | None:
    if name in module._parameters:
        return module._parameters[name]
    return module._buffers[name] if name in module._buffers else getattr(module, name)


def own_tensors(module: nn.Module, kind: Literal["parameters", "buffers"]) -> list[Tensor]:
    held = module._parameters if kind == "parameters" else module._buffers
    return [x for x in held.values() if x is not None]


def modules_within(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """As `modules()` of each, in another order, and in a fraction of the time."""
    seen = dict.fromkeys(roots)
    found = list(seen)
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen[child] = None
                found.append(child)
    return found


def replace_parameters(module: nn.Module, replace: Callable[[Tensor], Any]) -> None:
    """Its own, with none of the hooks that setting an attribute would fire."""
    for name, parameter in module._parameters.items():
        module._parameters[name] = None if parameter is None else replace(parameter)


def copy_module(
    module: nn.Module,
    copy_buffer: Callable[[Tensor], Tensor],
    copy_child: Callable[[nn.Module], nn.Module],
) -> nn.Module:
    """A shallow copy with no hooks. Not `copy.copy`, which parametrized modules refuse."""
    copy, own = object.__new__(type(module)), module.__dict__.copy()
    own["_parameters"], own["_compiled_call_impl"] = dict(own["_parameters"]), None
    for name in HOOKS:
        own[name] = {}
    for name, copy_one in (("_buffers", copy_buffer), ("_modules", copy_child)):
        held = own[name]
        own[name] = {k: v if v is None else copy_one(v) for k, v in held.items()} if held else {}
    object.__setattr__(copy, "__dict__", own)
    return copy


# What a backward pass wants, and what has changed since a model was frozen.

will_execute = _probe("torch._C", "_will_engine_execute_node")
dict_version = _probe("torch._C", "_dynamo.guards.dict_version")
_references = _probe("torch", "Tensor._use_count")
_storage_address = _probe("torch._C", "_data_address")


def is_held_elsewhere(x: Tensor) -> bool:
    """Whether another tensor, or another library through DLPack, may point into its memory."""
    return _references(x) > 1 or tensors_on(x.untyped_storage()) > 1


def _address(x: Tensor) -> int:
    start = _storage_address(x)
    return start and start + int(x.storage_offset()) * x.itemsize


# `data_ptr` counts as a write, and so moves a copy-on-write tensor. torch 2.11 lacks this method.
address = getattr(Tensor, "const_data_ptr", _address)


# Tools.

SHAPES_ONLY = "densenet_efficient: shapes only"  # marks, for the profiler, our own meta tensors
profiler_enabled = _probe("torch.autograd", "_profiler_enabled", essential=False)


def profiled_events(profile: Any) -> list[Any]:
    """The roots of the profiler's tree. Nothing public gives an allocation's address."""
    if not hasattr(profile.kineto_results, "experimental_event_tree"):
        raise RuntimeError(f"torch {torch.__version__} does not report the CPU's allocations")
    return list(profile.kineto_results.experimental_event_tree())


def is_compiler_failure(error: BaseException) -> bool:
    """Whether torch.compile's backend raised this. By name, so the compiler stays unimported."""
    return any(kind.__name__ == "BackendCompilerFailed" for kind in type(error).__mro__)
