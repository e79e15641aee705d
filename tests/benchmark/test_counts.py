"""What the torch backend would ask of a GPU, beside torchvision's checkpointing."""

import json

import pytest
import torch

from densenet_efficient import measure_memory
from densenet_efficient.benchmark import counts
from densenet_efficient.benchmark.twins import NETWORKS
from densenet_efficient.kernels.selection import BACKENDS


def step(row, preset, batch, precision, side=None):
    shape, _, usual, _ = NETWORKS[preset]
    return counts.Step(row, shape, (batch, *[side or usual] * 2), precision)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("preset", NETWORKS)
def test_shares_of_checkpointing(preset, precision):
    """Bytes are linear in the batch, so two small batches give those of the usual one."""
    smallest, batch = NETWORKS[preset].smallest_image, NETWORKS[preset].batch_size
    launches, moved = [], []
    for row in ("torch", "torchvision-checkpoint"):
        one, two = (step(row, preset, n, precision).count() for n in (1, 2))
        assert (
            one.launches
            == two.launches
            == step(row, preset, 9, precision, 2 * smallest).count().launches
        )
        launches.append(one.launches)
        moved.append(one.bytes + (batch - 1) * (two.bytes - one.bytes))
    assert launches[0] <= 0.9 * launches[1]
    assert moved[0] <= 0.9 * moved[1]


def test_peak_in_bfloat16():
    """Float32 is in tests/models/test_memory.py."""
    rows = ("torch", "torchvision-checkpoint")
    ours, theirs = (measure_memory(step(row, "bc100", 8, "bfloat16")) for row in rows)
    assert ours <= 0.65 * theirs


def test_operators_that_write_to_lists():
    x, parts = torch.ones(4, 6), [torch.empty(4, 2), torch.empty(4, 4)]
    for write in (
        lambda: torch.split_with_sizes_copy(x, [2, 4], 1, out=parts),
        lambda: torch._foreach_copy_(parts, parts),
    ):
        with counts.Counter() as counter:
            write()
        assert counter.counts == counts.Counts(1, 1, 2 * x.nbytes)


def test_the_command(capsys):
    counts.main(["--json", "--batch_size", "1", "--precision", "float32"])
    rows = json.loads(capsys.readouterr().out)
    triton = [] if BACKENDS["triton"].missing() else ["triton"]
    assert list(rows) == ["torchvision", "torchvision-checkpoint", "torch", *triton]
    for key in ("launches", "bytes", "tensor_bytes"):
        assert 0 < rows["torch"][key] < rows["torchvision-checkpoint"][key]
