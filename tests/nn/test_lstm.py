import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils.checkpoint import checkpoint

from densenet_efficient.kernels.native import abi
from densenet_efficient.nn import LayerNormLSTM, LayerNormLSTMCell, lstm_function
from tests.nn.support import (
    assert_near,
    derivatives,
    engine,
    plain_cell,
    plain_lstm,
    randn,
    shaken,
    widened,
)


def make(*sizes, dtype=torch.float64, **options):
    return shaken(LayerNormLSTM(*sizes, dtype=dtype, **options))


def state_for(module, *batch, dtype=torch.float64):
    size = module.num_layers * (1 + module.bidirectional), *batch, module.hidden_size
    return [randn(*size, dtype=dtype) for _ in range(2)]


def run(module, x, *state):
    out, last = module(x, state or None)
    return [out, *last]


def compare(module, x, state, order=1, tolerance=1e-10):
    inputs = [x, *state, *module.parameters()]
    copies = widened(inputs)
    parameters = dict(zip(module.state_dict(), copies[3:]))
    expected = derivatives(plain_lstm(parameters, *copies[:3], module.eps), copies, order)
    actual = derivatives(run(module, x, *state), inputs, order)
    assert_near(actual, expected, tolerance)
    with torch.no_grad():
        assert all(map(torch.equal, run(module, x, *state), actual[:3]))
    return actual


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(lstm_function, "_CHUNK_ROWS", 5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-4)])
@pytest.mark.parametrize(
    ("steps", "batch", "inputs", "width"),
    [(1, 1, 1, 3), (4, 3, 5, 16), (3, 7, 33, 19), (6, 53, 8, 70), (2, 2, 300, 9)],
)
def test_matches_the_reference(every_build, steps, batch, inputs, width, dtype, tolerance):
    module = make(inputs, width, bidirectional=True, eps=1e-2, dtype=dtype)
    x, state = randn(steps, batch, inputs, dtype=dtype), state_for(module, batch, dtype=dtype)
    with engine(every_build, threads=3):
        first = compare(module, x, state, tolerance=tolerance)
        again = derivatives(run(module, x, *state), [x, *state, *module.parameters()], 1)
    assert all(map(torch.equal, first, again))


def test_a_width_of_one(each_backend):
    module = make(1, 1, eps=0.1)
    compare(module, randn(3, 2, 1), state_for(module, 2))


@pytest.mark.parametrize(("layers", "both", "bias"), [(1, False, False), (3, True, True)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_layers_directions_and_unbatched(each_backend, short_chunks, layers, both, bias, batch):
    module = make(3, 5, layers, bias, bidirectional=both)
    compare(module, randn(7, *batch, 3), state_for(module, *batch))


def test_three_derivatives(each_backend):
    module = make(3, 4, bidirectional=True, eps=0.1)
    compare(module, randn(2, 2, 3), state_for(module, 2), order=3, tolerance=1e-8)


@pytest.mark.parametrize(("first", "size"), [(True, (2, 5, 3)), (True, (5, 3)), (False, (5, 0, 3))])
def test_shapes_are_those_of_torchs_lstm(first, size):
    options = {"num_layers": 2, "batch_first": first, "bidirectional": True}
    ours, stock, x = LayerNormLSTM(3, 4, **options), nn.LSTM(3, 4, **options), torch.ones(size)
    ours.flatten_parameters()
    assert [t.shape for t in run(ours, x)] == [t.shape for t in run(stock, x)]
    missing, unexpected = ours.load_state_dict(stock.state_dict(), strict=False)
    assert not unexpected
    assert {key.split("_l")[0] for key in missing} == {
        "gain_ih",
        "gain_hh",
        "gain_cell",
        "bias_cell",
    }


def test_batch_first_and_the_zero_state(each_backend):
    module, x = make(3, 4, batch_first=True), randn(2, 5, 3)
    zeros = torch.zeros(2, 1, 2, 4, dtype=torch.float64)
    out, *last = plain_lstm(dict(module.named_parameters()), x.transpose(0, 1), *zeros)
    inputs = [x, *module.parameters()]
    expected = derivatives([out.transpose(0, 1), *last], inputs, 1)
    assert_near(derivatives(run(module, x), inputs, 1), expected)


@pytest.mark.parametrize("lengths", [(5, 3, 3, 1), (2, 6, 1, 4)])
@pytest.mark.parametrize("order", [1, 2])
def test_packed_sequences_run_as_they_would_alone(each_backend, short_chunks, lengths, order):
    module = make(3, 5, 2, bidirectional=True, batch_first=True, eps=0.1)
    sequences, (h, c) = [randn(n, 3) for n in lengths], state_for(module, 4)
    inputs, parameters = [*sequences, h, c, *module.parameters()], dict(module.named_parameters())
    out, *last = run(module, pack_sequence(sequences, enforce_sorted=lengths[0] == 5), h, c)
    alone = [plain_lstm(parameters, x, h[:, i], c[:, i], 0.1) for i, x in enumerate(sequences)]
    outputs, *states = zip(*alone)
    assert_near(
        derivatives([*unpack_sequence(out), *last], inputs, order),
        derivatives([*outputs, *(torch.stack(part, 1) for part in states)], inputs, order),
        1e-8,
    )


def test_dropout_acts_between_layers_in_training_only():
    module, x = make(3, 4, 2, dropout=0.5), randn(5, 2, 3)
    (h, c), parameters = state_for(module, 2), dict(module.named_parameters())
    upper = {key.replace("_l1", "_l0"): p for key, p in parameters.items() if "_l1" in key}
    torch.manual_seed(1)
    between = F.dropout(plain_lstm(parameters, x, h[:1], c[:1])[0], 0.5)
    expected = derivatives(plain_lstm(upper, between, h[1:], c[1:])[:1], [x], 1)
    torch.manual_seed(1)
    assert_near(derivatives(run(module, x, h, c)[:1], [x], 1), expected)
    compare(module.eval(), x, [h, c])


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("bias", [True, False])
def test_the_cell(each_backend, batch, bias):
    cell = shaken(LayerNormLSTMCell(3, 5, bias, dtype=torch.float64, eps=0.1))
    x, parameters = randn(3, *batch, 3), dict(cell.named_parameters())
    inputs = [x, *parameters.values()]
    for order in (1, 2):
        ours, plain = None, x.new_zeros(2, *batch, 5)
        for step in x:
            ours, plain = cell(step, ours), plain_cell(parameters, "", step, *plain, 0.1)
        assert_near(derivatives(ours, inputs, order), derivatives(plain, inputs, order), 1e-8)


@pytest.mark.parametrize("kind", [LayerNormLSTM, LayerNormLSTMCell])
def test_gradcheck(each_backend, kind):
    module = shaken(kind(2, 3, dtype=torch.float64, eps=0.1))
    x, h, c = (
        (randn(2, 2, 2), *randn(2, 1, 2, 3))
        if kind is LayerNormLSTM
        else (randn(2, 2), *randn(2, 2, 3))
    )

    def function(x, h, c, *values):
        a, b = functional_call(module, dict(zip(module.state_dict(), values)), (x, (h, c)))
        return (a, *b) if kind is LayerNormLSTM else (a, b)

    inputs, options = widened([x, h, c, *module.parameters()]), {"check_batched_grad": True}
    assert gradcheck(function, inputs, **options)
    assert gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(function, inputs, fast_mode=True, **options)


def test_any_one_input_trained_and_any_one_output_used(each_backend, short_chunks):
    module = make(3, 4)
    inputs = [randn(6, 2, 3), *state_for(module, 2), *module.parameters()]
    for trained, used in itertools.product(inputs, range(3)):
        for t in inputs:
            t.requires_grad_(t is trained)
        plain = plain_lstm(dict(module.named_parameters()), *inputs[:3])[used]
        actual = derivatives([run(module, *inputs[:3])[used]], [trained], 1)
        assert_near(actual, derivatives([plain], [trained], 1))


def test_backward_twice_spares_what_it_is_given(each_backend):
    module, x = make(3, 4), randn(5, 2, 3)
    state = state_for(module, 2)
    outputs = run(module, x, *state)
    grads = [torch.randn_like(t) for t in outputs]
    given = [x, *state, *grads, *outputs]
    before = [t.clone() for t in given]
    first = torch.autograd.grad(outputs, [x, *state], grads, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(outputs, [x, *state], grads)))
    assert all(map(torch.equal, before, given))
    assert_near(outputs, plain_lstm(dict(module.named_parameters()), x, *state))


def test_strides_checkpointing_parametrizations_and_an_in_place_relu(each_backend):
    module = make(3, 4)
    module.weight_ih_l0 = nn.Parameter(randn(3, 16).T)
    parameters = dict(module.named_parameters())
    parametrizations.weight_norm(module, "weight_hh_l0")
    parameters["weight_hh_l0"] = module.weight_hh_l0
    x, h, c = randn(5, 2, 6)[..., ::2], randn(1, 1, 4).expand(1, 2, 4), randn(1, 4, 2).mT
    inputs = [x, h, c, *module.parameters()]
    expected = torch.autograd.grad(plain_lstm(parameters, x, h, c)[0].relu().sum(), inputs)
    out = checkpoint(run, module, x, h, c, use_reentrant=False)[0]
    assert_near(torch.autograd.grad(out.relu_().sum(), inputs), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 4e-7), (torch.float64, 1e-15)])
def test_the_gates_functions_over_their_whole_range(every_build, dtype, tolerance):
    values = torch.logspace(-12, 4, 1000, dtype=dtype)
    values = torch.cat([values, -values, torch.tensor([0, math.inf, -math.inf])])
    cell = LayerNormLSTMCell(1, len(values), dtype=dtype).requires_grad_(False)
    i, f, g, _ = cell.bias_ih.view(4, -1)
    x, zeros = torch.zeros(1, dtype=dtype), torch.zeros_like(values)
    i.fill_(math.inf), g.copy_(values)
    tanh = cell(x, (zeros, zeros))[1]
    f.copy_(values), g.zero_()
    sigmoid = cell(x, (zeros, zeros + 1))[1]
    expected = values.double().tanh(), values.double().sigmoid()
    torch.testing.assert_close(
        (tanh.double(), sigmoid.double()), expected, rtol=tolerance, atol=1e-34
    )


def test_a_gradient_with_no_memory_behind_it(each_backend):
    """`sgn` hands back such a tensor of zeros."""
    x = randn(2, 2, 3)
    assert not torch.autograd.grad(make(3, 4)(x)[0].sgn().sum(), x)[0].any()


def test_converting_the_module_before_backward_raises(each_backend):
    module = make(3, 4)
    out = module(randn(2, 2, 3))[0]
    module.half()
    with pytest.raises(RuntimeError, match="type or device since forward"):
        out.sum().backward()


def test_a_nan_stays_in_its_own_sequence(every_build):
    module, x = make(3, 5), torch.randn(3, 2, 3, dtype=torch.float64)
    x[1, 0, 0] = math.nan
    out = module(x)[0]
    assert out[1:, 0].isnan().all()
    assert out[0].isfinite().all()
    assert out[:, 1].isfinite().all()


@pytest.mark.parametrize("order", [1, 2])
def test_autocast_runs_in_float32(each_backend, order):
    module, x = make(3, 8, dtype=torch.float32), randn(4, 2, 3, dtype=torch.bfloat16)
    state = state_for(module, 2, dtype=torch.float32)
    expected = derivatives(run(module, x.float(), *state), state, order)
    with torch.autocast("cpu"):
        outputs = run(module, x, *state)
    torch.testing.assert_close(derivatives(outputs, state, order), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_short_type_is_only_stored(each_backend, dtype):
    module = make(3, 8, dtype=dtype)
    results = compare(
        module, randn(4, 2, 3, dtype=dtype), state_for(module, 2, dtype=dtype), 1, 2e-2
    )
    assert {t.dtype for t in results} == {dtype}


@pytest.mark.skipif(not abi.usable_builds(), reason="the native backend is not built")
@pytest.mark.parametrize("native", [True, False])
def test_backward_uses_forwards_backend(native):
    with engine("portable" if native else "torch"):
        out = make(3, 4)(randn(2, 1, 3))[0]
    spy = mock.patch.object(abi, "library", wraps=abi.library)
    with engine("torch" if native else "portable"), spy as library:
        out.sum().backward()
    assert library.called == native


Z = torch.zeros


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((Z(5, 2, 4),), ValueError, r"input_size=3.*size \(5, 2, 4\)"),
        ((Z(3),), ValueError, "2 or 3 dimensions"),
        ((Z(0, 2, 3),), ValueError, "no steps"),
        ((Z(5, 2, 3).long(),), TypeError, "floating-point tensor.*int64"),
        ((Z(5, 2, 3).double(),), TypeError, "weight_ih_l0 is torch.float32, but the input is"),
        ((Z(5, 2, 3, device="meta"),), ValueError, "is on cpu, but the input is on meta"),
        ((Z(5, 2, 3), Z(2, 1, 2, 4)), TypeError, "pair of tensors"),
        ((Z(5, 2, 3), (Z(1, 3, 4), Z(1, 2, 4))), ValueError, r"hidden state.*\(1, 2, 4\), not"),
        ((Z(5, 3), (Z(1, 4), Z(1, 1, 4))), ValueError, r"cell state must have size \(1, 4\)"),
        ((Z(5, 3), (Z(1, 4), Z(1, 4).double())), TypeError, "cell state is torch.float64"),
        ((PackedSequence(Z(4, 3), torch.tensor([3, 2])),), ValueError, "add up to its 4 rows"),
        ((PackedSequence(Z(4, 3), torch.tensor([1, 3])),), ValueError, "never rise"),
        ((PackedSequence(Z(0, 3), Z(0).long()),), ValueError, "no steps"),
        (
            (PackedSequence(Z(4, 3), torch.tensor([2, 2]), torch.tensor([0])),),
            ValueError,
            "indices",
        ),
    ],
)
def test_wrong_inputs(arguments, error, message):
    with pytest.raises(error, match=message):
        LayerNormLSTM(3, 4)(*arguments)


def test_wrong_inputs_to_the_cell():
    cell = LayerNormLSTMCell(3, 4)
    with pytest.raises(ValueError, match="1 or 2 dimensions"):
        cell(Z(1, 2, 3))
    with pytest.raises(ValueError, match=r"hidden state must have size \(2, 4\)"):
        cell(Z(2, 3), (Z(4), Z(4)))
    cell.weight_hh = nn.Parameter(Z(16, 3))
    with pytest.raises(ValueError, match=r"weight_hh must have size \(16, 4\)"):
        cell(Z(2, 3))


@pytest.mark.parametrize(
    "options",
    [{"hidden_size": 0}, {"input_size": 2.5}, {"num_layers": 0}, {"dropout": 2}, {"eps": 0}],
)
def test_wrong_arguments(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        LayerNormLSTM(**{"input_size": 3, "hidden_size": 4} | options)


def test_dropout_on_one_layer_warns():
    with pytest.warns(UserWarning, match="num_layers > 1"):
        LayerNormLSTM(3, 4, dropout=0.5)
