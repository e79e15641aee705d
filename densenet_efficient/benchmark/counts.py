"""Counts the work of one training step on a GPU, without needing one.

    python -m densenet_efficient.benchmark.counts [--preset bc100] [--precision bfloat16] [--json]

The step runs on CPU tensors, with Triton's launches listed instead of run. docs/gpu.md states the
model that turns operator calls into launches and bytes.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from .._device import autocast
from .._trees import tensors_in
from ..kernels.selection import BACKENDS, use_backend
from ..kernels.accelerator import as_on_accelerator, as_with_cudnn
from ..kernels.triton.launch import Launch, dry_run
from ..memory.measure import measure_memory
from ..models.densenet import DenseNet
from ..models.presets import Architecture
from ..routes.forcing import use_route
from .twins import NETWORKS, torchvision_twin

MIB = 2**20
ROWS = ("torchvision", "torchvision-checkpoint", "torch", "triton")
# The same layers, with so few channels that their arithmetic takes no time.
THIN: Architecture = {"growth_rate": 2, "num_init_features": 4, "num_classes": 2}
TENSORS_PER_LAUNCH = 64  # what torch's CUDA `_foreach` and `cat` kernels take at a time
SMALL_REDUCTION = 7 * 16 * 512  # seven blocks of 512 threads, which take 16 values each
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# Arguments that give only a size or a destination, by position.
UNREAD = {
    **dict.fromkeys(["copy_", "_foreach_copy_", "fill_", "zero_"], 0),
    **dict.fromkeys(["ones_like", "zeros_like", "new_zeros"], 0),
    "avg_pool2d_backward": 1,
}


@dataclass
class Counts:
    calls: int = 0  # of torch operators, views and allocations included, and of Triton kernels
    launches: int = 0
    bytes: int = 0
    reread: int = 0  # further bytes, if batch norm makes one pass to reduce and one to apply


class Counter(_torch.TorchDispatchMode):
    """Adds up the torch operators that run inside it, and the launches that it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = func.__name__.partition(".")[0]
        result = _CUDNN.get(name, func)(*args, **kwargs)
        self.counts.calls += 1
        if not (getattr(func, "is_view", False) or name == "_unsafe_view" or name in ALLOCATIONS):
            launches, moved = _cost(name, args, kwargs.get("out", result))
            self.counts.launches += launches
            self.counts.bytes += moved
            self.counts.reread += _reread(name, args)
        return result

    def add_launch(self, launch: Launch) -> None:
        self.counts.calls += 1
        self.counts.launches += 1
        self.counts.bytes += launch.bytes_moved()


def _cudnn_norm(*args: Any) -> tuple[Tensor, ...]:
    return *torch.native_batch_norm(*args), args[0].new_empty(0, dtype=torch.uint8)


def _cudnn_norm_backward(x: Tensor, grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    *vectors, eps, _ = args
    return torch.ops.aten.native_batch_norm_backward(grad, x, *vectors, True, eps, [True] * 3)


_CUDNN: dict[str, Callable[..., object]] = {
    "cudnn_batch_norm": _cudnn_norm,
    "cudnn_batch_norm_backward": _cudnn_norm_backward,
}


def _norm_launches(name: str, args: Sequence) -> int:
    """As torch's Normalization.cpp chooses, and Normalization.cu launches for channels-last."""
    x = args[0]
    if x.dim() > 2 and x.dtype != torch.bfloat16:  # a module's, which gets cuDNN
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
    if name.startswith("_foreach_"):
        return math.ceil(len(args[0]) / TENSORS_PER_LAUNCH), _bytes([read, args[0]])
    launches = 2 if name == "split_with_sizes_copy" else 1  # which uploads its table first
    if name in ("cat", "stack"):
        launches = math.ceil(len(args[0]) / TENSORS_PER_LAUNCH)
    elif name.startswith(("native_batch_norm", "batch_norm")):
        launches = _norm_launches(name, args)
    return launches, _bytes([read, written])


def _reread(name: str, args: Sequence) -> int:
    """What a batch norm that both reduces and applies reads a second time."""
    if name in ("native_batch_norm", "cudnn_batch_norm") and args[5]:
        return _bytes(args[0])
    if name == "cudnn_batch_norm_backward":
        return _bytes(args[:2])
    return _bytes(args[:2]) if name == "native_batch_norm_backward" and args[-1][0] else 0


def _bytes(tree: object) -> int:
    """An expanded tensor counts as the elements that it holds."""
    return sum(
        x.element_size()
        * math.prod(n if step else min(n, 1) for n, step in zip(x.shape, x.stride()))
        for x in tensors_in(tree)
    )


class Step:
    """Forward, loss and backward of one of `ROWS`, on channels-last images."""

    def __init__(
        self,
        row: str,
        shape: Architecture,
        size: Sequence[int],
        precision: str,
        recompute: bool = False,
    ) -> None:
        self.row, self.precision = row, precision
        ours = DenseNet(**shape, recompute_bottleneck=recompute)
        self.model = ours if row in BACKENDS else torchvision_twin(ours, shape, "checkpoint" in row)
        self.model.to(memory_format=torch.channels_last)
        self.images = torch.randn(*size, 3).movedim(-1, 1)
        self.labels = torch.zeros(size[0], dtype=torch.int64)

    def __call__(self, on_launch: Callable[[Launch], None] = lambda _: None) -> None:
        with ExitStack() as contexts:
            if self.row in BACKENDS:
                for context in (
                    *(use_route("fused"), use_backend(self.row)),
                    *(as_on_accelerator.set(True), dry_run.set(on_launch)),
                ):
                    contexts.enter_context(context)
            with autocast(self.images.device, self.precision):
                loss = F.cross_entropy(self.model(self.images), self.labels)
            loss.backward()
        self.model.zero_grad()

    def count(self) -> Counts:
        with Counter() as counter, as_with_cudnn.set(True):
            self(counter.add_launch)
        return counter.counts


def host_seconds(steps: Mapping[str, Step], rounds: int = 30) -> dict[str, float]:
    """Each step's median time, over rounds that take turns."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m densenet_efficient.benchmark.counts",
        description="Count kernel launches, bytes moved and peak tensor memory for one step.",
    )
    parser.add_argument("--preset", choices=list(NETWORKS), default="bc100")
    parser.add_argument("--batch_size", type=int, help="64 for bc100, and 16 for densenet121")
    parser.add_argument(
        "--precision", choices=["bfloat16", "float16", "float32"], default="bfloat16"
    )
    parser.add_argument("--recompute_bottleneck", action="store_true")
    parser.add_argument(
        "--host_time", action="store_true", help="also time a step with next to no arithmetic"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(argv)
    shape, batch, side, smallest = NETWORKS[options.preset]
    batch = batch if options.batch_size is None else options.batch_size
    if batch < 1:
        parser.error("--batch_size must be at least 1")

    def steps(shape: Architecture, *size: int) -> Iterator[tuple[str, Step]]:
        for row in ROWS:
            if row not in BACKENDS or not BACKENDS[row].missing():
                settings = options.precision, options.recompute_bottleneck
                yield row, Step(row, shape, size, *settings)

    rows: dict[str, dict[str, float]] = {
        name: {**asdict(step.count()), "tensor_bytes": measure_memory(step, "cpu")}
        for name, step in steps(shape, batch, side, side)
    }
    if options.host_time:
        # Triton's launches are only listed here, so its time would flatter it.
        tiny = {n: step for n, step in steps(shape | THIN, 2, smallest, smallest) if n != "triton"}
        for name, seconds in host_seconds(tiny).items():
            rows[name]["host_seconds"] = seconds
    if options.json:
        print(json.dumps(rows, indent=2))
    else:
        print(f"{options.preset}, batch {batch}, {options.precision}: counts, not GPU timings.")
        print("Shares of torchvision-checkpoint's are in brackets.\n")
        print(_table(rows))


def _table(rows: Mapping[str, Mapping[str, float]]) -> str:
    def cells(row: Mapping[str, float]) -> list[float]:
        moved = [row["bytes"], row["bytes"] + row["reread"], row["tensor_bytes"]]
        host = [row["host_seconds"] * 1000] if "host_seconds" in row else []
        return [row["calls"], row["launches"], *(n / MIB for n in moved), *host]

    bases = cells(rows["torchvision-checkpoint"])
    titles = [
        "operator calls",
        "launches",
        "MiB moved",
        "with two-pass norms",
        "peak MiB",
        "host ms",
    ]
    lines = [["", *titles[: len(bases)]], ["---", *["--:"] * len(bases)]]
    for name, row in rows.items():
        lines.append([name, *(f"{n:,.0f} ({n / base:.3f})" for n, base in zip(cells(row), bases))])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    main()
