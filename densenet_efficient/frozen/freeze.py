"""Copies a model, and packs the modules that the CPU's kernels can run into programs."""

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
    "it has no dense block of a known class. For a copy of the standard block, first call "
    "convert(model, example_inputs=(x,))"
)


def freeze(model: M) -> M:
    """Return a copy of `model` that is optimised for inference on the CPU.

    The copy computes what `model.eval()` computes now, for any batch size and image size, and
    can be called from several threads. Dense blocks in float32 or float64 on the CPU, and the stem
    and transitions next to them, have their batch norms folded and their weights packed for the
    native kernels. All other modules run as usual. If nothing can be packed, a warning says why.

    Args:
        model: a module that contains dense blocks of this package, torchvision, timm or MONAI, or
            blocks that `convert` has found. It is not modified.

    Returns:
        A deep copy with the class, modules and state dict of `model`. Its parameters do not
        require gradients, and it stays in eval mode when `train()` is called. It packs its weights
        again when they change. A call that the packed weights cannot serve, such as one that needs
        gradients, runs the ordinary modules.

    Raises:
        ValueError: if `model` has lazy modules that have not been called yet.

    Example:
        >>> import torch
        >>> from densenet_efficient import DenseNet, freeze
        >>> model = DenseNet(growth_rate=4, block_config=(2, 2))
        >>> frozen = freeze(model)
        >>> x = torch.randn(2, 3, 16, 16)
        >>> torch.allclose(frozen(x), model.eval()(x), atol=1e-5)
        True
        >>> frozen.train().training
        False
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze takes an nn.Module, not {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy modules; call it once before freezing it")
    # deepcopy refuses a tensor with a grad_fn, such as a weight that a pruning hook has computed.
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
    """Name the modules whose `forward` is a plain function, which deepcopy does not copy."""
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
        """Pack `module` and its children. A module that is used in two places is packed once."""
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
        """Whether `run` can be packed. If it cannot, record the reason for the warning."""
        if isinstance(reading := run.reading(), str):
            where = f"the block {name}" if name else "the model"
            self.refusals.append(f"{where} cannot be packed, as {reading}")
            return False
        self.has_packed = True
        return True

    def _rows(self, sequence: nn.Module, name: str) -> list[PackedRun]:
        """The longest rows of adjacent children that include a block and form one program."""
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
        """Pack the dense layers that `convert` found directly in this Sequential."""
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
