"""Runs a frozen model's modules as packed programs, whenever the result would be the same."""

import inspect
import operator
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from ..guards.context import autocast_dtype, needs_plain, operators_observed
from ..guards.layout import is_channels_last
from ..kernels.interface import in_memory
from ..kernels.native import abi
from ..kernels.native.frozen import Program
from ..models.blocks import Features
from ..routes.forcing import forced_route
from ..routes.plan import choices
from ..routes.sequence import run_sequence
from ..routes.subclasses import bare
from .fingerprint import Attributes, Fingerprint, Values
from .stages import Reading

_lock = threading.RLock()
_requires_grad = operator.attrgetter("requires_grad")


class _Packed(NamedTuple):
    reading: Reading
    program: Program
    fingerprint: Fingerprint


class PackedRun:
    """Consecutive modules that run as one program. Pickled models name this class.

    The modules keep the weights, and the program is rebuilt when they change. If the modules cannot
    be packed, as in training mode or with a hook, a call returns None and the caller runs them.
    """

    _packed: _Packed | None = None
    _refused: tuple[str, Attributes] | None = None

    def __init__(
        self, modules: list[nn.Module], read: Callable[[Sequence[nn.Module]], Reading | str]
    ) -> None:
        self.modules, self.read = modules, read

    def __getstate__(self) -> dict[str, object]:
        """Omit the program, which is specific to this CPU. A copy packs on its first call."""
        return {"modules": self.modules, "read": self.read}

    def __call__(self, x: Tensor) -> Tensor | None:
        if not torch.compiler.is_compiling():
            return self._run(x)
        if _torch.is_exporting() or _torch.needs_one_graph():
            return None
        return torch.compiler.disable(PackedRun._run)(self, x)  # there is nothing in it to compile

    def reading(self) -> Reading | str:
        """Pack the modules in their current state, or return the reason why that fails."""
        with _lock:
            packed = self._unchanged() or self._pack()
        return packed if isinstance(packed, str) else packed.reading

    def _run(self, x: Tensor) -> Tensor | None:
        values, has_graph = bare(x), torch.is_grad_enabled()
        if needs_plain(values) or forced_route.value:
            return None
        if _torch.has_global_hooks() or operators_observed():
            return None
        if not values.is_cpu or (has_graph and values.requires_grad):
            return None
        with _lock:
            packed: _Packed | str | None = self._unchanged()
            if has_graph and any(map(_requires_grad, self._tensors(packed))):
                return None
            if isinstance(packed := packed or self._pack(), str):
                return None
        reading, program, fingerprint = packed
        if fingerprint.runs_a_patch():
            return None
        if autocast_dtype(values) is not None:
            values = values.to(program.dtype)
        if values.dtype != program.dtype:
            return None
        if (log := choices.value) is not None:
            log.extend((b, "frozen", "native", "its weights are packed") for b in reading.blocks)
        out = program(in_memory(values.detach()), is_channels_last(values))
        return out if reading.order is None else reading.order.arrange(out)

    def _unchanged(self) -> _Packed | None:
        packed = self._packed
        return None if packed is None or packed.fingerprint.has_changed() else packed

    def _tensors(self, packed: object) -> Sequence[Tensor]:
        if isinstance(packed, _Packed):
            return packed.fingerprint.attributes.tensors
        return Attributes(self._parts()).tensors

    def _parts(self) -> list[nn.Module]:
        return [part for module in self.modules for part in module.modules()]

    def _pack(self) -> _Packed | str:
        if self._refused is not None and not self._refused[1].have_changed():
            return self._refused[0]
        parts, self._packed = self._parts(), None
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            stored = (x for root in self.modules for x in (*root.parameters(), *root.buffers()))
            before = Values(stored)
            training = "a module in it is in training mode"
            reading = training if any(part.training for part in parts) else abi.missing()
            if isinstance(reading := reading or self.read(self.modules), str):  # type: ignore[assignment]
                self._refused = reading, Attributes(parts)
                return reading
            program = Program(reading.stages, reading.takes.dtype)
            packed, self._refused = _Packed(reading, program, Fingerprint(parts)), None
            if not before.have_changed():  # another thread may be loading weights
                self._packed = packed
        return packed


class PackedSequential(Features):
    """A Sequential that runs its children as packed programs. Pickled models name this class.

    Each child still works when it is called on its own.
    """

    __jit_ignored_attributes__ = ("_dense_runs", "_dense_rows")  # type: ignore[assignment]
    _dense_rows: Sequence[PackedRun] = ()  # the longest first

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._forward_packed(input)
        for module in self:
            input = module(input)
        return input

    @torch.jit.unused
    def _forward_packed(self, x: Tensor) -> Tensor:
        children, done = list(self), 0
        for start, child in enumerate(children):
            for row in self._dense_rows if start >= done else ():
                stop = start + len(row.modules)
                if row.modules[0] is child and row.modules == children[start:stop]:
                    x, done = self._run_modules(x, done, start), start
                    if (out := row(x)) is not None:
                        x, done = out, stop
                        break
        return self._run_modules(x, done, len(children))

    def _run_modules(self, x: Tensor, start: int, stop: int) -> Tensor:
        if start == stop:
            return x
        return run_sequence(self if stop - start == len(self) else self[start:stop], x)  # type: ignore[arg-type]

    def __getitem__(self, index: slice | int) -> nn.Module:  # type: ignore[override]
        part = super().__getitem__(index)
        if isinstance(index, slice):
            vars(part)["_dense_rows"] = self._dense_rows
        return part


def stay_in_eval_mode(model: nn.Module, mode: bool = True) -> nn.Module:
    """Replaces a frozen model's `train` method. Pickled models name this function."""
    refills = mode and _is_being_recalibrated(model)
    if refills or any(module.training for module in ([model] if mode else model.modules())):
        type(model).train(model, refills)
    return model


def _is_being_recalibrated(model: nn.Module) -> bool:
    """Whether `swa_utils.update_bn` has reset the running statistics, and needs training mode."""
    if not any(
        frame.f_code.co_name == "update_bn"
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    ):
        return False
    return not any(getattr(module, "num_batches_tracked", 0) for module in model.modules())
