"""Checkpointing that runs modules again exactly as they first ran, without changing their state.

Unlike `torch.utils.checkpoint`, it uses the parameters, buffers and modes of the first run, rewinds
no generator that another thread may be using, and checks that the second run repeats the first.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from .. import _torch
from .agreement import Samples
from .conditions import Conditions
from .snapshot import Modules
from .sources import Source, is_parameter, saved_with_its_version, storage_of
from .versions import changed_in_place

T = TypeVar("T")
# Its arguments are the modules to call, whether this is the run in backward, and the inputs.
Body = Callable[[Modules, bool, Sequence[Tensor]], T]

_LONGEST_VECTOR = 2**14  # elements. A saved vector up to this long is kept, not recomputed.
_DIFFERENT = (
    "a module in a dense block gave another result when run again for backward, so its gradients "
    "would be wrong. If its weights or its input were changed after forward, as by a fused "
    "optimizer, change them after backward. Otherwise keep its state in buffers, or register any "
    "hook on it to have it run only once"
)


def replayed(body: Body[T], modules: Modules, inputs: Sequence[Tensor], whole: bool = False) -> T:
    """Run `body`, keep only its inputs, and run it again in backward.

    The second run uses copies of the modules, so running statistics are updated once, and a module
    that reads its own buffers, such as `spectral_norm`, gives the same result twice.

    Args:
        whole: whether `body` is a user's entire block. If so, it and its caller may modify the
            inputs, and the second run ends as soon as backward has what it needs.
    """
    if not torch.is_grad_enabled():
        return body(modules, False, inputs)
    if torch.compiler.is_compiling():
        # In a checkpoint, the compiler updates running statistics once but rejects other updates.
        if updates_a_weight([module for module in modules if isinstance(module, nn.Module)]):
            return body(modules, False, inputs)
        return checkpoint(lambda *xs: body(modules, False, xs), *inputs, use_reentrant=False)
    return _Replay(body, whole).first_run(modules, inputs)


def updates_a_weight(roots: Sequence[nn.Module]) -> bool:
    """Whether `roots` contain a parametrization with buffers, such as `spectral_norm`."""
    lists = (
        m for r in roots for m in r.modules() if isinstance(m, parametrize.ParametrizationList)
    )
    return any(len(list(module.buffers())) > 0 for module in lists)


class _StopReplay(BaseException):
    """Ends the second run. The module's own `except Exception` must not catch it."""


class _Slot:
    """Saved instead of a tensor. It holds the tensor only in the first run and after the second."""

    __slots__ = ("__weakref__", "error", "replay", "value")

    def __init__(self, replay: "_Replay[T]", value: Tensor) -> None:
        self.replay = replay
        self.value: Tensor | None = value
        self.error: Callable[[], Exception] | None = None

    def __call__(self) -> Tensor:
        if self.error is not None:
            raise self.error()
        if self.value is None:
            self.replay.second_run()
        value = self.value
        assert value is not None
        if self.replay.has_run:
            self.value = None
        return value


class _Replay(Generic[T]):
    def __init__(self, body: Body[T], whole: bool) -> None:
        self.body, self.whole, self.has_run = body, whole, False
        self.count = 0  # of the tensors that the first run has saved
        self.slots: dict[int, tuple[weakref.ref[_Slot], int]] = {}  # with their versions
        self.weights: dict[int, functools.partial[Tensor]] = {}

    def first_run(self, modules: Modules, inputs: Sequence[Tensor]) -> T:
        outer, versions = _torch.saved_tensor_hooks(), [_torch.version(x) for x in inputs]
        self.needs_grad = [x.requires_grad for x in inputs]
        copies = [x.detach().clone() if self.whole else None for x in inputs]
        self.conditions = conditions = Conditions(modules, inputs)
        known = conditions.runs_only_known_code
        # Outer hooks may compress the inputs, and no second run can then repeat the first.
        self.given = None if known or outer is None else Samples(dict(enumerate(inputs)))
        with conditions.first_run(), saved_tensors_hooks(self._pack, _call):
            out = self.body(modules, False, inputs)

        saved = self._take_from_slots()
        self.wanted, self.last = set(saved), max(saved, default=0)
        weights = {index: weight.args[0] for index, weight in self.weights.items()}
        conditions.keep_parameters(list(weights.values()), list(saved.values()))
        # Known code is reproducible if its weights are unchanged, and that check needs no sync.
        self.samples = None if known else Samples(saved, conditions.may_have_drawn_elsewhere)
        used = (x for i, x in weights.items() if known and i < self.last and x.dim() > 1)
        self.watched = [Source(x) for x in used if storage_of(x) is not None]
        storages = {storage_of(x) for x in saved.values()} if self.whole else ()
        self.written = [_torch.version(x) != version for x, version in zip(inputs, versions)]
        self.sources = []
        for x, copy, written in zip(inputs, copies, self.written):
            # torch also forbids modifying an input that it has saved, so that input needs no copy.
            shared = copy is None or (not written and storage_of(x) in storages)
            source = Source(x if copy is None or shared else copy, checksums=shared and self.whole)
            source.release()
            source.finalize(False, outer)
            self.sources.append(source)
        self.has_run = True
        return out

    def _pack(self, x: Tensor) -> Callable[[], Tensor]:
        self.count += 1
        if is_parameter(x):
            return self.weights.setdefault(self.count, saved_with_its_version(x))
        # Keep vectors: samples cannot check a mean near zero, and running statistics will change.
        is_vector = x.dim() < 2 and x.numel() <= _LONGEST_VECTOR
        if is_vector and (x.requires_grad or not self.conditions.runs_only_known_code):
            return saved_with_its_version(x if x.requires_grad else x.clone())
        slot = _Slot(self, x.detach())
        self.slots[self.count] = weakref.ref(slot), _torch.version(x)
        return slot

    def _take_from_slots(self) -> dict[int, Tensor]:
        saved = {}
        for index, (reference, version) in self.slots.items():
            if (slot := reference()) is not None and (x := slot.value) is not None:
                slot.value, now = None, _torch.version(x)
                if now == version:
                    saved[index] = x
                else:
                    slot.error = functools.partial(changed_in_place, tuple(x.shape), version, now)
        return saved

    @_torch.never_compiled
    def second_run(self) -> None:
        for weight in self.weights.values():
            weight()  # raises if it has changed
        for source in self.watched:
            source.read()
        inputs, samples, saved = [source.read() for source in self.sources], self.samples, None
        # Rewinding Python's and NumPy's generators would repeat another thread's draws. So if
        # another thread may have advanced them, first try a run without rewinding.
        if self.conditions.may_have_drawn_elsewhere:
            with suppress(Exception):
                saved = self._saved_again(inputs, rewind=False)
        if saved is None or samples is None or not samples.are_exactly(saved):
            self.conditions.undo_stray_draws()
            saved = self._saved_again(inputs, rewind=True)
        agrees = samples is None or samples.agree(saved, self.conditions.precision)
        excused = (
            not agrees and self.given is not None and self.given.differ(dict(enumerate(inputs)))
        )
        if saved.keys() != self.wanted or not (agrees or excused):
            raise RuntimeError(_DIFFERENT)
        for index, x in saved.items():
            if (slot := self.slots[index][0]()) is not None:
                slot.value = x

    def _saved_again(self, inputs: Sequence[Tensor], rewind: bool) -> dict[int, Tensor]:
        saved: dict[int, Tensor] = {}
        count, last = 0, self.last if self.whole or self.samples is None else None

        def pack(x: Tensor) -> Callable[[], Tensor]:
            nonlocal count
            count += 1
            x = x.detach()
            if count in self.wanted:
                saved[count] = x
            if count == last:
                raise _StopReplay
            return x.detach

        with ExitStack() as contexts:
            modules = self.conditions.second_run(contexts, rewind)
            contexts.enter_context(saved_tensors_hooks(pack, _call))
            xs = [x.detach() for x in inputs]
            for x, needs_grad in zip(xs, self.needs_grad):
                x.requires_grad = needs_grad  # `requires_grad_()` raises in a batched backward
            with suppress(_StopReplay):
                self.body(modules, True, [x.clone() if w else x for x, w in zip(xs, self.written)])
        return saved


def _call(read: Callable[[], Tensor]) -> Tensor:
    return read()
