"""The checkpoint route, on which a converted block keeps its inputs and runs again in backward."""

import copy
import itertools
import pickle
import types

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from densenet_efficient import convert, use_route
from tests.interop.networks import Conditioned, Grows, Residual, build
from tests.interop.support import SIZE, peak
from tests.interop.test_any_network import checkpointed, offloaded, penalty, twice
from tests.support import images, loss_of, routes, same, state, step


def pair(original, x=None):
    """The converted model, on this route whatever `convert` measured, and the original."""
    x = images(size=SIZE) if x is None else x
    ours = convert(copy.deepcopy(original.double()), example_inputs=(x,))
    for module in ours.modules():
        if hasattr(module, "_dense_options"):
            module._dense_options = module._dense_options._replace(
                recompute_bottleneck=True, lean="checkpoint"
            )
    assert set(routes(ours, x)) == {"checkpoint"}
    return ours, original, x


def groups():
    blocks = (nn.Sequential(*(Residual(8, 4) for _ in "abc")) for _ in range(12))
    return nn.Sequential(*blocks, nn.Upsample(scale_factor=8), nn.Tanh())


@pytest.mark.filterwarnings("ignore::densenet_efficient.MemoryFallbackWarning")
@pytest.mark.parametrize("use", [penalty, twice, checkpointed, offloaded])
@pytest.mark.parametrize("name", ["residual", "post-norm", "group norm"])
def test_autograd(name, use):
    *models, x = pair(build(name))
    results = []
    for model in (pickle.loads(pickle.dumps(models[0])), models[1]):
        use(model, leaf := x.clone().requires_grad_())
        results.append(state(model, input_grad=leaf.grad))
    same(*results, 1e-12)


def test_it_is_chosen_at_equal_memory_and_does_a_checkpoints_work():
    class Counts(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is torch.ops.aten.convolution.default
            return func(*args, **kwargs or {})

    def with_checkpoints(x):
        for group in model[:-2]:
            x = checkpoint(group, x, use_reentrant=False)
        return model[-2:](x)

    model, x, counts = groups(), torch.randn(2, 8, 16, 16), []
    ours = convert(copy.deepcopy(model), example_inputs=(x,), recompute_bottleneck=True)
    assert routes(ours, x) == ["checkpoint"] * 12
    for call in (ours, with_checkpoints):
        loss = call(x).sum()
        with Counts() as mode:
            loss.backward()
        counts.append(mode.count)
    assert counts[0] == counts[1] and peak(ours, x) < 1.1 * peak(with_checkpoints, x)


def test_statistics_move_once_and_hooks_fire_once():
    def layer(c):
        return nn.Sequential(nn.Conv2d(c, 4, 1), nn.BatchNorm2d(4, momentum=None), nn.Dropout(0.3))

    *models, x = pair(Grows(layer, 6), images(size=(2, 4, 8, 8)))
    for _ in range(2):
        same(*((step(model, x), torch.get_rng_state()) for model in models), 0)
    fired = []
    for model in models:
        model.layers[2].register_forward_hook(lambda *_: fired.append(1))
    same(*(step(model, x) for model in models), 0)
    assert len(fired) == 2 and routes(models[0], x) == ["recipes"]


class Busy(Residual):
    """It overwrites its input, and keeps notes."""

    def __init__(self):
        super().__init__()
        self.notes, self.calls = [], 0

    def forward(self, x):
        self.notes.append(1)
        self.calls += 1
        return super().forward(x.relu_() * (1 + len(self.notes) + self.calls))


def test_a_block_that_writes_to_its_input_and_its_attributes():
    *models, x = pair(nn.Sequential(nn.Conv2d(3, 3, 1), Busy()))
    for _ in range(2):
        same(*((step(m, x), m[1].notes, m[1].calls) for m in models), 0)


def test_the_caller_may_edit_an_input_that_torch_does_not_save():
    results = []
    *models, x = pair(Residual())
    for model in models:
        loss = loss_of(model(given := x.clone()))
        given.numpy()[:] *= 3
        loss.backward()
        results.append(state(model))
    same(*results, 0)


def test_arguments_and_results_of_any_kind():
    *models, x = pair(Conditioned())
    for model in models:
        loss_of(model(x, 3.0, shift=x.cos())["image"]).backward()
    same(*map(state, models), 0)


def test_state_that_a_second_run_cannot_have_raises_and_recipes_cure_it():
    class Scheduled(Residual):
        gain = 1.0

        def read(self, joined):
            return joined * Scheduled.gain

    ours, theirs, x = pair(Scheduled())
    expected, loss = step(theirs, x), loss_of(ours(x))
    with use_route("recipes"):
        cured = loss_of(ours(x))
    Scheduled.gain = 1.01
    cured.backward()
    same(ours.merge.weight.grad, expected["merge.weight.grad"], 0)
    with pytest.raises(RuntimeError, match="another result when run again"):
        loss.backward()


def test_a_forward_that_cannot_run_twice_keeps_its_recipes():
    class Counted(Residual):
        def read(self, joined):
            return joined * next(gains)

    def restart(*_):
        nonlocal gains
        gains = itertools.count(1)

    gains, x = None, torch.randn(2, 8, 16, 16)
    model = nn.Sequential(Counted(8, 4), nn.Upsample(scale_factor=8), nn.Tanh())
    model.register_forward_pre_hook(restart)
    ours = convert(copy.deepcopy(model), example_inputs=(x,), recompute_bottleneck=True)
    assert routes(ours, x) == ["recipes"]
    same(step(ours, x), step(model, x), 0)


class Stateful(Residual):
    """`effect` runs in each layer, on the attribute `held`."""

    def __init__(self, held, effect):
        super().__init__(8, 4)
        self.held, self.effect = held, effect

    def read(self, joined):
        return self.effect(self.held, joined)


def lean(block):
    model, x = (
        nn.Sequential(block, nn.Upsample(scale_factor=8), nn.Tanh()).double(),
        images(size=(2, 8, 16, 16)),
    )
    return convert(copy.deepcopy(model), example_inputs=(x,), recompute_bottleneck=True), model, x


def tracked(norms, x):
    norms[0](x[:, :8])
    return x


@pytest.mark.parametrize(
    ("held", "effect", "read"),
    [
        (torch.zeros(()), lambda n, x: (n.add_(1), x)[1], float),
        (types.SimpleNamespace(n=0), lambda c, x: (setattr(c, "n", c.n + 1), x)[1], lambda c: c.n),
        ([[]], lambda log, x: (log[0].append(1), x)[1], lambda log: len(log[0])),
        ([nn.BatchNorm2d(8).double()], tracked, lambda norms: int(norms[0].num_batches_tracked)),
    ],
    ids=["tensor", "object", "nested list", "unregistered module"],
)
def test_state_outside_the_buffers_moves_once(held, effect, read):
    *models, x = lean(Stateful(held, effect))
    moves = []
    for model in models:
        before = read(model[0].held)
        step(model, x)
        moves.append(read(model[0].held) - before)
    assert moves == [4, 4]


def test_convert_puts_an_unregistered_tensor_back():
    assert lean(Stateful(torch.zeros(()), lambda n, x: (n.add_(1), x)[1]))[0][0].held == 0


def test_a_block_that_seeds_or_forks_the_generator_leaves_it_as_plain_torch_does():
    def seeded(_, x):
        torch.manual_seed(x.shape[1])
        return torch.dropout(x, 0.2, True)

    def forked(_, x):
        with torch.random.fork_rng(devices=[]):
            return torch.dropout(x, 0.2, True)

    for effect in (seeded, forked):
        (*models, x), results = lean(Stateful(None, effect)), []
        for model in models:
            torch.manual_seed(0)
            for _ in range(2):
                loss = loss_of(model(x)) + torch.rand(())
                loss.backward()
            results.append((state(model), torch.get_rng_state()))
        same(*results)


def test_weights_may_be_thawed_before_backward():
    block = Stateful(nn.Linear(16, 16), lambda linear, x: linear(x))
    (*models, x), grads = pair(block, images(size=(2, 8, 16, 16))), []
    for model in models:
        loss = loss_of(model.requires_grad_(False)(given := x.clone().requires_grad_()))
        model.requires_grad_(True)
        grads.append(torch.autograd.grad(loss, given))
    same(*grads)
