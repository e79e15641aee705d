"""Finds the largest batch that fits in a budget, by measuring steps with small batches."""

import gc
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .._device import memory_of
from .._trees import tensors_in
from ..errors import InputError
from ..recompute.snapshot import Snapshot
from .budget import default_budget, for_tensors
from .measure import measure_memory
from .optimizer import optimizer_bytes

Loss = Callable[..., Tensor]

_MARGIN = 0.025  # the fraction of the budget that is set aside for extrapolation error
# Trial steps stop growing at this fraction of the budget or at this many bytes. By then, memory
# that does not depend on the batch size no longer distorts the slope.
_PROBE_SHARE, _ENOUGH_BYTES = 0.4, 2**29
MOST_ELEMENTS = 2**31 - 1  # above this, batch norm's backward on a GPU uses a very slow kernel


def largest_batch(
    model: nn.Module,
    example: Tensor | Sequence[Tensor],
    budget_bytes: float | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    limit: int | None = None,
) -> int:
    """Find the largest batch size whose training step fits in a memory budget.

    The memory of a step includes the model's parameters and buffers, the batch, and all tensors of
    forward and backward, as `measure_memory` counts them. This function runs a few steps with small
    batches in training mode, under any autocast that is active, and extrapolates linearly. Hooks
    are called during these steps. Training modes, buffers, gradients and random state are restored
    afterwards.

    On an accelerator, if the model has batch norm, the result also keeps every tensor below 2**31
    elements, because batch norm is very slow on larger ones.

    Args:
        model: the module to train.
        example: a batch of any size on the model's device, or a sequence with one batch for each
            argument of the model. The first sample is repeated to make the trial batches.
        budget_bytes: the memory that a step may use. On an accelerator this is what torch's
            allocator may reserve, and part of it is set aside for fragmentation. The default is
            most of the device's free memory.
        optimizer: if given, its state and the temporaries of its update are counted too. The
            optimizer is not changed.
        loss: a function from the model's output to a scalar. The default is the sum of the mean
            squares of the output tensors.
        limit: the largest batch size to consider.

    Returns:
        The batch size, or 0 if no batch fits.

    Example:
        >>> import torch
        >>> from densenet_efficient import DenseNet, largest_batch
        >>> model = DenseNet(block_config=(2, 2))
        >>> largest_batch(model, torch.randn(1, 3, 32, 32), budget_bytes=2**30, limit=8)
        8
    """
    is_size = isinstance(budget_bytes, numbers.Real) and 0 < budget_bytes < math.inf
    if not (is_size or budget_bytes is None):
        raise InputError(f"budget_bytes must be a number above 0, not {budget_bytes!r}")
    try:
        return measure_steps(model, example, budget_bytes, optimizer, loss, limit).largest_batch
    except RuntimeError as error:
        if "fabric.backward" not in str(error):
            raise
        raise InputError(
            "with this precision or strategy, Lightning Fabric allows only its own backward. Call "
            "largest_batch(model.module, ...) inside `with fabric.autocast():`"
        ) from error


class Line(NamedTuple):
    largest_batch: int
    bytes_per_image: float | None  # unknown if fewer than two steps were run


def measure_steps(
    model: nn.Module,
    example: Tensor | Sequence[Tensor],
    budget: float | None,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    limit: float | None = None,
    enough: int | None = None,
    checkpointed: bool = False,
) -> Line:
    inputs = [example] if isinstance(example, Tensor) else list(example)
    if not inputs or not all(isinstance(x, Tensor) and x.dim() and len(x) for x in inputs):
        raise InputError("example must be a batch with at least one sample, or a tuple of batches")
    device = inputs[0].device
    if budget is None:  # the model is in memory already, and counts towards a budget
        budget = default_budget(device) + _bytes((*model.parameters(), *model.buffers()))
    if isinstance(model, nn.parallel.DistributedDataParallel):
        # A DDP step would wait for the other processes, so measure the wrapped module. DDP's
        # buckets take as much memory as the gradients.
        model = model.module
        budget -= _bytes(x for x in model.parameters() if x.requires_grad)
    _check_that_steps_change_nothing(model)
    gradients = _bytes(x for x in model.parameters() if x.requires_grad)
    room = budget - _bytes((*model.parameters(), *model.buffers()))
    if gradients > room:
        return Line(0, None)
    gc.collect()  # torch's CPU allocator prints a warning if older tensors are freed in a step
    with _training_mode(model, inputs), torch.enable_grad():
        state, update = optimizer_bytes(optimizer, device) if optimizer else (0, 0)
        room = for_tensors(room - state, device, checkpointed)
        if gradients + update > room:
            return Line(0, None)
        limit = min(limit or math.inf, _batch_norm_limit(model, inputs))
        steps = _Steps(model, inputs, loss or _default_loss, limit)
        batch, slope = steps.extend(room, _MARGIN * budget, enough or _ENOUGH_BYTES)
    # The batch is still in memory during the optimizer's update.
    beside_update = (room - gradients - update) // _bytes(x[:1] for x in inputs)
    return Line(int(min(batch, beside_update, limit)), slope)


class _Steps:
    """Measures steps with growing batch sizes, and extrapolates from the last two.

    At each point in a step, memory is linear in the batch size, and the peak is the maximum of
    these lines. With a small batch the peak comes late in backward, when the weight gradients
    exist. With a large batch it may come earlier, on a steeper line. A "light" step, which stores
    no weight gradients, reveals that line.
    """

    def __init__(self, model: nn.Module, inputs: list[Tensor], loss: Loss, limit: float) -> None:
        self.model, self.inputs, self.loss, self.limit = model, inputs, loss, limit
        self.device = inputs[0].device
        self.free = memory_of(self.device)[0]
        self.trained = [x for x in model.parameters() if x.requires_grad]
        self.sizes: dict[int, int] = {}  # bytes, by batch size
        self.count, self.size, self.slope = 0, _bytes(self.trained), 1.0  # at the last step

    def extend(self, room: float, margin: float, enough: int) -> Line:
        gradients = self.size
        try:
            self._add(1)
        except ValueError:  # batch norm needs more than one value per channel
            self._add(2)
        # Grow the batch until activations outweigh the gradients and other fixed memory.
        while len(self.sizes) < 2 or min(self.slope * self.count, self.size / 2) < gradients:
            if not self._grow(room - margin, self.slope):
                break
        while self.size < enough and self._grow(_PROBE_SHARE * room, self.slope, least=1.25):
            pass
        fits = max((count for count, size in self.sizes.items() if size <= room), default=0)
        if len(self.sizes) < 2 or fits >= self.limit:
            return Line(fits, None)

        def is_in_doubt() -> bool:
            """Whether the measured and the steepest line differ by over `margin` at the budget."""
            return (room - self.size) * (1 - self.slope / max(steepest, 1)) > margin

        steepest = self.size / self.count  # no line through the last step is steeper
        if is_in_doubt():
            below, above = [*self.sizes][-2:]
            steepest = (self._measure(above, True) - self._measure(below, True)) / (above - below)
        while is_in_doubt() and self._grow(room - margin, steepest):
            pass
        slope = max(steepest, self.slope)
        return Line(max(fits, self.count + int((room - margin - self.size) // slope)), slope)

    def _grow(self, ceiling: float, slope: float, least: float = 1) -> bool:
        """Measure a batch of up to twice the size, keeping the predicted peak below `ceiling`.

        Returns False, without measuring, unless the batch can grow by more than a factor `least`.
        """
        space = min(ceiling, self.free / 2) - self.size
        following = int(min(2 * self.count, self.count + space // slope, self.limit))
        if following <= least * self.count:
            return False
        self._add(following)
        return True

    def _add(self, count: int) -> None:
        size = self.sizes[count] = self._measure(count, light=False)
        self.slope = max((size - self.size) / (count - self.count), 1)
        self.count, self.size = count, size

    def _measure(self, count: int, light: bool) -> int:
        # A light step takes gradients of the 1-D parameters only: backward still visits every
        # layer, but stores no weight gradients.
        vectors = [x for x in self.trained if x.dim() < 2] or self.trained[:1] or None

        def step() -> None:
            batch = [_repeated(x, count) for x in self.inputs]
            output = self.model(*batch)  # a training loop holds it through backward
            total = self.loss(output)
            torch.clear_autocast_cache()  # as leaving autocast would
            with torch.autocast(self.device.type, enabled=False):
                total.backward(inputs=vectors if light else None)
            self.model.zero_grad()

        if self.device.type != "cpu" and torch.backends.cudnn.benchmark:
            step()  # warm up, so that the cuDNN autotuner's workspace is not counted
        return measure_memory(step, self.device)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)


def _repeated(batch: Tensor, count: int) -> Tensor:
    """Repeat the first sample, keeping the memory format, which decides which kernels run."""
    order = [0, *sorted(range(1, batch.dim()), key=lambda axis: -batch.stride()[axis])]
    first = batch.detach()[:1].permute(order)
    copies = first.expand(count, *first.shape[1:]).clone(memory_format=torch.contiguous_format)
    return copies.movedim(tuple(range(batch.dim())), order).requires_grad_(batch.requires_grad)


def _default_loss(output: object) -> Tensor:
    """The default loss. Like a real loss, it saves the output and allocates a full gradient."""
    means = [x.square().mean().float() for x in tensors_in(output) if x.requires_grad]
    if not means:
        raise InputError("the model's output needs no gradient; set requires_grad, or pass loss=")
    return torch.stack(means).sum()


def _batch_norm_limit(model: nn.Module, inputs: Sequence[Tensor]) -> float:
    """The largest batch at which no tensor that is saved for backward exceeds MOST_ELEMENTS."""
    norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    if inputs[0].is_cpu or not any(isinstance(module, norms) for module in model.modules()):
        return math.inf

    def saved(count: int) -> list[int]:
        sizes: list[int] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), Tensor):
            model(*[_repeated(x, count) for x in inputs])
        return sizes

    per_image = max([1, *(more - less for less, more in zip(saved(2), saved(3)))])
    return max(MOST_ELEMENTS // per_image, 1)


def _check_that_steps_change_nothing(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"a step would initialise the lazy {name}; call the model once first")
        if _torch.has_hooks_after_accumulation(parameter):
            raise InputError(
                f"{name} has a post-accumulate-grad hook, so a step could update the model; "
                "call largest_batch before registering it"
            )


@contextmanager
def _training_mode(model: nn.Module, inputs: Sequence[Tensor]) -> Iterator[None]:
    """Put the model in training mode with its gradients cleared, and restore it afterwards."""
    grads = [(parameter, parameter.grad) for parameter in model.parameters()]
    try:
        with Snapshot([model], [x[:0] for x in inputs]):
            for module in model.modules():  # a pending backward may have saved the buffers
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.clone())
            # Otherwise, submodules in eval mode were set that way on purpose.
            if not model.training:
                model.train()
            model.zero_grad()
            yield
    finally:
        for parameter, grad in grads:
            parameter.grad = grad
