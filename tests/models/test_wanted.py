"""A backward pass computes only the gradients that it is asked for."""

import copy
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from densenet_efficient import measure_memory, use_backend
from densenet_efficient.kernels.lstm import TorchLSTM
from densenet_efficient.nn import LayerNormLSTM
from tests.support import images, loss_of, plainly, same, small

PARTS = ["", "input", "conv0", "denseblock1.denselayer2.conv1", "conv2", "norm", "denseblock2"]


@pytest.mark.filterwarnings("ignore::densenet_efficient.MemoryFallbackWarning")
@pytest.mark.parametrize("way", ["grad", "create_graph", "backward"])
@pytest.mark.parametrize("part", PARTS)
def test_some_gradients_and_then_all(fused, part, way):
    def run(model, forward):
        named = {"input": x.clone().requires_grad_(), **dict(model.named_parameters())}
        with forward():
            loss = loss_of(model(named["input"]))
        some = [tensor for name, tensor in named.items() if part in name]
        if way == "backward":
            loss.backward(inputs=some, retain_graph=True)
            first = [copy.deepcopy(tensor.grad) for tensor in named.values()]
        else:
            first = torch.autograd.grad(loss, some, None, True, way == "create_graph")
        (loss + (sum(g.square().sum() for g in first) if way == "create_graph" else 0)).backward()
        return first, [tensor.grad for tensor in named.values()]

    model, x = small(fused.device, small_inputs=False), images(fused.device)
    same(run(copy.deepcopy(model), fused), run(model, plainly), 1e-7)


@pytest.mark.parametrize("training", [False, True])
def test_the_inputs_gradient_allocates_none_for_the_weights(fused, training):
    model = small(fused.device, growth_rate=32, block_config=(12,)).train(training)
    x = images(fused.device, (2, 3, 2, 2)).requires_grad_()
    with fused():
        loss = loss_of(model(x))
    peak = measure_memory(lambda: torch.autograd.grad(loss, x))
    assert peak < sum(p.nbytes for p in model.parameters()) / 2


@pytest.mark.filterwarnings("ignore::densenet_efficient.MemoryFallbackWarning")
def test_a_gradient_penalty_does_the_work_that_it_does_with_frozen_weights():
    def operations(model):
        loss = loss_of(model(x))
        with FlopCounterMode(display=False) as counter:
            torch.autograd.grad(loss, x, create_graph=True)
        return counter.get_total_flops()

    model, x = small(small_inputs=False), images().requires_grad_()
    assert operations(model) == operations(model.requires_grad_(False)) > 0


def test_an_lstm():
    def products(lstm):
        with use_backend("torch"):
            loss = lstm(x)[0].sum()
        with mock.patch.object(TorchLSTM, "matmul", autospec=True, wraps=TorchLSTM.matmul) as call:
            torch.autograd.grad(loss, x)
        return call.call_count

    lstm, x = LayerNormLSTM(3, 4), torch.randn(5, 2, 3, requires_grad=True)
    assert products(lstm) == products(lstm.requires_grad_(False)) == 1
