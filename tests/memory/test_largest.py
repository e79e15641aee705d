import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from densenet_efficient import DenseNet, largest_batch, measure_memory, use_backend
from densenet_efficient.app.benchmark import contenders
from densenet_efficient.app.cli import main
from densenet_efficient.app.device import memory_format
from densenet_efficient.app.training.config import Config
from densenet_efficient.kernels.accelerator import as_on_accelerator
from densenet_efficient.memory import largest
from densenet_efficient.memory.estimate import VARIANTS, Estimate, parameter_count, smallest_side
from tests.support import needs_native

MIB = 2**20


def step_bytes(model, shape, count, optimizer=None):
    def step():
        images = torch.zeros(count, *shape)
        images = images.contiguous(memory_format=memory_format(images.device, images.dim()))
        F.cross_entropy(model(images), torch.zeros(count, dtype=torch.long)).backward()
        if optimizer:
            optimizer.step()
        model.zero_grad()

    held = [*model.parameters(), *model.buffers()]
    if optimizer:
        step()
        held += [x for state in optimizer.state.values() for x in state.values()]
    return measure_memory(step, "cpu") + sum(x.nbytes for x in held)


def perceptron():
    return nn.Sequential(nn.Linear(256, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Linear(1024, 9))


@pytest.mark.parametrize(
    ("make", "shape", "mib", "adam"),
    [
        (lambda: DenseNet(block_config=(3, 3)), (3, 16, 16), 40, False),
        (lambda: DenseNet(block_config=(3, 3), efficient=False), (3, 16, 16), 60, True),
        (perceptron, (256,), 30, False),
        (perceptron, (256,), 8, True),  # mostly weights and state
        (perceptron, (256,), 3.5, False),
    ],
)
def test_the_step_takes_90_to_100_percent(make, shape, mib, adam):
    model = make().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters()) if adam else None
    example = torch.zeros(2, *shape[1:], shape[0]).movedim(-1, 1)
    count = largest_batch(model, example, mib * MIB, optimizer=optimizer)
    assert optimizer is None or not optimizer.state
    assert 0.9 <= step_bytes(model, shape, count, optimizer) / (mib * MIB) <= 1


def test_the_budget_is_not_allocated(monkeypatch):
    peaks = []
    monkeypatch.setattr(
        largest, "measure_memory", lambda *a: peaks.append(measure_memory(*a)) or peaks[-1]
    )
    model, example = perceptron(), torch.zeros(1, 256)
    small = largest_batch(model, example, 40 * MIB)
    assert max(peaks) < 20 * MIB
    monkeypatch.setattr(largest, "_ENOUGH_BYTES", 16 * MIB)
    assert largest_batch(model, example, 2**40) / small == pytest.approx(2**40 / 39 / MIB, rel=0.05)
    assert max(peaks) < 40 * MIB
    assert largest_batch(model, example, 2**40, limit=7) == 7
    assert largest_batch(model, example, MIB) == 0


def test_the_model_is_left_as_it_was():
    model = DenseNet(block_config=(2, 2), drop_rate=0.2)
    model.features.transition1.eval()
    example = torch.randn(2, 3, 8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    model(example).sum().backward()
    optimizer.step()

    def state():
        tensors = model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()
        return copy.deepcopy(
            (tensors, [m.training for m in model.modules()], optimizer.state_dict()["state"])
        )

    before = state()
    with torch.no_grad():
        assert largest_batch(model, example, 4 * MIB, optimizer=optimizer) > 2
    with pytest.raises(ZeroDivisionError):
        largest_batch(model, example, 4 * MIB, loss=lambda _: 1 / 0)
    torch.testing.assert_close(state(), before, atol=0, rtol=0)


def test_several_inputs_and_outputs():
    class Pair(nn.Bilinear):
        def forward(self, a, b):
            return {"out": [super().forward(a, b)], "index": a.long()}

    example = torch.zeros(3, 4), torch.zeros(3, 5)
    counts = [largest_batch(Pair(4, 5, 6), example, size * MIB) for size in (1, 2)]
    assert counts[1] == pytest.approx(2 * counts[0], rel=0.02)
    with pytest.raises(ValueError, match="budget_bytes"):
        largest_batch(Pair(4, 5, 6), example, "1GB")


@pytest.mark.parametrize(
    "settings", [{"depth": 22}, {"depth": 13, "bottleneck": False}, {"model": "densenet121"}]
)
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_the_formula_counts_every_parameter(settings, dims):
    network = Config(**settings).architecture(7, 1) | {
        "spatial_dims": dims,
        "small_inputs": dims == 2,
    }
    with torch.device("meta"):
        assert parameter_count(network) == sum(p.numel() for p in DenseNet(**network).parameters())


@pytest.mark.parametrize("small_inputs", [True, False])
def test_the_formula_knows_the_smallest_images(small_inputs):
    network = Config(depth=10, small_inputs=small_inputs).architecture(2, 1)
    model, one, two = DenseNet(**network).eval(), *(smallest_side(network, n) for n in (1, 2))
    maps = [model.forward_features(torch.zeros(1, 1, n, n)) for n in (one, two - 1, two)]
    assert [x.shape[-1] for x in maps] == [1, 1, 2]
    with pytest.raises(ValueError, match="too small"):
        model(torch.zeros(1, 1, one - 1, one - 1))


NAMES = dict(zip(VARIANTS, ("plain", "torchvision-checkpoint", "efficient", "efficient-recompute")))


@needs_native
@pytest.mark.parametrize("variant", VARIANTS[2:])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_formula_knows_where_the_stem_is_recomputed(device, variant):
    """The stem is most of this network, so the formula is off by half or more if it does not."""
    network = Config(block_config="2,2", growth_rate=8, small_inputs=False).architecture(2, 1)
    network |= {"num_init_features": 64, "spatial_dims": 3}
    model = contenders.build(NAMES[variant], network).to(memory_format=torch.channels_last_3d)
    on_cpu = device == "cpu"
    with use_backend("native" if on_cpu else "torch"), as_on_accelerator.set(not on_cpu):
        two, four = (step_bytes(model, (1, 32, 32, 32), count) for count in (2, 4))
    estimate = Estimate(network, 32, variant, "float32", torch.device(device), 0)
    assert estimate.image_bytes == pytest.approx((four - two) / 2, rel=0.2)


@pytest.mark.parametrize(("dims", "size", "images"), [(2, 64, 24), (3, 32, 4)])
def test_what_plan_prints_fits(capsys, dims, size, images):
    flags = "--block_config 2,4,6 --growth_rate 8 --no-small_inputs --momentum 0 --budget 48MiB"
    sizes = f"--spatial_dims {dims} --image_size {size} --batch_size {images} --device cpu"
    assert main(["plan", *flags.split(), *sizes.split()]) == 0
    rows = re.findall(r"^(\w+) +(\d+) +(\d+) +\d+ +([\d,]+)$", capsys.readouterr().out, re.M)
    assert [row[0] for row in rows] == ["plain", "checkpointed", "default", "recompute_bottleneck"]

    def share(name, blocks="2,4,6", count=images, side=size):
        network = Config(block_config=blocks, growth_rate=8, small_inputs=False).architecture(10, 3)
        model = contenders.build(name, network | {"spatial_dims": dims})
        model.to(memory_format=memory_format(torch.device("cpu"), dims + 2))
        return step_bytes(model, (3, *[side] * dims), count) / (48 * MIB)

    for name, (_, batch, side, blocks) in zip(NAMES.values(), rows):
        assert 0.9 <= share(name, count=int(batch)) <= 1, name
        assert 0.8 <= share(name, side=int(side)) <= 1, name
        assert 0.75 <= share(name, blocks) <= 1, name


def test_the_checkpointed_volume_network_is_the_plain_one():
    network = Config(block_config="2,2", growth_rate=4).architecture(5, 1) | {"spatial_dims": 3}
    plain, peer = (contenders.build(name, network) for name in ("plain", "torchvision-checkpoint"))
    x = torch.randn(2, 1, 8, 8, 8)
    torch.testing.assert_close(peer(x), plain(x))
    assert step_bytes(peer, x.shape[1:], 2) < step_bytes(plain, x.shape[1:], 2)
