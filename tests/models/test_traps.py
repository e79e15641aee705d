"""Ways in which recomputation over shared memory can give a wrong gradient in silence."""

import contextlib
import copy
import functools
import itertools
import random
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from densenet_efficient import DenseBlock, convert, use_backend, use_route
from densenet_efficient.functional import concat
from densenet_efficient.guards.context import may_use_tf32
from densenet_efficient.kernels.selection import BACKENDS
from densenet_efficient.recompute import agreement
from tests.support import (
    images,
    library,
    loss_of,
    matches_plain,
    needs_native,
    plainly,
    routes,
    same,
    scramble,
    small,
    state,
    step,
    twins,
)


def block(device="cpu", **options):
    return scramble(DenseBlock(3, 3, 2, 4, **options)).double().to(device)


def agree(engine, model, run):
    """`run(model, context)` gives the same on this engine as on the plain route."""
    expected = run(copy.deepcopy(model), plainly)
    same(run(model, engine), expected)


@pytest.mark.parametrize("bottleneck", [True, False])
def test_layers_share_one_feature_buffer_and_one_gradient_buffer(
    primitives, monkeypatch, bottleneck
):
    seen = {"features": [], "gradients": []}
    backend = BACKENDS[primitives.backend]
    conv, conv_backward = backend.conv, backend.conv_backward

    def note(kind, *buffers):
        # Bottlenecks are 8 channels wide; the block's own slices never are.
        seen[kind] += [b.untyped_storage().data_ptr() for b in buffers if b.shape[1] != 8]

    def spy(self, x, norm, weight, out, statistics):
        note("features", x, out)
        return conv(self, x, norm, weight, out, statistics)

    def spy_backward(self, norm, weight, grad, into, *rest):
        note("features", grad.values, into.values)
        note("gradients", grad.sums, into.sums)
        return conv_backward(self, norm, weight, grad, into, *rest)

    monkeypatch.setattr(backend, "conv", spy)
    monkeypatch.setattr(backend, "conv_backward", spy_backward)
    step(block(primitives.device, bottleneck=bottleneck), images(primitives.device), primitives)
    assert [len(pointers) for pointers in seen.values()] == [12, 6]
    assert [len(set(pointers)) for pointers in seen.values()] == [1, 1]


def test_layerwise_layers_share_one_storage(monkeypatch):
    results, original = [], concat._concatenate

    def spy(inputs, storage):
        out = original(inputs, storage)
        results.append(storage._buffer)  # kept, so that no address can come round again
        return out

    monkeypatch.setattr(concat, "_concatenate", spy)
    model = block()
    model.denselayer1.conv2.register_forward_hook(lambda *_: None)
    model(images())
    assert len(results) >= 3 and len({result.data_ptr() for result in results}) == 1


@pytest.mark.parametrize("recompute", [False, True])
def test_backward_leaves_running_statistics_bit_identical(engine, recompute):
    model = small(engine.device, small_inputs=False, recompute_bottleneck=recompute)
    with engine():
        loss = loss_of(model(images(engine.device)))
    before = copy.deepcopy(list(model.buffers()))
    loss.backward()
    same(list(model.buffers()), before, 0)
    assert model.features.denseblock1.denselayer2.norm2.num_batches_tracked == 1


def test_the_incoming_gradient_is_left_alone(engine):
    with engine():
        out = block(engine.device)(images(engine.device))
    incoming = torch.randn_like(out)
    original = incoming.clone()
    out.backward(incoming)
    assert torch.equal(incoming, original)


def test_returned_gradients_and_outputs_outlive_later_calls(engine):
    model, x = block(engine.device), images(engine.device).requires_grad_()
    with engine():
        out = model(x)
        results = [out.detach(), *torch.autograd.grad(loss_of(out), [x, *model.parameters()])]
    kept = copy.deepcopy(results)
    step(model, images(engine.device), engine)
    same(results, kept, 0)


@pytest.mark.parametrize("recompute", [False, True])
def test_under_saved_tensor_hooks(engine, recompute):
    def transposed_copy(x):
        return x.detach().transpose(0, -1).contiguous().transpose(0, -1)

    @contextlib.contextmanager
    def hooked():
        with engine(), torch.autograd.graph.saved_tensors_hooks(transposed_copy, lambda x: x):
            yield

    model = small(engine.device, small_inputs=False, recompute_bottleneck=recompute)
    matches_plain(model, images(engine.device), hooked)


def test_a_saved_tensor_that_changes_type_is_refused(fused):
    model = block(fused.device)
    with fused():
        out = model(images(fused.device))
    model.float()
    with pytest.raises(RuntimeError, match=r"it is now torch\.float32"):
        out.sum().backward()


def test_a_block_used_twice_under_create_graph(engine):
    x = images(engine.device, (2, 3, 5, 4))

    def run(model, forward):
        torch.manual_seed(3)
        with forward():
            loss = loss_of(model(model(x)[:, -3:]))
        grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
        return state(model, first=[grad.detach() for grad in grads])

    agree(engine, block(engine.device, drop_rate=0.3), run)


@pytest.mark.parametrize("starts_training", [True, False])
@pytest.mark.parametrize("recompute", [False, True])
def test_backward_uses_the_state_of_forward(engine, starts_training, recompute):
    model = small(engine.device, drop_rate=0.2, recompute_bottleneck=recompute)
    model.features.norm5 = nn.Identity()  # stock batch norm reads its live running statistics
    model.features.transition1.norm = nn.Identity()
    for module in model.modules():
        if hasattr(module, "norm2") and engine.route == "layerwise" and not recompute:
            module.norm2 = nn.Identity()
    x = images(engine.device)
    expected = step(copy.deepcopy(model).train(starts_training), x, plainly)

    torch.manual_seed(7)
    with engine():
        loss = loss_of(model.train(starts_training)(x))
    model.train()(x * 3 + 1)
    for module in model.train(not starts_training).modules():
        module.eps, module.drop_rate = 0.5, 0.0
    with use_backend("torch"), torch.autocast(engine.device):
        loss.backward()
    for name, parameter in model.named_parameters():
        same(parameter.grad, expected[f"{name}.grad"])


def test_a_changed_weight_is_caught(engine):
    model = block(engine.device)
    with engine():
        out = model(images(engine.device))
    with torch.no_grad():
        model.denselayer2.conv1.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


@pytest.mark.parametrize("recompute", [False, True])
def test_spectral_norm_is_replayed_from_its_earlier_state(recompute):
    model = block(recompute_bottleneck=recompute)
    for layer in model.values():
        spectral_norm(layer.conv1)
        layer.conv1.parametrizations.weight.original.data.normal_()
    matches_plain(model, images(), lambda: use_route("layerwise"))


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * 2


def test_a_subclass_is_not_stock():
    model = block()
    model.denselayer2.norm1 = Doubling(7).double()
    assert routes(model, images()) == ["layerwise"]
    matches_plain(model, images())


@pytest.mark.parametrize("kind", [nn.ReLU, nn.BatchNorm2d, nn.Conv2d, nn.AvgPool2d, nn.MaxPool2d])
def test_a_patched_class_is_not_stock(monkeypatch, kind):
    original = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: original(self, x) * 1.5)
    ours, theirs = twins()
    x = images()
    same(step(ours, x), step(theirs, x))


@pytest.mark.parametrize(
    "path",
    [
        "relu0",
        "denseblock1",
        "denseblock1.denselayer2",
        "denseblock1.denselayer2.norm1",
        "transition1",
        "transition1.conv",
    ],
)
def test_a_patched_instance_is_not_stock(path):
    results, x = [], images()
    for model in twins():
        module = model.features.get_submodule(path)
        module.forward = lambda x, original=module.forward: original(x).sin()
        results.append(step(model, x))
    same(*results)


def test_a_global_hook_is_honoured():
    def scale(module, _, out):
        return out * 1.5 if isinstance(module, (nn.Conv2d, nn.ReLU)) else None

    (ours, theirs), x = twins(), images()
    with nn.modules.module.register_module_forward_hook(scale):
        same(step(ours, x), step(theirs, x))


AROUND = {
    "nothing": lambda function, x: function(x),
    "hooks": lambda function, x: save_on_cpu_around(function, x),
    "a checkpoint": lambda function, x: checkpoint(function, x, use_reentrant=False),
}


def save_on_cpu_around(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


class Sine(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, features):
        return self.layer(features).sin()


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("change", ["activation", "wrapped", "hooked"])
def test_writing_to_what_a_layerwise_block_has_read(around, change):
    model, x, kept = block(), images(), []
    model.denselayer1.relu1 = nn.Mish()
    if change == "wrapped":
        model.denselayer2 = Sine(model.denselayer2)
    if change == "hooked":
        for module in (model.denselayer1.conv2, model.denselayer2):
            module.register_forward_hook(lambda _, __, out: kept.append(out))

    def run(model, forward):
        def residual(leaf):
            h = leaf * 1
            h += model(h)[:, -3:]
            while kept:
                kept.pop().detach().mul_(2)
            return h.sin()

        leaf = x.clone().requires_grad_()
        with forward():
            loss_of(AROUND[around](residual, leaf)).backward()
        return state(model, input_grad=leaf.grad)

    agree(contextlib.nullcontext, model, run)


def test_changing_the_output_or_the_input_in_place(engine):
    x = images(engine.device)

    def run(model, forward):
        leaf = x.clone().requires_grad_()
        with forward():
            given = leaf * 1
            out = model(given).relu_()
        (loss_of(out) + loss_of(given.mul_(2))).backward()
        return state(model, input_grad=leaf.grad)

    agree(engine, block(engine.device), run)


def test_a_plain_forward_survives_a_later_efficient_one(engine):
    x = images(engine.device)

    def run(model, forward):
        with plainly():
            first = model(x)
        with forward():
            second = model(x * 2)
        loss_of(first * second).backward()
        return state(model)

    agree(engine, block(engine.device), run)


@pytest.mark.parametrize("loss", [lambda out: out.sgn().sum(), lambda out: out.sum()])
def test_gradients_with_no_memory_of_their_own(engine, loss):
    x = images(engine.device)

    def run(model, forward):
        with forward():
            loss(model(x._neg_view())).backward()
        return state(model)

    agree(engine, block(engine.device), run)


def test_layers_that_share_a_norm():
    model = block()
    model.denselayer3.norm2 = model.denselayer1.norm2
    matches_plain(model, images())


def test_threads_share_nothing(engine):
    model, inputs, results = (
        small(engine.device).eval(),
        [images(engine.device) for _ in range(4)],
        {},
    )

    def gradients(x, forward):
        with forward():
            return torch.autograd.grad(loss_of(model(x)), list(model.parameters()))

    def work(index):
        results[index] = [gradients(inputs[index], engine) for _ in range(3)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    same(results, {index: [gradients(x, plainly)] * 3 for index, x in enumerate(inputs)})


class Stateful(nn.Module):
    """Keeps its state wherever a copy of its buffers does not reach."""

    def __init__(self, conv):
        super().__init__()
        self.conv, self.norm = spectral_norm(conv), nn.BatchNorm2d(conv.out_channels).double()
        conv.parametrizations.weight.original.data.normal_()
        self.steps = [self.conv, self.norm]
        self.torch, self.python = torch.Generator().manual_seed(1), random.Random(1)
        self.numpy, self.old_numpy = np.random.default_rng(1), np.random.RandomState(1)

    def forward(self, x):
        sources = (random, np.random, self.python, self.numpy, self.old_numpy)
        x = x * torch.rand(x.shape, generator=self.torch) - sum(s.random() for s in sources) / 5
        return self.steps[1](self.steps[0](x.sin()))


def test_state_outside_buffers_is_replayed():
    model, x = block(), images()
    model.denselayer2.conv1 = Stateful(model.denselayer2.conv1)

    def run(model, forward):
        random.seed(0), np.random.seed(0)
        return step(model, x, forward), random.random(), np.random.random()

    agree(contextlib.nullcontext, model, run)


def test_state_that_cannot_be_replayed_raises():
    calls = itertools.count(1)

    class Drifting(nn.Module):
        def forward(self, x):
            return (x * next(calls)).sin()

    model = block()
    model.denselayer2.relu1 = Drifting()
    with pytest.raises(RuntimeError, match="another result when run again"):
        step(model, images())
    model.denselayer2.relu1.register_forward_hook(lambda *_: None)
    step(model, images())


@pytest.mark.parametrize("on_class", [False, True])
def test_a_patched_conv_forward_is_not_stock(monkeypatch, on_class):
    (ours, theirs), x, original = twins(), images(), nn.Conv2d._conv_forward

    def patched(conv, x, weight, bias):
        return original(conv, x.sin(), weight, bias)

    if on_class:
        monkeypatch.setattr(nn.Conv2d, "_conv_forward", patched)
    for model in () if on_class else (ours, theirs):
        conv = model.features.denseblock1.denselayer2.conv1
        conv._conv_forward = functools.partial(patched, conv)
    same(step(ours, x), step(theirs, x))


def test_a_function_mode_is_honoured():
    class Leaky(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is nn.functional.relu:
                return nn.functional.leaky_relu(args[0], 0.3)
            return function(*args, **kwargs or {})

    (ours, theirs), x = twins(), images()
    same(step(ours, x, Leaky), step(theirs, x, Leaky))
    with torch.device("cpu"):
        assert routes(ours, x) == ["fused"] * 2


@needs_native
@pytest.mark.parametrize("child", ["norm1", "conv1"])
def test_freed_storage_raises(child):
    model = block()
    getattr(model.denselayer2, child).weight.untyped_storage().resize_(0)
    with use_backend("native"), pytest.raises(RuntimeError, match="freed"):
        model(images())


@pytest.mark.parametrize(
    ("dtype", "drift"), [(torch.float64, 1e-10), (torch.float32, 1e-4), (torch.bfloat16, 0.03)]
)
def test_state_that_moves_a_little_before_backward_raises(dtype, drift):
    class Scheduled(nn.Module):
        scale = 1.0

        def forward(self, x):
            return x.relu() * Scheduled.scale

    loss = block(act_layer=Scheduled).to(dtype)(images().to(dtype)).sum()
    loss.backward(retain_graph=True)
    Scheduled.scale += drift
    with pytest.raises(RuntimeError, match="another result when run again"):
        loss.backward()


def test_tf32_is_allowed_for_only_where_it_is_on():
    for allowed in (True, False):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            assert may_use_tf32(torch.device("cuda")) == allowed
            assert not may_use_tf32(torch.device("cpu"))


def test_rounding_as_in_tf32_passes_the_replay_check(monkeypatch):
    monkeypatch.setattr(agreement, "may_use_tf32", lambda _: True)
    source = torch.Generator().manual_seed(0)

    class Rounds(nn.Module):
        def forward(self, x):
            return x * (1 + 2**-9 * (2 * torch.rand(x.shape, generator=source) - 1))

    model = block().float()
    model.denselayer2.conv1 = nn.Sequential(Rounds(), model.denselayer2.conv1, Rounds())
    for _ in range(40):
        assert step(model, images().float())["input_grad"].isfinite().all()


@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_under_hooks_that_change_strides(fused, recompute):
    def turned(x):
        return (
            x.transpose(0, -1).contiguous().transpose(0, -1)
            if x.dim() > 1
            else x.repeat_interleave(2)[::2]
        )

    @contextlib.contextmanager
    def hooked():
        with fused(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, turned):
            yield

    torch.compiler.reset()
    model, x = block(fused.device, recompute_bottleneck=recompute), images(fused.device)
    expected = step(copy.deepcopy(model), x, plainly)
    model.compile(fullgraph=True, backend="aot_eager")
    same(step(model, x, hooked), expected)


def scaled(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 1.5


REPLACED = {
    "F.relu": (F, "relu", lambda x, inplace=False: F.softplus(x)),
    "F.relu by another of torch's": (F, "relu", F.silu),
    "what F.silu calls, for a child": (torch._C._nn, "silu", torch.tanh),
    "torch.relu_": (torch, "relu_", torch.tanh),
    **{
        name: (owner, name, scaled(getattr(owner, name)))
        for owner, name in [
            *(
                (F, name)
                for name in ("conv2d", "batch_norm", "avg_pool2d", "max_pool2d", "dropout")
            ),
            *((torch, "cat"), (nn.Sequential, "forward"), (nn.Module, "__call__")),
            (torchvision.models.densenet._DenseLayer, "bn_function"),
        ]
    },
    "a block's forward": (
        torchvision.models.densenet._DenseBlock,
        "forward",
        lambda *a, call=torchvision.models.densenet._DenseBlock.forward: call(*a).sin(),
    ),
    "a class's forward by another's": (nn.ReLU, "forward", nn.SiLU.forward),
    "a function that only a replaced child calls": (F, "mish", lambda x, inplace: x.sin()),
}


@pytest.mark.parametrize("name", REPLACED)
def test_replaced_code_runs_even_if_it_is_gone_by_backward(name):
    theirs, x = twins(drop_rate=0.2)[1], images()
    if "child" in name:
        theirs.features.denseblock1.denselayer1.relu1 = nn.SiLU() if "silu" in name else nn.Mish()
    ours, patched = convert(copy.deepcopy(theirs)), lambda: mock.patch.object(*REPLACED[name])
    same(step(ours, x, patched), step(theirs, x, patched))


def test_a_method_set_on_a_layer():
    theirs, x = twins()[1], images()
    ours = convert(copy.deepcopy(theirs))
    for model in (ours, theirs):
        layer = model.features.denseblock1.denselayer2
        layer.bn_function = lambda xs, layer=layer: layer.conv1(torch.cat(xs, 1).tanh())
    same(step(ours, x), step(theirs, x))


def test_a_replaced_function_that_no_layer_calls_costs_nothing():
    with mock.patch.object(F, "gelu", F.relu), mock.patch.object(F, "linear", lambda x, *_: x):
        assert routes(small(), images()) == ["fused"] * 2


def test_a_dispatch_mode_sees_every_operator():
    counts = []
    for model in twins():
        with FlopCounterMode(display=False) as counter:
            step(model, images())
        counts.append(counter.get_total_flops())

    class Doubles(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            return out * 2 if func is torch.ops.aten.convolution.default else out

    (ours, theirs), x = twins(), images()
    assert counts[0] == counts[1]
    same(step(ours, x, Doubles), step(theirs, x, Doubles))


def test_second_order_meta_learning():
    higher, x, results = library("higher"), images(), []
    for model in twins():
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)  # too small a step for any check
        with higher.innerloop_ctx(model, optimizer, copy_initial_weights=False) as (net, inner):
            for _ in range(2):
                inner.step(net(x).square().mean())
            net(x).square().mean().backward()
        results.append(state(model))
    same(*results)
