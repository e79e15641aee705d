"""Counts the work of one training step on a GPU, without needing a GPU.

The step runs on CPU tensors, and Triton's launches are recorded instead of run. docs/gpu.md
states the model that turns operator calls into launches and bytes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import _torch
from ..._trees import tensors_in
from ...guards.context import Args, Kwargs, OwnMode
from ...kernels.accelerator import as_on_accelerator, as_with_cudnn
from ...kernels.selection import BACKENDS
from ...kernels.triton.launch import Launch, dry_run
from ...memory.estimate import smallest_side
from ...memory.measure import measure_memory
from ...models.presets import Architecture
from ...routes.forcing import use_route
from .contenders import Contender
from .system import median_seconds
from .workload import Json, Workload

ROWS = ("torchvision", "torchvision-checkpoint", "torch", "triton")
# The same layers, with so few channels that their arithmetic takes no time.
THIN: Architecture = {"growth_rate": 2, "num_init_features": 4, "num_classes": 2}
TENSORS_PER_LAUNCH = 64  # what torch's CUDA `_foreach` and `cat` kernels take at a time
SMALL_REDUCTION = 7 * 16 * 512  # seven blocks of 512 threads, which take 16 values each
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# The position of an argument that is not read, because it gives only a size or a destination.
UNREAD = {
    **dict.fromkeys(["copy_", "_foreach_copy_", "fill_", "zero_"], 0),
    **dict.fromkeys(["ones_like", "zeros_like", "new_zeros"], 0),
    "avg_pool2d_backward": 1,
}


@dataclass
class Counts:
    calls: int = 0  # torch operators, including views and allocations, and Triton kernels
    launches: int = 0
    bytes: int = 0
    reread: int = 0  # further bytes, if batch norm makes one pass to reduce and one to apply


class Counter(OwnMode):
    """Counts the torch operators that run inside it, and the launches passed to `add_launch`."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()

    def run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> object:
        name = func.__name__.partition(".")[0]
        result = _CUDNN.get(name, func)(*args, **kwargs)
        self.counts.calls += 1
        if not (func.is_view or name == "_unsafe_view" or name in ALLOCATIONS):
            launches, moved = _cost(name, args, kwargs.get("out", result))
            self.counts.launches += launches
            self.counts.bytes += moved
            self.counts.reread += _reread(name, args)
        return result

    def add_launch(self, launch: Launch) -> None:
        self.counts.calls += 1
        self.counts.launches += 1
        self.counts.bytes += launch.bytes_moved()


def _cudnn_norm(x: Tensor, *args: object) -> tuple[Tensor, ...]:
    return *torch.ops.aten.native_batch_norm(x, *args), x.new_empty(0, dtype=torch.uint8)


def _cudnn_norm_backward(x: Tensor, grad: Tensor, *args: object) -> tuple[Tensor, ...]:
    *vectors, eps, _ = args
    return torch.ops.aten.native_batch_norm_backward(grad, x, *vectors, True, eps, [True] * 3)


_CUDNN: dict[str, Callable[..., object]] = {
    "cudnn_batch_norm": _cudnn_norm,
    "cudnn_batch_norm_backward": _cudnn_norm_backward,
}


def _norm_launches(name: str, args: Sequence) -> int:
    """The launches of a channels-last batch norm, following torch's Normalization.cpp and .cu."""
    x = args[0]
    if x.dim() > 2 and x.dtype != torch.bfloat16:  # called by a BatchNorm module, which uses cuDNN
        return 1
    # A reduction over eight or more blocks of rows first zeroes its semaphores.
    rows, threads = x.numel() // x.shape[1], min(32, 1 << x.shape[1].bit_length() - 1)
    reduction = 1 + (rows * threads > SMALL_REDUCTION)
    if name == "native_batch_norm":  # in eval mode it copies the mean; then invert, and apply
        return 2 + (reduction if args[5] else 1)
    return reduction + (args[-1][0] if name == "native_batch_norm_backward" else 1)


def _cost(name: str, args: Sequence, written: object) -> tuple[int, int]:
    """The launches and bytes of one call."""
    if name == "convolution_backward":
        (grad, x, weight), wanted = args[:3], args[-1]
        passes = [(grad, weight, x), (grad, x, weight), (grad,)]
        return sum(wanted), _bytes([tensors for tensors, runs in zip(passes, wanted) if runs])
    read = [argument for place, argument in enumerate(args) if place != UNREAD.get(name)]
    launches = 2 if name == "split_with_sizes_copy" else 1  # which uploads its table first
    if name in ("cat", "stack") or name.startswith("_foreach_"):
        launches = math.ceil(len(args[0]) / TENSORS_PER_LAUNCH)
    elif name.startswith(("native_batch_norm", "batch_norm")):
        launches = _norm_launches(name, args)
    return launches, _bytes([read, args[0] if name.startswith("_foreach_") else written])


def _reread(name: str, args: Sequence) -> int:
    """The bytes that a batch norm reads again if it reduces and normalizes in separate passes."""
    if name in ("native_batch_norm", "cudnn_batch_norm") and args[5]:
        return _bytes(args[0])
    if name == "cudnn_batch_norm_backward":
        return _bytes(args[:2])
    return _bytes(args[:2]) if name == "native_batch_norm_backward" and args[-1][0] else 0


def _bytes(tree: object) -> int:
    """The bytes of all tensors in `tree`. An expanded tensor counts only its stored elements."""
    return sum(
        x.element_size()
        * math.prod(n if step else min(n, 1) for n, step in zip(x.shape, x.stride()))
        for x in tensors_in(tree)
    )


class CountedStep:
    """A training step of one of `ROWS`. It runs a GPU's operators on CPU tensors."""

    def __init__(self, row: str, workload: Workload, recompute: bool = False) -> None:
        ours = "efficient-recompute" if recompute else "efficient"
        self.contender = Contender(f"{ours}-{row}" if row in BACKENDS else row, workload)

    def __call__(self, on_launch: Callable[[Launch], None] = lambda _: None) -> None:
        with use_route("fused"), as_on_accelerator.set(True), dry_run.set(on_launch):
            self.contender()
        del self.contender.logits  # torch's allocator warns if a later, measured step frees them

    def count(self) -> Counts:
        with Counter() as counter, as_with_cudnn.set(True):
            self(counter.add_launch)
        return counter.counts


def compare_counts(workload: Workload, recompute: bool, host_time: bool) -> Json:
    workload.flops()  # refuses an input that is too small
    rows: dict[str, Json] = {}
    for row in ROWS:
        if row not in BACKENDS or not BACKENDS[row].missing():
            step = CountedStep(row, workload, recompute)
            counts = step.count()
            rows[row] = {
                "name": row,
                "calls": counts.calls,
                "launches": counts.launches,
                "moved_bytes": counts.bytes,
                "two_pass_bytes": counts.bytes + counts.reread,
                "tensor_bytes": measure_memory(step, "cpu"),
            }
    if host_time:
        shape = workload.architecture | THIN
        tiny = Workload(shape, 2, smallest_side(shape), workload.precision)
        # Triton's launches are only recorded here, so its time would be too low.
        steps = {row: CountedStep(row, tiny, recompute) for row in ROWS[:-1]}
        for row, seconds in median_seconds(steps, torch.device("cpu"), 30).items():
            rows[row]["host_seconds"] = seconds
    base = rows["torchvision-checkpoint"]
    for found in rows.values():
        shares = (found[key] / base[key] for key in ("launches", "moved_bytes", "tensor_bytes"))
        found["note"] = "of checkpointing's: launches {:.2f}, moved {:.2f}, peak {:.2f}".format(
            *shares
        )
    title = f"Counts, not GPU timings, for {workload.describe()}"
    title += ", with recompute_bottleneck" * recompute
    return {"title": title, "rows": list(rows.values())}
