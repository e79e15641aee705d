import contextlib
import copy
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import prune

from densenet_efficient import (
    DenseBlock,
    DenseNet,
    convert,
    densenet121,
    explain,
    freeze,
    measure_memory,
    use_backend,
)
from densenet_efficient.kernels.native import abi
from tests.interop import networks
from tests.support import (
    images,
    library,
    needs_native,
    plainly,
    pretending,
    relative_error,
    same,
    scramble,
    small,
    torch_threads,
)


def packing_nothing(reason):
    return pytest.warns(UserWarning, match=f"freeze packed nothing.*{reason}")


@torch.no_grad()
def plain(model, x):
    with plainly():
        return copy.deepcopy(model).eval()(x)


def routes(frozen, x):
    return [choice.route for choice in explain(frozen, x)]


def from_timm(**options):
    return convert(library("timm.models.densenet").DenseNet(4, (2, 2), 5, **options))


def from_monai(axes):
    return convert(library("monai.networks.nets").DenseNet(axes, 3, 5, 8, 4, (2, 2)))


MODELS = {
    "cifar": (lambda: small(drop_rate=0.3), 2),
    "wide": (lambda: small(growth_rate=12, num_init_features=24, bn_size=4), 2),
    "imagenet": (lambda: small(small_inputs=False), 2),
    "plain": (lambda: small(efficient=False), 2),
    "no bottleneck": (lambda: small(bottleneck=False, num_init_features=16), 2),
    "dropout in transitions": (lambda: small(drop_rate=0.3, drop_after="conv"), 2),
    "dilated": (lambda: small(small_inputs=False, output_stride=8, block_config=(1, 1, 2)), 2),
    "silu": (lambda: small(small_inputs=False, act_layer=nn.SiLU), 2),
    "1d": (lambda: small(small_inputs=False, spatial_dims=1), 1),
    "3d": (lambda: small(small_inputs=False, spatial_dims=3, bn_size=4), 3),
    "a block alone": (lambda: DenseBlock(2, 3), 2),
    "torchvision": (lambda: torchvision.models.DenseNet(4, (2, 2), 8, num_classes=5), 2),
    "timm": (lambda: from_timm(stem_type="deep", act_layer="gelu"), 2),
    "timm, blurred": (lambda: from_timm(aa_layer=library("timm.layers").BlurPool2d), 2),
    "monai": (lambda: from_monai(3), 3),
}


@needs_native
@pytest.mark.parametrize("kind", MODELS)
def test_it_computes_what_eval_does(kind):
    make, axes = MODELS[kind]
    model = scramble(make()).double()
    before = copy.deepcopy(model.state_dict()), [(type(m), m.training) for m in model.modules()]
    frozen = freeze(model)
    for batch, shape in ((1, (18, 21, 9)), (5, (33, 16, 12))):
        x = images(size=(batch, 3, *shape[:axes]))
        same(frozen(x), plain(model, x))
    assert set(routes(frozen, x)) == {"frozen"}
    same(model.state_dict(), before[0], 0)
    assert [(type(m), m.training) for m in model.modules()] == before[1]
    assert all(p.requires_grad for p in model.parameters())


@needs_native
@pytest.mark.parametrize("small_inputs", [True, False])
def test_the_features_are_one_call_with_tasks_for_every_thread(small_inputs):
    frozen, real = freeze(DenseNet() if small_inputs else densenet121()), abi.call
    size, batch = (32, 64) if small_inputs else (224, 16)
    for count, x in ((8, torch.randn(1, 3, size, size)), (32, torch.randn(batch, 3, size, size))):
        with pretending(count), mock.patch.object(abi, "call", wraps=real) as call:
            frozen(x)
        call.assert_called_once()
        assert count <= call.call_args.args[2].fewest_tasks < sys.maxsize


@needs_native
def test_float32_is_as_accurate_as_torchs():
    model, x = DenseNet(block_config=(6, 6, 6), small_inputs=False), images(size=(2, 3, 64, 64))
    exact = plain(copy.deepcopy(scramble(model)).double().features, x)
    ours, torchs = freeze(model).features(x.float()), plain(model.features, x.float())
    assert relative_error(ours, exact) <= 2 * relative_error(torchs, exact)


@needs_native
def test_memory_is_below_evals_and_does_not_grow_with_threads():
    model = DenseNet(16, (2, 2), num_init_features=32, spatial_dims=3).eval()
    frozen, x = freeze(model), torch.randn(2, 3, 8, 80, 80)
    with pretending(2), torch.no_grad():
        few = measure_memory(lambda: frozen(x))
        assert few < measure_memory(lambda: model(x))
    with pretending(64):
        assert measure_memory(lambda: frozen(x)) <= few + 62 * 2**20


def test_it_owns_its_weights():
    model, x = small(), images()
    frozen, expected = freeze(model), plain(model, x)
    for tensor in model.state_dict().values():
        tensor.data.zero_()
    del model
    for again in (frozen, copy.deepcopy(frozen), freeze(frozen)):
        same(again(x), expected)


def test_a_model_that_holds_one_loads_its_other_weights():
    pair, other = nn.ModuleDict({"teacher": freeze(small()), "student": small()}), small()
    pair.load_state_dict(other.state_dict(prefix="student."), strict=False)
    same(pair.student.state_dict(), other.state_dict(), 0)


@needs_native
def test_bad_input_is_named():
    frozen = freeze(small(block_config=(1, 1, 1)))
    with pytest.raises(ValueError, match="3 channels"):
        frozen(images(size=(1, 4, 8, 8)))
    with pytest.raises(ValueError, match="too small"):
        frozen(images(size=(1, 3, 3, 8)))
    with pytest.raises(RuntimeError, match="type"):
        frozen(images().float())
    with pytest.raises(TypeError, match=r"nn\.Module"):
        freeze({})
    assert frozen(images(size=(0, 3, 8, 8))).shape == (0, 5)


def test_any_strides_and_the_inputs_format():
    model = small()
    frozen, x = freeze(model), images(size=(4, 3, 20, 30))
    last = x.contiguous(memory_format=torch.channels_last)
    for view in (x[::2, :, 1::2, 3:], x.mT, x[:1, :1].expand(2, 3, -1, -1), last, last[..., 2:]):
        same(frozen(view), plain(model, view))
    assert frozen.features(x).is_contiguous()
    assert frozen.features(last).is_contiguous(memory_format=torch.channels_last)


def test_from_several_threads():
    model = small(small_inputs=False)
    frozen, inputs = freeze(model), [images(size=(1 + i % 3, 3, 20 + i, 24)) for i in range(12)]
    with torch_threads(2), ThreadPoolExecutor(4) as pool:
        same(list(pool.map(frozen, inputs)), [plain(model, x) for x in inputs])


def test_the_models_other_methods_and_later_hooks():
    model, x = small(small_inputs=False).eval(), images()
    frozen, seen = freeze(model), []
    same(frozen.forward_intermediates(x), model.forward_intermediates(x))
    for features in (frozen.features, model.features):
        features.transition1.conv.register_forward_hook(lambda _, x, out: seen.append(out))
    same(frozen(x), model(x))
    same(*seen)
    assert frozen.num_classes == 5


def programs_run(frozen, x):
    with mock.patch.object(abi, "call", wraps=abi.call) as call:
        frozen(x)
    return [c.args[1] for c in call.call_args_list].count("de_run_frozen")


EDITS = {
    "a weight in place": lambda net: net.transition1.conv.weight.detach().mul_(2),
    "a statistic in place": lambda net: net.norm5.running_mean.add_(1),
    "a new weight": lambda net: setattr(net.conv0, "weight", nn.Parameter(-net.conv0.weight)),
    "a new module": lambda net: setattr(net.transition1, "pool", nn.MaxPool2d(2)),
    "a setting": lambda net: setattr(net.norm5, "eps", 1.0),
    "a new forward": lambda net: setattr(net.transition1.relu, "forward", torch.tanh),
    "training mode": lambda net: net.transition1.norm.train(),
    "a parametrization": lambda net: nn.utils.parametrize.register_parametrization(
        net.conv0, "weight", nn.Tanh()
    ),
}


@needs_native
@pytest.mark.parametrize("edit", EDITS)
def test_a_change_to_the_copy_is_never_ignored(edit):
    model, x = small().eval(), images()
    with torch.inference_mode():
        frozen = freeze(model)
    frozen.eval().to("cpu", memory_format=torch.channels_last)
    assert programs_run(frozen, x) == programs_run(copy.deepcopy(frozen), x) == 1
    for net in (frozen, model):
        EDITS[edit](net.features)
    same(frozen(x), model(x))
    same(copy.deepcopy(frozen)(x), model(x))


@needs_native
def test_hooks_cost_the_packing_only_while_they_are_there():
    frozen, x, seen = freeze(small()), images(), []
    conv = frozen.features.transition1.conv
    for register in (conv.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda module, x, out: seen.append(module)):
            frozen(x)
        assert programs_run(frozen, x) == seen.count(conv) == 1
        seen.clear()


def test_a_forward_that_cannot_be_copied_is_named():
    model = small()
    model.features.forward = torch.autocast("cpu", enabled=False)(model.features.forward)
    with pytest.warns(UserWarning, match="cannot copy .* forward of features"):
        freeze(model)


@needs_native
@pytest.mark.filterwarnings("error:freeze")
def test_a_compiled_model_is_copied_whole():
    model, x = small(), images()
    same(freeze(torch.compile(model, backend="eager"))(x), plain(model, x))


def hooked(block):
    block.denselayer1.conv1.register_forward_hook(lambda _, x, out: out * 2)


def with_batch_statistics(block):
    block.denselayer2.norm2 = nn.BatchNorm2d(8, track_running_stats=False).double()


def with_group_norm(block):
    block.denselayer2.norm2 = nn.GroupNorm(2, 8).double()


def pruned(block):
    prune.l1_unstructured(block.denselayer1.norm1, "weight", 0.5)


@needs_native
@pytest.mark.parametrize("edit", [hooked, with_batch_statistics, with_group_norm, pruned])
def test_what_it_cannot_pack_runs_as_modules(edit):
    model, x = small().eval(), images()
    edit(model.features.denseblock1)
    frozen = freeze(model)
    with plainly():
        expected = model(x)
    same(frozen(x), expected)
    assert [route == "frozen" for route in routes(frozen, x)] == [False, True]


@needs_native
def test_other_types_backends_and_models_run_unpacked_with_a_warning():
    model, x = small().bfloat16().eval(), images().bfloat16()
    with packing_nothing("features.denseblock1 .* float32 or float64"):
        same(freeze(model)(x), model(x), 0)
    with use_backend("torch"), packing_nothing("native backend"):
        frozen = freeze(small())
    assert routes(frozen, images()) == ["fused"] * 2
    with packing_nothing("no parameters on the CPU"):
        freeze(small("meta"))
    with packing_nothing("example_inputs"):
        same(freeze(model := networks.build("nested"))(x.double()), plain(model, x.double()), 0)


@needs_native
@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("kind", [torchvision.models.densenet._DenseBlock, nn.Sequential])
@pytest.mark.filterwarnings("ignore:freeze packed nothing")
def test_a_patched_class_counts_while_it_is_patched(kind, is_patched_first):
    model, x = scramble(torchvision.models.DenseNet(4, (2, 2), 8)).double(), images()
    forward = kind.forward
    patch = mock.patch.object(kind, "forward", lambda self, x: forward(self, x).tanh())
    if not is_patched_first:
        freeze(model)
    with patch:
        same(freeze(model)(x), plain(model, x))
    assert routes(freeze(model), x) == ["frozen"] * 2


@needs_native
def test_lazily_negated_weights_and_inputs():
    model, x = small(growth_rate=1, bn_size=1), images()
    for module in model.modules():
        for name, value in [*module.named_parameters(recurse=False)]:
            delattr(module, name)
            module.register_buffer(name, value.detach()._neg_view())
    model.spare = nn.Parameter(torch.ones(1))
    frozen = freeze(model)
    same(frozen(x._neg_view()), plain(model, -x))
    assert routes(frozen, x) == ["frozen"] * 2


def converted(model):
    return convert(scramble(model).double(), example_inputs=(images(),))


@needs_native
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["nested", "new first", "flat", "lists"])
def test_copies_of_the_stock_block_are_packed(kind):
    model = networks.build(kind)
    reference, frozen = copy.deepcopy(model), freeze(convert(model, example_inputs=(images(),)))
    for x in (images(size=(1, 3, 9, 14)), images(size=(5, 3, 12, 7))):
        same([frozen(x), copy.deepcopy(frozen)(x)], [plain(reference, x)] * 2)
    same(torch.compile(frozen, backend="eager")(x), plain(reference, x))
    assert routes(frozen, x) == ["frozen"] * (2 if kind == "flat" else 1)
    assert "frozen" not in routes(model, x)


@needs_native
def test_a_copy_runs_with_its_neighbours_and_keeps_its_attributes():
    model, x, seen = converted(networks.nested()).eval(), images(), []
    frozen, real = freeze(model), abi.call
    with mock.patch.object(abi, "call", wraps=real) as call:
        frozen(x)
    call.assert_called_once()
    same(frozen[1](input=model[0](x)), model[:2](x))
    for owner in (frozen, model):
        owner[1][2].squeeze.register_forward_hook(lambda _, x, out: seen.append(out))
    same(frozen(x), model(x))
    same(*seen)


@needs_native
def test_a_copy_follows_a_setting_that_changes_later():
    model, x = converted(networks.nested()).eval(), images()
    frozen = freeze(model)
    for net in (frozen, model):
        net[1][1].act = F.elu
    same(frozen(x), model(x))


@needs_native
def test_a_copy_that_counts_its_calls_is_not_packed():
    class Counting(networks.Lists):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) if self.calls < 3 else x

    model = converted(Counting())
    with packing_nothing("changes its own attributes"):
        frozen = freeze(model)
    assert [frozen(images()).shape[1] for _ in range(3)] == [6, 6, 3]


class Quirky(networks.Grow):
    quirk = None

    def forward(self, x):
        act = F.elu if self.quirk and self.quirk(x) else F.relu
        return torch.cat([x, self.spread(self.b(self.squeeze(act(self.a(x)))).relu())], 1)


@needs_native
@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        (lambda x: x.shape[2] < 50, "size of its input"),
        (lambda x: x.size(0) > 1, "size of its input"),
        (lambda x: len(x) > 1, "size of its input"),
        (lambda x: torch.rand(()) < 2, "random numbers"),
        (lambda x: random.random() < 2, "random numbers"),
        (lambda x: x.size(1) > 4, None),
    ],
)
@pytest.mark.filterwarnings("error:freeze packed nothing")
def test_a_copy_is_packed_only_if_every_call_would_do_the_same(quirk, reason):
    model, x = converted(nn.Sequential(nn.Sequential(Quirky(3), Quirky(6)))), images()
    model[0][1].quirk = quirk
    before = torch.get_rng_state(), random.getstate()
    with packing_nothing(reason) if reason else contextlib.nullcontext():
        frozen = freeze(model)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    same(frozen(x), plain(model, x))


@needs_native
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda source: source.random()),
        (np.random.default_rng, lambda source: source.random()),
        (torch.Generator, lambda source: torch.rand((), generator=source)),
    ],
)
@pytest.mark.parametrize("draws", [False, True])
@pytest.mark.filterwarnings("error:freeze packed nothing")
def test_a_copy_that_draws_from_its_own_generator_is_not_packed(make, draw, draws):
    class Drawing(Quirky):
        def quirk(self, x):
            return self.draws and draw(self.source) < 0.5

    model, x = nn.Sequential(nn.Sequential(Drawing(3), Drawing(6))), images()
    for layer in model[0]:
        layer.source, layer.draws = make(), False
    converted(model)[0][1].draws = draws
    with packing_nothing("random numbers") if draws else contextlib.nullcontext():
        frozen = freeze(model)
    for _ in range(8):
        with plainly():
            expected = model.eval()(x)
        same(frozen(x), expected)


@needs_native
def test_what_is_no_copy_is_named():
    for kind, reason in (("residual", "0 cannot be packed"), ("group norm", "group_norm")):
        with packing_nothing(reason):
            frozen = freeze(model := converted(networks.build(kind)))
        same(frozen(x := images()), plain(model, x))
    model = converted(networks.Lists())
    model.drop.train = lambda mode: None
    with packing_nothing("training mode"):
        freeze(model)
    del model.drop
    model.drop = F.dropout
    with packing_nothing("dropout in eval mode|random numbers"):
        freeze(model)


def test_under_autocast_inference_mode_and_the_compiler():
    model, x = small().float(), images().float()
    with torch.autocast("cpu"), torch.inference_mode():
        frozen = freeze(model)
        assert relative_error(frozen(x), plain(model, x).double()) < 0.05
    same(torch.compile(frozen, backend="eager")(x), plain(model, x), 1e-5)


@needs_native
def test_the_compiler_neither_unpacks_it_nor_hides_a_change():
    model, x = small().eval(), images()
    compiled = torch.compile(frozen := freeze(model), backend="eager")
    compiled(x)
    assert programs_run(frozen, x) == 1
    for net in (frozen, model):
        EDITS["a weight in place"](net.features)
    same(compiled(x), model(x))
