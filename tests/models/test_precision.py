"""Float32 and the halves: never much further from float64 than the plain network is."""

import contextlib
import copy
import functools

import pytest
import torch

from densenet_efficient import DenseBlock, DenseNet
from tests.support import images, loss_of, plainly, relative_error, routes, small, step


@functools.cache
def reference(device):
    """65,536 positions: at a few hundred, even sums kept in bfloat16 would pass."""
    torch.manual_seed(0)
    model = small(device, growth_rate=6, block_config=(4, 2), num_init_features=8)
    x = images(device, (64, 3, 32, 32))
    return model, x, step(copy.deepcopy(model), x, plainly)


def gradient_error(result, exact):
    names = [name for name in exact if name.endswith(".grad")]
    return relative_error(
        *(torch.cat([r[name].flatten() for name in names]) for r in (result, exact))
    )


@pytest.mark.parametrize("whole", [False, True], ids=["autocast", "cast whole"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves(narrow_engine, dtype, whole):
    if (narrow_engine.backend, dtype) == ("native", torch.float16):
        pytest.skip("float16 runs on the torch backend")
    model, x, exact = reference(narrow_engine.device)
    stored = dtype if whole else torch.float32

    def run(route):
        @contextlib.contextmanager
        def context():
            with route(), torch.autocast(narrow_engine.device, dtype, enabled=not whole):
                yield

        result = step(copy.deepcopy(model).to(stored), x.to(stored), context)
        assert result["out"].dtype == dtype
        return result

    ours, plain = run(narrow_engine), run(plainly)
    assert {key: value.dtype for key, value in ours.items()} == {
        k: v.dtype for k, v in plain.items()
    }
    assert gradient_error(ours, exact) <= 2 * gradient_error(plain, exact)


def test_float32(narrow_engine):
    model, x, exact = reference(narrow_engine.device)
    result = step(copy.deepcopy(model).float(), x.float(), narrow_engine)
    assert relative_error(result["out"], exact["out"]) < 1e-5
    assert gradient_error(result, exact) < 1e-3  # a value near zero may fall either side of a ReLU


def test_a_large_mean(narrow_engine):
    block = DenseBlock(1, 4).to(narrow_engine.device)
    x = (torch.randn(16, 4, 32, 32) + 1000).to(
        narrow_engine.device, memory_format=torch.channels_last
    )
    exact = step(copy.deepcopy(block).double(), x.double(), plainly)
    result = step(block, x, narrow_engine)
    name = "denselayer1.norm1.running_var"
    assert relative_error(result[name], exact[name]) < 1e-6
    assert relative_error(result["out"][:, 4:], exact["out"][:, 4:]) < 2e-4


def test_a_float32_input_under_autocast():
    block, x = DenseBlock(2, 3), torch.randn(4, 3, 8, 8)
    with torch.autocast("cpu"):
        assert routes(block, x) == ["layerwise"]
        ours = block(x)
        with plainly():
            torch.testing.assert_close(ours, block(x), atol=0.05, rtol=0.05)


def test_grad_scaler_skips_overflows_and_then_steps(device):
    model, x = small(device).float(), images(device).float()
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler(device, 2.0**24),
    )
    weight, moved = model.features.denseblock1.denselayer1.conv1.weight, []
    for _ in range(16):
        before = weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = loss_of(model(x))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(weight, before))
    assert not moved[0] and any(moved)
    assert all(p.isfinite().all() for p in model.parameters())


def test_bfloat16_volumes_of_depth_2(fused):
    """At that depth torch's own CPU convolution gives garbage for its weight's gradient."""
    block, x = DenseBlock(1, 4, spatial_dims=3, act_layer=torch.nn.SiLU), torch.randn(2, 4, 2, 3, 8)
    block, x = block.to(fused.device), x.to(fused.device, torch.bfloat16)
    exact = step(copy.deepcopy(block).double(), x.double(), plainly)
    for _ in range(3):
        with torch.autocast(fused.device, torch.bfloat16):
            assert gradient_error(step(block, x, fused), exact) < 0.03


@pytest.mark.parametrize("groups", [1, 2])
def test_a_transition_that_pools_a_volume_thin_avoids_half_precision_conv3d(groups):
    model = DenseNet(8, (2, 1), 1.0, 8, spatial_dims=3, in_channels=1, pool_stride=(3, 3, 2))
    model.features.transition1.conv = torch.nn.Conv3d(24, 24, 1, groups=groups)
    trunk, x = model.features[:3], torch.randn(6, 1, 3, 5, 11)
    expected = trunk(x)
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile() as profile:
        actual = trunk(x)
    assert (actual.dtype, actual.shape[2:]) == (torch.bfloat16, (1, 1, 5))
    assert relative_error(actual, expected) < 0.03
    assert sum(event.name == "aten::conv3d" for event in profile.events()) <= 2  # the stem's
