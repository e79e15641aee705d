"""The model behind the counts, and the launches of a BC-100 step."""

import torch

from densenet_efficient.app.benchmark.counts import CountedStep, Counter, Counts
from densenet_efficient.app.benchmark.workload import WORKLOADS
from densenet_efficient.kernels.interface import Filter, Norm, Pending
from densenet_efficient.kernels.triton import launch
from densenet_efficient.kernels.triton.backend import TritonBackend


def counted(function):
    with Counter() as counter, launch.dry_run.set(counter.add_launch):
        function()
    return counter.counts


def test_torch_operators():
    x, weight, ones = torch.randn(2, 3, 5, 5), torch.randn(4, 3, 1, 1), torch.ones(3)
    y, other = torch.randn(2, 4, 5, 5), torch.empty_like(x)
    assert counted(lambda: x.transpose(0, 1)) == Counts(1, 0, 0)
    assert counted(x.relu_) == counted(lambda: other.copy_(x)) == Counts(1, 1, 2 * x.nbytes)

    geometry = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, True, False]
    both = counted(lambda: torch.ops.aten.convolution_backward(y, x, weight, *geometry))
    assert both == Counts(1, 2, 2 * (x.nbytes + y.nbytes + weight.nbytes))
    norm = counted(lambda: torch.native_batch_norm(x, ones, ones, None, None, True, 0.1, 1e-5))
    assert norm == Counts(1, 1, 2 * x.nbytes + 4 * ones.nbytes, reread=x.nbytes)


def test_adding_to_the_gradient_buffer_counts_reading_it():
    backend = TritonBackend(2, (5, 5), torch.float16, torch.device("cpu"))
    into, grad = (
        Pending(backend.empty(n, torch.float32), backend.empty(n, torch.float16), *torch.ones(3, n))
        for n in (12, 8)
    )
    arguments = (
        Norm(*torch.ones(4, 12), 1e-5, True),
        Filter(torch.ones(8, 12, 1, 1), (1, 1)),
        grad,
        into,
    )
    overwriting = counted(lambda: backend.conv_backward(*arguments, False, True))
    adding = counted(lambda: backend.conv_backward(*arguments, True, True))
    assert overwriting.bytes > sum(x.nbytes for x in (*into[:5], *grad[:5]))
    # The first call also zeroed the tickets.
    assert adding.bytes == overwriting.bytes + into.sums.nbytes - backend._tickets.nbytes


def count(row, batch, precision):
    return CountedStep(
        row, WORKLOADS["bc100"]._replace(batch_size=batch, precision=precision)
    ).count()


def test_bc100_takes_at_most_half_the_launches_of_torchvision():
    for precision in ("float32", "bfloat16"):
        fused, plain = (count(row, 2, precision) for row in ("triton", "torchvision"))
        assert 2 * fused.launches <= plain.launches


def test_bc100_moves_at_most_half_the_bytes_of_torchvision():
    """At the paper's batch. Half of it misses, as the weights' partial sums do not shrink."""
    fused, plain = (count(row, 64, "bfloat16") for row in ("triton", "torchvision"))
    assert 2 * fused.bytes <= plain.bytes
