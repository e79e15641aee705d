"""Convolutions whose weight is computed on each call: normalised, pruned, or with LoRA adapters.

The fused operator takes weights as tensors, so it can run these too. Computing a weight can have
side effects, such as spectral norm's power iteration. A module is therefore checked with a
placeholder weight, and the real weight is computed once, after the fused route has been chosen.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .. import _torch
from ..guards.context import ORDINARY_TENSORS
from ..guards.layout import conv_geometry, is_channels_last
from ..guards.modules import (
    has_hooks,
    has_hooks_within,
    has_replaced_code,
    is_stock,
    qualified_name,
)
from .records import Conv

Weights = tuple[Tensor, Tensor | None]  # a weight and a bias

_LORA = tuple(f"peft.tuners.lora.layer.Conv{axes}d" for axes in (1, 2, 3))
# Only torch's parametrizations are fused. Others may read statistics or draw random numbers.
_PARAMETRIZATIONS = "torch.nn.utils.parametrizations"
_PRE_HOOKS = _torch.HOOKS[1]


class Convolution(NamedTuple):
    """A module that is equivalent to one convolution."""

    stock: Any  # the torch.nn convolution that holds the settings
    weight: Tensor  # for a computed weight, a placeholder of the same shape, dtype and device
    bias: Tensor | None
    compute: Callable[[], Weights] | None = None

    def record(self) -> Conv:
        stride, padding, dilation = conv_geometry(self.stock)
        return Conv(self.weight, self.bias, stride, padding, dilation, self.stock.groups)

    def weights(self) -> Weights:
        """Return the real weight and bias. Call this once per forward pass of the module."""
        return (self.weight, self.bias) if self.compute is None else self.compute()


def read_conv(module: Any, kinds: tuple[type, ...]) -> Convolution | str:
    """Read `module` as a convolution of one of the classes `kinds`, or return why it is not one."""
    # torch.compile in 2.11 can trace `len(hooks)`, but not `bool(hooks)`.
    if type(module) in kinds and len(vars(module)[_PRE_HOOKS]) == 0 and not has_hooks(module):
        weight: Any = _torch.tensor_attribute(module, "weight")
        return Convolution(module, weight, _torch.tensor_attribute(module, "bias"))
    kind = type(module)
    if qualified_name(kind) in _LORA:
        found = _read_lora(module, kinds)
    elif kind in kinds or (kind.__module__ == parametrize.__name__ and kind.__base__ in kinds):
        found = _read_reparametrized(module)
    else:
        found = "is not a standard convolution"
    return f"a {qualified_name(kind)} {found}" if isinstance(found, str) else found


def _read_reparametrized(conv: Any) -> Convolution | str:
    hooks = list(vars(conv)[_PRE_HOOKS].values())
    others = any(vars(conv)[name] for name in _torch.HOOKS if name != _PRE_HOOKS)
    if others or has_replaced_code(conv) or not all(map(_sets_a_weight, hooks)):
        return "has a hook or replaced code"
    for chain in conv.parametrizations.values() if parametrize.is_parametrized(conv) else ():
        for step in chain:
            if type(step).__module__ != _PARAMETRIZATIONS:
                return f"is parametrized by a {qualified_name(type(step))}"
        if has_hooks_within([chain]):
            return "has a hook on a parametrization"
    size = (conv.out_channels, conv.in_channels // conv.groups, *conv.kernel_size)
    weights = [x for x in conv.parameters() if x.shape == size]
    if not (weights and _are_ordinary(conv, weights[0].device)):
        return "computes its weight from unusual tensors"

    def compute() -> Weights:
        for hook in hooks:
            hook(conv, ())
        return conv.weight, conv.bias

    return Convolution(conv, weights[0], None, compute)


def _sets_a_weight(hook: object) -> bool:
    """Whether it is torch's hook for pruning, weight norm or spectral norm."""
    kind, base = type(hook), prune.BasePruningMethod
    if issubclass(kind, base):
        return kind.__call__ is base.__call__ and kind.apply_mask is base.apply_mask
    return kind is WeightNorm or kind is SpectralNorm


def _read_lora(lora: Any, kinds: tuple[type, ...]) -> Convolution | str:
    """peft's `base(x) + scaling * up(down(x))` is one convolution, since `up` is 1x1."""
    base = read_conv(lora.base_layer, kinds)
    if isinstance(base, str):
        return f"wraps what cannot be fused: {base}"
    if has_hooks(lora):
        return "has a hook or replaced code"
    if lora.disable_adapters and lora.merged:
        return "is about to unmerge its adapters"
    if lora.disable_adapters or lora.merged:
        return base
    names = [name for name in lora.active_adapters if name in lora.lora_A]
    for name in names:
        if why := _adapter_misfit(lora, name, base, kinds):
            return why

    def compute() -> Weights:
        (weight, bias), like = base.weights(), base.weight
        for name in names:
            down, up, scaling = lora.lora_A[name], lora.lora_B[name], lora.scaling[name]
            # Autocast stays on, so that backward reads cast copies of the factors as peft's does.
            product = up.weight.flatten(1) @ down.weight.flatten(1)
            weight = torch.add(weight, product.view(like.shape), alpha=scaling)
            if up.bias is not None:
                bias = up.bias * scaling if bias is None else bias + up.bias * scaling
        if weight.dtype != like.dtype or is_channels_last(weight) != is_channels_last(like):
            # dropout masks depend on the weight's memory format
            weight = torch.empty_like(like).copy_(weight)
        return weight, bias

    return base._replace(compute=compute)


def _adapter_misfit(lora: Any, name: str, base: Convolution, kinds: tuple[type, ...]) -> str | None:
    down, up, dropout = lora.lora_A[name], lora.lora_B[name], lora.lora_dropout[name]
    if lora.use_dora[name] or name in getattr(lora, "lora_variant", ()):
        return "uses a variant of LoRA, such as DoRA"
    if not is_stock(dropout, (nn.Identity, nn.Dropout)) or (
        dropout.training and getattr(dropout, "p", 0) > 0
    ):
        return "has dropout before its adapter"
    if not (is_stock(down, kinds) and is_stock(up, kinds)):
        return "has a hook on its adapter, or one that is not a standard convolution"
    stock, (outputs, *inputs), rank = base.stock, base.weight.shape, len(down.weight)
    ones = (1,) * (len(inputs) - 1)
    fits = (
        (down.weight.shape, up.weight.shape) == ((rank, *inputs), (outputs, rank, *ones))
        and (conv_geometry(down), down.padding_mode) == (conv_geometry(stock), stock.padding_mode)
        and (up.stride, up.padding) == (ones, (0,) * len(ones))
        and down.groups == up.groups == stock.groups == 1
        and down.bias is None
        and isinstance(lora.scaling[name], (int, float))
        and all(_are_ordinary(conv, base.weight.device) for conv in (down, up))
    )
    return None if fits else "has an adapter that cannot be added to its weight"


def _are_ordinary(module: nn.Module, device: torch.device) -> bool:
    tensors = [*module.parameters(), *module.buffers()]
    return all(type(x) in ORDINARY_TENSORS and x.device == device for x in tensors)
