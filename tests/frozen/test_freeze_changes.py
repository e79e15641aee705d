"""A frozen model inside one that trains, and changes to it. Each gives the plain model's result."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

from densenet_efficient import convert, freeze, measure_memory, use_route
from densenet_efficient.frozen import blocks
from tests.frozen.test_freeze import plain, programs_run, routes
from tests.interop import networks
from tests.models.test_computed import FUSED
from tests.support import images, loss_of, needs_native, plainly, same, small, state, step, twins

pytestmark = needs_native

KINDS = {
    "ours": lambda: small(small_inputs=False, drop_rate=0.3),
    "torchvision": lambda: twins(drop_rate=0.3)[1],
    "a block": lambda: small(num_init_features=3, drop_rate=0.3).features.denseblock1,
    "a copy": lambda: convert(networks.build("nested"), example_inputs=(images(),)),
    "layers in a row": lambda: convert(networks.build("flat"), example_inputs=(images(),)),
}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


def packings(function):
    """How many blocks it packs."""
    with mock.patch.object(blocks, "pack", wraps=blocks.pack) as pack:
        function()
    return pack.call_count


def is_packed(frozen, x):
    return set(routes(frozen, x)) == {"frozen"} and not packings(lambda: frozen(x))


def seeded(model, x):
    torch.manual_seed(3)
    return model(x)


def test_a_trunk_stays_in_eval_mode_while_its_head_trains(make):
    trunk, x = make(), images()
    head = nn.Linear(plain(trunk, x).shape[-1], 2).double()
    model = nn.Sequential(freeze(trunk), copy.deepcopy(head)).train()
    assert model.training and not any(module.training for module in model[0].modules())
    for out in (model(x), head(plain(trunk, x))):
        loss_of(out).backward()
    same(state(model[1]), state(head))
    assert is_packed(model, x) and all(p.grad is None for p in model[0].parameters())


def test_it_has_the_originals_class_parameters_and_state_dict(make):
    frozen = freeze(model := make())
    assert isinstance(frozen, type(model))
    same(dict(frozen.named_parameters()), dict(model.named_parameters()), 0)
    same(frozen.state_dict(), model.state_dict(), 0)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_weights_packs_them_again(make, assign):
    holder, other, x = nn.Sequential(freeze(make())), nn.Sequential(make()), images()
    holder.load_state_dict(other.state_dict(), assign=assign)
    same(holder(x), plain(other, x))
    assert is_packed(holder, x)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_it_can_be_pickled(make):
    model, x = make(), images()
    frozen = freeze(model)
    for again in (pickle.loads(pickle.dumps(frozen)), saved_and_loaded(frozen), frozen):
        same(again.train()(x), plain(model, x))
        assert is_packed(again, x)


def test_one_that_was_pickled_in_training_mode_packs_later():
    frozen, x = freeze(small()), images()
    frozen.features.train()
    assert is_packed(saved_and_loaded(frozen).eval(), x)


MODES = {
    "norms": lambda name, module: isinstance(module, nn.BatchNorm2d),
    "dropout": lambda name, m: isinstance(m, nn.Dropout) or hasattr(m, "drop_rate"),
    "one norm": lambda name, module: name.endswith(("denselayer2.norm2", "1.1.b")),
    "all": lambda name, module: True,
}


@pytest.mark.parametrize("mode", MODES)
def test_inner_modules_in_training_mode(make, mode):
    model, x = make().eval(), images()
    frozen = freeze(model)
    for net in (frozen, model):
        for name, module in net.named_modules():
            module.training = MODES[mode](name, module)
    for _ in range(2):
        with plainly():
            expected = seeded(model, x)
        same(seeded(frozen, x), expected)
    same(frozen.state_dict(), model.state_dict())
    same(frozen.eval()(x), plain(model, x))  # with the statistics that have moved
    assert is_packed(frozen, x)


def test_monte_carlo_dropout_varies():
    frozen, x = freeze(small(drop_rate=0.3)), images()
    frozen.features.denseblock2.denselayer1.train()
    assert not torch.allclose(frozen(x), frozen(x))
    assert routes(frozen.train(), x) == ["frozen", "fused"]


def by_fused_adam(x):
    x.grad = torch.ones_like(x)
    torch.optim.Adam([x], 0.5, fused=True).step()


WRITES = {
    "in place": lambda x: x.mul_(2),
    "a channel through .data": lambda x: x.data[1].add_(1),
    "new data": lambda x: setattr(x, "data", x.data + 1),
    "another view": lambda x: setattr(
        x, "data", x.data.mT if x.dim() > 1 else x.data[:1].expand_as(x)
    ),
    "NumPy": lambda x: x.numpy().__iadd__(0.5),
    "a fused optimizer": by_fused_adam,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    "name", ["conv0.weight", "denseblock2.denselayer1.conv2.weight", "transition1.norm.running_var"]
)
def test_a_write_is_never_ignored(name, write):
    model, x = small().eval().requires_grad_(False), images()
    frozen, before = freeze(model), plain(model, x)
    for net in (frozen, model):
        WRITES[write](net.features.state_dict(keep_vars=True)[name])
    assert not torch.allclose(plain(model, x), before)
    same(frozen(x), plain(model, x))
    assert is_packed(frozen, x)


@pytest.mark.parametrize("share", ["NumPy", "shared memory", "an alias"])
def test_writes_through_memory_that_was_shared_earlier(share):
    model, x = small().eval().requires_grad_(False), images()
    frozen = freeze(model).share_memory() if share == "shared memory" else freeze(model)
    weights = [net.features.denseblock1.denselayer1.conv1.weight for net in (frozen, model)]
    handles = [weight.numpy() if share == "NumPy" else weight.data for weight in weights]
    for _ in range(2):
        assert is_packed(frozen, x)
        for handle in handles:
            handle[0] += 1
        same(frozen(x), plain(model, x))


def test_a_weight_that_two_blocks_share():
    model, x = small().eval().requires_grad_(False), images()
    model.features.denseblock2.denselayer1.conv2 = model.features.denseblock1.denselayer1.conv2
    frozen = freeze(model)
    for net in (frozen, model):
        net.features.denseblock1.denselayer1.conv2.weight.data.neg_()
    frozen.features[:2](x)
    same(frozen(x), plain(model, x))


def test_reading_or_rewriting_the_same_values_packs_nothing():
    """DistributedDataParallel broadcasts buffers at every step, and a trainer saves often."""
    frozen, x = freeze(small()), images()
    torch.save(frozen.state_dict(), io.BytesIO())
    frozen.load_state_dict(copy.deepcopy(frozen.state_dict()))
    assert not packings(lambda: frozen(x)) and programs_run(frozen, x) == 1
    with mock.patch.object(torch, "equal", pytest.fail):
        frozen(x)


@pytest.mark.parametrize("route", ["fused", "layerwise", "plain"])
def test_running_the_modules_moves_no_weight(route):
    """Another thread could be reading it."""
    frozen, x = freeze(small(small_inputs=False)), images()
    with use_route(route):
        frozen(x)
        step(frozen, x)
    with mock.patch.object(torch, "equal", pytest.fail):
        frozen(x)


def test_it_holds_its_parameters_and_one_packed_copy():
    model, kept = small(growth_rate=32, block_config=(16,), bottleneck=True).float(), []
    size = sum(p.nbytes for p in model.parameters())

    def freeze_and_then_allocate():
        kept.append(freeze(model))
        torch.empty(20 * size, dtype=torch.uint8)

    assert measure_memory(freeze_and_then_allocate) - 20 * size < 2.7 * size


@pytest.mark.parametrize("unfrozen", [False, True])
def test_gradients(make, unfrozen):
    model, x = make().eval(), images()
    frozen = freeze(model).requires_grad_(unfrozen)
    same(step(frozen, x), step(model.requires_grad_(unfrozen), x, plainly))
    assert frozen(x).requires_grad == unfrozen
    with torch.no_grad():
        assert is_packed(frozen, x)


def test_a_new_classifier_trains_on_packed_features():
    frozen, x = freeze(small()), images()
    frozen.reset_classifier(3)
    frozen(x).sum().backward()
    assert frozen.classifier.weight.grad.any() and programs_run(frozen, x) == 1


def test_a_backward_pass_keeps_the_saving():
    model, x = small(block_config=(8, 8)).eval().requires_grad_(False), images().requires_grad_()
    frozen = freeze(model)
    ours, own = (
        measure_memory(lambda m=m: torch.autograd.grad(m(x).sum(), x)) for m in (frozen, model)
    )
    assert ours <= own


def test_another_dtype():
    model, x = small(), images().float()
    frozen = freeze(model).float()
    same(frozen(x), plain(model.float(), x), 1e-4)
    assert is_packed(frozen, x)
    same(frozen.bfloat16()(x.bfloat16()), model.eval().bfloat16()(x.bfloat16()), 0)
    assert is_packed(frozen.float(), x)


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, _: torch.fx.symbolic_trace(model),
        lambda model, _: lambda x: torch.vmap(model)(x[None])[0],
        lambda model, _: torch.compile(model, fullgraph=True, backend="eager"),
    ],
    ids=["export", "fx", "vmap", "one graph"],
)
def test_graphs_and_transforms_see_the_modules(capture):
    model, x = small(block_config=(1, 1)), images()
    same(capture(freeze(model), images())(x), plain(model, x))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("case", ["weight norm", "spectral norm", "pruned twice", "lora"])
def test_computed_weights_are_packed(case):
    model, x = FUSED[case](small()).eval(), images()
    frozen = freeze(model)
    with plainly():
        expected = model(x)
    same(frozen(x), expected)
    assert is_packed(frozen, x)


def test_threads_that_find_it_changed_pack_it_once():
    frozen, other, x = freeze(small()), small(), images()
    frozen.load_state_dict(other.state_dict())
    results = []
    with ThreadPoolExecutor(4) as pool:
        assert packings(lambda: results.extend(pool.map(frozen, [x] * 8))) == 2
    same(results, [plain(other, x)] * 8)
