"""The layers under torch.compile, export, tracing and torch.func."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_leaves

from densenet_efficient import nn as layers
from densenet_efficient.kernels.native import abi
from tests.nn.support import BACKENDS, assert_near, derivatives, engine, randn, shaken
from tests.support import needs_jit

CASES = {
    "LayerNorm": ((4,), (3, 2, 4)),
    "LayerNorm2d": ((4,), (3, 4, 2, 5)),
    "L2Normalize": ((), (3, 4)),
    "Normalize": ((3,), (3, 4, 2)),
    "LayerNormLSTM": ((4, 5, 2, True, True, 0.0, True), (3, 2, 4)),
    "LayerNormLSTMCell": ((4, 5), (3, 4)),
}
every_layer = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def _no_cached_graphs():
    torch.compiler.reset()


def build(name, dtype=torch.float64):
    arguments, size = CASES[name]
    return shaken(getattr(layers, name)(*arguments).to(dtype)), randn(*size, dtype=dtype)


def results(function, module, x):
    return derivatives(tree_leaves(function(x)), [x, *module.parameters()], 1)


@every_layer
def test_compiles_to_one_graph(name):
    module, x = build(name)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_near(results(compiled, module, x), results(module, module, x))
    with torch.no_grad():
        assert_near(tree_leaves(compiled(x)), tree_leaves(module(x)))


@pytest.mark.parametrize("name", ["LayerNorm2d", "L2Normalize", "LayerNormLSTMCell"])
def test_compiles_under_autocast(name):
    module, x = build(name, torch.float32)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu"):
        assert_near(results(compiled, module, x), results(module, module, x), 1e-4)


def test_one_compiled_lstm_serves_every_length_and_backend():
    module = shaken(layers.LayerNormLSTM(4, 5, dtype=torch.float64))
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(randn(7, 3, 4))
    for steps, backend in enumerate(BACKENDS, 8):
        x, spy = randn(steps, 2, 4), mock.patch.object(abi, "library", wraps=abi.library)
        with torch.compiler.set_stance("fail_on_recompile"), engine(backend), spy as library:
            actual = results(compiled, module, x)
        assert library.called == (backend != "torch")
        assert_near(actual, results(module, module, x))


def test_the_lstm_operators_describe_themselves_truly():
    tensors = [randn(*size) for size in [(3, 2, 4), (2, 5), (2, 5), (20, 4), (20, 5), (70,)]]
    torch.library.opcheck(torch.ops.densenet_efficient.lstm, (tensors, None, True, 1e-5, True))


def test_compiles_with_a_packed_sequence():
    module, x = build("LayerNormLSTM")

    def through(function):
        out, last = function(pack_sequence([x[0, :1], x[1], x[2, :1]], enforce_sorted=False))
        return derivatives([out.data, *last], [x, *module.parameters()], 1)

    assert_near(through(torch.compile(module, backend="aot_eager")), through(module))


def test_double_backward_through_a_graph_that_allows_it():
    module, x = build("LayerNormLSTMCell")
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert_near(derivatives(compiled(x), [x], 2), derivatives(module(x), [x], 2))


@every_layer
def test_exports_as_stock_operators(name):
    module, x = build(name)
    program = torch.export.export(module, (x.detach(),))
    assert "densenet_efficient" not in program.graph_module.code
    other = torch.randn_like(x)
    assert_near(tree_leaves(program.module()(other)), tree_leaves(module(other)))


@needs_jit
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@every_layer
def test_torchscript(name):
    module, x = build(name)
    other, converted = torch.randn_like(x), [torch.jit.trace(module, x)]
    if "LSTM" not in name:
        converted += [torch.jit.script(module)]
    for function in converted:
        assert_near(tree_leaves(function(other)), tree_leaves(module(other)))


@every_layer
def test_fx(name):
    if "LSTM" in name:
        pytest.skip("the LSTM cannot be traced symbolically")
    module, x = build(name)
    assert_near([torch.fx.symbolic_trace(module)(x)], [module(x)])


@every_layer
def test_per_sample_gradients_by_torch_func(name):
    module, x = build(name)
    batch = randn(2, *x.shape)

    def loss(x):
        return tree_leaves(module(x))[0].sin().sum()

    expected = torch.autograd.grad(sum(map(loss, batch)), batch)
    assert_near([torch.func.vmap(torch.func.grad(loss))(batch)], expected)


@every_layer
def test_copies_and_the_meta_device(name):
    module, x = build(name)
    expected = tree_leaves(module(x))
    assert_near(tree_leaves(pickle.loads(pickle.dumps(module))(x)), expected, 0)
    shapes = [t.shape for t in tree_leaves(copy.deepcopy(module).to("meta")(x.to("meta")))]
    assert shapes == [t.shape for t in expected]
