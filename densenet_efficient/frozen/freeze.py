"""Copies a model, and replaces what the kernels can run with packed programs."""

import copy
import inspect
import warnings
from contextlib import suppress

import torch
from torch import nn

from .. import _torch
from .._text import some
from ..exact.modules import is_stock
from ..interop.convert import convert
from ..kernels.native.frozen import Program
from ..kernels.selection import choose_backend
from ..models.blocks import Features
from ..routes.choose import RoutedBlock
from ..routes.unknown import UnknownBlock
from .blocks import read_block, read_layers
from .modules import Frozen, PackedBlock, PackedRun, PackedSequential, refuse_loading
from .stages import Reading, read_neighbours

_NO_BLOCK = (
    "it has no dense block of a known class. For a copy of the stock block, first call "
    "convert(model, example_inputs=(x,))"
)


def freeze(model: nn.Module) -> nn.Module:
    """A copy of `model` for inference alone, as fast as the CPU's kernels can make it.

    It computes what `model.eval()` does now, for any batch and image size and from any number of
    threads. Dense blocks in float32 or float64 on the CPU, with the stem and transitions beside
    them, get folded and packed weights; the rest stays ordinary modules. `model` is not changed,
    and later changes to it are not seen. The copy raises on `train()` and on a backward pass.
    It warns, with the reason, if it packs nothing.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze takes an nn.Module, not {type(model).__name__}")
    if isinstance(model, Frozen):
        return copy.deepcopy(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy modules; call it once before freezing it")
    # A weight that a hook computes, as pruning's does, cannot be copied with its history.
    computed = (x for module in model.modules() for x in vars(module).values())
    memo = {id(x): x.detach().clone() for x in computed if torch.is_tensor(x) and not x.is_leaf}
    packer = _Packer()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        own = copy.deepcopy(model, memo).requires_grad_(False)
        own.eval()
        uncopied = _with_uncopied_forward(own, model)
        if (why := _why_no_kernels(own)) is None:
            with suppress(ValueError):  # it has no dense block
                convert(own)
            own = packer.visit(own, "module")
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
    for module in own.modules():
        if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
            module.register_load_state_dict_pre_hook(refuse_loading)
    frozen = Frozen(own)
    for run in packer.runs:
        run.seal()
    return frozen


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
        self.done: dict[nn.Module, nn.Module] = {}
        self.blocks: dict[nn.Module, Reading] = {}
        self.runs: list[PackedRun] = []
        self.refusals: list[str] = []
        self.has_packed = False

    def visit(self, module: nn.Module, name: str) -> nn.Module:
        """What stands for `module`. One that is used in two places is packed once."""
        if module in self.done:
            return self.done[module]
        self.has_packed |= isinstance(module, Frozen)
        is_block = isinstance(module, (RoutedBlock, UnknownBlock))
        if is_block and (reading := self._noted(read_block(module), name)):  # type: ignore[arg-type]
            return self.done.setdefault(module, self._in_place_of(module, reading))
        for key, child in list(_torch.children(module).items()):
            if child is not None and (packed := self.visit(child, f"{name}.{key}")) is not child:
                setattr(module, key, packed)
        if is_stock(module, (Features,)) and (runs := self._runs(module, name)):
            module.__class__ = PackedSequential
            vars(module).pop("_dense_runs", None)
            vars(module)["runs"] = runs
            self.runs += runs
        return self.done.setdefault(module, module)

    def _noted(self, reading: Reading | str, name: str) -> Reading | None:
        """Keeps what the warning says if nothing is packed."""
        if isinstance(reading, str):
            where = f"the block {name.partition('.')[2]}" if "." in name else "the model"
            self.refusals.append(f"{where} cannot be packed, as {reading}")
            return None
        self.has_packed = True
        return reading

    def _in_place_of(self, block: nn.Module, reading: Reading) -> nn.Module:
        if isinstance(block, UnknownBlock):
            self.runs.append(PackedRun(_program([reading]), reading.order, [block], [block]))
            vars(block)["forward"] = self.runs[-1].block_forward
        else:
            block = PackedBlock(_program([reading]))
        self.blocks[block] = reading._replace(block=block)
        return block

    def _runs(self, sequence: nn.Module, name: str) -> list[PackedRun]:
        """The longest rows of children that hold a packed block and can run as one program."""
        children = list(_torch.children(sequence).values())
        blocks = {i: self.blocks[child] for i, child in enumerate(children) if child in self.blocks}
        blocks |= self._rows_of_layers(sequence, name)
        runs, start = [], 0
        while start < len(children):
            stop, row = start, list[Reading]()
            while stop < len(children) and not (row and row[-1].order):
                given = row[-1].gives if row else None
                reading = blocks.get(stop) or read_neighbours(children[stop:], given)
                if reading is None or given not in (None, reading.takes):
                    break
                row.append(reading)
                stop += reading.modules
            if held := [reading.block for reading in row if reading.block is not None]:
                runs.append(PackedRun(_program(row), row[-1].order, held, children[start:stop]))
            start = max(stop, start + 1)
        return runs

    def _rows_of_layers(self, sequence: nn.Module, name: str) -> dict[int, Reading]:
        """Those that `convert` found with no block around them, by where they start."""
        children, rows = _torch.children(sequence), {}
        for span in sequence._dense_runs.spans if "_dense_runs" in vars(sequence) else ():  # type: ignore[union-attr]
            keys = [key for key in children if key in span]  # a slice has only some
            if not keys:
                continue
            start, label = list(children).index(keys[0]), f"{name}.{keys[0]} to {keys[-1]}"
            layers = list(children.values())[start : start + len(keys)]
            if reading := self._noted(read_layers(layers), label):
                block = PackedBlock(_program([reading]))
                block._dense_label = label, block._dense_label[1]
                rows[start] = reading._replace(block=block)
        return rows


def _program(row: list[Reading]) -> Program:
    return Program([stage for reading in row for stage in reading.stages], row[0].takes.dtype)
