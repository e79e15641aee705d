"""Makes an existing dense network memory-efficient in place."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from torch import nn

from .. import _arguments as arguments
from .. import _torch
from ..errors import MemoryFallbackWarning, is_out_of_memory
from ..guards.modules import qualified_name
from ..models.blocks import Features
from ..recompute.snapshot import Snapshot
from ..routes.checkpointed import Lean
from ..routes.choose import RoutedBlock
from ..routes.fallback import warn_once, withheld
from ..routes.forcing import forced_route, use_route
from ..routes.plan import Routed, label_blocks, meter
from ..routes.runs import Runs
from ..routes.unknown import Options, UnknownBlock, efficient_class
from .discover import Block, discover, is_known
from .library import ADAPTERS
from .trial import Example, Outcome, difference, trial

M = TypeVar("M", bound=nn.Module)
Blocks = Sequence[Block]
_WORTHWHILE = 0.97  # a change must bring memory below this fraction of what it was
_WORTH_RECIPES = 2 / 3  # recipes win if they need under this fraction of the checkpoint's memory


def convert(
    model: M, *, example_inputs: object = None, recompute_bottleneck: bool | None = None
) -> M:
    """Make each dense block in `model` memory-efficient, in place.

    Only the classes of the blocks, and of the Sequentials that contain them, change. Every module,
    parameter, buffer and hook remains the same object, so state dicts and optimizers keep working.
    If `convert` raises, the model is left unmodified.

    Args:
        model: a module that is or contains a dense block.
        example_inputs: the model's positional arguments as a tuple, or its keyword arguments as a
            dict. The model is run on them to find dense blocks of any class, and to check that the
            outputs and gradients do not change. Without them, only the blocks of this package,
            torchvision, timm and MONAI are found. The unconverted model runs too, so keep the
            example small.
        recompute_bottleneck: whether to save more memory by also recomputing the bottleneck
            activations in backward, as in `DenseNet`. With None, each block keeps its setting.

    Returns:
        `model` itself.

    Raises:
        ValueError: if no dense block is found, or if `example_inputs` is given and the model has
            uninitialised lazy modules or returns no tensor.
        RuntimeError: if the converted model gives different results on `example_inputs`.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from densenet_efficient import convert, explain
        >>> class Block(nn.ModuleList):
        ...     def forward(self, x):
        ...         for layer in self:
        ...             x = torch.cat([x, layer(x)], 1)
        ...         return x
        >>> model = Block(
        ...     nn.Sequential(nn.BatchNorm2d(c), nn.ReLU(), nn.Conv2d(c, 4, 3, padding=1))
        ...     for c in (8, 12, 16)
        ... )
        >>> x = torch.randn(2, 8, 8, 8)
        >>> convert(model, example_inputs=(x,)) is model
        True
        >>> explain(model, x)[0].route
        'fused'
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes an nn.Module, not {type(model).__name__}")
    if recompute_bottleneck is not None:
        recompute_bottleneck = arguments.flag("recompute_bottleneck", recompute_bottleneck)
    example = None if example_inputs is None else Example.of(example_inputs)
    if example is not None:
        if name := _torch.missing_name():
            raise RuntimeError(f"example_inputs needs {name}, which this torch lacks")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError("the model has lazy modules; call it once before converting it")
    # A KeyboardInterrupt can cut any inner clean-up short, so everything is restored here too.
    undo = _undoer(model, runs=example is not None)
    close = _torch.context_restorer() if example is not None else lambda: None
    try:
        with (
            _torch.outside_inference_mode(),
            forced_route.set(forced_route.value),
            meter.set(meter.value),
            withheld.set(withheld.value),
        ):
            _convert(model, example, recompute_bottleneck)
    except BaseException:
        close()
        undo()
        raise
    return model


def _undoer(model: nn.Module, runs: bool) -> Callable[[], None]:
    """Return a function that restores classes and attributes and, with `runs`, all other state."""
    parameters = list(model.parameters()) if runs else []
    before, grads = Snapshot([model], parameters, buffers=runs), [x.grad for x in parameters]
    classes = [(module, type(module)) for module in model.modules()]

    def undo() -> None:
        for module, kind in classes:
            object.__setattr__(module, "__class__", kind)
        before.restore()
        for x, grad in zip(parameters, grads):
            x.grad = grad

    return undo


def _convert(model: nn.Module, example: Example | None, recompute_bottleneck: bool | None) -> None:
    blocks = [_known_block(module) for module in model.modules() if is_known(module)]
    if example is not None:
        blocks += discover(model, lambda: example.run(model))
    if not blocks:
        missing = (
            "no dense block of torchvision, timm or MONAI. For blocks of any other class, "
            "subclasses of those included, pass example_inputs=(x,)"
            if example is None
            else "no tensor that goes into several concatenations on example_inputs, so it is "
            "not a dense network. To save its memory, use torch.utils.checkpoint, or "
            "torch.compile with activation_memory_budget"
        )
        raise ValueError(f"found nothing to convert: {type(model).__name__} has {missing}")
    if example is None:
        _apply(model, blocks, recompute_bottleneck)
    else:
        _Conversion(model, example, recompute_bottleneck).apply_the_best(blocks)
    for name, module in model.named_modules():
        if is_known(module) and "forward" in vars(module):
            warnings.warn(
                f"{name or type(module).__name__} needs memory quadratic in its depth if the "
                "forward that is set on it calls the unconverted one. Convert before wrapping it",
                MemoryFallbackWarning,
                stacklevel=3,
            )


def _known_block(module: nn.Module) -> Block:
    if isinstance(module, UnknownBlock):  # it was converted before
        return Block(module, module._dense_options.unfusable, lean=module._dense_options.lean)
    return Block(module)


def _apply(model: nn.Module, blocks: Blocks, recompute: bool | None) -> None:
    classifier = _is_classifier(model)
    for block, unfusable, span, lean, _ in blocks:
        if recompute is not None:
            for module in block.modules():
                vars(module).pop("_dense_memory", None)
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
            block._dense_options = Options(block._dense_options.unfusable, recompute, lean)
        if isinstance(block, RoutedBlock):
            block.efficient = True
            if recompute is not None:
                block.recompute_bottleneck = "auto" if recompute and classifier else recompute
            for layer in block.children():
                # The library's own checkpointing would run hooks and update statistics twice.
                for switch in {"memory_efficient", "grad_checkpointing"} & vars(layer).keys():
                    setattr(layer, switch, False)
    for module in model.modules():
        if type(module) is nn.Sequential and any(map(_may_fuse, module)):
            module.__class__ = Features
    label_blocks(model)


def _is_classifier(model: nn.Module) -> bool:
    """Whether one Sequential has all the convolutions. With a decoder, memory may peak later."""

    def filters(module: nn.Module) -> int:
        return sum(x.dim() > 2 for x in module.parameters() if not nn.parameter.is_lazy(x))

    chains = (m for m in model.modules() if isinstance(m, nn.Sequential) and any(map(is_known, m)))
    return filters(next(chains, nn.Sequential())) == filters(model)


def _may_fuse(module: nn.Module) -> bool:
    if isinstance(module, UnknownBlock):
        return module._dense_options.unfusable is None
    return isinstance(module, Routed)


class _Conversion:
    """Tries conversions on the example. Only `apply_the_best` leaves the model changed."""

    def __init__(self, model: nn.Module, example: Example, recompute: bool | None) -> None:
        self.model, self.example, self.recompute = model, example, recompute
        try:
            self.expected = trial(model, example)
        except Exception:  # an input may not allow gradients; any other error is raised again
            self.example = example._replace(differentiable=False)
            self.expected = trial(model, self.example)

    def apply_the_best(self, blocks: Blocks) -> None:
        after = self._checked(blocks)
        if self.recompute:
            blocks, after = self._leanest(blocks, after)
        with use_route("plain"):
            before = self._attempt(blocks).kept

        def gains(module: nn.Module) -> bool:
            if is_known(module) or module not in before or module not in after.kept:
                return True  # it is converted already, or the example needs no gradients in it
            lighter = after.kept[module][1] < _WORTHWHILE * before[module][1]
            return lighter and after.peak <= self.expected.peak / _WORTHWHILE

        left = {b.module for b in blocks if b.unfusable is not None and not gains(b.module)}
        blocks = [block for block in blocks if block.module not in left]
        _apply(self.model, blocks, self.recompute)
        converted = {module for block in blocks for module in block.module.modules()}
        for module in converted & before.keys() & after.kept.keys():
            route, size = after.kept[module]
            vars(module)["_dense_memory"] = route, before[module][1], size
        warned = label_blocks(self.model)
        for warning in after.warnings:  # warn now, and not again at the first training step
            warn_once(warned.key, *warning)
        if left:
            names = _names(self.model, left) if blocks else type(self.model).__name__
            message = (
                f"convert left {names} unmodified, because converting its dense blocks would save "
                "no memory on example_inputs. Try a larger example, or torch.utils.checkpoint"
            )
            warnings.warn(message, MemoryFallbackWarning, stacklevel=4)

    def _leanest(self, blocks: Blocks, outcome: Outcome) -> tuple[Blocks, Outcome]:
        best = blocks, outcome
        for leaner in _keeping_only_inputs(blocks, "inputs"):
            if (outcome := self._checked(leaner)).peak < _WORTHWHILE * best[1].peak:
                best = leaner, outcome
        # The checkpoint route is faster, so it is chosen even if it needs somewhat more memory.
        least = best[1].peak
        most = max(
            least / _WORTHWHILE, min(least / _WORTH_RECIPES, (least + self.expected.peak) / 2)
        )
        # A forward that cannot be run twice, such as one with hidden state, keeps using recipes.
        for quicker in _keeping_only_inputs(blocks, "checkpoint"):
            found = self._compared(quicker, None)
            if isinstance(found, str) or not found.modified <= self.expected.modified:
                continue
            if found.peak <= most:
                best, most = (quicker, found), _WORTHWHILE * found.peak
        return best

    def _attempt(self, blocks: Blocks) -> Outcome:
        undo = _undoer(self.model, runs=False)
        try:
            _apply(self.model, blocks, self.recompute)
            return trial(self.model, self.example)
        finally:
            undo()

    def _compared(self, blocks: Blocks, perturbed: Outcome | None) -> Outcome | str:
        """Return the outcome with `blocks` converted, or a message if it is not the original's."""
        try:
            actual = self._attempt(blocks)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"it raises {type(error).__name__} ({error})"
        reordered = any(block.unfusable is None for block in blocks)
        return difference(actual, self.expected, reordered, perturbed) or actual

    def _checked(self, blocks: Blocks) -> Outcome:
        if not isinstance(found := self._compared(blocks, None), str):
            return found
        # An example such as all zeros magnifies rounding errors, so allow for its sensitivity.
        # A nondeterministic model gets no such allowance, or any result would pass the check.
        model, example = self.model, self.example
        repeats = difference(trial(model, example), self.expected, reordered=True) is None
        perturbed = trial(model, example, perturbed=True) if repeats else None
        if not isinstance(found := self._compared(blocks, perturbed), str):
            return found
        culprits = (
            block for block in blocks if isinstance(self._compared([block], perturbed), str)
        )
        blamed = {block.module for block in list(itertools.islice(culprits, 1)) or blocks}
        cause = "" if repeats else " The unconverted model also differs between runs."
        raise RuntimeError(
            f"converting {_names(model, blamed)} changes the model's results on example_inputs: "
            f"{found}. The model is unmodified.{cause}"
        )


def _names(model: nn.Module, modules: set[nn.Module]) -> str:
    return ", ".join(n or type(m).__name__ for n, m in model.named_modules() if m in modules)


def _keeping_only_inputs(blocks: Blocks, lean: Lean) -> Iterator[Blocks]:
    """Conversions in which each block, and then each group of blocks, keeps only its inputs."""
    if any(block.unfusable for block in blocks):
        yield [block._replace(lean=lean) for block in blocks]
    if any(block.group is not None for block in blocks):
        grouped = (
            b._replace(module=b.module if b.group is None else b.group, lean=lean) for b in blocks
        )
        yield list({(block.module, block.span): block for block in grouped}.values())
