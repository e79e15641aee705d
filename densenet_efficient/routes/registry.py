"""The layer, norm and activation classes that can be fused, and a function to read each.

Classes are known by name, so that no other library has to be imported. `conversion/library.py`
adds those of other libraries.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from .. import _torch
from ..functional.peers import ProcessGroup
from ..guards.modules import has_hooks, is_stock, qualified_name
from ..kernels.activations import KINDS, Activation, activation
from .records import BatchNorm, Dropout, Unit
from .sync_norm import group_of

NormParts = tuple[BatchNorm, list[nn.Module]]  # a norm, and the submodules that it then calls


class NormKind(NamedTuple):
    read: Callable[..., NormParts]
    dimensions: int | None  # the input's number of dimensions, or None for any


LAYERS: dict[str, Callable[..., list[Unit] | None]] = {}
NORMS: dict[str, NormKind] = {}
ACTIVATIONS: dict[str, Callable[..., Activation | None]] = {}
CHAINS = {"densenet_efficient.models.layers.Transition"}  # Sequentials with a forward of their own


def read_layer(layer: nn.Module) -> list[Unit] | None:
    """Return the units that the layer would run, or None if its code is unknown or hooked."""
    return LAYERS[qualified_name(type(layer))](layer) if is_known_layer(layer) else None


def is_known_layer(layer: nn.Module) -> bool:
    """Whether the layer is of a known class and has no hooks. Its children are not checked."""
    return qualified_name(type(layer)) in LAYERS and not has_hooks(layer)


def read_norm_act(
    norm: nn.Module, act: nn.Module | None, dimensions: int, group: ProcessGroup | None = None
) -> tuple[BatchNorm, Activation] | None:
    """Read a batch norm and one activation, which may be inside the norm, or return None.

    The norm must synchronise over `group`, or not synchronise at all if `group` is None.
    """
    kind = NORMS.get(qualified_name(type(norm)))
    if kind is None or kind.dimensions not in (None, dimensions) or has_hooks(norm):
        return None
    record, held = kind.read(norm)
    acts = [m for m in (*held, act) if m is not None and not is_stock(m, (nn.Identity,))]
    read = ACTIVATIONS.get(qualified_name(type(acts[0]))) if len(acts) == 1 else None
    found = read(acts[0]) if read and not has_hooks(acts[0]) else None
    return None if found is None or record.group is not group else (record, found)


def read_chain(module: nn.Module) -> list[nn.Module] | None:
    """The children of a module that calls them in turn, such as a transition."""
    inherits = type(module).forward is nn.Sequential.forward
    known = (inherits or qualified_name(type(module)) in CHAINS) and not has_hooks(module)
    return list(_torch.children(module).values()) if known else None


def numbered_units(
    layer: nn.Module, dropouts: list[Dropout | nn.Module | None], relu: bool = True
) -> list[Unit] | None:
    """Read the children norm1, relu1, conv1, norm2 and so on: one unit per item of `dropouts`."""
    children, units = _torch.children(layer), []
    for number, dropout in zip("12", dropouts):
        norm, conv = children.get("norm" + number), children.get("conv" + number)
        act = children.get("relu" + number) if relu else None
        # A child that was swapped for a function is not among the modules.
        if norm is None or conv is None or (relu and act is None):
            return None
        units.append(Unit(norm, act, conv, dropout))
    return units


def functional_dropout(layer: Any) -> Dropout | None:
    return Dropout(layer.drop_rate, layer.training) if layer.drop_rate > 0 else None


def batch_norm_of(norm: Any, always_eval: bool = False) -> BatchNorm:
    read = _torch.tensor_attribute
    weight, bias = read(norm, "weight"), read(norm, "bias")
    mean, var = read(norm, "running_mean"), read(norm, "running_var")
    training, group = not always_eval and norm.training, group_of(norm)
    if not (training and norm.track_running_stats):
        return BatchNorm(weight, bias, mean, var, norm.eps, training, group=group)
    counter = read(norm, "num_batches_tracked")
    return BatchNorm(weight, bias, mean, var, norm.eps, True, True, norm.momentum, counter, group)


for _class, _dimensions in ((nn.BatchNorm1d, 3), (nn.BatchNorm2d, 4), (nn.BatchNorm3d, 5)):
    NORMS[qualified_name(_class)] = NormKind(lambda norm: (batch_norm_of(norm), []), _dimensions)


NORMS[qualified_name(nn.SyncBatchNorm)] = NormKind(lambda norm: (batch_norm_of(norm), []), None)


def _activation_reader(name: str) -> Callable[[nn.Module], Activation | None]:
    if not KINDS[name].settings:
        constant = Activation(name)
        return lambda _: constant
    return lambda module: activation(name, *(getattr(module, key) for key in KINDS[name].settings))


for _name, _kind in KINDS.items():
    ACTIVATIONS |= {qualified_name(module): _activation_reader(_name) for module in _kind.modules}


def _read_our_layer(layer: Any) -> list[Unit] | None:
    dropout = functional_dropout(layer)
    inner = dropout if layer.drop_after == "conv" else None
    return numbered_units(layer, [inner, dropout] if layer.bottleneck else [dropout])


LAYERS["densenet_efficient.models.layers.DenseLayer"] = _read_our_layer
