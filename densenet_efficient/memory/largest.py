"""The largest batch that fits in a budget, from measured steps of a few images."""

import gc
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .. import _torch
from .._device import memory_of
from .._trees import tensors_in
from ..errors import InputError
from ..recompute.snapshot import Snapshot
from .measure import measure_memory
from .optimizer import optimizer_bytes

Loss = Callable[..., Tensor]

_MARGIN = 0.025  # of the budget, left for the line's error
# Probes end at this share of the budget or at these bytes, where what does not grow with the batch
# no longer bends the line.
_PROBE_SHARE, _ENOUGH_BYTES = 0.4, 2**29
MOST_ELEMENTS = 2**31 - 1  # past this, batch norm's backward on a GPU takes a very slow kernel


def largest_batch(
    model: nn.Module,
    example: Tensor | Sequence[Tensor],
    budget_bytes: float,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    limit: int | None = None,
) -> int:
    """The largest batch whose training step fits in `budget_bytes`, or 0 if none does.

    A step is the model's weights and buffers, the batch, and all tensors of forward and backward,
    as `measure_memory` counts them. It runs a few small steps in training mode, under any autocast
    around the call, and extends their line. Modes, buffers, gradients and random state are put
    back afterwards; hooks fire. On an accelerator, a model with batch norm also keeps every tensor
    below 2**31 elements, where that gets very slow.

    Args:
        example: a batch of any size on the model's device, or one for each argument of the model.
            Its first item is repeated.
        optimizer: also count its state, and what its update takes. It is not changed.
        loss: from the model's output to a scalar. By default the mean square of each output.
        limit: search no further than this batch.
    """
    if not isinstance(budget_bytes, numbers.Real) or not 0 < budget_bytes < math.inf:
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


@dataclass(frozen=True)
class Line:
    largest_batch: int
    bytes_an_image: float | None  # unknown if fewer than two steps were run


def measure_steps(
    model: nn.Module,
    example: Tensor | Sequence[Tensor],
    budget: float,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    limit: float | None = None,
    enough: int | None = None,
) -> Line:
    inputs = [example] if isinstance(example, Tensor) else list(example)
    if not inputs or not all(isinstance(x, Tensor) and x.dim() and len(x) for x in inputs):
        raise InputError("example must be a batch of at least one item, or a tuple of such")
    device = inputs[0].device
    if isinstance(model, nn.parallel.DistributedDataParallel):
        # Its steps would wait for the other processes. Its buckets are a copy of the gradients.
        model = model.module
        budget -= _bytes(x for x in model.parameters() if x.requires_grad)
    _refuse_what_a_step_changes(model)
    trained = [x for x in model.parameters() if x.requires_grad]
    gradients = _bytes(trained)
    # Backward reaches as far for these alone, with hardly any gradient to keep.
    vectors = [x for x in trained if x.dim() < 2] or trained[:1] or None
    resident = _bytes((*model.parameters(), *model.buffers()))
    if resident + gradients > budget:
        return Line(0, None)
    gc.collect()  # torch's CPU allocator prints a warning if older tensors are freed in a step
    with _in_training(model, inputs), torch.enable_grad():
        state, update = optimizer_bytes(optimizer, device) if optimizer else (0, 0)
        if resident + state + gradients + update > budget:
            return Line(0, None)

        def step(count: int, only: list[nn.Parameter] | None) -> None:
            batch = [_repeated(x, count) for x in inputs]
            output = model(*batch)  # a training loop holds it through backward
            total = (loss or _mean_of)(output)
            torch.clear_autocast_cache()  # as leaving autocast would
            with torch.autocast(device.type, enabled=False):
                total.backward(inputs=only)
            model.zero_grad()

        def measure(count: int, light: bool) -> int:
            if not inputs[0].is_cpu and torch.backends.cudnn.benchmark:
                step(count, vectors if light else None)  # the autotuner's workspace is no cost
            return measure_memory(lambda: step(count, vectors if light else None), device)

        if not inputs[0].is_cpu and any(map(_is_batch_norm, model.modules())):
            most = MOST_ELEMENTS // _most_elements_an_image(model, inputs)
            limit = min(limit or math.inf, max(most, 1))
        fixed = resident + state
        search = _Search(
            measure,
            room=budget - fixed,
            margin=_MARGIN * budget,
            gradients=gradients,
            free=memory_of(device)[0],
            limit=limit or math.inf,
            enough=enough or _ENOUGH_BYTES,
        )
        line = search.run()
    # The batch is still there during the update.
    beside_update = (budget - fixed - gradients - update) // _bytes(x[:1] for x in inputs)
    return Line(int(min(line.largest_batch, beside_update, limit or math.inf)), line.bytes_an_image)


@dataclass
class _Search:
    """A step's peak is the highest of several lines in the batch size, one for each moment.

    In a small batch it comes late in backward, among the gradients. In a large one it may come
    earlier, on a steeper line, which a light step without gradients shows.
    """

    measure: Callable[[int, bool], int]  # bytes, from the batch size and whether the step is light
    room: float
    margin: float
    gradients: int
    free: int
    limit: float
    enough: int
    sizes: dict[int, int] = field(default_factory=dict)

    def run(self) -> Line:
        try:
            self.sizes[1] = self.measure(1, False)
        except ValueError:  # batch norm, with one value a channel
            self.sizes[2] = self.measure(2, False)
        while len(self.sizes) < 2 or not self._is_large():
            if not self._grow(self.room - self.margin, self.slope):
                break
        while self.sizes[self.count] < self.enough:
            if not self._grow(_PROBE_SHARE * self.room, self.slope, least=1.25):
                break
        fits = max((n for n, size in self.sizes.items() if size <= self.room), default=0)
        if len(self.sizes) < 2 or fits >= self.limit:
            return Line(fits, None)

        steepest = self.sizes[self.count] / self.count  # no line through the last probe is steeper
        if self._doubt(steepest) > self.margin:
            below, above = sorted(self.sizes)[-2:]
            steepest = (self.measure(above, True) - self.measure(below, True)) / (above - below)
        while self._doubt(steepest) > self.margin and self._grow(self.room - self.margin, steepest):
            pass
        slope = max(steepest, self.slope)
        more = (self.room - self.margin - self.sizes[self.count]) // slope
        return Line(max(fits, self.count + int(more)), slope)

    @property
    def count(self) -> int:
        return max(self.sizes)

    @property
    def slope(self) -> float:
        (below, less), (above, more) = [(0, self.gradients), *sorted(self.sizes.items())][-2:]
        return max((more - less) / (above - below), 1)

    def _is_large(self) -> bool:
        """Whether activations outweigh the gradients, and what else does not grow."""
        return self.slope * self.count >= self.gradients <= self.sizes[self.count] / 2

    def _doubt(self, steepest: float) -> float:
        """The bytes between the measured line and the steepest, where the room ends."""
        return (self.room - self.sizes[self.count]) * (1 - self.slope / max(steepest, 1))

    def _grow(self, ceiling: float, slope: float, least: float = 1) -> bool:
        """Measure twice the batch, or what stays below `ceiling` if that is `least` times it."""
        space = min(ceiling, self.free / 2) - self.sizes[self.count]
        following = int(min(2 * self.count, self.count + space // slope, self.limit))
        if following <= least * self.count:
            return False
        self.sizes[following] = self.measure(following, False)
        return True


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)


def _repeated(batch: Tensor, count: int) -> Tensor:
    """In the same layout, since that decides which kernels run."""
    order = [0, *sorted(range(1, batch.dim()), key=lambda axis: -batch.stride()[axis])]
    first = batch.detach()[:1].permute(order)
    copies = first.expand(count, *first.shape[1:]).clone(memory_format=torch.contiguous_format)
    return copies.movedim(tuple(range(batch.dim())), order).requires_grad_(batch.requires_grad)


def _mean_of(output: object) -> Tensor:
    """Squared, so that the output and a gradient of its size are kept, as by a real loss."""
    means = [x.square().mean().float() for x in tensors_in(output) if x.requires_grad]
    if not means:
        raise InputError("the model's output needs no gradient; set requires_grad, or pass loss=")
    return torch.stack(means).sum()


def _is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm))


def _most_elements_an_image(model: nn.Module, inputs: Sequence[Tensor]) -> int:
    """What one more image adds to the largest tensor that is saved for backward."""

    def saved(count: int) -> list[int]:
        sizes: list[int] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), Tensor):
            model(*[_repeated(x, count) for x in inputs])
        return sizes

    return max([1, *(more - less for less, more in zip(saved(2), saved(3)))])


def _refuse_what_a_step_changes(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"a step would initialise the lazy {name}; call the model once first")
        if _torch.has_hooks_after_accumulation(parameter):
            raise InputError(
                f"{name} has a post-accumulate-grad hook, so a step could update the model; "
                "call largest_batch before registering it"
            )


@contextmanager
def _in_training(model: nn.Module, inputs: Sequence[Tensor]) -> Iterator[None]:
    """With no gradients. Everything is put back afterwards."""
    grads = [(parameter, parameter.grad) for parameter in model.parameters()]
    try:
        with Snapshot([model], [x[:0] for x in inputs]):
            for module in model.modules():  # a graph that awaits backward may have saved them
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.clone())
            if not model.training:  # otherwise what is in eval mode was put there on purpose
                model.train()
            model.zero_grad()
            yield
    finally:
        for parameter, grad in grads:
            parameter.grad = grad
