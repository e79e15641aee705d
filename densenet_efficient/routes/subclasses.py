"""Tensor subclasses that only carry metadata, such as MONAI's MetaTensor.

The plain modules are called on the subclass and on the underlying ("bare") tensor, and their
operators are recorded but not executed. If the two records agree, the subclass changes no values. A
fast route then runs on the bare tensor, and its output gets the class and attributes of the plain
call's output.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .. import _torch
from .._trees import map_tensors, tensors_in
from ..guards.context import ORDINARY_TENSORS, Args, Kwargs, OwnMode
from ..guards.modules import has_hooks_within
from ..recompute.snapshot import Snapshot
from . import sync_norm
from .plan import Plan, Routed

_aten = torch.ops.aten
# The last record made on a bare tensor. It is reused as long as the subclass's record equals it.
_expected: WeakKeyDictionary[nn.Module, list[object]] = WeakKeyDictionary()


def bare(x: Tensor) -> Tensor:
    """Unwrap a `__torch_function__` subclass to a Tensor. Other values are returned unchanged."""
    if not isinstance(x, Tensor) or type(x) in ORDINARY_TENSORS or torch.compiler.is_compiling():
        return x
    if _torch.missing_name() or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return x
    with _torch.without_subclasses():
        return Tensor.as_subclass(x, Tensor)


def for_subclass(
    plan: Plan, block: Routed | None, following: Sequence[nn.Module], x: Tensor
) -> Plan | None:
    """Wrap `plan` to unwrap its input and rewrap its output, or return None if that is inexact."""
    others = following[: plan.neighbours]
    modules = [*(() if block is None else block.children()), *others]
    if plan.route != "fused" and has_hooks_within(modules):
        return None  # they would fire for the trial runs

    def plain(x: Tensor) -> Tensor:
        x = x if block is None else block._forward_plain(x)
        for module in others:
            x = module(x)
        return x

    with (
        Snapshot(modules if plan.route != "fused" else [], buffers=False),
        sync_norm.without_collectives(modules),
    ):
        rewrap = _rewrapper(plain, others if block is None else [block, *others], x)
    if rewrap is None:
        return None
    return plan._replace(run=lambda x, **options: rewrap(plan.run(bare(x), **options)))


def _rewrapper(
    plain: Callable[[Tensor], Tensor], modules: Sequence[nn.Module], x: Tensor
) -> Callable[[Tensor], Tensor] | None:
    """Return a function that gives a tensor the class and attributes of `plain(x)`.

    Return None if the class of `x` changes the computation.
    """
    state = [t for module in modules for t in (*module.parameters(), *module.buffers())]
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # the cache would keep the dummy weights
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
            actual, like = _Listing.of(plain, x, state)
            if actual != _expected.get(modules[0]):
                _expected[modules[0]] = _Listing.of(plain, bare(x), state)[0]
    except Exception:  # it read a value, or the plain route is about to raise this itself
        return None
    finally:
        torch.set_autocast_cache_enabled(cached)
    if actual != _expected[modules[0]]:
        return None

    def rewrap(out: Tensor) -> Tensor:
        if type(like) is not Tensor:
            out = out.as_subclass(type(like))
            vars(out).update(vars(like))
        return out

    return rewrap


class _Listing(OwnMode):
    """Records the operators that use the input or the modules' state, and returns dummy results.

    Tensors are identified by their storage, since a subclass wraps each result in a new object.
    """

    def __init__(self, state: Sequence[Tensor], x: Tensor) -> None:
        super().__init__()
        self.calls: list[object] = []
        self.numbers = {t.untyped_storage(): number for number, t in enumerate((*state, bare(x)))}
        self.input = len(state)  # the input's number; results have higher numbers

    @classmethod
    def of(
        cls, plain: Callable[[Tensor], Tensor], x: Tensor, state: Sequence[Tensor]
    ) -> tuple[list[object], Tensor]:
        with cls(state, x) as listing:
            out = plain(x)
        with _torch.without_subclasses():
            return [*listing.calls, listing.describe(out)], out

    def describe(self, x: Tensor) -> object:
        number = self.numbers.get(x.untyped_storage())
        if number is None or (number > self.input and _torch.has_gradient_hooks(x)):
            return object()  # equal to nothing
        return number, x.shape, x.stride(), x.storage_offset(), x.requires_grad

    def run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> object:
        given = list(tensors_in((args, kwargs)))
        numbers = [n for x in given if (n := self.numbers.get(x.untyped_storage())) is not None]
        random = torch.Tag.nondeterministic_seeded in func.tags
        if func is _aten.alias.default or not (numbers or random):
            return func(*args, **kwargs)  # the metadata's own tensors
        # Gradients are off inside an autograd Function, which may have another backward.
        self.calls.append(
            (func, torch.is_grad_enabled(), map_tensors(self.describe, (args, kwargs)))
        )
        reads_state = torch.Tag.data_dependent_output in func.tags and max(numbers) < self.input
        if func.is_view or reads_state:
            return func(*args, **kwargs)
        if _torch.schema(func).name.endswith("_"):
            return args[0]
        device = kwargs.get("device") or (given[0].device if given else torch.device("cpu"))
        out = map_tensors(
            lambda x: _blank(x, device), _outputs(func, _to_key(args), _to_key(kwargs))
        )
        for x in tensors_in(out):
            self.numbers[x.untyped_storage()] = self.input + len(self.numbers)
        return out


def _blank(like: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(like.shape, [0] * like.dim(), dtype=like.dtype, device=device)


def _to_key(value: object) -> object:
    """Convert arguments to a hashable key, in which a tensor becomes its dtype and shape."""
    if isinstance(value, Tensor):
        return Tensor, value.dtype, value.shape
    if isinstance(value, Mapping):
        return dict, tuple((k, _to_key(v)) for k, v in value.items() if k != "device")
    return (list, *map(_to_key, value)) if isinstance(value, (list, tuple)) else value


def _from_key(value: object) -> object:
    if not isinstance(value, tuple):
        return value
    if value[0] is Tensor:
        return torch.empty(value[2], dtype=value[1], device="meta")
    return (
        {k: _from_key(v) for k, v in value[1]} if value[0] is dict else [*map(_from_key, value[1:])]
    )


@functools.lru_cache(maxsize=4096)
def _outputs(func: Callable[..., object], args: object, kwargs: object) -> object:
    with torch.profiler.record_function(_torch.SHAPES_ONLY):
        positional, named = _from_key(args), _from_key(kwargs)
        assert isinstance(positional, list) and isinstance(named, dict)
        return func(*positional, **named)
