"""The largest batch that fits in a budget, from measured steps of a few images."""

import copy
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .._device import memory_of
from ..errors import InputError
from .measure import measure_memory

Loss = Callable[..., Tensor]

_MARGIN = 0.025  # of the budget, left for the line's error
# Probes end at this share of the budget or at these bytes, where what does not grow with the batch
# no longer bends the line.
_PROBE_SHARE, _ENOUGH_BYTES = 0.4, 2**29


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
    back afterwards; hooks fire.

    Args:
        example: a batch of any size on the model's device, or one for each argument of the model.
            Its first item is repeated.
        optimizer: also count its state, and what its update takes. It is not changed.
        loss: from the model's output to a scalar. By default the mean square of each output.
        limit: search no further than this batch.
    """
    if not isinstance(budget_bytes, numbers.Real) or not 0 < budget_bytes < math.inf:
        raise InputError(f"budget_bytes must be a number above 0, not {budget_bytes!r}")
    return measure_steps(model, example, budget_bytes, optimizer, loss, limit).largest_batch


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
    limit: int | None = None,
    enough: int | None = None,
) -> Line:
    inputs = [example] if isinstance(example, Tensor) else list(example)
    if not inputs or not all(isinstance(x, Tensor) and x.dim() and len(x) for x in inputs):
        raise InputError("example must be a batch of at least one item, or a tuple of such")
    device = inputs[0].device
    trained = [x for x in model.parameters() if x.requires_grad]
    gradients = _bytes(trained)
    # Backward reaches as far for these alone, with hardly any gradient to keep.
    vectors = [x for x in trained if x.dim() < 2] or trained[:1] or None
    resident = _bytes((*model.parameters(), *model.buffers()))
    if resident + gradients > budget:
        return Line(0, None)
    with _left_as_it_was(model, device), torch.enable_grad():
        state, update = _optimizer_bytes(optimizer, device) if optimizer else (0, 0)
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

        fixed = resident + state
        search = _Search(
            lambda count, light: measure_memory(
                lambda: step(count, vectors if light else None), device
            ),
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


def _outputs(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield from [value] if value.requires_grad else []
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _outputs(item)


def _mean_of(output: object) -> Tensor:
    """Squared, so that the output and a gradient of its size are kept, as by a real loss."""
    if not (means := [x.square().mean().float() for x in _outputs(output)]):
        raise InputError("the model's output needs no gradient; unfreeze it, or pass loss=")
    return torch.stack(means).sum()


def _optimizer_bytes(optimizer: torch.optim.Optimizer, device: torch.device) -> tuple[int, int]:
    """Its state, and what an update takes besides: from a twin with parameters of its own."""
    groups = [
        {**group, "params": [torch.zeros_like(x) for x in group["params"] if x.requires_grad]}
        for group in optimizer.param_groups
    ]
    for group in groups:
        for parameter in group["params"]:
            parameter.requires_grad_().grad = parameter.detach()
    twin = copy.copy(optimizer)
    twin.param_groups, twin.state = groups, defaultdict(dict)
    twin.step(lambda: 0.0)
    update = measure_memory(lambda: twin.step(lambda: 0.0), device)
    state = (x for own in twin.state.values() for x in own.values() if isinstance(x, Tensor))
    return _bytes(state), update


@contextmanager
def _left_as_it_was(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    grads = [(parameter, parameter.grad) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    devices = [] if device.type == "cpu" else [device]
    try:
        for module, name, buffer in buffers:
            setattr(module, name, buffer.clone())
        if not model.training:  # otherwise what is in eval mode was frozen on purpose
            model.train()
        model.zero_grad()
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
            yield
    finally:
        for module, training in modes:
            module.training = training
        for parameter, grad in grads:
            parameter.grad = grad
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
