"""The activations that a block can fuse.

To add an activation to the `torch` backend, add a row to `KINDS`. Each other backend lists the
kinds that it has kernels for, and blocks with any other kind run on the `torch` backend.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

aten = torch.ops.aten
# The kinds that have C++ and Triton kernels, numbered as in native/src/activation.h and
# triton/tiles.py.
KERNEL_KINDS = ("relu", "leaky_relu", "hardtanh", "elu", "silu", "gelu")


class Kind(NamedTuple):
    modules: tuple[type[nn.Module], ...]
    function: Callable[..., Tensor]  # takes the input and the settings
    backward: Callable[..., Tensor]  # takes the gradient, the input and the settings
    # The function's arguments after the input, which the modules keep under the same names.
    settings: tuple[str, ...] = ()
    defaults: tuple[float | str, ...] = ()


def _leaky_backward(grad: Tensor, x: Tensor, slope: float) -> Tensor:
    return aten.leaky_relu_backward(grad, x, slope, False)


KINDS = {
    "relu": Kind((nn.ReLU,), torch.relu, lambda grad, x: aten.threshold_backward(grad, x, 0)),
    "leaky_relu": Kind(
        (nn.LeakyReLU,), aten.leaky_relu, _leaky_backward, ("negative_slope",), (0.01,)
    ),
    "hardtanh": Kind(
        (nn.Hardtanh, nn.ReLU6),
        aten.hardtanh,
        aten.hardtanh_backward,
        ("min_val", "max_val"),
        (-1.0, 1.0),
    ),
    "elu": Kind(
        (nn.ELU,),
        aten.elu,
        lambda grad, x, alpha: aten.elu_backward(grad, alpha, 1, 1, False, x),
        ("alpha",),
        (1.0,),
    ),
    "silu": Kind((nn.SiLU,), aten.silu, aten.silu_backward),
    "gelu": Kind(
        (nn.GELU,),
        lambda x, approximate: aten.gelu(x, approximate=approximate),
        lambda grad, x, approximate: aten.gelu_backward(grad, x, approximate=approximate),
        ("approximate",),
        ("none",),
    ),
}


class Activation(NamedTuple):
    kind: str = "relu"
    settings: tuple[float | str, ...] = ()

    def __call__(self, x: Tensor) -> Tensor:
        return KINDS[self.kind].function(x, *self.settings)

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        return KINDS[self.kind].backward(grad, x, *self.settings)

    def apply_(self, x: Tensor) -> Tensor:
        """Apply the activation, in place if `backward` gives the same result on the output."""
        return x.relu_() if self.kind == "relu" else self(x)

    def backward_(self, grad: Tensor, x: Tensor) -> Tensor:
        """Like `backward`, but `grad` may be overwritten."""
        if self.kind == "relu":
            return aten.threshold_backward.grad_input(grad, x, 0, grad_input=grad)
        return self.backward(grad, x)


@functools.lru_cache(maxsize=256)
def as_numbers(activation: Activation | None) -> tuple[int, float, float]:
    """Encode an activation for a kernel: its index and two settings (1 for GELU's tanh form)."""
    if activation is None:
        return -1, 0.0, 0.0
    settings = (*activation.settings, 0, 0)
    a, b, *_ = (float(s == "tanh" if isinstance(s, str) else s) for s in settings)
    return KERNEL_KINDS.index(activation.kind), a, b


def activation(kind: str, *settings: object) -> Activation | None:
    """Build an `Activation`, or return None if the settings are invalid or not Python values."""
    if kind == "gelu":
        return Activation(kind, (str(settings[0]),)) if settings[0] in ("none", "tanh") else None
    numbers = tuple(float(s) for s in settings if isinstance(s, (int, float)))
    backwards = kind == "hardtanh" and numbers[:1] > numbers[1:]
    return None if len(numbers) < len(settings) or backwards else Activation(kind, numbers)


RELU = Activation()
