"""The step that `--compile` replays, on a GPU or with the simulated device's graphs."""

import gc
import itertools
import weakref

import pytest
import torch

from densenet_efficient import DenseNet
from densenet_efficient.app.device import memory_format, tuned_convolutions
from densenet_efficient.app.training.config import Config
from densenet_efficient.app.training.distributed import Group
from densenet_efficient.app.training.learner import Learner
from densenet_efficient.app.training.objective import Objective
from tests.simulated.graphs import Recording

RECIPES = {
    "default": {},
    "bfloat16": {"precision": "bfloat16", "drop_rate": 0.2, "recompute_bottleneck": True},
    "float16": {"precision": "float16", "optimizer": "adamw", "clip_grad_norm": 1, "ema": 0.9},
    "mixed": {"mixup": 1, "cutmix": 1, "label_smoothing": 0.1, "class_weights": True},
    "frozen": {"weights": "any", "freeze_epochs": 1, "drop_rate": 0.2},
}
every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def make(device, **settings):
    torch.manual_seed(0)
    config = Config(**settings)
    options = {"drop_rate": config.drop_rate, "recompute_bottleneck": config.recompute_bottleneck}
    model = DenseNet(4, (2, 1), num_classes=3, **options)
    model.to(device, memory_format=memory_format(device))
    return Learner(config, model, Objective(config, torch.arange(3), 3, device), Group())


def batch(learner, size, seed):
    """In two pieces, which are uneven if the size is odd."""
    source, device = torch.Generator().manual_seed(seed), learner.device
    images = torch.randn(size, 3, 8, 8, generator=source)
    images = images.to(device, memory_format=memory_format(device))
    labels = torch.randint(3, (size,), generator=source).to(device)
    return list(zip(images.tensor_split(2), labels.tensor_split(2)))


def train(learner, sizes=(7, 7, 7, 7, 4), epochs=2):
    """The totals and state, and which steps were replayed. No two steps have one loss weight."""
    totals, replayed, updates = [], [], itertools.count()
    with tuned_convolutions(deterministic=True):
        for epoch in range(epochs):
            learner.begin_epoch(epoch)
            for step, (size, n) in enumerate(zip(sizes, updates)):
                pieces = batch(learner, size, n)
                totals.append(learner.step(pieces, size + n, 0.1 / (1 + n), (epoch, step), n))
                replayed.append(bool(learner.graph and learner.graph.replay))
            learner.end_epoch()
            learner.result.eval()(pieces[0][0])
    return {"totals": totals, **learner.state_dict()}, replayed


def identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@every_recipe
def test_replayed_steps_are_the_eager_ones(gpu, recipe, capsys):
    learners = make(gpu, **recipe, compile=True), make(gpu, **recipe)
    for learner in learners:  # it doubles, which a graph must follow
        learner.scaler = torch.amp.GradScaler(
            gpu.type, 4, growth_interval=3, enabled=learner.scaler.is_enabled()
        )
    (state, replayed), (expected, _) = map(train, learners)
    assert not capsys.readouterr().err and replayed == [False, True, True, True, False] * 2
    identical(state, expected)


def test_the_comparison_waits_for_a_loss_scale_that_does_not_overflow(gpu, capsys):
    learners = make(gpu, precision="float16", compile=True), make(gpu, precision="float16")
    for learner in learners:
        learner.scaler = torch.amp.GradScaler(gpu.type, 2.0**40, backoff_factor=2.0**-16)
    (state, replayed), (expected, _) = (train(x, [7] * 4, 1) for x in learners)
    assert not capsys.readouterr().err and replayed == [False, False, True, True]
    identical(state, expected)


def test_a_graph_is_freed_before_a_short_batch_and_before_evaluation(gpu, monkeypatch):
    learner, graphs, alive, graph = make(gpu, compile=True), [], [], torch.cuda.graph

    def note(made, **options):
        graphs.append(weakref.ref(made))
        return graph(made, **options)

    def count(module, inputs):
        if not module.training or len(inputs[0]) == 2:
            alive.append(sum(reference() is not None for reference in graphs))

    monkeypatch.setattr(torch.cuda, "graph", note)
    learner.model.register_forward_pre_hook(count)
    train(learner, (7, 7, 4, 7, 7), 1)
    assert len(graphs) == 2 and alive == [0, 0, 0]


def test_a_graph_is_not_freed_while_a_replay_may_be_running(gpu, monkeypatch):
    learner, events = make(gpu, compile=True), []

    def note(owner, name):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(name) or call(*args))

    note(torch.cuda.CUDAGraph, "replay")
    note(torch.accelerator, "synchronize")
    note(torch.accelerator, "empty_cache")
    train(learner, (7, 7, 4, 7, 7), 1)
    assert " ".join(events).count("replay synchronize empty_cache") == 2


@every_recipe
def test_steps_repeat_the_same_operators_and_scalars(gpu, recipe):
    learner, signatures = make(gpu, **recipe), []
    passes = learner._passes

    def recorded(inputs):
        with Recording() as recording:
            totals = passes(inputs)
        signatures.append(recording.signature())
        return totals

    learner._passes = recorded
    train(learner, [7] * 3, 1)
    assert len(signatures[0]) > 200 and signatures[0] == signatures[1] == signatures[2]


def test_no_autograd_node_outlives_a_step(gpu):
    """It would keep the default stream, on which a capture may not wait."""
    learner = make(gpu)

    def notes():
        return [torch.autograd.graph.get_gradient_edge(x).node.metadata for x in parameters]

    def mark(*_):
        for note in notes():
            note["old"] = True
        assert all(notes())

    parameters = list(learner.model.parameters())
    learner.model.register_forward_hook(mark)
    gc.disable()
    try:
        learner.step(batch(learner, 4, 0), 4, 0.1, (0, 0), 0)
        assert not any(notes())
    finally:
        gc.enable()


def test_a_comparison_that_runs_out_of_memory_changes_nothing(gpu, capsys):
    """Its stream cannot use the free blocks of the default stream's partly used segments."""
    learner, calls = make(gpu, drop_rate=0.2, compile=True), itertools.count()

    def spoil(gradient):
        if next(calls) == 2:  # the first piece of the second step
            raise torch.OutOfMemoryError("out of memory")

    learner.model.features.conv0.weight.register_hook(spoil)
    state, replayed = train(learner)
    assert "out of memory" in capsys.readouterr().err and not any(replayed)
    identical(state, train(make(gpu, drop_rate=0.2))[0])


# Last, since in torch 2.11 a capture that CUDA ends keeps the allocator from emptying its cache.
@pytest.mark.parametrize("fault", ["differs", "out of memory", "waits"])
def test_a_graph_that_fails_changes_nothing_but_the_speed(gpu, fault, capsys, monkeypatch):
    learner, capturing, graph = make(gpu, drop_rate=0.2, compile=True), [], torch.cuda.graph
    monkeypatch.setattr(torch.cuda, "graph", lambda *a, **k: capturing.append(1) or graph(*a, **k))

    def spoil(gradient):
        if not (capturing and capturing.pop()):
            return gradient
        if fault == "out of memory":
            raise torch.OutOfMemoryError(fault)
        return gradient * (float(gradient.sum()) if fault == "waits" else 2)

    learner.model.features.conv0.weight.register_hook(spoil)
    state, replayed = train(learner)
    (message,) = capsys.readouterr().err.splitlines()
    assert {"waits": "captur", "differs": "differed"}.get(fault, fault) in message
    assert message.endswith("continues eagerly") and not any(replayed)
    identical(state, train(make(gpu, drop_rate=0.2))[0])
