import copy
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

from densenet_efficient import MemoryFallbackWarning, SharedStorage, concat_bn_relu, measure_memory
from tests.support import relative_error, same, scramble, state


def pieces(device="cpu", shape=(5, 4), dtype=torch.float64, batch=3):
    return [torch.randn(batch, c, *shape).to(device, dtype).requires_grad_() for c in (2, 3, 2)]


def vectors(device="cpu", dtype=torch.float64):
    """Running mean, running variance, weight and bias."""
    made = [torch.randn(7), torch.rand(7) + 0.5, torch.randn(7), torch.randn(7)]
    return [v.to(device, dtype).requires_grad_(index > 1) for index, v in enumerate(made)]


def stock(inputs, *arguments, consumer=None, **_):
    out = F.batch_norm(torch.cat(inputs, 1), *arguments).relu()
    return out if consumer is None else consumer(out)


def outcome(function, inputs, own, training, consumer=None, **options):
    inputs, own, consumer = copy.deepcopy((inputs, own, consumer))
    torch.manual_seed(1)
    out = function(inputs, *own, training, 0.3, 1e-3, consumer=consumer, **options)
    result = {"out": out.detach().clone(), "after forward": copy.deepcopy(own[:2])}
    out.backward(torch.randn(out.shape).to(out))
    result |= {"after backward": own[:2], "random state": torch.get_rng_state()}
    result["grads"] = [None if x is None else x.grad for x in (*inputs, *own[2:])]
    return result | ({} if consumer is None else state(consumer))


@pytest.mark.parametrize("reuse_grad", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(), (6,), (5, 4), (3, 2, 4)])
def test_matches_stock(device, shape, training, reuse_grad):
    case = pieces(device, shape), vectors(device), training
    same(outcome(concat_bn_relu, *case, reuse_grad=reuse_grad), outcome(stock, *case), 1e-12)


@pytest.mark.parametrize("absent", [(0, 1), (2,), (3,), (0, 1, 2, 3)])
def test_absent_vectors(device, absent):
    own = [None if index in absent else v for index, v in enumerate(vectors(device))]
    case = pieces(device), own, True
    same(outcome(concat_bn_relu, *case), outcome(stock, *case), 1e-12)


def hooked():
    conv = nn.Conv2d(7, 3, 1)
    conv.register_forward_hook(lambda module, inputs, out: out * 2)
    return conv


class Squashes(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).tanh()


CONSUMERS = {
    "own code": lambda: Squashes(7, 3, 1),
    "conv": lambda: nn.Conv2d(7, 3, 1, bias=False),
    "odd conv": lambda: nn.Conv2d(7, 14, 3, stride=2, padding=2, dilation=2, groups=7),
    "reflecting conv": lambda: nn.Conv2d(7, 3, 3, padding="same", padding_mode="reflect"),
    "with a norm and dropout": lambda: nn.Sequential(
        nn.Conv2d(7, 3, 1), nn.BatchNorm2d(3, momentum=None), nn.Dropout(0.4)
    ),
    "spectral": lambda: spectral_norm(nn.Conv2d(7, 9, 3), n_power_iterations=1),
    "identity": nn.Identity,
    "flatten": nn.Flatten,
    "hooked": hooked,
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", CONSUMERS)
def test_consumer(device, kind, training):
    consumer = scramble(CONSUMERS[kind]()).to(device, torch.float64)
    with torch.no_grad():
        for parameter in consumer.parameters():
            parameter.add_(torch.randn_like(parameter))  # unsettles the power iteration
    case, storage = (pieces(device), vectors(device), training, consumer), SharedStorage()

    def then_overwritten(inputs, *arguments, **options):
        out = concat_bn_relu(inputs, *arguments, **options, storage=storage)
        concat_bn_relu([x.detach() + 1 for x in inputs], *vectors_now, storage=storage)
        return out

    vectors_now = vectors(device)
    same(outcome(then_overwritten, *case), outcome(stock, *case), 1e-11)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [None, "conv", "reflecting conv"])
def test_gradcheck(kind, training):
    consumer = kind and CONSUMERS[kind]().double()
    mean, var, weight, bias = vectors()

    def function(weight, bias, *inputs):
        own = (None, None) if training else (mean, var)
        return concat_bn_relu(inputs, *own, weight, bias, training, consumer=consumer)

    arguments = (weight, bias, *pieces(shape=(2, 2), batch=2))
    assert torch.autograd.gradcheck(function, arguments, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, arguments, fast_mode=True)


def test_results_lie_in_the_storage(device):
    storage, inputs, own = SharedStorage(), pieces(device), vectors(device)
    first = concat_bn_relu(inputs, *own, storage=storage)
    address, size = first.data_ptr(), first.nbytes
    del first
    smaller = concat_bn_relu(inputs[:1], None, None, training=True, storage=storage)
    assert address == smaller.data_ptr() == storage.data_ptr() != 0
    assert storage.nbytes == size


@pytest.mark.parametrize("kind", [None, "conv", "with a norm and dropout"])
def test_keeps_only_inputs_and_vectors(kind):
    storage, inputs, saved = SharedStorage(), pieces(), []
    consumer = kind and CONSUMERS[kind]().double()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = concat_bn_relu(inputs, *vectors(), True, storage=storage, consumer=consumer)
    large = {x.data_ptr() for x in saved if x.numel() > 7 * 3}
    assert large == {x.data_ptr() for x in inputs}
    alive = weakref.ref(storage)
    del storage
    assert alive() is None and out.requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [True, False])
def test_forward_allocates_no_feature_map(dtype, layout, training):
    inputs = [x.contiguous(memory_format=layout) for x in pieces(shape=(64, 64), dtype=dtype)]
    storage, own = SharedStorage(), vectors(dtype=torch.float32)
    out = concat_bn_relu(inputs, *own, training, storage=storage)
    assert out.is_contiguous(memory_format=layout)
    del out
    peak = measure_memory(lambda: concat_bn_relu(inputs, *own, training, storage=storage))
    assert peak < inputs[0].nbytes / 8


def test_eval_never_writes_running_statistics():
    own = vectors()
    before = copy.deepcopy(own)
    concat_bn_relu(pieces(), *own).sum().backward()
    assert all(torch.equal(a, b) and a._version == 0 for a, b in zip(own[:2], before))


def test_backward_uses_the_running_statistics_of_forward():
    inputs, own = pieces(), vectors()
    expected = torch.autograd.grad(stock(inputs, *copy.deepcopy(own)).square().sum(), inputs)
    loss = concat_bn_relu(inputs, *own).square().sum()
    concat_bn_relu(inputs, *own, True)
    same(torch.autograd.grad(loss, inputs), expected)


@pytest.mark.parametrize("reuse_grad", [False, True])
def test_gradients_are_views_of_one_buffer(device, reuse_grad):
    storage, inputs, own = SharedStorage(), pieces(device), vectors(device)

    def gradients():
        out = concat_bn_relu(inputs, *own, True, storage=storage, reuse_grad=reuse_grad)
        incoming = torch.randn_like(out)
        return incoming, incoming.clone(), torch.autograd.grad(out, inputs, incoming)

    incoming, original, grads = gradients()
    (buffer,) = {grad.untyped_storage().data_ptr() for grad in grads}
    assert buffer != storage.data_ptr()
    assert (buffer == incoming.data_ptr()) == reuse_grad
    assert torch.equal(incoming, original) != reuse_grad
    kept = copy.deepcopy(grads)
    gradients()
    same(grads, kept, 0)


def test_a_gradient_shared_by_a_sum_is_left_alone():
    inputs, own, weights = pieces(), vectors(), torch.randn(3, 7, 5, 4).double()

    def gradients(function):
        skip = torch.cat(inputs, 1).square()
        return torch.autograd.grad(skip + function(inputs, *own, True), inputs, weights.clone())

    same(gradients(concat_bn_relu), gradients(stock))


def test_an_expanded_gradient_is_not_reused():
    inputs, own = pieces(), vectors()
    ours = concat_bn_relu(inputs, *own, True, reuse_grad=True).sum()
    theirs = stock(inputs, *own, True).sum()
    same(torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs))


@pytest.mark.parametrize("holder", [lambda x: x, lambda x: x[1:], lambda x: x.detach().numpy()])
@pytest.mark.parametrize("grows", [False, True])
def test_a_result_that_is_still_in_use_is_not_overwritten(holder, grows):
    storage, inputs, own = SharedStorage(), pieces(), vectors()
    held = holder(concat_bn_relu(inputs, *own, storage=storage))
    concat_bn_relu(pieces(batch=3 + grows), *own, storage=storage)
    same(held, holder(stock(inputs, *own)))


def saved_on_cpu(function, *args):
    with torch.autograd.graph.save_on_cpu():
        return function(*args)


WRAPPERS = {
    "nothing": lambda function, *args: function(*args),
    "checkpoint": lambda function, *args: checkpoint(function, *args, use_reentrant=False),
    "reentrant": lambda function, *args: checkpoint(function, *args, use_reentrant=True),
    "save_on_cpu": saved_on_cpu,
}


@pytest.mark.parametrize("around", ["block", "convolution"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_bare_results_that_are_saved_are_exact_and_warn(wrapper, around):
    convs = nn.ModuleList(nn.Conv2d(4 + 2 * i, 2, 3, padding=1) for i in range(5)).double()
    x, storage = torch.randn(2, 4, 6, 6).double().requires_grad_(), SharedStorage()
    outer, inner = (
        WRAPPERS[wrapper if around == one else "nothing"] for one in ("block", "convolution")
    )

    def gradients(function):
        def block(x):
            maps = [x]
            for conv in convs:
                maps.append(
                    inner(conv, function(maps, None, None, None, None, True, storage=storage))
                )
            return torch.cat(maps, 1)

        convs.zero_grad()
        outer(block, x).square().sum().backward()
        return state(convs)

    for _ in range(2):
        with pytest.warns(MemoryFallbackWarning, match="as its consumer"):
            same(gradients(concat_bn_relu), gradients(stock))


def test_backward_leaves_the_latest_result_valid():
    storage, conv = SharedStorage(), nn.Conv2d(7, 2, 1).double()
    loss = concat_bn_relu(pieces(), *vectors(), storage=storage, consumer=conv).sum()
    latest = concat_bn_relu(pieces(), *vectors(), storage=storage)
    kept = latest.detach().clone()
    loss.backward()
    assert torch.equal(latest, kept)


@pytest.mark.parametrize("kind", ["conv", "reflecting conv"])
@pytest.mark.parametrize("which", ["input", "norm", "consumer"])
def test_changing_what_backward_needs_is_caught(kind, which):
    inputs, own, consumer = pieces(), vectors(), CONSUMERS[kind]().double()
    out = concat_bn_relu(inputs, *own, True, consumer=consumer)
    with torch.no_grad():
        {"input": inputs[1], "norm": own[2], "consumer": consumer.weight}[which].add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_large_mean_costs_no_accuracy(layout):
    x = (torch.randn(64, 4, 32, 32) + 1000).contiguous(memory_format=layout)
    mean, var = torch.zeros(4), torch.ones(4)
    concat_bn_relu([x], mean, var, training=True, momentum=1.0)
    assert relative_error(var, x.double().var((0, 2, 3))) < 1e-5
    assert relative_error(mean, x.double().mean((0, 2, 3))) < 3e-7


def test_mixed_types_promote():
    inputs, own = pieces(), vectors()
    inputs[0] = inputs[0].detach().float().requires_grad_()
    same(outcome(concat_bn_relu, inputs, own, True), outcome(stock, inputs, own, True), 1e-6)


def test_storage_survives_inference_mode_and_copies_empty():
    storage, inputs, own = SharedStorage(), pieces(), vectors()
    with torch.inference_mode():
        concat_bn_relu(inputs, *own, storage=storage)
    same(
        outcome(concat_bn_relu, inputs, own, True, storage=storage),
        outcome(stock, inputs, own, True),
    )
    assert copy.deepcopy(storage).nbytes == pickle.loads(pickle.dumps(storage)).nbytes == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": []}, "at least one"),
        ({"inputs": torch.ones(2, 7)}, "sequence of tensors"),
        ({"inputs": [torch.ones(7)]}, "2 to 5 dimensions"),
        ({"inputs": [torch.ones(2, 3, 4), torch.ones(2, 4, 5)]}, r"inputs\[1\] is \(2, 4, 5\)"),
        ({"inputs": [torch.ones(2, 7, dtype=torch.int64)]}, "floating point"),
        ({"inputs": [torch.ones(1, 7)]}, "more than 1 value"),
        ({"inputs": [torch.ones(2, 6)]}, "running_mean has size"),
        ({"weight": torch.ones(3)}, "weight has size"),
        ({"running_var": None}, "both"),
        ({"running_mean": None, "running_var": None, "training": False}, "needed"),
        ({"eps": 0.0}, "eps"),
        ({"momentum": None}, "momentum"),
        ({"storage": torch.empty(9)}, "SharedStorage"),
        ({"consumer": torch.relu}, "nn.Module"),
    ],
)
def test_bad_arguments_change_nothing(change, message):
    mean = torch.zeros(7)
    good = {"inputs": [torch.ones(2, 7)], "running_mean": mean, "running_var": torch.ones(7)}
    with pytest.raises((TypeError, ValueError), match=message):
        concat_bn_relu(**{**good, "training": True, **change})
    assert not mean.any()


def test_a_result_may_be_the_next_input():
    storage, inputs, own = SharedStorage(), pieces(), vectors()

    def gradients(function):
        out = function([function(inputs, *own, storage=storage)], *own, storage=storage)
        return torch.autograd.grad(out.square().sum(), inputs)

    same(gradients(concat_bn_relu), gradients(stock))


@pytest.mark.parametrize("edit", [np.negative, np.flipud, lambda a: a - a.min()])
@pytest.mark.parametrize("kind", [None, "conv", "reflecting conv"])
def test_an_input_that_is_edited_in_numpy_is_caught(kind, edit):
    inputs, consumer = pieces(batch=4), kind and CONSUMERS[kind]().double()
    out = concat_bn_relu(inputs, *vectors(), True, consumer=consumer)
    array = inputs[1].detach().numpy()
    array[:] = edit(array).copy()
    with pytest.raises(RuntimeError, match="NumPy"):
        out.sum().backward()


@pytest.mark.parametrize("kind", [None, "conv", "reflecting conv", "own code"])
def test_hooks_may_compress_what_is_saved(kind):
    inputs, own, consumer = pieces(), vectors(), kind and CONSUMERS[kind]().double()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.float(), lambda x: x.double()):
        out = concat_bn_relu(inputs, *own, True, consumer=consumer)
    results = out, stock(inputs, *own, True, consumer=consumer)
    same(*(torch.autograd.grad(y.square().sum(), inputs) for y in results), 1e-5)


def test_a_consumer_may_keep_its_input_behind_autograds_back():
    class Keeps(nn.Module):
        def forward(self, x):
            self.seen = x.detach()
            return x * 2

    storage, consumer, inputs, own = SharedStorage(), Keeps(), pieces(), vectors()
    concat_bn_relu(inputs, *own, storage=storage, consumer=consumer)
    concat_bn_relu(pieces(), *own, storage=storage)
    same(consumer.seen, stock(inputs, *own))


def test_a_symbolic_zero_gradient_is_not_reused():
    inputs = pieces()
    concat_bn_relu(inputs, *vectors(), True, reuse_grad=True).sgn().sum().backward()
    assert not inputs[0].grad.any()


@pytest.mark.parametrize("kind", [None, "conv", "reflecting conv"])
def test_a_changed_input_is_caught_under_saved_tensor_hooks(kind):
    inputs, consumer = [x * 1 for x in pieces()], kind and CONSUMERS[kind]().double()
    with torch.autograd.graph.save_on_cpu():
        out = concat_bn_relu(inputs, *vectors(), True, consumer=consumer)
    inputs[1] += 1
    del inputs
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_losing_the_saving_is_said():
    with pytest.warns(MemoryFallbackWarning, match="consumer has a hook"):
        concat_bn_relu(pieces(), *vectors(), consumer=hooked().double())
