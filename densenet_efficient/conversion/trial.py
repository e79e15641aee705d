"""Runs a forward and backward pass without changing the model, and compares two such runs."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .._trees import map_tensors, tensors_in
from ..guards.context import autocast_dtype
from ..recompute.snapshot import Snapshot
from ..routes.fallback import withheld
from ..routes.plan import meter
from .meter import Meter

# Relative tolerances for values and for gradients. The second is looser, because a different
# summation order may put a value on the other side of a ReLU.
_TOLERANCES = {torch.float64: (1e-7, 1e-7), torch.float32: (1e-4, 3e-2)}
_HALF_TOLERANCES = (5e-2, 0.5)  # also used for TF32


class Example(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]
    differentiable: bool = True  # whether to compute the gradients of input feature maps

    @classmethod
    def of(cls, inputs: object) -> "Example":
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        return cls(tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), {})

    def run(self, model: nn.Module) -> object:
        """Call the model on copies of the inputs, since it may overwrite them."""
        args, kwargs = map_tensors(lambda x: x.clone(), (self.args, self.kwargs))
        return model(*args, **kwargs)


class Outcome(NamedTuple):
    values: dict[str, Tensor]  # outputs, and buffers after the forward pass
    gradients: dict[str, Tensor]
    precision: torch.dtype
    peak: int  # in bytes, not counting the weights and their gradients
    kept: dict[nn.Module, tuple[str, int]]  # each block's route, and the bytes left by its forward
    warnings: list[tuple[str, str, str | None]]  # the withheld fallback warnings
    modified: set[str]  # the state that backward changed, as when it repeats a forward's effects


def trial(model: nn.Module, example: Example, perturbed: bool = False) -> Outcome:
    """Run one step. `perturbed` adds rounding noise to the inputs, to measure its effect."""
    source = torch.Generator().manual_seed(0)
    fallbacks: list[tuple[str, str, str | None]] = []

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=source, device="cpu").to(like.device, like.dtype)

    def leaf(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        x = x.detach().clone()
        if perturbed:
            x += noise(x) * (x.abs() + 1) * 2 * torch.finfo(x.dtype).eps
        return x.requires_grad_(example.differentiable and x.dim() > 2)

    with (
        torch.enable_grad(),
        Snapshot([model], list(model.parameters())),
        withheld.set(fallbacks),
        ExitStack() as undo,
    ):
        _stand_in_parameters(model, undo)
        example = map_tensors(leaf, example)
        source.manual_seed(1)
        with meter.set((measured := Meter()).inside), measured:
            outputs = _outputs(example.run(model))
        kept = {block: (route, measured.live[block]) for block, route in measured.routes.items()}
        values = {f"output {number}": x.detach().clone() for number, x in enumerate(outputs)}
        values |= {f"buffer {name}": x.detach().clone() for name, x in model.named_buffers()}
        inputs = {f"input {number}": x for number, x in enumerate(tensors_in(example))}
        leaves = {k: x for k, x in (*inputs.items(), *model.named_parameters()) if x.requires_grad}
        wanted = [x for x in outputs if x.requires_grad]
        for x in leaves.values():
            x.grad = torch.zeros_like(x)
        before = _state(model)
        if incoming := [noise(x) for x in wanted]:
            with measured:  # not autograd.grad, which reentrant checkpoints refuse
                torch.autograd.backward(wanted, incoming)
        modified = {
            name for name, x in _state(model).items() if not torch.equal(x, before.get(name, x))
        }
        grads = {f"the gradient of {k}": x.grad for k, x in leaves.items() if x.grad is not None}
    if not outputs:
        raise ValueError("the model returns no tensor on example_inputs, so nothing can be checked")
    reals = [x for x in (*outputs, *leaves.values()) if x.is_floating_point()]
    types = [
        autocast_dtype(x) or (x.dtype if x.is_cpu or x.dtype == torch.float64 else torch.float16)
        for x in reals
    ]
    precision = max(types, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
    kept = kept if wanted else {}
    return Outcome(values, grads, precision, measured.peak, kept, fallbacks, modified)


def _state(model: nn.Module) -> dict[str, Tensor]:
    fixed = ((name, x) for name, x in model.named_parameters() if not x.requires_grad)
    dense = (pair for pair in (*model.named_buffers(), *fixed) if pair[1].layout == torch.strided)
    return {"": torch.get_rng_state()} | {name: x.detach().nan_to_num() for name, x in dense}


def _stand_in_parameters(model: nn.Module, undo: ExitStack) -> None:
    """Swap in parameters with the same values but no gradients or hooks. A Snapshot swaps back."""
    stand_ins: dict[Tensor, nn.Parameter] = {}
    for real in model.parameters():
        stand_ins[real] = nn.Parameter(real.detach(), real.requires_grad)
        undo.callback(setattr, real, "grad", real.grad)
        real.grad = None  # a closure may still reach it
    for module in model.modules():
        _torch.replace_parameters(module, stand_ins.__getitem__)


def _outputs(result: object) -> list[Tensor]:
    """The tensors in a result, or else in its attributes, as for a `Distribution`."""
    found = list(tensors_in(result)) or list(tensors_in(getattr(result, "__dict__", ())))
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in found]


def difference(
    actual: Outcome, expected: Outcome, reordered: bool, perturbed: Outcome | None = None
) -> str | None:
    """Describe a result that differs by more than rounding error, or return None.

    Args:
        reordered: whether `actual` sums in another order.
        perturbed: the original's outcome on perturbed inputs. The tolerance is raised to ten
            times the error that the perturbation caused.
    """
    tight, loose = _TOLERANCES.get(expected.precision, _HALF_TOLERANCES)
    for gradients, tolerance in ((False, tight), (True, loose if reordered else tight)):
        errors = _errors(actual, expected, gradients)
        noise = {} if perturbed is None else _errors(perturbed, expected, gradients)
        allowed = max([tolerance, *(10 * error for error in noise.values() if error < math.inf)])
        worst = max(errors, key=errors.__getitem__, default=None)
        if worst is not None and errors[worst] > allowed:
            return f"{worst} differs, by {errors[worst]:.2g} of its size"
    return None


def _errors(ours: Outcome, theirs: Outcome, gradients: bool) -> dict[str, float]:
    """Relative errors. A gradient that cancels to zero is measured against the others' size."""
    actual, expected = (each.gradients if gradients else each.values for each in (ours, theirs))
    sizes = {name: _norm(x) for name, x in expected.items()}
    count = sum(x.numel() for x in expected.values())
    typical = math.hypot(*sizes.values()) / math.sqrt(max(count, 1)) if gradients else 1e-2
    errors = dict.fromkeys(actual.keys() ^ expected.keys(), math.inf)
    for name in actual.keys() & expected.keys():
        a, b = (x.as_subclass(Tensor).cpu() for x in (actual[name], expected[name]))
        if a.shape != b.shape or not torch.equal(a.isfinite(), b.isfinite()):
            errors[name] = math.inf
        else:
            size = max(sizes[name], typical * math.sqrt(b.numel()), 1e-300)
            errors[name] = _norm(a.double() - b.double()) / size
    return errors


def _norm(x: Tensor) -> float:
    return float(x.cpu().double().nan_to_num(0, 0, 0).norm())
