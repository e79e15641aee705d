"""Makes someone else's dense network efficient in place."""

import itertools
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import nn

from .. import _arguments as arguments
from .. import _torch
from ..errors import MemoryFallbackWarning, is_out_of_memory
from ..models.blocks import Features
from ..ops.modules import qualified_name
from ..ops.snapshot import Snapshot
from ..routes.choose import RoutedBlock
from ..routes.plan import Routed, label_blocks
from ..routes.runs import Runs
from ..routes.unknown import Options, UnknownBlock, efficient_class
from .discover import Block, discover, is_known
from .library import ADAPTERS
from .trial import Example, Outcome, difference, trial

M = TypeVar("M", bound=nn.Module)
Blocks = Sequence[Block]


def convert(
    model: M, *, example_inputs: object = None, recompute_bottleneck: bool | None = None
) -> M:
    """Make each dense block in `model` efficient, and return `model`.

    Only the classes of the blocks, and of the Sequentials that hold them, change. Every module,
    parameter, buffer and hook stays the object that it was.

    Args:
        example_inputs: the model's arguments as a tuple, or its keyword arguments as a dict. They
            show where blocks of any class are; without them only torchvision's, timm's and MONAI's
            are found. The result is checked on them, and if it differs nothing is changed.
        recompute_bottleneck: as for `DenseNet`. By default a block keeps its setting.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes an nn.Module, not {type(model).__name__}")
    if recompute_bottleneck is not None:
        recompute_bottleneck = arguments.flag("recompute_bottleneck", recompute_bottleneck)
    blocks = [Block(module) for module in model.modules() if is_known(module)]
    example = None if example_inputs is None else Example.of(example_inputs)
    if example is not None:
        if name := _torch.missing_name():
            raise RuntimeError(f"example_inputs needs {name}, which this torch lacks")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError("the model has lazy modules; call it once before converting it")
        with torch.inference_mode(False):
            blocks += discover(model, lambda: example.run(model))
    if not blocks:
        missing = (
            "no dense block of torchvision, timm or MONAI. For blocks of any other class, "
            "subclasses of those included, pass example_inputs=(x,)"
            if example is None
            else "no tensor that goes into several concatenations on example_inputs"
        )
        raise ValueError(f"found nothing to convert: {type(model).__name__} has {missing}")
    if example is not None:
        _check(model, blocks, recompute_bottleneck, example)
    _apply(model, blocks, recompute_bottleneck)
    for name, module in model.named_modules():
        if is_known(module) and "forward" in vars(module):
            warnings.warn(
                f"{name or type(module).__name__} needs memory quadratic in its depth if the "
                "forward that is set on it calls the unconverted one. Convert before wrapping it",
                MemoryFallbackWarning,
                stacklevel=2,
            )
    return model


def _apply(model: nn.Module, blocks: Blocks, recompute: bool | None) -> None:
    for block, unfusable, span in blocks:
        if span is not None or hasattr(block, "_dense_runs"):
            block.__class__ = Features
            runs = vars(block).get("_dense_runs", Runs([]))
            spans = [*runs.spans, span] if span else runs.spans
            again = runs.recompute_bottleneck if recompute is None else recompute
            vars(block)["_dense_runs"] = Runs(spans, again)
        elif adapter := ADAPTERS.get(qualified_name(type(block))):
            block.__class__ = adapter()
        elif not isinstance(block, Routed):
            block.__class__ = efficient_class(type(block))
            vars(block)["_dense_options"] = Options(unfusable)
        if isinstance(block, UnknownBlock) and recompute is not None:
            block._dense_options = block._dense_options._replace(recompute_bottleneck=recompute)
        if isinstance(block, RoutedBlock):
            block.efficient = True
            block.recompute_bottleneck = (
                block.recompute_bottleneck if recompute is None else recompute
            )
            for layer in block.children():
                # The library's own checkpointing would fire hooks and move statistics twice.
                for switch in {"memory_efficient", "grad_checkpointing"} & vars(layer).keys():
                    setattr(layer, switch, False)
    for module in model.modules():
        if type(module) is nn.Sequential and any(isinstance(m, Routed) for m in module):
            module.__class__ = Features
    label_blocks(model)


def _check(model: nn.Module, blocks: Blocks, recompute: bool | None, example: Example) -> None:
    try:
        expected = trial(model, example)
    except Exception:  # a real fault comes again; an input that can have no gradient does not
        example = example._replace(differentiable=False)
        expected = trial(model, example)

    def differs(some: Blocks, nudged: Outcome | None) -> str | None:
        with ExitStack() as undo:
            undo.enter_context(Snapshot([model], buffers=False))
            for module in model.modules():
                undo.callback(object.__setattr__, module, "__class__", type(module))
            try:
                _apply(model, some, recompute)
                actual = trial(model, example)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return f"it raises {type(error).__name__} ({error})"
        return difference(actual, expected, any(b.unfusable is None for b in some), nudged)

    if differs(blocks, None) is None:
        return
    # An example such as all zeros magnifies rounding. A model that does not repeat itself would
    # pass for that too, and make the check an empty one.
    repeats = difference(trial(model, example), expected, reordered=True) is None
    nudged = trial(model, example, nudged=True) if repeats else None
    if (found := differs(blocks, nudged)) is None:
        return
    culprits = (block for block in blocks if differs([block], nudged))
    blamed = {block.module for block in list(itertools.islice(culprits, 1)) or blocks}
    names = [n or type(m).__name__ for n, m in model.named_modules() if m in blamed]
    cause = "" if repeats else " The original does not repeat its own results either."
    raise RuntimeError(
        f"converting {', '.join(names)} changes the model's results on example_inputs: {found}. "
        f"The model is as it was.{cause}"
    )
