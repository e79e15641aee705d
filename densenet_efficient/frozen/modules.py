"""The modules that a frozen model is made of."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

import torch
from torch import Tensor, nn

from .. import _torch
from .._trees import map_tensors, tensors_in
from ..exact.context import FunctionContext, autocast_dtype, needs_plain, operators_observed
from ..exact.layout import is_channels_last
from ..kernels.interface import in_memory
from ..kernels.native.frozen import Program
from ..routes.plan import Routed, choices
from ..routes.records import Order
from ..routes.subclasses import bare
from .fingerprint import Fingerprint

M = TypeVar("M", bound=nn.Module)

_NO_TRAINING = "a frozen model is for inference only; train the original and freeze it again"
_NO_SAVING = (
    "a frozen model's weights are packed for this processor, so they cannot be saved or replaced; "
    "load or save the original, and then freeze it"
)


class _NoBackward(torch.autograd.Function):
    """Joins outputs to the inputs that want gradients, which must not silently go without."""

    @staticmethod
    def forward(ctx: FunctionContext, out: list[Tensor], *inputs: Tensor) -> Tensor:
        return out[0].detach()

    @staticmethod
    def backward(ctx: FunctionContext, *grads: Tensor) -> NoReturn:
        raise RuntimeError(_NO_TRAINING)


def _run(program: Program, x: Tensor, blocks: Sequence[Routed]) -> Tensor:
    if torch.compiler.is_compiling():  # there is nothing in it to compile
        return torch.compiler.disable(_run)(program, x, blocks)
    values = bare(x)
    empty = isinstance(values, Tensor) and values.is_cpu and values.numel() == 0
    if (plain := needs_plain(values)) and not empty:
        raise RuntimeError(f"a frozen model cannot run when {plain.reason}; use the original")
    if autocast_dtype(values) is not None:
        values = values.to(program.dtype)
    if not values.is_cpu or values.dtype != program.dtype:
        raise RuntimeError(
            f"this model was frozen for {program.dtype} on the CPU, but its input is "
            f"{values.dtype} on {values.device}; move the original, and then freeze it"
        )
    if operators_observed():
        warnings.warn(
            "a TorchDispatchMode, such as FlopCounterMode, cannot see inside a frozen model's "
            "blocks; use the original",
            stacklevel=2,
        )
    if (log := choices.value) is not None:
        log.extend((block, "frozen", "native", "its weights are packed") for block in blocks)
    out = program(in_memory(values.detach()), is_channels_last(values))
    return _NoBackward.apply([out], x) if x.requires_grad and torch.is_grad_enabled() else out


class _InferenceOnly(nn.Module):
    def train(self: M, mode: bool = True) -> M:
        if mode:
            raise RuntimeError(_NO_TRAINING)
        return nn.Module.train(self, False)


class PackedBlock(_InferenceOnly, Routed):
    """A dense block whose only weights are the packed ones."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program, self.training = program, False

    def forward(self, x: Tensor) -> Tensor:
        return _run(self.program, x, [self])

    def get_extra_state(self) -> NoReturn:
        raise RuntimeError(_NO_SAVING)


@dataclass(eq=False)
class PackedRun:
    """Modules that run in a row as one program, and are kept for the calls that it cannot make."""

    program: Program
    order: Order | None  # of the output's channels
    blocks: list[Routed]
    modules: list[nn.Module]
    fingerprint: Fingerprint = field(init=False)

    def seal(self) -> None:
        """From now on, any change to the modules means that they run, and not the program."""
        self.fingerprint = Fingerprint(part for module in self.modules for part in module.modules())

    def applies(self) -> bool:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(PackedRun.applies)(self)
        is_watched = _torch.has_global_hooks() or operators_observed()
        return not (is_watched or self.fingerprint.has_changed())

    def __call__(self, x: Tensor) -> Tensor:
        out = _run(self.program, x, self.blocks)
        return out if self.order is None else self.order.arrange(out)

    def block_forward(self, *args: object, **kwargs: object) -> object:
        """The forward of a block of the user's class, whose other attributes a model may need."""
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and self.applies():
            return self(args[0])
        (block,) = self.modules
        return type(block).forward(block, *args, **kwargs)


class PackedSequential(_InferenceOnly, nn.Sequential):
    """Every child still works when called alone, as it is in a slice or under a hook."""

    runs: Sequence[PackedRun] = ()

    def forward(self, input: Tensor) -> Tensor:
        rest = list(self)
        while rest:
            run = next((run for run in self.runs if run.modules == rest[: len(run.modules)]), None)
            if run is not None and run.applies():
                input, rest = run(input), rest[len(run.modules) :]
            else:
                input = rest.pop(0)(input)
        return input


def refuse_loading(module: nn.Module, state: Mapping[str, object], prefix: str, *_: object) -> None:
    """A hook for every part of a frozen model. A model that holds one may still load the rest."""
    # A batch norm adds its own counter to a state dict that lacks it.
    if any(key.startswith(prefix) and not key.endswith("num_batches_tracked") for key in state):
        raise RuntimeError(_NO_SAVING)


class Frozen(_InferenceOnly):
    """What `freeze` returns. Attributes and methods that it lacks are those of `module`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.register_load_state_dict_pre_hook(refuse_loading)
        self.eval()

    def forward(self, *args: object, **kwargs: object) -> object:
        with torch.no_grad():
            out = self.module(*args, **kwargs)
        wanting = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
        if wanting and torch.is_grad_enabled():
            return map_tensors(lambda x: _NoBackward.apply([x], *wanting), out)
        return out

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def get_extra_state(self) -> NoReturn:
        raise RuntimeError(_NO_SAVING)

    def __deepcopy__(self, memo: dict[int, object]) -> "Frozen":
        return Frozen(copy.deepcopy(self.module, memo))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise RuntimeError(_NO_SAVING)
