"""A GPU step's allocations, replayed through a model of torch's CUDA caching allocator.

The rules are the defaults of c10/cuda/CUDACachingAllocator.cpp. cuDNN's workspace and temporaries
inside operators are left out.
"""

import bisect
import functools
import gc
import itertools
import weakref

import pytest
import torch

from densenet_efficient._trees import tensors_in
from densenet_efficient.app.benchmark.counts import CountedStep, Counter
from densenet_efficient.app.benchmark.workload import PRESETS
from densenet_efficient.kernels.accelerator import as_with_cudnn
from densenet_efficient.memory.budget import for_tensors

MIB = 2**20
BC250 = {"growth_rate": 24, "block_config": [41] * 3, "num_init_features": 48}
# Each is traced at a small side, whose images have 1 / scale of the usual positions.
NETWORKS = {
    "bc100": (PRESETS["bc100"]._replace(image_size=4), 64),
    "densenet121": (PRESETS["densenet121"]._replace(image_size=32), 49),
    "bc250": (PRESETS["bc100"].with_network(BC250)._replace(image_size=4), 64),
}


class Trace(Counter):
    """Lists (name, bytes) for each new storage, and (name, 0) when it is freed."""

    def __init__(self):
        super().__init__()
        self.events, self.names = [], itertools.count()

    def run(self, func, args, kwargs):
        known = {x.untyped_storage() for x in tensors_in((args, list(kwargs.values())))}
        result = super().run(func, args, kwargs)
        for storage in dict.fromkeys(x.untyped_storage() for x in tensors_in(result)):
            if storage not in known and storage.nbytes():
                name = next(self.names)
                weakref.finalize(storage, self.events.append, (name, 0))
                self.events.append((name, storage.nbytes()))
        return result


@functools.cache
def traced(network, row, recompute, batch):
    workload = NETWORKS[network][0]._replace(batch_size=batch, precision="bfloat16")
    step = CountedStep(row, workload, recompute)
    gc.collect()
    with Trace() as trace, as_with_cudnn.set(True):
        step()
    return list(trace.events)


def allocations(network, row, recompute, batch):
    """Those of a full-size step: every size is linear in the number of positions."""
    two, three = (traced(network, row, recompute, n) for n in (2, 3))
    before, further = {name: size for name, size in two if size}, batch * NETWORKS[network][1] - 2
    assert before.keys() == dict(three).keys()
    events = [(name, n and before[name] + (n - before[name]) * further) for name, n in three]
    return events + [(name, 0) for name, size in events if size]


class Allocator:
    def __init__(self, capacity):
        self.capacity, self.reserved, self.top = capacity, 0, 0
        self.pools = {True: [], False: []}  # free (size, address), by whether they are small
        self.free_at, self.free_until, self.segments = {}, {}, {}

    def allocate(self, size):
        size = -(-size // 512) * 512
        small = size <= MIB
        pool = self.pools[small]
        if not pool or pool[-1][0] < size:
            rounded = 20 * MIB if MIB < size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB
            self._reserve(rounded, small)
        found, address = pool[bisect.bisect_left(pool, (size, 0))]
        self._take(address, small)
        if found - size < (512 if small else MIB + 1):
            return address, found, small
        self._put(address + size, found - size, small)
        return address, size, small

    def free(self, address, size, small):
        if address + size in self.free_at:
            size += self._take(address + size, small)
        if address in self.free_until:
            address = self.free_until[address]
            size += self._take(address, small)
        self._put(address, size, small)

    def _reserve(self, size, small):
        if self.reserved + size > self.capacity:
            for address, (whole, pool) in list(self.segments.items()):
                if self.free_at.get(address) == whole:
                    self.reserved -= self._take(address, pool)
                    del self.segments[address]
        if self.reserved + size > self.capacity:
            raise MemoryError
        self.segments[self.top] = size, small
        self._put(self.top, size, small)
        self.reserved, self.top = self.reserved + size, self.top + size + 1

    def _put(self, address, size, small):
        self.free_at[address], self.free_until[address + size] = size, address
        bisect.insort(self.pools[small], (size, address))

    def _take(self, address, small):
        size = self.free_at.pop(address)
        del self.free_until[address + size]
        self.pools[small].remove((size, address))
        return size


def peak_of(events):
    live, total, peak = {}, 0, 0
    for name, size in events:
        total += size - live.pop(name, 0)
        live[name], peak = size, max(peak, total)
    return peak


def fits(events, capacity):
    allocator, live = Allocator(capacity), {}
    try:
        for name, size in events * 3:
            if size:
                live[name] = allocator.allocate(size)
            elif name in live:
                allocator.free(*live.pop(name))
    except MemoryError:
        return False
    return True


@pytest.mark.parametrize(
    "network", ["bc100", "densenet121", pytest.param("bc250", marks=pytest.mark.slow)]
)
def test_a_step_needs_little_more_than_its_tensors(network):
    for batch in (128, 512):
        events = allocations(network, "torch", False, batch)
        assert fits(events, 1.2 * peak_of(events)) and not fits(events, peak_of(events))


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    ("row", "recompute"),
    [("torch", False), ("torch", True), ("torchvision", False), ("torchvision-checkpoint", False)],
)
def test_a_budget_leaves_the_allocator_enough_room(network, row, recompute):
    for batch in (16, 24, 40, 64, 100, 200, 333, 512, 1400):
        events = allocations(network, row, recompute, batch)
        peak = peak_of(events)

        def allowed(room):
            return for_tensors(room, torch.device("cuda"), "checkpoint" in row)

        assert fits(events, bisect.bisect_left(range(2**40), peak, key=allowed)), batch
