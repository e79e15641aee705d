"""Tests on a real device that a backend computes the same results as the plain network.

The reference is the plain network in float64. A backend's error may be a few times the plain
network's error in the same precision, and repeated runs must give the same result.
"""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.selection import use_backend
from ...models.densenet import DenseNet
from ...routes.forcing import use_route
from ..device import autocast, memory_format
from .workload import WORKLOADS

Results = dict[str, Tensor]  # by kind: the output, the input's gradient and so on

TIMES_PLAIN = 3
# A ReLU input this close to zero may change sign in float32, which changes a whole gradient. Small
# cases are sampled again until they have no such input. Large cases always have a few, and 16-bit
# dtypes have many, so there only the cases with a smooth activation test gradients strictly.
RELU_MARGIN = 1e-5
LARGE_GRADIENT_ERROR = 3e-2


class Case(NamedTuple):
    title: str
    network: Mapping[str, Any]  # DenseNet's arguments
    size: tuple[int, ...]
    large: bool = False
    repeats: int = 3
    training: bool = True


class Outcome(NamedTuple):
    case: str
    precision: str
    worst: str  # the kind of result that is nearest its limit, or furthest past it
    error: float
    limit: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.limit


def _ragged(growth: int, *blocks: int, **more: object) -> Mapping[str, object]:
    return {"growth_rate": growth, "block_config": list(blocks), "num_init_features": 13, **more}


def cases(scale: str) -> list[Case]:
    """The cases for an "accelerator", a "cpu", or Triton's far slower "interpreter"."""
    if scale == "interpreter":
        return [Case("ragged", _ragged(3, 1, 1), (2, 3, 5, 3), repeats=2)]
    gpu = scale == "accelerator"
    bc100, densenet121 = (WORKLOADS[name].architecture for name in ("bc100", "densenet121"))
    large = (67 if gpu else 5, 3, 33, 35), True, 30 if gpu else 5
    return [
        Case("BC-100", bc100, (32 if gpu else 4, 3, 32, 32), True, 10 if gpu else 2),
        Case("DenseNet-121", densenet121, (8 if gpu else 1, 3, 224, 224), True, 10 if gpu else 2),
        Case("ragged", _ragged(7, 3, 2), *large),
        Case("ragged, SiLU", _ragged(7, 3, 2, act_layer=nn.SiLU), *large),
        Case("recomputed", _ragged(5, 2, 1, recompute_bottleneck=True), (3, 3, 11, 7)),
        Case("eval", _ragged(5, 2, 1, small_inputs=False), (3, 3, 21, 26), training=False),
        Case("1D", _ragged(5, 2, 2, spatial_dims=1, bottleneck=False), (5, 3, 67)),
        Case("3D, SiLU", _ragged(3, 2, 1, spatial_dims=3, act_layer=nn.SiLU), (2, 3, 5, 6, 7)),
    ]


def compare(
    case: Case, backend: str, device: torch.device, precisions: Sequence[str]
) -> Iterator[Outcome]:
    """A precision is float32, tf32 (float32 with cuDNN's TF32 allowed), or an autocast dtype."""
    model, x = _draw(case)
    home = device if device.type == "cuda" else torch.device("cpu")  # some devices lack float64
    with use_route("plain"):
        exact = _step(copy.deepcopy(model).to(home, torch.float64), x.to(home, torch.float64))
    # The large cases use the trainer's memory format, and the small ones torch's default.
    layout = memory_format(device, x.dim()) if case.large else torch.contiguous_format
    model.to(device, memory_format=layout)  # type: ignore[call-overload]
    x = x.to(device, memory_format=layout)
    title = f"{case.title}, {'x'.join(map(str, case.size))}"
    for precision in precisions:
        cast = "float32" if precision == "tf32" else precision
        with _deterministic(tf32=precision == "tf32"):
            with use_route("plain"):
                plain = _step(model, x, cast)
            with use_route("fused"), use_backend(backend):
                first, *rest = (_step(model, x, cast) for _ in range(case.repeats))
        eps = torch.finfo(getattr(torch, "float16" if precision == "tf32" else precision)).eps
        found = []
        for kind, truth in exact.items():
            floor = max(2e-5, 4 * eps)
            if (
                "gradient" in kind
                and "act_layer" not in case.network
                and (case.large or eps > 1e-6)
            ):
                floor = max(LARGE_GRADIENT_ERROR, 2 * math.sqrt(eps))
            limit = TIMES_PLAIN * _distance(plain[kind], truth) + floor
            found.append(Outcome(title, precision, kind, _distance(first[kind], truth), limit))
            spread = max(_distance(other[kind], first[kind]) for other in rest)
            found.append(Outcome(title, precision, f"{kind}, between runs", spread, max(eps, 1e-5)))
        yield max(found, key=lambda outcome: outcome.error / outcome.limit)


@contextmanager
def _deterministic(tf32: bool) -> Iterator[None]:
    """Use deterministic kernels, and fill new memory with NaN to expose uninitialized reads."""
    before = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with (
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=tf32),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", ".*deterministic")
            yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=lenient)


def _draw(case: Case) -> tuple[nn.Module, Tensor]:
    """Create a model and its input on the CPU, so that every device gets the same numbers."""
    torch.manual_seed(0)
    model = DenseNet(**case.network).train(case.training)
    with torch.no_grad():
        for name, vector in model.named_parameters():
            if "norm" in name:  # the initial weights of 1 and biases of 0 would hide most mistakes
                vector.add_(torch.randn_like(vector), alpha=0.3)
    while True:
        x = torch.randn(case.size)
        if case.large or _smallest_relu_input(model, x) > RELU_MARGIN:
            return model, x


def _smallest_relu_input(model: nn.Module, x: Tensor) -> float:
    model, nearest = copy.deepcopy(model), [math.inf]
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_pre_hook(lambda _, x: nearest.append(x[0].abs().min().item()))
    with torch.no_grad(), use_route("plain"):
        model(x)
    return min(nearest)


def _step(model: nn.Module, x: Tensor, precision: str = "float32") -> Results:
    model, x = copy.deepcopy(model), x.detach().requires_grad_()
    with autocast(x.device, precision):
        out = model(x)
    # The output gradient differs for each element, and is too large to underflow in float16.
    out.backward(torch.arange(out.numel()).view(out.shape).mul(1.7).cos().to(out))
    kinds: dict[str, list[Tensor | None]] = {"output": [out], "input's gradient": [x.grad]}
    for name, parameter in model.named_parameters():
        kind = "norm " + name.rpartition(".")[2] if "norm" in name else "filter"
        kinds.setdefault(f"{kind} gradients", []).append(parameter.grad)
    kinds["running statistics"] = [b for b in model.buffers() if b.is_floating_point()]
    return {
        kind: torch.cat([x.detach().flatten() for x in tensors if x is not None]).cpu()
        for kind, tensors in kinds.items()
    }


def _distance(actual: Tensor, expected: Tensor) -> float:
    """The relative error, which is infinite where it would be NaN."""
    actual, expected = actual.double(), expected.double()
    return ((actual - expected).norm() / expected.norm()).nan_to_num(math.inf, math.inf).item()
