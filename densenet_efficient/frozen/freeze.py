"""Copies a model, and replaces what the kernels can run with packed programs."""

import copy
from contextlib import suppress

import torch
from torch import nn

from .. import _torch
from ..interop.convert import convert
from ..kernels.native import abi
from ..kernels.native.frozen import Packed, Program, pack
from ..kernels.selection import choose_backend
from ..models.blocks import Features
from ..ops.modules import is_stock
from .modules import Frozen, PackedBlock, PackedSequence, Run
from .stages import Reading, Signature, read_block, read_neighbours


def freeze(model: nn.Module) -> nn.Module:
    """A copy of `model` for inference alone, as fast as the CPU's kernels can make it.

    It computes what `model.eval()` does now, for any batch and image size and from any number of
    threads. Dense blocks in float32 or float64 on the CPU, with the stem and transitions beside
    them, get folded and packed weights; the rest stays ordinary modules. `model` is not changed,
    and later changes to it are not seen. The copy raises on `train()` and on a backward pass.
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
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        own = copy.deepcopy(model, memo).requires_grad_(False)
        own.eval()
        if _has_kernels(own):
            with suppress(ValueError):  # it has no dense block
                convert(own)
            own = _packed(own, {})
    return Frozen(own)


def _has_kernels(model: nn.Module) -> bool:
    on_cpu = any(parameter.is_cpu for parameter in model.parameters())
    usable = on_cpu and not _torch.lacking()
    return usable and choose_backend(torch.device("cpu"), torch.float32)[0] == "native"


def _packed(module: nn.Module, done: dict[nn.Module, nn.Module]) -> nn.Module:
    """What stands for `module`. One that is used in two places is packed once."""
    if module in done:
        return done[module]
    if reading := read_block(module):
        return done.setdefault(module, PackedBlock(_program(_pack(reading), reading.takes)))
    for name, child in list(_torch.children(module).items()):
        if child is not None and (packed := _packed(child, done)) is not child:
            setattr(module, name, packed)
    chain = isinstance(module, Features) and is_stock(module, (Features,))
    if chain and (runs := _runs(list(_torch.children(module).values()))):
        module.__class__ = PackedSequence
        vars(module)["runs"] = runs
    return done.setdefault(module, module)


def _runs(children: list[nn.Module]) -> list[Run]:
    """The longest rows of children that hold a packed block and can run as one program."""
    runs, start = [], 0
    while start < len(children):
        stop, stages, given = start, list[Packed](), None
        while stop < len(children):
            child, own = children[stop], None
            if isinstance(child, PackedBlock):
                program, own = child.program, child.program.stages
                takes = Signature(program.inputs, program.axes, program.dtype)
                reading: Reading | None = Reading(
                    [], 1, takes, takes._replace(channels=program.outputs)
                )
            else:
                reading = read_neighbours(children[stop:], given)
            if reading is None or given not in (None, reading.takes):
                break
            stages += own or _pack(reading)
            stop, given = stop + reading.modules, reading.gives
        row = children[start:stop]
        if given is not None and any(isinstance(child, PackedBlock) for child in row):
            within = [module for child in row for module in child.modules()]
            runs.append(Run(_program(stages, given), row, within))
        start = max(stop, start + 1)
    return runs


def _pack(reading: Reading) -> list[Packed]:
    packed, channels = [], reading.takes.channels
    for stage in reading.stages:
        inputs = channels if stage.weight is None else stage.weight.shape[1]
        packed.append(pack(abi.library(), stage, inputs, reading.takes.dtype))
        channels = packed[-1].struct.outputs
    return packed


def _program(stages: list[Packed], signature: Signature) -> Program:
    return Program(abi.library(), stages, signature.dtype)
