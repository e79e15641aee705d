"""The processes of a run: one, or as many as torchrun started."""

import atexit
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..._torch import copy_all
from ...errors import InputError, RunError
from ..keys import integer_variable

T = TypeVar("T")

# The other processes wait this long while one of them downloads or checks the data.
_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, indices: Tensor) -> Tensor:
        """This process's share of `indices`. There is no padding, so each index is used once."""
        return indices.tensor_split(self.size)[self.rank]

    def sum(self, values: Tensor) -> Tensor:
        """Sum a CPU tensor over the processes, in the same order every time."""
        if self.size == 1:
            return values
        parts = [torch.empty_like(values) for _ in range(self.size)]
        dist.all_gather(parts, values)
        return sum(parts[1:], start=parts[0])

    def gather(self, action: Callable[[], T]) -> list[T]:
        """Run `action` in every process, and return all results. If one fails, all raise."""
        if self.size == 1:
            return [action()]
        outcome: T | Exception
        try:
            outcome = action()
        except (InputError, OSError, RunError) as error:
            outcome = error
        outcomes = [outcome] * self.size  # overwritten by the gather
        dist.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return [x for x in outcomes if not isinstance(x, Exception)]

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` in the main process alone, and give its result to all."""
        return cast(T, self.gather(lambda: action() if self.is_main else None)[0])

    def wrap(self, model: nn.Module, device: torch.device) -> nn.Module:
        if self.size == 1:
            return model
        on_cpu = device.type == "cpu"
        wrapped = DistributedDataParallel(model, device_ids=None if on_cpu else [device])
        if on_cpu and self.size > 2:
            wrapped.register_comm_hook(self, _average_in_order)
        return wrapped

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, src=0)

    def average_gradients(self, model: nn.Module) -> None:
        """Average the gradients in one all-reduce, for a model that is not wrapped in DDP."""
        if self.size > 1:
            # A gradient has its parameter's strides, so its memory order is the same in all
            # processes.
            found = (parameter.grad for parameter in model.parameters())
            gradients = [x.as_strided([x.numel()], [1]) for x in found if x is not None]
            joined = torch.cat(gradients).div_(self.size)
            dist.all_reduce(joined)
            copy_all(gradients, joined.split([x.numel() for x in gradients]))


def _average_in_order(group: Group, bucket):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    # This has no annotations because DDP rejects quoted types, and dist.GradBucket may not exist.
    # All-reduce sums in an order that depends on a value's position in its bucket, and DDP rebuilds
    # the buckets after the first step. A resumed run would therefore round differently.
    future: torch.futures.Future[Tensor] = torch.futures.Future()
    future.set_result(group.sum(bucket.buffer()) / group.size)
    return future


@contextmanager
def process_group() -> Iterator[Group]:
    size = integer_variable("WORLD_SIZE", 1)
    if size <= 1:
        yield Group()
        return
    if not dist.is_available():
        raise InputError(f"WORLD_SIZE is {size}, but this torch has no torch.distributed")
    # Bookkeeping goes over gloo, so it works before the config has named a device.
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    try:
        dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=_TIMEOUT)
    except ValueError as error:
        raise InputError(f"WORLD_SIZE is {size}, so start the run with torchrun: {error}") from None
    # Freeing the group waits for gloo's threads, which may be waiting for the GIL. This handle
    # releases the GIL while it waits and DDP's handle does not, so this one must outlive DDP.
    atexit.register(lambda _handle: None, dist.group.WORLD)
    try:
        yield Group(dist.get_rank(), size, integer_variable("LOCAL_RANK", 0))
    except RuntimeError as error:
        # Gloo has no error type of its own.
        lost = re.search(r"gloo.*(Connection (closed|reset) by peer|Broken pipe)", str(error))
        if lost is None:
            raise
        raise RunError(
            f"another process of this run has gone ({lost[1]}); its output may say why. "
            "--resume continues from the last checkpoint"
        ) from None
    finally:
        dist.destroy_process_group()
