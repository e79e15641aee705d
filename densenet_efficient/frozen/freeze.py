"""Copies a model, and gives what the kernels can run a packed program."""

import copy
import functools
import inspect
import warnings
from contextlib import suppress
from typing import TypeVar

import torch
from torch import nn

from .. import _torch
from .._text import some
from ..conversion.convert import convert
from ..guards.modules import is_stock
from ..kernels.selection import choose_backend
from ..models.blocks import Features
from ..routes.choose import RoutedBlock
from ..routes.unknown import UnknownBlock
from .blocks import read_block, read_layers
from .modules import PackedRun, PackedSequential, stay_in_eval_mode
from .rows import longest_row, read_row

M = TypeVar("M", bound=nn.Module)

_NO_BLOCK = (
    "it has no dense block of a known class. For a copy of the stock block, first call "
    "convert(model, example_inputs=(x,))"
)


def freeze(model: M) -> M:
    """A copy of `model` for inference alone, as fast as the CPU's kernels can make it.

    It computes what `model.eval()` does now, for any batch and image size and from any number of
    threads. Dense blocks in float32 or float64 on the CPU, with the stem and transitions beside
    them, get folded and packed weights; the rest stays ordinary modules. It warns, with the
    reason, if it packs nothing.

    Returns:
        A model with the class, modules and state dict of `model`, which is not changed. Its
        parameters require no gradients, and it stays in eval mode under `train()`. It packs its
        weights again when they change, and runs its ordinary modules for any call that the packed
        ones cannot make, such as one that needs gradients.

    Example:
        >>> probe = nn.Sequential(freeze(densenet121(num_classes=0)), nn.Linear(1024, 10)).train()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze takes an nn.Module, not {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy modules; call it once before freezing it")
    # A weight that a hook computes, as pruning's does, cannot be copied with its history.
    computed = (x for module in model.modules() for x in vars(module).values())
    computed = (x for x in computed if not isinstance(x, nn.Parameter))
    memo = {id(x): x.detach().clone() for x in computed if torch.is_tensor(x) and x.requires_grad}
    packer = _Packer()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        own = copy.deepcopy(model, memo)
        own.eval()
        own.requires_grad_(False)
        vars(own)["train"] = functools.partial(stay_in_eval_mode, own)
        uncopied = _with_uncopied_forward(own, model)
        if (why := _why_no_kernels(own)) is None:
            with suppress(ValueError):  # it has no dense block
                convert(own)
            packer.visit(own, "")
            why = None if packer.has_packed else next(iter(packer.refusals), _NO_BLOCK)
    if why is not None:
        warnings.warn(f"freeze packed nothing, so it is no faster than eval(): {why}", stacklevel=2)
    if uncopied:
        warnings.warn(
            f"freeze cannot copy the function that replaces the forward of {some(uncopied)}. If it "
            "calls the original's modules, so will the frozen model, in whatever mode they are. "
            "Freeze first, and then replace forward",
            stacklevel=2,
        )
    return own


def _with_uncopied_forward(own: nn.Module, original: nn.Module) -> list[str]:
    """A deep copy binds a method to the copied module, but shares a function with the original."""
    theirs = [vars(m)["forward"] for m in original.modules() if "forward" in vars(m)]
    shared = {id(forward) for forward in theirs if inspect.isfunction(forward)}
    modules = own.named_modules()
    return [n or type(m).__name__ for n, m in modules if id(vars(m).get("forward")) in shared]


def _why_no_kernels(model: nn.Module) -> str | None:
    if name := _torch.missing_name():
        return f"this torch has no {name}"
    if not any(parameter.is_cpu for parameter in model.parameters()):
        return "the model has no parameters on the CPU"
    backend, why = choose_backend(torch.device("cpu"), torch.float32)
    return None if backend == "native" else f"it needs the native backend ({why})"


class _Packer:
    def __init__(self) -> None:
        self.done: set[nn.Module] = set()
        self.refusals: list[str] = []
        self.has_packed = False

    def visit(self, module: nn.Module, name: str) -> None:
        """A module that is used in two places is packed once."""
        if module in self.done:
            return
        self.done.add(module)
        if isinstance(module, (RoutedBlock, UnknownBlock)):
            vars(module)["_dense_packed"] = run = PackedRun([module], read_block)
            if self._packs(run, name):
                return
        for key, child in _torch.children(module).items():
            if child is not None:
                self.visit(child, f"{name}.{key}" if name else key)
        if is_stock(module, (Features, PackedSequential)) and (rows := self._rows(module, name)):
            module.__class__ = PackedSequential
            vars(module)["_dense_rows"] = rows

    def _packs(self, run: PackedRun, name: str) -> bool:
        """Keeps what the warning says if nothing is packed."""
        if isinstance(reading := run.reading(), str):
            where = f"the block {name}" if name else "the model"
            self.refusals.append(f"{where} cannot be packed, as {reading}")
            return False
        self.has_packed = True
        return True

    def _rows(self, sequence: nn.Module, name: str) -> list[PackedRun]:
        """The longest rows of children that hold a packed block and can run as one program."""
        children = list(_torch.children(sequence).values())
        layers = self._rows_of_layers(sequence, name)
        blocks = [run for child in children if (run := vars(child).get("_dense_packed"))]
        read = functools.partial(read_row, [*blocks, *layers])
        rows, start = [], 0
        while start < len(children):
            reading = longest_row([*blocks, *layers], children[start:])
            count = 1 if reading is None else reading.modules
            if reading is not None and reading.blocks:
                rows.append(PackedRun(children[start : start + count], read))
                rows[-1].reading()
            start += count
        return rows + layers

    def _rows_of_layers(self, sequence: nn.Module, name: str) -> list[PackedRun]:
        """Those that `convert` found with no block around them."""
        children, rows = _torch.children(sequence), []
        for span in sequence._dense_runs.spans if "_dense_runs" in vars(sequence) else ():  # type: ignore[union-attr]
            keys = [key for key in children if key in span]  # a slice has only some
            if not keys:
                continue
            start, label = list(children).index(keys[0]), f"{name}.{keys[0]} to {keys[-1]}"
            layers = list(children.values())[start : start + len(keys)]
            row = PackedRun(layers, functools.partial(read_layers, label.lstrip(".")))
            if self._packs(row, label.lstrip(".")):
                rows.append(row)
        return rows
