"""A faster version of the recipes route for blocks with hooks on ReLUs, as attribution methods add.

The real modules run once. Most such hooks only observe or change gradients, so the tensor that
autograd saves after a hooked ReLU still equals `relu(norm(cat(features)))`. If a comparison
confirms this, the tensor is freed and rebuilt in backward. No dispatch mode is needed.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .. import _torch
from ..functional.plain_backward import plain_norm
from ..guards.context import ORDINARY_TENSORS, autocast_dtype, no_autocast
from ..guards.modules import CONVS, has_replaced_code, is_stock
from ..recompute.versions import Version
from .records import Dropout, Unit
from .registry import read_layer

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_JOINED, _ACTIVATION = range(2)  # the two wide tensors of a layer
_SMALL = 8  # a tensor this many times smaller than the concatenation may be kept
_Rebuilt = tuple[list[Tensor], tuple[Tensor, Tensor]]  # a layer's inputs, and its two wide tensors


def watched_layers(block: nn.Module, x: Tensor) -> list[list[Unit]] | None:
    """Return each layer's units if they are stock apart from hooks on their ReLUs, else None."""
    if torch.compiler.is_compiling() or _torch.has_global_hooks() or _torch.saved_tensor_hooks():
        return None
    # On an accelerator, each comparison would synchronise with the host.
    if not x.is_cpu or autocast_dtype(x) not in (None, x.dtype):
        return None
    layers = [read_layer(layer) or [] for layer in _torch.children(block).values()]
    return layers if all(units and all(map(_is_stock, units)) for units in layers) else None


def _is_stock(unit: Unit) -> bool:
    norm, act, conv, dropout = unit
    return (
        is_stock(norm, _NORMS)
        and is_stock(conv, CONVS)
        and type(act) is nn.ReLU
        and not has_replaced_code(act)
        and (not isinstance(dropout, nn.Module) or is_stock(dropout, (nn.Dropout,)))
        and all(type(x) in ORDINARY_TENSORS for x in (*norm.parameters(), *conv.parameters()))
    )


def run_watched(
    layers: Sequence[list[Unit]], x: Tensor, with_recipes: Callable[[Callable[[], Tensor]], Tensor]
) -> Tensor:
    """Once a hook has changed an activation, the remaining layers run `with_recipes`."""
    features = [x.clone()]  # the caller may modify `x` in place
    latest: list[_Rebuilt | None] = [None]
    for index, (first, *rest) in enumerate(layers):
        out, rebuildable = _FirstUnit(first, features, latest).run(first, features)
        features.append(_in_turn([first.dropout, *(m for unit in rest for m in unit)], out))
        if not rebuildable:
            return with_recipes(functools.partial(_run_plain, layers[index + 1 :], features))
    return torch.cat(features, 1)


def _run_plain(layers: Sequence[list[Unit]], features: list[Tensor]) -> Tensor:
    for units in layers:
        features.append(_in_turn([m for unit in units for m in unit], torch.cat(features, 1)))
    return torch.cat(features, 1)


def _in_turn(modules: Sequence[nn.Module | Dropout | None], x: Tensor) -> Tensor:
    for module in modules:
        x = x if module is None else module(x)
    return x


class _Saved:
    """A saved tensor with its own version check, which torch skips under saved-tensor hooks."""

    def __init__(self, x: Tensor) -> None:
        self.tensor: Tensor | None = x.detach()
        self.rebuild: Callable[[], Tensor] | None = None
        self.version = Version(x)

    def read(self) -> Tensor:
        self.version.check()
        return self.tensor if self.rebuild is None else self.rebuild()  # type: ignore[return-value]


class _FirstUnit:
    """A layer's first unit, with what backward needs to rebuild its two wide tensors."""

    def __init__(
        self, unit: Unit, features: Sequence[Tensor], latest: list[_Rebuilt | None]
    ) -> None:
        norm = unit.norm
        assert isinstance(norm, _NORMS)
        running = (None, None) if norm.training else (norm.running_mean, norm.running_var)
        vectors = norm.weight, norm.bias, *running
        self.vectors = [x if x is None else x.detach().clone() for x in vectors]
        self.eps, self.pieces = norm.eps, [x.detach() for x in features]
        self.saved: list[_Saved] = []
        self.latest = latest  # the last rebuilt pair, shared by three consecutive autograd nodes

    def run(self, unit: Unit, features: list[Tensor]) -> tuple[Tensor, bool]:
        """Return the convolution's output, and whether all wide saved tensors were freed."""
        assert unit.act is not None
        with torch.autograd.graph.saved_tensors_hooks(self._pack, _Saved.read):
            x = unit.norm(joined := torch.cat(features, 1))
            self._drop(_JOINED, joined)
            expected, size = x.detach().relu(), joined.numel()
            del joined
            x = unit.act(x)
            # Every hook has now run, so the activation cannot change after this comparison.
            rebuildable = _are_equal(x, expected)
            del expected
            out = unit.conv(x)
        if rebuildable:
            self._drop(_ACTIVATION, x)
        kept, self.saved = [one.tensor for one in self.saved if one.tensor is not None], []
        wide = (t for t in kept if t.dim() > 1 and t.numel() * _SMALL > size)
        return out, rebuildable and all(t.shape == unit.conv.weight.shape for t in wide)

    def _pack(self, x: Tensor) -> _Saved:
        self.saved.append(_Saved(x))
        return self.saved[-1]

    def _drop(self, which: int, known: Tensor) -> None:
        for one in self.saved:
            if one.tensor is not None and _are_equal(one.tensor, known):
                one.tensor, one.rebuild = None, functools.partial(self._rebuild, which)

    def _rebuild(self, which: int) -> Tensor:
        latest = self.latest[0]
        if latest is None or latest[0] is not self.pieces:
            latest = self.latest[0] = None  # free the old pair first
            with torch.no_grad(), no_autocast(self.pieces[0]):
                joined = torch.cat(self.pieces, 1)
                weight, bias, mean, var = self.vectors
                activation = plain_norm(joined, weight, bias, mean, var, self.eps).relu_()
            latest = self.latest[0] = self.pieces, (joined, activation)
        if which == _JOINED:  # the norm's node comes last
            self.latest[0] = None
        return latest[1][which]


def _are_equal(x: object, known: Tensor) -> bool:
    if type(x) is not Tensor or (x.layout, x.device) != (known.layout, known.device):
        return False
    alike = (x.shape, x.stride(), x.dtype) == (known.shape, known.stride(), known.dtype)
    return alike and (x.is_set_to(known) or torch.equal(x, known))
