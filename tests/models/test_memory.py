"""Peak tensor bytes, on the real networks."""

import functools
import gc

import pytest
import torch

from densenet_efficient import DenseBlock, DenseNet, convert, measure_memory, use_backend, use_route
from densenet_efficient.app.benchmark.contenders import Contender
from densenet_efficient.app.benchmark.workload import Workload
from densenet_efficient.kernels.accelerator import as_on_accelerator
from densenet_efficient.models.presets import IMAGENET
from tests.support import needs_native

COMMON = {"bottleneck": True, "spatial_dims": 2}
BC100 = {"growth_rate": 12, "block_config": (16,) * 3, "num_init_features": 24, "num_classes": 10}
WORKLOADS = {
    "bc100": ({**BC100, "small_inputs": True, **COMMON}, 64, 32),
    "densenet121": ({**IMAGENET["densenet121"], **COMMON}, 16, 224),
}


def peak(network, contender):
    workload = Workload(*WORKLOADS[network], "float32", "cpu", True)
    return measure_memory(Contender(contender, workload, channels_last=True))


checkpointed = functools.cache(lambda network: peak(network, "torchvision-checkpoint"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", [pytest.param("native", marks=needs_native), "torch", "torch as on a GPU"]
)
@pytest.mark.parametrize(
    ("network", "contender", "share"),
    [
        ("bc100", "efficient", 0.50),
        ("bc100", "efficient-recompute", 0.22),
        ("densenet121", "efficient", 0.55),
        ("densenet121", "efficient-recompute", 0.30),
    ],
)
def test_share_of_checkpointing(network, contender, share, backend):
    with use_backend(backend.split()[0]), as_on_accelerator.set("GPU" in backend):
        ours = peak(network, contender)
    assert ours <= share * (1 if backend == "native" else 1.2) * checkpointed(network)


@pytest.mark.parametrize(
    ("route", "backend", "layers"),
    [
        pytest.param("fused", "native", 83, marks=needs_native),  # doubled, that is BC-1000
        ("fused", "torch", 24),
        ("layerwise", "torch", 24),
    ],
)
@pytest.mark.parametrize("recompute", [False, True])
def test_memory_is_linear_in_depth(route, backend, layers, recompute):
    def activations(layers):
        model = DenseNet(12, (layers,) * 3, recompute_bottleneck=recompute)
        x = torch.randn(4, 3, 32, 32)
        with use_route(route), use_backend(backend):
            total = measure_memory(lambda: model(x).sum().backward())
        return total - sum(p.grad.nbytes for p in model.parameters())

    assert activations(2 * layers) <= 2.05 * activations(layers)


@pytest.mark.parametrize("route", ["fused", "layerwise"])
@pytest.mark.parametrize("recompute", [False, True])
def test_nothing_large_outlives_a_step(route, recompute):
    model, x = DenseNet(12, (4, 4), recompute_bottleneck=recompute), torch.randn(32, 3, 32, 32)
    ballast, kept = 2**28, []

    def step_and_then_allocate():
        with use_route(route):
            kept.append(model(x).sum())  # as a training loop holds its last loss
        kept[0].backward()
        model.zero_grad()
        torch.empty(ballast, dtype=torch.uint8)

    gc.disable()
    try:
        left = measure_memory(step_and_then_allocate) - ballast
    finally:
        gc.enable()
    assert 0 <= left < x.nbytes / 3


def test_the_meta_device_is_refused():
    with torch.device("meta"):
        model, x = DenseNet(4, (2, 2)), torch.empty(2, 3, 8, 8)
    with pytest.raises(ValueError, match="on the meta device"):
        measure_memory(lambda: model(x).sum().backward())


def test_the_layerwise_routes_graph_is_linear_in_depth():
    def edges(layers):
        with use_route("layerwise"):
            pending, seen = [DenseBlock(layers, 2, 1, 1)(torch.randn(2, 2, 2, 2)).grad_fn], set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += [following for following, _ in node.next_functions if following]
        return sum(len(node.next_functions) for node in seen)

    assert edges(80) <= 2.05 * edges(40)


def blocks_of(model):
    return [m for m in model.modules() if hasattr(m, "recompute_bottleneck")]


def saved_bytes(model, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda _: 0):
        model(x)
    return sum(sizes)


@pytest.mark.parametrize("backend", [pytest.param("native", marks=needs_native), "accelerator"])
@pytest.mark.parametrize(
    ("blocks", "side", "dtype", "keeps"),
    [
        ((3, 6, 12, 8), 32, torch.float32, True),
        ((6, 6, 6), 19, torch.bfloat16, True),
        ((1, 2, 40), 12, torch.float32, False),  # the peak is in the last block
    ],
)
def test_bottlenecks_are_kept_only_under_the_peak(backend, blocks, side, dtype, keeps):
    model = DenseNet(8, blocks, num_init_features=16, recompute_bottleneck=True).to(dtype)
    x = torch.randn(16, 3, side, side, dtype=dtype)

    def step():
        model.zero_grad(set_to_none=False)  # new gradients would hide a rise
        return measure_memory(lambda: model(x).sum().backward()), saved_bytes(model, x)

    on_accelerator = backend == "accelerator"
    with use_backend("torch" if on_accelerator else backend), as_on_accelerator.set(on_accelerator):
        model(x).sum().backward()
        peak, saved = step()
        grads = [p.grad.clone() for p in model.parameters()]
        for block in blocks_of(model):
            block.recompute_bottleneck = True
        least_peak, least_saved = step()
    assert peak <= least_peak and (saved > least_saved) == keeps
    torch.testing.assert_close(grads, [p.grad for p in model.parameters()], rtol=0, atol=0)


@needs_native
def test_the_kernels_scratch_counts_towards_the_peak():
    """With so few channels, it is a large part of what a later block needs."""
    model = DenseNet(8, (4, 4, 12, 1), 1, 8, 1, recompute_bottleneck=True)
    x, peaks = torch.randn(8, 3, 32, 32), []
    model(x).sum().backward()
    for setting in ("auto", True):
        for block in blocks_of(model):
            block.recompute_bottleneck = setting
        peaks.append(measure_memory(lambda: model(x).sum().backward()))
    assert peaks[0] <= peaks[1]


def test_one_blocks_setting_is_obeyed():
    model, x = DenseNet(4, (4, 2, 2), recompute_bottleneck=True), torch.randn(4, 3, 16, 16)
    first, _, last = blocks_of(model)
    with use_backend("torch"):
        automatic = saved_bytes(model, x)
        last.recompute_bottleneck = True
        lean = saved_bytes(model, x)
        last.recompute_bottleneck, first.recompute_bottleneck = True, False
        assert lean < automatic < saved_bytes(model, x) - 3 * 4 * 16 * 16 * 16 * 4


def test_a_network_with_a_decoder_recomputes_everywhere():
    torchvision = pytest.importorskip("torchvision")
    encoder = torchvision.models.DenseNet(4, (2, 2), 8)
    decoded = torch.nn.Sequential(encoder.features, torch.nn.Conv2d(16, 2, 1))
    for model, setting in ((encoder, "auto"), (decoded, True)):
        convert(model, recompute_bottleneck=True)
        assert [block.recompute_bottleneck for block in blocks_of(model)] == [setting] * 2
