"""Compiling, exporting and tracing."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torchvision.models.feature_extraction import create_feature_extractor

from densenet_efficient import DenseBlock, DenseNet, MemoryFallbackWarning, convert, measure_memory
from densenet_efficient.routes.plan import label_blocks
from tests.interop import networks
from tests.support import images, library, needs_jit, plainly, routes, same, small, step, twins

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|torch.jit)")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled_step(model, x, forward):
    model.compile(fullgraph=True, backend="aot_eager")
    return step(model, x, forward)


@pytest.mark.parametrize("recompute", [False, True])
def test_compile(engine, recompute):
    ours, theirs = twins(
        engine.device, block_config=(2, 1), drop_rate=0.2, recompute_bottleneck=recompute
    )
    for model in (ours, theirs):
        model.features.denseblock1.denselayer1.norm2.eval().requires_grad_(False)
    x = images(engine.device)
    same(compiled_step(ours, x, engine), step(theirs, x))


def test_compile_with_inductor_and_a_changing_batch():
    ours, theirs = twins(small_inputs=True, block_config=(1, 1))
    ours.features.denseblock1.denselayer1.norm1.momentum = None
    theirs.features.denseblock1.denselayer1.norm1.momentum = None
    ours.compile(fullgraph=True)
    for batch in (3, 4):
        x = images(size=(batch, 3, 6, 6))
        torch._dynamo.mark_dynamic(x, 0)
        same(step(ours, x), step(theirs, x))


def test_compile_with_everything_dynamic():
    ours, theirs = twins(block_config=(1, 1), drop_rate=0.2)
    ours.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    for size, eps in (((3, 3, 21, 26), 1e-5), ((4, 3, 22, 24), 0.1)):
        for model in (ours, theirs):
            model.features.denseblock1.denselayer1.norm1.eps = eps
        x = images(size=size)
        same(step(ours, x), step(theirs, x))


def test_compile_with_spectral_norm():
    (ours, theirs), x = twins(block_config=(1, 1)), images()
    for model in (ours, theirs):
        torch.manual_seed(1)
        torch.nn.utils.parametrizations.spectral_norm(model.features.denseblock1.denselayer1.conv1)
    same(compiled_step(ours, x, contextlib.nullcontext), step(theirs, x))


def test_compile_keeps_the_fused_memory():
    model, x = DenseNet(8, (12,)), torch.randn(8, 3, 32, 32)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(x).sum().backward()
    eager = measure_memory(lambda: model(x).sum().backward())
    assert measure_memory(lambda: compiled(x).sum().backward()) <= 1.15 * eager


def test_compile_in_eval_and_under_autocast():
    model, x = small(block_config=(1, 1)).float().eval(), images().float()
    with torch.no_grad(), torch.autocast("cpu"):
        same(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x), 0)


def exported(model, x, **options):
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (x,), dynamic_shapes=shapes, **options)
    assert "densenet_efficient" not in str([node.target for node in program.graph.nodes])
    return program.module()


@pytest.mark.parametrize(
    "capture",
    [
        exported,
        lambda model, x: exported(model, x, strict=True),
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=needs_jit),
        pytest.param(lambda model, _: torch.jit.script(model), marks=needs_jit),
        lambda model, _: torch.fx.symbolic_trace(model),
    ],
    ids=["export", "strict export", "trace", "script", "fx"],
)
def test_graphs_are_ordinary_and_take_any_batch(capture, tmp_path):
    ours, theirs = (model.eval() for model in twins())
    graph, x = capture(ours, images()), images(size=(5, 3, 21, 26))
    if isinstance(graph, torch.jit.ScriptModule):
        graph.save(tmp_path / "model.pt")  # which fails if any Python is left in it
        graph = torch.jit.load(tmp_path / "model.pt")
    same(graph(x), theirs(x))


@needs_jit
@pytest.mark.parametrize(
    "options", [{"bottleneck": False}, {"drop_rate": 0.2, "drop_after": "conv"}]
)
def test_a_scripted_model_trains(options):
    model, x = small(**options), images()
    same(step(torch.jit.script(copy.deepcopy(model)), x), step(model, x, plainly))


def test_make_fx():
    model, x = small().eval(), images()
    same(make_fx(model)(images())(x), model(x))


@pytest.mark.filterwarnings("ignore::densenet_efficient.MemoryFallbackWarning")
def test_feature_extractor():
    nodes = [
        "features.pool0",
        "features.denseblock1.denselayer2.conv2",
        "features.denseblock1",
        "features.transition1",
        "adaptive_avg_pool2d",
        "flatten",
    ]
    x = images()
    same(*(create_feature_extractor(model, nodes)(x) for model in twins()))


def converted(kind):
    return convert(networks.build(kind), example_inputs=(images(),))


@pytest.mark.parametrize(
    "make",
    [
        lambda: small(growth_rate=8, block_config=(10, 10)),
        lambda: convert(twins(small_inputs=True, growth_rate=8, block_config=(10, 10))[1]),
        lambda: converted("lists"),
        lambda: converted("flat"),
    ],
    ids=["ours", "torchvision", "a copy", "layers in a row"],
)
def test_a_feature_extractor_warns_and_its_advice_keeps_the_saving(make):
    model, x = nn.Sequential(make()).eval(), images()
    label_blocks(model)
    with pytest.warns(MemoryFallbackWarning, match="leaf_modules") as caught, torch.no_grad():
        traced = create_feature_extractor(model, ["0"])
    advice = str(caught[0].message).partition("tracer_kwargs=")[2]
    options = eval(advice, {"DenseBlock": DenseBlock, "model": model})
    label_blocks(model)  # so that it would warn again
    with warnings.catch_warnings():
        warnings.simplefilter("error", MemoryFallbackWarning)
        kept = create_feature_extractor(model, ["0"], tracer_kwargs=options)
    same(kept(x), traced(x))
    assert set(routes(kept, x)) == {"fused"}
    if "DenseBlock" in advice:
        own, ours = (
            measure_memory(lambda f=f: f().sum().backward())
            for f in (lambda: model(x), lambda: kept(x)["0"])
        )
        assert ours < 1.5 * own


def test_timms_tracer_keeps_the_blocks():
    timm, _ = library("timm"), library("densenet_efficient.timm")
    options = {"features_only": True, "feature_cls": "fx", "block_config": (2, 2, 2, 2)}
    ours, theirs = (
        timm.create_model(name, **options).double()
        for name in ("efficient_densenet121", "densenet121")
    )
    theirs.load_state_dict(ours.state_dict())
    same(ours(x := images(size=(2, 3, 64, 64))), theirs(x))
    assert routes(ours, x) == ["fused"] * 4


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(tmp_path, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, path = (
        small(small_inputs=False, block_config=(2, 1)).float().eval(),
        tmp_path / "model.onnx",
    )
    free = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (images().float(),), path, input_names=["x"], dynamo=dynamo, **free)
    x = images(size=(5, 3, 21, 26)).float()
    (logits,) = runtime.InferenceSession(path).run(None, {"x": x.numpy()})
    same(torch.from_numpy(logits), model(x).detach(), 1e-4)
