"""Every route against torchvision, in float64."""

import contextlib
import copy
import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from densenet_efficient import DenseBlock, Transition, use_route
from tests.support import (
    images,
    loss_of,
    matches_plain,
    plainly,
    same,
    scramble,
    small,
    state,
    step,
    twins,
)


def norms(model):
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


def train(model, batches, forward=contextlib.nullcontext):
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.01)
    history = []
    for x in batches:
        history.append(step(model, x, forward))
        optimizer.step()
    return history


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("small_inputs", [False, True])
def test_training_steps(engine, small_inputs, recompute, layout):
    ours, theirs = twins(engine.device, small_inputs, recompute_bottleneck=recompute)
    sizes = [(3, 3, 21, 26), (1, 3, 17, 12), (4, 3, 16, 16)]
    batches = [images(engine.device, size).contiguous(memory_format=layout) for size in sizes]
    same(train(ours, batches, engine), train(theirs, batches))


def test_efficient_false():
    ours, theirs = twins(efficient=False)
    batches = [images(), images()]
    same(train(ours, batches), train(theirs, batches))


def cumulative(model):
    for norm in norms(model):
        norm.momentum = None


def mixed(model):
    choose = random.Random(0)
    for norm in norms(model):
        norm.train(choose.random() < 0.5)
        norm.eps, norm.momentum = choose.choice([1e-5, 0.1]), choose.choice([0.1, 0.5, None])
    for parameter in model.parameters():
        parameter.requires_grad_(choose.random() < 0.5)


def untracked(model):
    for index, norm in enumerate(norms(model)):
        norm.track_running_stats = False
        norm.train(index % 2 == 0)
        if index % 3 == 0:
            norm.running_mean = norm.running_var = norm.num_batches_tracked = None


def no_affine(model):
    for index, norm in enumerate(norms(model)):
        norm.bias = None
        norm.weight = None if index % 2 else norm.weight


def zero_scales(model):
    for norm in norms(model):
        norm.weight.data[::2] = 0


@pytest.mark.parametrize(
    "change",
    [
        cumulative,
        mixed,
        untracked,
        no_affine,
        zero_scales,
        nn.Module.eval,
        lambda m: m.features.requires_grad_(False),
    ],
)
def test_norm_settings(engine, change):
    ours, theirs = twins(engine.device)
    change(ours), change(theirs)
    batches = [images(engine.device) for _ in range(3)]
    same(train(ours, batches, engine), train(theirs, batches))


def test_two_forwards_and_a_retained_graph(engine):
    first, second = images(engine.device), images(engine.device, (2, 3, 18, 18))

    def run(model, forward):
        with forward():
            loss = loss_of(model(first)) + loss_of(model(second)).square()
        loss.backward(retain_graph=True)
        once = state(model)
        loss.backward()
        return once, state(model)

    ours, theirs = twins(engine.device, recompute_bottleneck=True)
    same(run(ours, engine), run(theirs, contextlib.nullcontext))


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dropout_masks_and_formats(engine, layout, weights):
    if (
        engine.route == "fused"
        and engine.device != "cpu"
        and torch.channels_last in (layout, weights)
    ):
        pytest.skip("cuDNN has no float64 channels-last, so this is not fused")
    ours, theirs = (
        model.to(memory_format=weights) for model in twins(engine.device, drop_rate=0.3)
    )
    x = images(engine.device).contiguous(memory_format=layout)
    same(step(ours, x, engine), step(theirs, x))
    with engine():
        assert ours.features(x).stride() == theirs.features(x).stride()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_block_and_transition_alone(engine, layout):
    x = images(engine.device, (2, 5, 7, 6)).contiguous(memory_format=layout)
    for module in (DenseBlock(3, 5, growth_rate=3), Transition(5, 2)):
        matches_plain(scramble(module).double().to(engine.device), x, engine)
        with engine():  # cuDNN has no float64 channels-last
            result = step(module.float(), x.float())
        assert result["out"].is_contiguous(memory_format=layout)
        assert result["input_grad"].is_contiguous(memory_format=layout)


@st.composite
def networks(draw):
    axes = draw(st.integers(1, 3))
    arguments = {
        "growth_rate": draw(st.integers(1, 9)),
        "block_config": draw(st.lists(st.integers(1, 3), min_size=1, max_size=2)),
        "compression": draw(st.sampled_from([0.5, 0.8, 1.0])),
        "num_init_features": draw(st.integers(1, 19)),
        "bn_size": draw(st.integers(1, 4)),
        "drop_rate": draw(st.sampled_from([0.0, 0.25])),
        "drop_after": draw(st.sampled_from(["layer", "conv"])),
        "in_channels": draw(st.integers(1, 3)),
        "spatial_dims": axes,
        "pool_stride": tuple(draw(st.integers(1, 2)) for _ in range(axes)),
        **{
            key: draw(st.booleans())
            for key in ("small_inputs", "bottleneck", "recompute_bottleneck")
        },
    }
    least = 2 if arguments["small_inputs"] else 5
    shape = [draw(st.integers(least, (70, 22, 10)[axes - 1])) for _ in range(axes)]
    return (
        arguments,
        (draw(st.integers(2, 4)), arguments["in_channels"], *shape),
        draw(st.booleans()),
    )


@settings(max_examples=40)
@given(networks())
def test_drawn_networks(engine, drawn):
    arguments, size, channels_last = drawn
    torch.manual_seed(0)
    model, x = small(engine.device, **arguments), images(engine.device, size)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    # With dropout some formats are not fused, so there the route is left to choose.
    free = engine.route == "fused" and arguments["drop_rate"] and channels_last
    expected = step(copy.deepcopy(model), x, plainly)
    same(step(model, x, contextlib.nullcontext if free else engine), expected, 1e-8)


def test_dropping_everything(engine):
    block = DenseBlock(2, 3, drop_rate=1.0).double().to(engine.device)
    matches_plain(block, images(engine.device), engine)


def test_an_empty_batch():
    assert small().eval()(images(size=(0, 3, 8, 8))).shape == (0, 5)


@pytest.mark.parametrize("training", [False, True])
def test_nan_spreads_as_in_the_plain_network(engine, training):
    model, x = (
        small(engine.device, small_inputs=False).train(training),
        images(engine.device, (3, 3, 64, 64)),
    )
    x[1, 0, 9, 9] = torch.nan
    with engine():
        ours = copy.deepcopy(model).features(x)
    with use_route("plain"):
        assert ours.isnan().any() and torch.equal(ours.isnan(), model.features(x).isnan())


@pytest.mark.parametrize("size", [(1, 3, 1, 2), (2, 3, 4, 4), (2, 1, 6, 1)])
@pytest.mark.parametrize("channels", [*itertools.product((1, 2), (1, 2), (0.3, 1.0))], ids=str)
def test_dropout_masks_where_either_format_fits(channels, size):
    (first, growth, compression), formats = channels, (torch.contiguous_format, torch.channels_last)
    options = {"num_init_features": first, "growth_rate": growth, "compression": compression}
    for layout, weights, stride in itertools.product(formats, formats, ((1, 1), size[2:])):
        if size[0] == 1 and stride != (1, 1):
            continue  # one value a channel
        model = small(
            **options,
            block_config=(3, 2),
            bn_size=1,
            in_channels=size[1],
            drop_rate=0.3,
            pool_stride=stride,
        )
        matches_plain(model.to(memory_format=weights), images(size=size).to(memory_format=layout))
