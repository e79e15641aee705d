"""What the torch backend would ask of a GPU, beside torchvision's checkpointing."""

import json

import pytest
import torch

from densenet_efficient import measure_memory
from densenet_efficient.app.benchmark import counts
from densenet_efficient.app.benchmark.workload import WORKLOADS
from densenet_efficient.app.cli import main
from densenet_efficient.kernels.selection import BACKENDS


def step(row, preset, batch, precision, side=None):
    sizes = {"batch_size": batch, "image_size": side or WORKLOADS[preset].image_size}
    return counts.CountedStep(row, WORKLOADS[preset]._replace(precision=precision, **sizes))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("preset", WORKLOADS)
def test_bytes_beside_checkpointing(preset, precision):
    """They are linear in the batch, so two small batches give those of the usual one."""
    moved = []
    for row in ("torch", "torchvision-checkpoint"):
        one, two = (step(row, preset, n, precision).count() for n in (1, 2))
        moved.append(one.bytes + (WORKLOADS[preset].batch_size - 1) * (two.bytes - one.bytes))
    assert moved[0] <= 0.9 * moved[1]


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("preset", WORKLOADS)
def test_launches_beside_checkpointing(monkeypatch, preset, precision):
    """On tiny images, but with every reduction counted as a large one."""
    monkeypatch.setattr(counts, "SMALL_REDUCTION", 0)
    rows, side = ("torch", "torchvision-checkpoint"), {"bc100": 8, "densenet121": 64}[preset]
    ours, theirs = (step(row, preset, 2, precision, side).count().launches for row in rows)
    assert ours <= theirs


@pytest.mark.parametrize(
    ("size", "dtype", "expected"),
    [
        ((8, 32, 16, 16), torch.float32, [1, 1, 1]),
        ((8, 32, 16, 16), torch.bfloat16, [4, 3, 3]),
        ((2048, 32), torch.float32, [4, 3, 3]),
        ((1792, 32), torch.float32, [3, 2, 3]),
    ],
)
def test_the_launches_of_a_batch_norm(size, dtype, expected):
    """Forward, backward, and forward in eval mode."""
    x, vectors = torch.randn(size, dtype=dtype, requires_grad=True), torch.ones(4, 32)
    grad, found = torch.ones_like(x), []
    with counts.Counter() as counter:
        out = torch.nn.functional.batch_norm(x, *vectors, training=True)
        found.append(counter.counts.launches)
        torch.autograd.grad(out, x, grad)
        found.append(counter.counts.launches - sum(found))
        torch.nn.functional.batch_norm(x, *vectors)
    assert [*found, counter.counts.launches - sum(found)] == expected


def test_peak_in_bfloat16():
    """Float32 is in tests/models/test_memory.py."""
    rows = ("torch", "torchvision-checkpoint")
    ours, theirs = (measure_memory(step(row, "bc100", 8, "bfloat16")) for row in rows)
    assert ours <= 0.65 * theirs


def test_operators_that_write_to_lists():
    x, parts = torch.ones(4, 6), [torch.empty(4, 2), torch.empty(4, 4)]
    for launches, write in (
        (2, lambda: torch.split_with_sizes_copy(x, [2, 4], 1, out=parts)),
        (1, lambda: torch._foreach_copy_(parts, parts)),
    ):
        with counts.Counter() as counter:
            write()
        assert counter.counts == counts.Counts(1, launches, 2 * x.nbytes)


def test_the_command(tmp_path, capsys):
    flags = ["--counts", "--batch_size", "1", "--json", str(tmp_path / "out.json")]
    assert main(["benchmark", *flags]) == 0
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    rows = {row["name"]: row for row in result["rows"]}
    assert f"{rows['torch']['launches']:,}" in capsys.readouterr().out
    triton = [] if BACKENDS["triton"].missing() else ["triton"]
    assert list(rows) == ["torchvision", "torchvision-checkpoint", "torch", *triton]
    for key in ("launches", "moved_bytes", "tensor_bytes"):
        assert 0 < rows["torch"][key] < rows["torchvision-checkpoint"][key]
