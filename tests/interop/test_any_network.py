"""`convert` with example inputs, on classes that the package does not know."""

import collections
import contextlib
import copy
import gc
import itertools
import os
import pickle
import random
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

from densenet_efficient import MemoryFallbackWarning, convert, explain, measure_memory, use_route
from tests.interop.networks import (
    NETWORKS,
    Conditioned,
    Grow,
    Grows,
    PostNorm,
    Residual,
    build,
    nested,
)
from tests.models.test_variants import frozen_norm
from tests.support import images, library, loss_of, relative_error, routes, same, state, step

every_network = pytest.mark.parametrize("name", NETWORKS)
SIZE = (2, 3, 8, 10)


def pair(original, x=None):
    original = build(original) if isinstance(original, str) else original.double()
    x = images(size=SIZE) if x is None else x
    return convert(copy.deepcopy(original), example_inputs=(x,)), original, x


@pytest.mark.filterwarnings("error::densenet_efficient.MemoryFallbackWarning")
@every_network
def test_the_numbers_stay_at_any_size_and_in_either_mode(name):
    ours, theirs, x = pair(name)
    for training, size in ((True, SIZE), (False, (1, 3, 6, 4)), (True, (3, 3, 5, 7))):
        x = images(size=size).contiguous(
            memory_format=torch.channels_last if size[0] == 3 else torch.contiguous_format
        )
        same(step(ours.train(training), x), step(theirs.train(training), x))
        assert set(routes(ours, x)) == {NETWORKS[name][1]}
    for route in ("layerwise", "plain"):
        same(step(ours, x, lambda route=route: use_route(route)), step(theirs, x))


@every_network
def test_converting_leaves_no_trace(name):
    model, x = build(name), images(size=SIZE)
    objects = [*model.parameters(), *model.buffers(), *model.modules()]
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state(), x)), random.getstate()
    classes = [type(module) for module in model.modules()]
    assert convert(convert(model, example_inputs=(x,)), example_inputs=x) is model
    same((model.state_dict(), torch.get_rng_state(), x), before[0], 0)
    assert random.getstate() == before[1] and all(p.grad is None for p in model.parameters())
    assert all(
        a is b for a, b in zip(objects, [*model.parameters(), *model.buffers(), *model.modules()])
    )
    assert all(map(isinstance, model.modules(), classes))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@every_network
def test_copies_pickles_exports_and_traces(name):
    ours, theirs, x = pair(name)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert routes(other, x) == routes(ours, x)
        same(step(other, x), step(copy.deepcopy(theirs), x))
    ours.eval(), theirs.eval()
    shapes, other = ({0: torch.export.Dim("batch")},), images(size=(3, *SIZE[1:]))
    with warnings.catch_warnings():
        warnings.simplefilter("error", MemoryFallbackWarning)
        same(torch.export.export(ours, (x,), dynamic_shapes=shapes).module()(other), theirs(other))
        same(torch.fx.symbolic_trace(nn.Sequential(ours))(x), theirs(x))


def with_momentum(name):
    """Without one, torch's own norm reads its counter, which breaks the graph."""
    model = build(name)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.1
    return model


def fused_blocks_compiled(model, **options):
    """Compiles it, and returns a list that gets an entry for each fused block in a graph."""
    torch.compiler.reset()
    found = []

    def backend(graph, inputs):
        nodes = (n for m in graph.modules() if hasattr(m, "graph") for n in m.graph.nodes)
        found.extend(n for n in nodes if str(n.target) == "densenet_efficient.block.default")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model.compile(backend=backend, **options)
    return found


@pytest.mark.filterwarnings("error::densenet_efficient.MemoryFallbackWarning")
@pytest.mark.parametrize(
    ("name", "blocks"), [("lists", 1), pytest.param("flat", 2, marks=pytest.mark.slow)]
)
def test_a_copy_stays_fused_in_one_graph(name, blocks):
    ours, theirs, x = pair(with_momentum(name))
    fused = fused_blocks_compiled(ours, fullgraph=True)
    same(step(ours, x), step(theirs, x))
    assert len(fused) == blocks


@pytest.mark.slow
def test_a_compiled_copy_may_ask_about_its_input():
    class Asks(Grow):
        def forward(self, x):
            assert x.shape[1] and x.ndim == 4 and x.dtype.is_floating_point and not x.is_cuda
            assert x.device.type == "cpu" and x.size(0) == len(x)
            return super().forward(x)

    original = nested(2)[:2]
    for layer in original[1]:
        layer.__class__, layer.b.momentum = Asks, 0.1
    ours, theirs, x = pair(original)
    fused = fused_blocks_compiled(ours)
    same(step(ours, x), step(theirs, x))
    assert fused


@pytest.mark.slow
def test_a_compiled_copy_is_read_again_when_anything_that_it_reads_changes():
    class Switched(Grow):
        odd = None

        def forward(self, x):
            return (Switched.odd or Grow.forward)(self, x)

    original = nested(2)[:2]
    for layer in original[1]:
        layer.__class__, layer.b.momentum = Switched, 0.1
    *models, x = pair(original)
    fused = fused_blocks_compiled(models[0], dynamic=True)
    for change, odd, fuses in (({}, None, True), ({"rate": 0.4}, None, True), ({}, clips, False)):
        fused.clear()
        Switched.odd = odd
        for model in models:
            vars(model[1][1]).update(change)
        same(*(step(model, x) for model in models))
        assert bool(fused) == fuses


@pytest.mark.slow
def test_a_copy_whose_forward_breaks_the_graph():
    ours, theirs, x = pair(nested(2))
    fused = fused_blocks_compiled(ours)
    same(step(ours, x), step(theirs, x))
    assert fused


@pytest.mark.filterwarnings("error::densenet_efficient.MemoryFallbackWarning")
def test_compiled_recipes_keep_their_saving():
    model = nn.Sequential(Residual(8, 8, 8), nn.Tanh(), Residual(8, 8, 8))
    x = torch.randn(2, 8, 32, 32, requires_grad=True)
    ours, theirs = convert(copy.deepcopy(model), example_inputs=(x,)), model
    eager = peak(ours, x)
    fused_blocks_compiled(ours)
    same(step(ours, x), step(theirs, x), 1e-4)
    assert peak(ours, x) <= 1.1 * eager < 0.6 * peak(theirs, x)


def test_in_one_graph_recipes_are_exact_and_say_what_they_lose():
    ours, theirs, x = pair("residual")
    fused_blocks_compiled(ours, fullgraph=True)
    with pytest.warns(MemoryFallbackWarning, match="without fullgraph"):
        same(step(ours, x), step(theirs, x))


def penalty(model, x):
    (slope,) = torch.autograd.grad(loss_of(model(x)), x, create_graph=True)
    slope.square().sum().backward()


def twice(model, x):
    loss = loss_of(model(x)) * loss_of(model(x.cos()))
    loss.backward(retain_graph=True)
    loss.backward()


def checkpointed(model, x):
    for reentrant in (False, True):
        loss_of(checkpoint(model.eval(), x, use_reentrant=reentrant).sin()).backward()


def offloaded(model, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach().clone()], lambda t: t[0]):
        twice(model, x)


@pytest.mark.filterwarnings("ignore::densenet_efficient.MemoryFallbackWarning")
@pytest.mark.parametrize("use", [penalty, twice, checkpointed, offloaded])
@every_network
def test_autograd(name, use):
    *models, x = pair(name)
    results = []
    for model in models:
        torch.manual_seed(3)
        use(model, leaf := x.clone().requires_grad_())
        for parameter in model.parameters():  # torch gives zeros or None, by the operators' order
            parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            )
        results.append(state(model, input_grad=leaf.grad))
    same(*results, 1e-8)


@every_network
def test_autocast(name):
    ours, theirs, x = pair(name)
    ours, theirs = (
        step(m.float().eval(), x.float(), lambda: torch.autocast("cpu")) for m in (ours, theirs)
    )
    assert ours["out"].dtype == theirs["out"].dtype
    for key in ("out", "input_grad"):
        assert relative_error(ours[key], theirs[key].double()) <= (
            0 if name in ("residual", "post-norm") else 0.15
        )


def peak(model, x, context=contextlib.nullcontext):
    def run():
        with context():
            out = model(x)
        out.sum().backward()

    return measure_memory(run)


def share(model, x, context=contextlib.nullcontext):
    ours = convert(copy.deepcopy(model), example_inputs=(x,))
    return peak(ours, x, context) / peak(model, x, context)


@pytest.mark.parametrize(
    ("make", "channels", "most"),
    [
        (lambda: nested(16, 12), 3, 0.25),
        (lambda: nested(16, 12, new_first=True), 3, 0.3),
        (lambda: nn.Sequential(*(Residual(16, 8) for _ in range(12))), 16, 0.4),
        (lambda: nn.Sequential(PostNorm(8, 5), PostNorm(8, 5)), 8, 0.75),
    ],
    ids=["nested", "new first", "residual", "post-norm"],
)
def test_memory(make, channels, most):
    assert share(make(), torch.randn(4, channels, 32, 32)) <= most


def test_memory_under_autocast():
    model = nn.Sequential(*(Residual(8, 8, 12) for _ in range(8)))
    assert share(model, torch.randn(4, 8, 32, 32), lambda: torch.autocast("cpu")) <= 0.4


@pytest.mark.parametrize("retain", [False, True])
def test_rebuilt_tensors_do_not_pile_up(retain):
    def highest(layers):
        x = torch.randn(2, 4, 32, 32)
        model = convert(Residual(4, 4, layers), example_inputs=(x,))
        return measure_memory(lambda: model(x).sum().backward(retain_graph=retain))

    assert highest(32) <= 2.1 * highest(16)


@every_network
def test_nothing_outlives_a_step_or_an_unused_graph(name):
    model, _, x = pair(name, images(size=(4, 3, 32, 32)))
    ballast = 2**26

    def run():
        model(x)
        loss = model(x).sum()
        loss.backward()
        model.zero_grad()
        torch.empty(ballast, dtype=torch.uint8)

    gc.disable()
    try:
        assert measure_memory(run) - ballast < x.nbytes / 4
    finally:
        gc.enable()


def test_python_values_are_read_on_every_call():
    *models, x = pair(nested())
    for change, route in (
        ({"rate": 0.4}, "fused"),
        ({"act": F.silu}, "fused"),
        ({"act": torch.sin}, "recipes"),
        ({"act": F.gelu}, "fused"),
    ):
        for model in models:
            vars(model[1][1]).update(change)
        same(*(step(model, x) for model in models))
        assert routes(models[0], x) == [route]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        if in_place:
            ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


def without_grad(layer, x):
    with torch.no_grad():
        return Grow.forward(layer, x)


def keeps(layer, x):
    layer.kept = Grow.forward(layer, x)
    return layer.kept


def swallows(layer, x):
    with contextlib.suppress(Exception):
        x = x * 2
    return Grow.forward(layer, x)


def hooks(layer, x):
    if x.requires_grad:
        x.register_hook(lambda grad: grad * 2)
    return Grow.forward(layer, x)


def draws(layer, x):
    out = Grow.forward(layer, x)
    layer.drawn = torch.rand(())
    return out


def discards_a_mask(layer, x):
    new = layer.spread(layer.b(layer.squeeze(layer.a(x).relu())).relu())
    F.dropout(new, 0.5)
    return torch.cat([x, F.dropout(new, 0.2)], 1)


def measures_twice(layer, x):
    layer.a(x)
    return Grow.forward(layer, x)


def clips(layer, x):
    out = Grow.forward(layer, x)
    layer.squeeze.weight.data.clamp_(-0.1, 0.1)
    return out


def replaces(layer, x):
    out = Grow.forward(layer, x)
    layer.squeeze.weight.data = layer.squeeze.weight.data / 2
    return out


def reads_statistics(layer, x):
    out = Grow.forward(layer, x)
    layer.kept = layer.a.running_mean.clone()
    return out


LOOK_ALIKES = {
    **{f.__name__: f for f in (clips, replaces, reads_statistics, discards_a_mask)},
    "its own Function": lambda layer, x: Grow.forward(layer, Reversed.apply(x, False)),
    "its own Function, in place": lambda layer, x: Reversed.apply(Grow.forward(layer, x), True),
    "detaches": lambda layer, x: Grow.forward(layer, x.detach()),
    **{f.__name__: f for f in (without_grad, keeps, swallows, hooks, draws, measures_twice)},
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_what_only_looks_like_the_stock_block_is_not_fused(kind, when):
    class Switched(Grow):
        odd = when == "before"

        def forward(self, x):
            return (LOOK_ALIKES[kind] if self.odd else Grow.forward)(self, x)

    original = nested(rate=0.2)
    original[1][1].__class__ = Switched
    *models, x = pair(original)
    Switched.odd = True
    same(*(step(model, x) | {"kept": getattr(model[1][1], "kept", None)} for model in models))
    with use_route("fused"), pytest.raises(RuntimeError, match="forces the fused route, but"):
        models[0](x)


def test_hooks_parametrizations_and_subclasses():
    original = nested()
    spectral_norm(original[1][0].squeeze)
    *models, x = pair(original)
    tagged = x.as_subclass(type("Tagged", (torch.Tensor,), {}))
    for given in (x, tagged):
        same(*(step(model, given) for model in models))
        assert routes(models[0], given) == ["fused"]
    seen = []
    for model in models:
        model[1][1].a.register_forward_hook(lambda _, __, out: seen.append(out) or out * 2)
    same(*(step(model, tagged) for model in models))
    assert len(seen) == 2


def test_arguments_and_results_of_any_kind():
    original, x = Conditioned().double(), images(size=SIZE)
    for example in ((x, 2.0), {"x": x, "shift": x.cos()}):
        model = convert(copy.deepcopy(original), example_inputs=example)
        assert [block.route for block in explain(model, x, 3.0, shift=x)] == ["recipes"]
        for each in (model, original):
            each.zero_grad()
            loss_of(each(x, 3.0, shift=x)["image"]).backward()
        same(state(model), state(original))


def test_known_and_unknown_blocks_in_one_model():
    model = nn.Sequential(Residual(), torchvision.models.DenseNet(2, (2, 2), 4, num_classes=3))
    ours, theirs, x = pair(model, images())
    assert routes(ours, x) == ["recipes", "fused", "fused"]
    same(step(ours, x), step(theirs, x))


def test_an_example_of_zeros():
    assert routes(convert(nested(8), example_inputs=torch.zeros(SIZE)), torch.zeros(SIZE)) == [
        "fused"
    ]


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Doubles(nn.Module):
    def forward(self, x):
        return Opaque.apply(x)


def test_what_cannot_be_rebuilt_is_said_once_by_convert():
    def layer(c):
        return nn.Sequential(nn.BatchNorm2d(c), nn.ReLU(), Doubles(), nn.Conv2d(c, 4, 1))

    with pytest.warns(MemoryFallbackWarning, match=r"layers.\d.2 \(Doubles\) .* cannot be rebuilt"):
        ours, theirs, x = pair(Grows(layer, 8), images(size=(2, 4, 8, 8)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", MemoryFallbackWarning)
        same(step(ours, x), step(theirs, x))


def test_a_block_that_gains_nothing_is_left_alone():
    model = nn.Sequential(Grows(lambda c: nn.Sequential(Doubles(), nn.Conv2d(c, 4, 1)), 8))
    with pytest.warns(MemoryFallbackWarning) as said:
        convert(model, example_inputs=(torch.randn(2, 4, 8, 8),))
    assert "(Doubles)" in str(said[0].message) and "as it was" in str(said[1].message)
    assert [type(model), type(model[0])] == [nn.Sequential, Grows]


def test_a_block_that_is_left_beside_a_converted_one_is_named():
    left = Grows(lambda c: nn.Sequential(Doubles(), nn.Conv2d(c, 4, 1)), 8)
    model = nn.Sequential(Residual(8, 8, 8), nn.Conv2d(8, 4, 1), left)
    with pytest.warns(MemoryFallbackWarning) as said:
        convert(model, example_inputs=(torch.randn(2, 8, 8, 8),))
    assert "left 2 as it was" in str(said[-1].message)
    assert type(model[0]) is not Residual and type(left) is Grows


def test_nothing_to_save():
    class Skip(nn.Module):
        def forward(self, x):
            return torch.cat([torch.cat([x.sin(), x], 1), x.cos()], 1).square()

    with pytest.raises(ValueError, match=r"nothing to convert.*torch.utils.checkpoint"):
        convert(Skip(), example_inputs=(images(),))
    with pytest.raises(ValueError, match="example_inputs"):
        convert(Residual())


@pytest.mark.parametrize("fault", ["output", "gradient", "buffer", "error", "drift"])
def test_a_difference_is_named_and_changes_nothing(fault):
    calls = itertools.count()

    class Picky(Residual):
        def read(self, joined):
            converted = type(self) is not Picky
            self.count += converted and fault == "buffer"
            assert not (converted and fault == "error")
            if fault == "gradient" and converted:
                return Reversed.apply(joined, False)
            return joined * (
                1 + (next(calls) if fault == "drift" else converted and fault == "output")
            )

    model = nn.ModuleDict({"fine": Residual(), "picky": Picky()})
    model["picky"].register_buffer("count", torch.zeros(()))
    model = nn.Sequential(collections.OrderedDict(model))
    before = [(type(m), set(vars(m))) for m in model.modules()]
    with pytest.raises(
        RuntimeError,
        match="not repeat"
        if fault == "drift"
        else f"converting picky changes.*{fault.replace('error', 'raises')}",
    ):
        convert(model, example_inputs=(images(size=SIZE).float(),))
    assert before == [(type(m), set(vars(m))) for m in model.modules()] and model.picky.count == 0


@every_network
def test_inference_mode(name):
    original, x = build(name).eval(), images(size=SIZE)
    model = copy.deepcopy(original)
    with torch.inference_mode():
        same(convert(model, example_inputs=(x.clone(),))(x), original(x))


@every_network
def test_a_monai_tensor(name):
    x = library("monai.data").MetaTensor(images(size=SIZE))
    ours, theirs, _ = pair(name, x)
    same(step(ours, x), step(theirs, x))


class Wrapper(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.net, self.call = nested(), call

    def forward(self, x):
        return self.call(self.net, x)


def under_autocast(net, x):
    with torch.autocast("cpu"):
        return net(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda net, x: checkpoint(net[2:], net[:2](x), use_reentrant=True),
        lambda net, x: net(x) * x.numpy().max(),
        lambda net, x: torch.distributions.Normal(net(x), 1.0),
        lambda net, x: torch.fft.fft2(net(x)),
        under_autocast,
    ],
    ids=["reentrant checkpoint", "numpy", "distribution", "complex", "autocast"],
)
def test_models_that_are_awkward_to_check(call):
    model, x, fired = Wrapper(call), torch.randn(SIZE), []
    model.net[0].weight.register_hook(fired.append)
    assert routes(convert(model, example_inputs=(x,)), x) == ["fused"]
    assert not fired and all(p.grad is None for p in model.parameters())


def test_other_spellings_and_frozen_norms():
    class Spelled(Grow):
        def forward(self, x):
            new = self.spread(F.relu6(self.b(self.squeeze(torch.relu(self.a(x.contiguous()))))))
            return torch.concatenate([x, new], axis=1)

    original = nested()
    for layer in original[1]:
        layer.__class__, layer.a = Spelled, frozen_norm(layer.a.num_features)
    ours, theirs, x = pair(original)
    same(step(ours, x), step(theirs, x))
    assert routes(ours, x) == ["fused"]


def test_a_block_is_fused_once_its_hook_is_gone():
    model, x = nested(), torch.randn(SIZE)
    with model[1][1].a.register_forward_hook(lambda *_: None):
        assert routes(convert(model, example_inputs=(x,)), x) == ["recipes"]
    assert routes(model, x) == ["fused"]


def test_slices_and_a_head_with_one_axis():
    original = nn.Sequential(*build("flat"), nn.Flatten(0), nn.Sigmoid(), nn.Identity())
    ours, theirs, x = pair(original)
    same(step(ours, x), step(theirs, x))
    assert routes(ours[:3], x) == ["fused"] and routes(ours[:-1], x) == ["fused"] * 2


def test_a_failed_attempt_to_fuse_is_not_repeated():
    ours, _, x = pair(nested())
    calls = []
    ours[1][1].act = lambda x: calls.append(type(x)) or x.sin()
    for _ in range(3):
        ours(x)
    assert len(calls) == 4


def test_a_forward_set_before_converting_is_said():
    model = Residual()
    model.forward = model.forward
    with pytest.warns(MemoryFallbackWarning, match="Convert before"):
        convert(model, example_inputs=(torch.randn(SIZE),))


def test_pieces_made_from_a_concatenation_are_rebuilt():
    class Mirrors(Residual):
        def read(self, joined):
            return torch.cat([joined, -joined], 1).relu()

    model = Mirrors(4, 4, 24)
    model.convs = nn.ModuleList(nn.Conv2d(2 * conv.in_channels, 4, 1) for conv in model.convs)
    assert share(model, torch.randn(2, 4, 16, 16)) < 0.45


DISTRIBUTED = """
import copy, sys, torch, torch.distributed as dist
from tests.interop.test_any_network import NETWORKS, pair, same, step

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
for name in NETWORKS:
    torch.manual_seed(0)
    *models, x = pair(name)
    wrapped = [torch.nn.parallel.DistributedDataParallel(model) for model in models]
    for _ in range(2):
        same(*(step(model, x + rank) for model in wrapped))
print("agrees", flush=True)
dist.barrier()
"""


def test_distributed_data_parallel(tmp_path, pytestconfig):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    options = {"env": {**os.environ, "GLOO_SOCKET_IFNAME": loopback}, "stdout": subprocess.PIPE}
    commands = (
        [sys.executable, "-c", DISTRIBUTED, rank, (tmp_path / "f").as_uri()] for rank in "01"
    )
    workers = [subprocess.Popen(c, cwd=pytestconfig.rootpath, **options) for c in commands]
    try:
        assert [b"agrees" in worker.communicate(timeout=240)[0] for worker in workers] == [True] * 2
    finally:
        for worker in workers:
            worker.kill()
