"""Each layer on each device, against its plain reference on the CPU."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_sequence

from densenet_efficient.nn import L2Normalize, LayerNorm, LayerNorm2d, LayerNormLSTM, Normalize
from tests.nn.support import assert_near, derivatives, plain_lstm, plain_norm, randn, shaken


def lstm(module, x):
    zeros = x.new_zeros(2, x.shape[1], module.hidden_size)
    return plain_lstm(dict(module.named_parameters()), x, zeros, zeros)[0]


LAYERS = {
    "LayerNorm": (lambda: LayerNorm(6), lambda m, x: plain_norm(x, m.weight, m.bias), (3, 5, 6)),
    "LayerNorm2d": (
        lambda: LayerNorm2d(6),
        lambda m, x: plain_norm(x, m.weight[:, None, None], m.bias[:, None, None], axes=(1,)),
        (2, 6, 3, 5),
    ),
    "L2Normalize": (L2Normalize, lambda _, x: F.normalize(x), (3, 6, 5)),
    "Normalize": (lambda: Normalize(math.inf), lambda _, x: F.normalize(x, math.inf), (3, 6)),
    "LayerNormLSTM": (lambda: LayerNormLSTM(6, 8, bidirectional=True), lstm, (4, 3, 6)),
}


def output_of(module, x):
    out = module(x)
    return out[0] if isinstance(out, tuple) else out


def results(function, module, x, order):
    return derivatives([function(module, x).cpu()], [x, *module.parameters()], order)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", LAYERS)
def test_derivatives(device, name, order):
    make, plain, size = LAYERS[name]
    module, x = shaken(make().double()), randn(*size)
    moved = copy.deepcopy(module).to(device), x.detach().to(device).requires_grad_()
    actual = [t.cpu() for t in results(output_of, *moved, order)]
    assert_near(actual, results(plain, module, x, order), 1e-8)


@pytest.mark.parametrize("name", LAYERS)
def test_autocast(device, name):
    make, plain, size = LAYERS[name]
    module, x = shaken(make().double()), randn(*size)
    moved = copy.deepcopy(module).to(device, torch.float32)
    narrow = x.detach().to(device, torch.float32).requires_grad_()
    with torch.autocast(device, torch.float16):
        out = output_of(moved, narrow)
    actual = derivatives([out.cpu()], [narrow, *moved.parameters()], 1)
    assert_near([t.cpu() for t in actual], results(plain, module, x, 1), 0.03)


def test_packed_sequences_keep_their_sizes_on_the_cpu(device):
    module = shaken(LayerNormLSTM(6, 8, bidirectional=True).double())
    packed = pack_sequence([randn(n, 6) for n in (2, 4, 3)], enforce_sorted=False)
    out, state = copy.deepcopy(module).to(device)(packed.to(device))
    expected, last = module(packed)
    assert out.batch_sizes.is_cpu
    assert_near([t.cpu() for t in (out.data, *state)], [expected.data, *last])
