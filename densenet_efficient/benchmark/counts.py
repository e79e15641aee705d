"""Counts the work of one BC-100 training step on a GPU, without needing one. Nothing is timed.

    python -m densenet_efficient.benchmark.counts [--batch_size 64] [--precision bfloat16]

The step runs on CPU tensors, with Triton's launches listed instead of run. docs/gpu.md states the
model that turns operator calls into launches and bytes.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..kernels.selection import BACKENDS, use_backend
from ..kernels.triton.launch import Launch, dry_run
from ..models.densenet import DenseNet

MIB = 2**20
TENSORS_PER_LAUNCH = 64  # what torch's CUDA `_foreach` kernels take at a time, from two lists
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# Arguments that give only a size or a destination, by position.
UNREAD = {
    **dict.fromkeys(["copy_", "fill_", "zero_", "ones_like", "zeros_like", "new_zeros"], 0),
    "avg_pool2d_backward": 1,
}
# How many leading arguments a batch norm in training reads a second time.
REREAD = {"native_batch_norm": 1, "native_batch_norm_backward": 2}


@dataclass
class Counts:
    calls: int = 0  # of torch operators, views and allocations included, and of Triton kernels
    launches: int = 0
    bytes: int = 0
    reread: int = 0  # further bytes, if batch norm makes one pass to reduce and one to apply


class Counter(TorchDispatchMode):
    """Adds up the torch operators that run inside it, and the launches that it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        launches, moved = _cost(func, args, result)
        self.counts.calls += 1
        self.counts.launches += launches
        self.counts.bytes += moved
        self.counts.reread += _bytes(args[: REREAD.get(func.overloadpacket.__name__, 0)])
        return result

    def add_launch(self, launch: Launch) -> None:
        self.counts.calls += 1
        self.counts.launches += 1
        self.counts.bytes += launch.bytes_moved()


def _cost(operator: Any, args: Sequence[Any], result: Any) -> tuple[int, int]:
    """The launches and bytes of one call."""
    name = operator.overloadpacket.__name__
    if operator.is_view or name == "_unsafe_view" or name in ALLOCATIONS:
        return 0, 0
    if name == "convolution_backward":
        grad, x, weight = args[:3]
        wanted = args[-1]
        passes = [(grad, weight, x), (grad, x, weight), (grad, result[2])]
        return sum(wanted), _bytes([tensors for tensors, runs in zip(passes, wanted) if runs])
    if name.startswith("_foreach_"):
        written = args[0] if result is None else result
        return math.ceil(len(args[0]) / TENSORS_PER_LAUNCH), _bytes([args, written])
    read = [argument for place, argument in enumerate(args) if place != UNREAD.get(name)]
    return 1, _bytes([read, result])


def _bytes(tree: Any) -> int:
    """An expanded tensor counts as the elements that it holds."""
    return sum(
        x.element_size()
        * math.prod(n if step else min(n, 1) for n, step in zip(x.shape, x.stride()))
        for x in _tensors(tree)
    )


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, (list, tuple)):
        for branch in tree:
            yield from _tensors(branch)


def count_step(model: nn.Module, batch_size: int, dtype: torch.dtype) -> Counts:
    """Forward, loss and backward on channels-last images, under autocast unless in float32."""
    model = model.to(memory_format=torch.channels_last)
    images = torch.randn(batch_size, 32, 32, 3).movedim(-1, 1)
    labels = torch.zeros(batch_size, dtype=torch.int64)
    with Counter() as counter, dry_run.set(counter.add_launch), use_backend("triton"):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
    return counter.counts


def torchvision_bc100() -> nn.Module:
    model = torchvision.models.DenseNet(12, (16, 16, 16), 24, num_classes=10)
    del model.features.norm0, model.features.relu0, model.features.pool0
    model.features.conv0 = nn.Conv2d(3, 24, 3, padding=1, bias=False)
    return model


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m densenet_efficient.benchmark.counts",
        description="Count operator calls, kernel launches and bytes for one BC-100 step.",
    )
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--precision", choices=["bfloat16", "float32"], default="bfloat16")
    options = parser.parse_args(argv)
    if options.batch_size < 1:
        parser.error("--batch_size must be at least 1")
    if reason := BACKENDS["triton"].missing():
        parser.error(reason)

    step = options.batch_size, getattr(torch, options.precision)
    plain = count_step(torchvision_bc100(), *step)
    rows = {
        "torchvision": plain,
        "triton": count_step(DenseNet(), *step),
        "triton, recompute_bottleneck": count_step(DenseNet(recompute_bottleneck=True), *step),
    }
    print(f"BC-100, batch {options.batch_size}, {options.precision}: counts, not timings\n")
    print("| | operator calls | launches | MiB, one-pass norm | MiB, two-pass norm |")
    print("|---|--:|--:|--:|--:|")
    for name, counts in rows.items():
        cells = [f"{n:,.0f} ({n / base:.3f})" for n, base in zip(_row(counts), _row(plain))]
        print(f"| {name} | {' | '.join(cells)} |")


def _row(counts: Counts) -> list[float]:
    return [counts.calls, counts.launches, counts.bytes / MIB, (counts.bytes + counts.reread) / MIB]


if __name__ == "__main__":
    main()
