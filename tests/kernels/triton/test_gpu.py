"""What only a GPU can show: streams, graphs, devices, and many programs at once."""

import copy

import pytest
import torch

from densenet_efficient import DenseNet, use_backend
from tests.kernels.triton.cases import SCENARIOS, compare, convolution

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
each_backend = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.fixture(autouse=True)
def _repeatable_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def build(device="cuda"):
    torch.manual_seed(0)
    return DenseNet(block_config=(3, 3)).to(device), torch.randn(32, 3, 32, 32).to(device)


def step(backend, model, x):
    with use_backend(backend):
        out = model(x)
    return out.detach(), *torch.autograd.grad(out.square().sum(), list(model.parameters()))


@each_backend
def test_the_host_never_waits(backend):
    model, x = build()
    step(backend, model, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = step(backend, model, x)[0]
        with pytest.raises(RuntimeError, match="synchronizing"):
            out.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_backend
def test_a_step_replays_from_a_cuda_graph(backend):
    """A capture runs on a stream of its own, so it misses a launch on any other."""
    model, x = build()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(backend, model, x)
    torch.cuda.current_stream().wait_stream(stream)
    eager = copy.deepcopy(model)
    with torch.cuda.graph(graph):
        results = step(backend, model, x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(results, step(backend, eager, x))
        torch.testing.assert_close(model.state_dict(), eager.state_dict())


# Sums over so many positions would overflow a weight gradient in float16.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SCENARIOS)
def test_enough_positions_to_give_every_program_several_tiles(name, dtype):
    compare(SCENARIOS[name], 1, dtype, "cuda", tolerance=2e-4, batch=67, shape=[33, 35])


@pytest.mark.parametrize(("seed", "outputs"), [(1, 48), (1, 128), (2, 47), (2, 127)])
def test_tf32_products(seed, outputs):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        compare(convolution(1, outputs), seed, torch.float32, "cuda", tolerance=5e-3)


def test_every_run_gives_the_same_bits():
    """Hundreds of programs hand their sums to the last of them; a race would show here."""
    model, x = build()
    first = step("triton", model, x)
    for _ in range(50):
        torch.testing.assert_close(step("triton", model, x), first, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_follow_the_tensors_to_another_device():
    there = step("triton", *build("cuda:1"))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(there, step("triton", *build()), check_device=False)
