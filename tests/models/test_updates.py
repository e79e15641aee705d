"""Parameters that change between a forward pass and its backward pass, as in a GAN."""

import copy

import pytest
import torch
from torch import nn

from densenet_efficient import measure_memory
from densenet_efficient.nn import LayerNormLSTM, LayerNormLSTMCell
from tests.support import images, loss_of, plainly, same, small


def through_data(parameters):
    for parameter in parameters:
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)


def in_place(parameters):
    torch.optim.Adam(parameters, 0.1).step()


def fused_adam(parameters):
    if not parameters[0].is_cpu:
        pytest.skip("not every device has a fused Adam")
    torch.optim.Adam(parameters, 0.1, fused=True).step()


UPDATES = [through_data, in_place, fused_adam]


def network(device, **options):
    """With a bias in every convolution, and a norm in eval mode."""
    model = small(device, small_inputs=False, **options)
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d):
            conv.bias = nn.Parameter(torch.randn(conv.out_channels).double().to(device))
    model.features.denseblock1.denselayer2.norm1.eval()
    return model


def before_and_after(model, out, update, changes, **options):
    """The gradients from one graph, before and after the parameters that `changes` names do."""
    loss, parameters = loss_of(out), list(model.parameters())
    loss.backward(retain_graph=True)
    before = torch.autograd.grad(loss, parameters, retain_graph=True, **options)
    update([p for name, p in model.named_parameters() if changes(name)])
    return before, torch.autograd.grad(loss, parameters, **options)


def is_a_bias(name):
    return name.endswith("bias") and "norm5" not in name


@pytest.mark.filterwarnings("ignore::densenet_efficient.MemoryFallbackWarning")
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("update", UPDATES)
def test_biases(fused, update, recompute, create_graph):
    model, x = network(fused.device, recompute_bottleneck=recompute), images(fused.device)
    results = []
    for own, forward in ((copy.deepcopy(model), plainly), (model, fused)):
        with forward():
            out = own(x)
        results.append(before_and_after(own, out, update, is_a_bias, create_graph=create_graph)[1])
    same(*results)


@pytest.mark.filterwarnings("ignore::densenet_efficient.MemoryFallbackWarning")
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("update", UPDATES)
def test_weights_under_autocast(fused, update, recompute, create_graph):
    """A step changes nothing in plain torch, which saves the weights that it has cast."""
    model = network(fused.device, recompute_bottleneck=recompute).float()
    x, changes = images(fused.device).float(), lambda name: "norm" not in name or is_a_bias(name)
    for own, forward in ((copy.deepcopy(model), plainly), (model, fused)):
        with forward(), torch.autocast(fused.device, torch.bfloat16):
            out = own(x).float()
        same(*before_and_after(own, out, update, changes, create_graph=create_graph), 0)


@pytest.mark.parametrize("update", UPDATES)
def test_the_scales_of_norms(fused, update):
    """Here torch raises, or mixes old and new values. Ours are the gradients at the old ones."""
    model, x = network(fused.device), images(fused.device)
    with plainly():
        plain = copy.deepcopy(model)
        expected = torch.autograd.grad(loss_of(plain(x)), list(plain.parameters()))
    with fused():
        out = model(x)
    same(before_and_after(model, out, update, lambda n: "norm" in n and "5" not in n)[1], expected)


@pytest.mark.parametrize("update", [through_data, fused_adam])
@pytest.mark.parametrize("hooks", [False, True])
def test_weights_that_recompute_a_bottleneck_are_checked_or_copied(fused, update, hooks):
    model, x = small(fused.device), images(fused.device)
    for block in model.features:
        block.recompute_bottleneck = True
    with fused():
        if hooks:
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
                out = model(x)
        else:
            out = model(x)
    arguments = model, out, update, lambda name: "conv1" in name
    if hooks or fused.accelerator or fused.device != "cpu":
        same(*before_and_after(*arguments), 0)
    else:
        with pytest.raises(RuntimeError, match="changed since the forward pass"):
            before_and_after(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(backend):
    torch.compiler.reset()
    block = network("cpu", recompute_bottleneck=True).features.denseblock1.float()
    block.compile(fullgraph=True, backend=backend)
    x, results = images(size=(2, 6, 5, 5)).bfloat16(), []
    for update in (list, through_data):
        block.zero_grad()
        with torch.autocast("cpu"):
            loss = loss_of(block(x))
        update(block.parameters())
        loss.backward()
        results.append([p.grad for p in block.parameters()])
    same(*results, 0)


def test_a_computed_weight_is_not_kept_beside_its_cast_copy():
    block = small(growth_rate=64, block_config=(2,)).features.denseblock1.float()
    x, kept = images(size=(1, 6, 2, 2)).bfloat16(), []
    size = sum(p.nbytes for p in block.parameters())

    def forward_and_then_allocate():
        with torch.autocast("cpu"):
            doubled = {name: 2 * p for name, p in block.named_parameters()}
            kept.append(torch.func.functional_call(block, doubled, x))
        del doubled
        torch.empty(8 * size, dtype=torch.uint8)

    assert measure_memory(forward_and_then_allocate) - 8 * size < 0.6 * size


@pytest.mark.parametrize("update", UPDATES)
def test_an_lstm_under_autocast(update):
    lstm, x = LayerNormLSTM(3, 4, 2), torch.randn(5, 2, 3)
    with torch.autocast("cpu"):
        out = lstm(x)[0]
    same(*before_and_after(lstm, out, update, bool), 0)


def test_the_steps_of_an_lstm_share_one_copy():
    cell, x = LayerNormLSTMCell(128, 128), torch.randn(1, 128)

    def loop(steps):
        state = None
        with torch.autocast("cpu"):
            for _ in range(steps):
                state = cell(x, state)
        return state[0]

    growth = measure_memory(lambda: loop(12)) - measure_memory(lambda: loop(2))
    assert growth < cell.weight_hh.nbytes
    earlier = loop(2)
    through_data(cell.parameters())
    with torch.no_grad():
        expected = loop(2)
    same(loop(2), expected, 1e-6)
    assert not torch.allclose(earlier, expected)
