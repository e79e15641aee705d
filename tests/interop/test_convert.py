import copy
import io

import pytest
import torch
import torchvision
from torch import nn

from densenet_efficient import DenseNet, convert, measure_memory, use_route
from tests.support import images, library, needs_jit, routes, same, scramble, step


def from_torchvision(blocks=(2, 2), **options):
    return torchvision.models.DenseNet(4, blocks, 8, num_classes=5, **options)


def from_timm(blocks=(2, 2), **options):
    return library("timm.models.densenet").DenseNet(4, blocks, 5, **options)


def from_monai(blocks=(2, 2), axes=2, **options):
    return library("monai.networks.nets").DenseNet(axes, 3, 5, 8, 4, blocks, **options)


def frozen(model):
    library("timm.utils").freeze(model, "features.denseblock1")
    return model


LIBRARIES = [from_torchvision, from_timm, from_monai]
MODELS = {
    "torchvision": (lambda: from_torchvision(drop_rate=0.2), 2, "fused"),
    "timm": (lambda: from_timm(proj_drop_rate=0.2, stem_type="deep"), 2, "fused"),
    "timm, leaky": (lambda: from_timm(act_layer="leaky_relu"), 2, "fused"),
    "timm, gelu": (lambda: from_timm(act_layer="gelu"), 2, "fused"),
    "timm, gelu by tanh": (lambda: from_timm(act_layer="gelu_tanh"), 2, "fused"),
    "timm, frozen": (lambda: frozen(scramble(from_timm())), 2, "fused"),
    "timm, mish": (lambda: from_timm(act_layer="mish"), 2, "layerwise"),
    "monai 1d": (lambda: from_monai(axes=1, dropout_prob=0.3), 1, "fused"),
    "monai 2d": (lambda: from_monai(dropout_prob=0.3), 2, "fused"),
    "monai 3d": (lambda: from_monai(axes=3, dropout_prob=0.3), 3, "fused"),
    "monai, instance norm": (lambda: from_monai(norm="instance", act="prelu"), 2, "layerwise"),
}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_the_numbers_stay(kind, recompute):
    make, axes, route = MODELS[kind]
    original = scramble(make()).double()
    model, x = copy.deepcopy(original), images(size=(3, 3, *(18, 21, 9)[:axes]))
    assert convert(model, recompute_bottleneck=recompute) is model
    assert routes(model, x) == [route] * 2
    for forced in (route, "layerwise", "plain"):
        same(step(model, x, lambda forced=forced: use_route(forced)), step(original, x))


@pytest.mark.parametrize("make", LIBRARIES)
def test_nested_with_an_earlier_optimizer(make):
    original = nn.Sequential(nn.Identity(), nn.Sequential(make()), nn.Linear(5, 2)).double()
    model, x = copy.deepcopy(original), images()
    optimizers = [torch.optim.Adam(m.parameters(), eps=1e-3) for m in (model, original)]
    before = [*model.parameters(), *model.buffers(), *model.modules()]
    convert(convert(model))
    after = [*model.parameters(), *model.buffers(), *model.modules()]
    assert list(map(id, before)) == list(map(id, after))
    assert all(isinstance(a, type(b)) for a, b in zip(model.modules(), original.modules()))
    for m, optimizer in zip((model, original), optimizers):
        step(m, x)
        optimizer.step()
    same(model.state_dict(), original.state_dict())


@pytest.mark.parametrize("make", LIBRARIES)
@pytest.mark.parametrize("inner", [False, True])
def test_hooks_on_converted_layers(make, inner):
    original, x, seen = make().double(), images(), []
    model = convert(copy.deepcopy(original))
    for m in (model, original):
        layer = m.features.denseblock1.denselayer1
        target = next(c for c in layer.modules() if isinstance(c, nn.Conv2d)) if inner else layer
        target.register_forward_hook(lambda _, __, out: seen.append(out) or out * 2)
    same(step(model, x), step(original, x))
    assert len(seen) == 2
    same(*seen)


def test_the_librarys_checkpointing_is_turned_off():
    model = convert(from_torchvision(memory_efficient=True))
    norm = model.features.denseblock1.denselayer1.norm1
    norm.register_forward_hook(lambda *_: None)
    step(model, images().float())
    assert norm.num_batches_tracked == 1


@pytest.mark.parametrize("make", LIBRARIES)
def test_memory_is_that_of_our_own(make):
    def peak(model):
        x = torch.randn(4, 3, 64, 64)
        return measure_memory(lambda: model(x).sum().backward())

    ours = DenseNet(4, (6, 6), 0.5, 8, num_classes=5, small_inputs=False)
    assert peak(convert(make((6, 6)))) <= 1.01 * peak(ours)


@pytest.mark.parametrize("make", LIBRARIES)
def test_pickles_and_compiles(make):
    model, x, file = convert(make((1, 1))).double().eval(), images(), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert routes(loaded, x) == ["fused"] * 2
    torch.compiler.reset()
    for other in (loaded, torch.compile(model, fullgraph=True, backend="eager")):
        same(other(x), model(x))


@needs_jit
@pytest.mark.filterwarnings("ignore:.*(deprecated|torch.jit)")
@pytest.mark.parametrize("make", LIBRARIES)
def test_scripts(make):
    model, x = convert(make((1, 1))).double().eval(), images()
    same(torch.jit.script(model)(x), model(x))


def test_nothing_to_convert():
    with pytest.raises(ValueError, match="nothing to convert"):
        convert(nn.Sequential(nn.Conv2d(3, 3, 1)))


@pytest.mark.parametrize("change", ["appended", "wrapped", "inner"])
def test_a_monai_block_with_other_children(change):
    original = from_monai()
    block = original.features.denseblock1
    if change == "wrapped":
        block.denselayer2 = nn.Sequential(block.denselayer2, nn.Tanh())
    else:
        (block if change == "appended" else block.denselayer2.layers).add_module("more", nn.PReLU())
    original, x = original.double(), images()
    same(step(convert(copy.deepcopy(original)), x), step(original, x))


def test_converting_again_keeps_the_setting():
    model = convert(convert(from_torchvision(), recompute_bottleneck=True))
    assert model.features.denseblock1.recompute_bottleneck
