"""A probe leaves training as it was, under the wrappers that people train with."""

import copy

import pytest
import torch
from torch import nn

from densenet_efficient import DenseNet, convert, explain, freeze, largest_batch, measure_memory
from densenet_efficient.memory.optimizer import optimizer_bytes
from tests.support import library

CPU, BUDGET = torch.device("cpu"), 2**21


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def accelerate(model, **options):
    package = library("accelerate")
    package.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = package.Accelerator(cpu=True, **options)
    return *accelerator.prepare(model, adamw(model)), accelerator.backward


def fabric(model, precision="32-true"):
    launcher = library("lightning_fabric").Fabric(accelerator="cpu", precision=precision)
    return *launcher.setup(model, adamw(model)), launcher.backward


def timm(model, name):
    optimizer = library("timm.optim").create_optimizer_v2(model, name, lr=0.01)
    return model, optimizer, torch.Tensor.backward


SETUPS = {
    "accelerate": accelerate,
    "accelerate-bf16": lambda model: accelerate(model, mixed_precision="bf16"),
    "fabric": fabric,
    "lookahead": lambda model: timm(model, "lookahead_adam"),
    "lamb": lambda model: timm(model, "lamb"),
    "adamw": lambda model: (model, adamw(model), torch.Tensor.backward),
    "lbfgs": lambda model: (
        model,
        torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2, history_size=3),
        torch.Tensor.backward,
    ),
}


def trained(setup, probing):
    torch.manual_seed(0)
    inner, x = DenseNet(2, (1, 1), drop_rate=0.2), torch.randn(4, 3, 8, 8)
    model, optimizer, backward = setup(inner)
    schedule, hooked = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
    if type(optimizer) is torch.optim.AdamW:
        optimizer.register_step_post_hook(lambda *_: hooked.append(1))

    def closure():
        optimizer.zero_grad()
        loss = model(x).float().square().mean()
        backward(loss)
        return loss

    for _ in range(2):
        if probing:
            assert largest_batch(model, x, BUDGET, optimizer=optimizer, limit=4) == 4
            explain(model, x)
            convert(model, example_inputs=(x,))
            freeze(inner.eval())
            inner.train()
        optimizer.step(closure)
        schedule.step()
    return inner.state_dict(), optimizer.state_dict()["state"], schedule.get_last_lr(), hooked


@pytest.mark.parametrize("name", SETUPS)
def test_training_goes_on_as_without_the_probes(name):
    probed, unprobed = (trained(SETUPS[name], probing) for probing in (True, False))
    torch.testing.assert_close(probed, unprobed, atol=0, rtol=0)


@pytest.mark.parametrize(("name", "copies"), [("accelerate", 2), ("fabric", 2), ("lookahead", 3)])
def test_the_state_behind_a_wrapper_is_counted(name, copies):
    layer = nn.Linear(64, 64, bias=False)
    state, _ = optimizer_bytes(SETUPS[name](layer)[1], CPU)
    assert state // layer.weight.nbytes == copies


def test_the_history_of_lbfgs_is_counted():
    weight = nn.Parameter(torch.randn(4096))
    optimizer = torch.optim.LBFGS([weight], history_size=5, line_search_fn="strong_wolfe")
    curvature = torch.rand(4096)

    def closure():
        weight.grad = curvature * weight.detach()
        return weight.grad @ weight.detach() / 2

    counted = sum(optimizer_bytes(optimizer, CPU)) + weight.nbytes
    assert 0.7 * counted <= measure_memory(lambda: optimizer.step(closure), CPU) <= counted


def test_fabric_in_mixed_precision_is_refused_with_a_cure_that_works():
    (model, optimizer, backward), x = fabric(nn.Linear(4, 4), "bf16-mixed"), torch.ones(2, 4)
    with pytest.raises(ValueError, match=r"Lightning Fabric.*model\.module"):
        largest_batch(model, x, BUDGET, optimizer=optimizer)
    with backward.__self__.autocast():
        assert largest_batch(model.module, x, BUDGET, optimizer=optimizer, limit=9) == 9


def test_what_cannot_be_probed_is_refused_by_name():
    model, x = nn.Linear(4, 4), torch.ones(2, 4)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="the optimizer SparseAdam"):
        largest_batch(model, x, BUDGET, optimizer=torch.optim.SparseAdam(model.parameters()))
    with pytest.raises(ValueError, match="the optimizer list"):
        largest_batch(model, x, BUDGET, optimizer=[adamw(model)])
    with pytest.raises(ValueError, match="lazy weight"):
        largest_batch(nn.LazyLinear(4), x, BUDGET)
    model.bias.register_post_accumulate_grad_hook(lambda bias: bias.data.zero_())
    with pytest.raises(ValueError, match="bias has a post-accumulate-grad hook"):
        largest_batch(model, x, BUDGET)
    torch.testing.assert_close(model.state_dict(), before)


def test_a_profiler_without_the_tree_of_events_is_named(monkeypatch):
    monkeypatch.delattr(torch._C._autograd._ProfilerResult, "experimental_event_tree")
    with pytest.raises(RuntimeError, match="does not report the CPU's allocations"):
        measure_memory(lambda: torch.empty(4))


@pytest.mark.parametrize("profile", [torch.profiler.profile, torch.autograd.profiler.profile])
def test_measuring_around_a_profiler_is_refused(profile):
    def work():
        with profile():
            torch.empty(2**10)

    with pytest.raises(RuntimeError, match="started one of its own"):
        measure_memory(work)
    assert measure_memory(lambda: torch.empty(2**10)) == 2**12
