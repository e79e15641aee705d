"""Memory on an accelerator that has a caching allocator."""

import math
import re

import pytest
import torch
from torch import nn

from densenet_efficient import DenseNet, largest_batch, measure_memory
from densenet_efficient._device import memory_of
from densenet_efficient.app.cli import main
from densenet_efficient.memory.budget import for_tensors

MIB = 2**20


def network(device):
    return DenseNet(8, (3, 3)).to(device), torch.zeros(1, 3, 16, 16, device=device)


def test_the_largest_batch_leaves_room_for_fragmentation(sim):
    model, x = network(sim)
    optimizer = torch.optim.AdamW(model.parameters())
    before = torch.accelerator.memory_allocated() - sum(p.nbytes for p in model.parameters())
    count = largest_batch(model, x, 40 * MIB, optimizer=optimizer)
    torch.ops.sim.set_capacity(before + int(for_tensors(40 * MIB, sim)) + MIB // 4)
    for _ in range(2):
        model(x.repeat(count, 1, 1, 1)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    with pytest.raises(torch.OutOfMemoryError):
        model(x.repeat(count * 9 // 8, 1, 1, 1)).sum().backward()


def test_the_default_budget_is_most_of_the_free_memory(sim):
    model, x = network(sim)
    torch.ops.sim.set_capacity(torch.accelerator.memory_allocated() + 40 * MIB)
    assert largest_batch(model, x) == pytest.approx(largest_batch(model, x, 38 * MIB), abs=1)


def test_right_after_running_out_of_memory(sim):
    model, x = network(sim)
    expected = largest_batch(model, x, 28 * MIB)
    torch.ops.sim.set_capacity(torch.accelerator.memory_allocated() + 32 * MIB)
    blocks = []
    with pytest.raises(torch.OutOfMemoryError):
        while True:
            blocks.append(torch.empty(2**14, device=sim))
    blocks.clear()
    assert torch.accelerator.get_memory_info()[0] < MIB < 31 * MIB < memory_of(sim)[0]
    assert largest_batch(model, x, 28 * MIB) == expected > 20


def test_the_autotuners_workspace_is_not_counted(sim, monkeypatch):
    model, x = network(sim)
    expected, seen = largest_batch(model, x, 16 * MIB), set()

    def tune(_, inputs):
        if len(inputs[0]) not in seen:
            seen.add(len(inputs[0]))
            torch.empty(64 * MIB, dtype=torch.uint8, device=sim)

    model.register_forward_pre_hook(tune)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert largest_batch(model, x, 16 * MIB) == expected


def test_no_tensor_of_a_batch_norm_reaches_2_to_the_31_elements(sim, monkeypatch):
    monkeypatch.setattr("densenet_efficient.memory.largest._ENOUGH_BYTES", MIB)
    model, x = network(sim)
    widest = (24 + 3 * 8) * 16 * 16  # the first block's features
    assert largest_batch(model, x, 2**42) == (2**31 - 1) // widest
    assert largest_batch(nn.Conv2d(3, 48, 1).to(sim), x, 2**42) > 2**31 // widest


def test_nor_does_one_at_the_side_that_plan_gives(sim, monkeypatch, capsys):
    monkeypatch.setattr("densenet_efficient.app.benchmark.capacity._LARGEST_PROBE", 0)
    flags = "--block_config 3,3 --growth_rate 8 --batch_size 2 --budget 100000 --device sim"
    assert main(["plan", *flags.split()]) == 0
    batch, side = re.search(r"^default +~(\d+) +(\d+)", capsys.readouterr().out, re.M).groups()
    features = 16 + 3 * 8
    assert int(batch) == (2**31 - 1) // (features * 32**2)
    assert int(side) == math.isqrt((2**31 - 1) // (2 * features))


def test_the_device_is_measured_unless_the_work_is_on_the_cpu(sim):
    assert measure_memory(lambda: (torch.empty(4), torch.empty(256, device=sim))) == 1024
    assert measure_memory(lambda: torch.empty(4)) == 16
    with pytest.raises(ValueError, match="xpu is not available"):
        measure_memory(lambda: None, "xpu")
