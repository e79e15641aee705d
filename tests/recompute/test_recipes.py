"""Drawn programs of concatenations, norms, activations, views and writes, against plain torch."""

import contextlib
import ctypes
import itertools
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from densenet_efficient.recompute import recipes
from densenet_efficient.recompute.recorder import with_recipes
from tests.support import loss_of, same


class Program:
    """Each step reads earlier values by number and adds one. Maps are 2 x C x 4 x 4."""

    def __init__(self, x):
        self.values, self.leaves, self.buffers, self.total = [x * 1], [x], [], 0

    def vector(self, *size):
        self.leaves.append(torch.randn(size, dtype=torch.float64, requires_grad=True))
        return self.leaves[-1]

    def norm(self, x, training):
        statistics = [torch.rand(x.shape[1]).double() + 0.5 for _ in range(2)]
        self.buffers += statistics
        out = F.batch_norm(
            x, *statistics, self.vector(x.shape[1]), self.vector(x.shape[1]), training
        )
        return out

    def read(self, x, _):
        out = F.conv2d(x, self.vector(2, x.shape[1], 1, 1))
        self.total = self.total + loss_of(out)
        return out

    def run(self, steps):
        for name, first, second in steps:
            x, y = (self.values[-1 - n % len(self.values)] for n in (first, second))
            if x.shape[1] + y.shape[1] < 60:
                self.values.append(STEPS[name](self, x, y))


def unseen(x):
    with torch.no_grad():
        return x.mul_(1.5)


def write_into(x, y):
    x[:, :1] = y[:, -1:].clone()
    return x


def through_numpy(x):
    x.detach().numpy()[:, :1] *= 0.5
    return x


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


STEPS = {
    "cat": lambda p, x, y: torch.cat([x, y], 1),
    "cat again": lambda p, x, y: torch.cat([y, x], -3),
    "cat rows": lambda p, x, y: torch.cat([x, x.flip(2)], 2)[:, :, 2:6],
    "cat mixed": lambda p, x, y: torch.cat([x.float(), y, torch.empty(0)], 1),
    "conv": Program.read,
    "conv again": Program.read,
    "wide conv": lambda p, x, y: F.conv2d(x, p.vector(x.shape[1] + 1, x.shape[1], 1, 1)),
    "product": lambda p, x, y: (x @ y[:, :1]).softmax(-1),
    "gate": lambda p, x, y: x * x.mean((2, 3), keepdim=True),
    "sum": lambda p, x, y: x + y[:, :1],
    "maximum": lambda p, x, y: F.max_pool2d(x, 3, 1, 1),
    "gather": lambda p, x, y: x[:, :, torch.randint(4, (4,))],
    "circular": lambda p, x, y: F.pad(x, (1, 1, 1, 1), "circular")[:, :, 1:5, :4],
    "dropout": lambda p, x, y: F.dropout(x, 0.3),
    "noise": lambda p, x, y: x * torch.randn_like(x),
    "poisson": lambda p, x, y: x + torch.poisson(x.detach().sigmoid(), torch.default_generator),
    "scatter": lambda p, x, y: torch.zeros_like(x).index_add_(2, torch.tensor([0, 0, 3, 1]), x),
    "rrelu": lambda p, x, y: F.rrelu(x, training=True),
    "batch norm": lambda p, x, y: p.norm(x, True),
    "frozen norm": lambda p, x, y: p.norm(x, False),
    "instance norm": lambda p, x, y: F.instance_norm(x, weight=p.vector(x.shape[1])),
    "group norm": lambda p, x, y: F.group_norm(x, 1, p.vector(x.shape[1])),
    "layer norm": lambda p, x, y: F.layer_norm(x.movedim(1, -1), x.shape[1:2]).movedim(-1, 1),
    "affine": lambda p, x, y: x * p.vector(x.shape[1], 1, 1) + 0.5,
    "relu": lambda p, x, y: x.relu(),
    "relu_": lambda p, x, y: x.relu_(),
    "silu_": lambda p, x, y: F.silu(x, inplace=True),
    "leaky_": lambda p, x, y: F.leaky_relu_(x, 0.1),
    "prelu": lambda p, x, y: F.prelu(x, p.vector(x.shape[1])),
    "swish": lambda p, x, y: x * x.sigmoid(),
    "dropout_": lambda p, x, y: F.dropout(x, 0.3, inplace=True),
    "cast": lambda p, x, y: x.float().double(),
    "pad": lambda p, x, y: F.pad(x, (1, 1, 1, 1), "reflect")[:, :, :4, 2:],
    "slice": lambda p, x, y: x[:, x.shape[1] // 3 :],
    "transpose": lambda p, x, y: x.transpose(2, 3),
    "channels last": lambda p, x, y: x.contiguous(memory_format=torch.channels_last),
    "scale_": lambda p, x, y: x.mul_(1.5),
    "double_": lambda p, x, y: x.add_(x),
    "part_": lambda p, x, y: (x[:, :1].tanh_(), x)[1],
    "assign": lambda p, x, y: write_into(x, y),
    "without grad_": lambda p, x, y: unseen(x),
    "data": lambda p, x, y: (x.data.mul_(0.5), x)[1],
    "part of data": lambda p, x, y: (x.data[:, :1].zero_(), x)[1],
    "numpy": lambda p, x, y: through_numpy(x),
    "data without grad": lambda p, x, y: (unseen(x.data), x)[1],
    "function": lambda p, x, y: Swish.apply(x),
    "each": lambda p, x, y: torch.cat([F.dropout(x, 0.3), y * 2, p.values[0].sin()], 1),
    "window": lambda p, x, y: F.avg_pool2d(x, 4).expand(-1, -1, 4, 4) * 1,
    "foreach_": lambda p, x, y: (torch._foreach_mul_([x], 0.5), x)[1],
    "out=": lambda p, x, y: (torch.mul(y[:, :1].detach().clone(), 2, out=x.detach()[:, :1]), x)[1],
}
WRITES = [name for name in STEPS if name.endswith("_")]


def steps_of(names, **sizes):
    near = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5])
    return st.lists(st.tuples(st.sampled_from(names), near, near), **sizes)


def outcome(inside, after, scope):
    torch.manual_seed(0)
    program = Program(torch.randn(2, 2, 4, 4, dtype=torch.float64, requires_grad=True))
    try:
        scope(lambda: program.run(inside))
        program.run(after)
        loss = program.total + loss_of(program.values[-1].clone())
        del program.values
        grads = torch.autograd.grad(loss, program.leaves, allow_unused=True)
    except RuntimeError as error:
        if "inplace" not in str(error) and "in-place" not in str(error):
            raise
        return "refused"
    return loss.detach(), grads, program.buffers, torch.get_rng_state()


@settings(max_examples=400)
@given(
    steps_of([*STEPS, *["cat", "conv"] * 3], min_size=3, max_size=14),
    steps_of(WRITES, max_size=2),
    st.sampled_from(["narrow", "pieces", "inputs"]),
)
def test_drawn_programs(inside, after, keep):
    expected, actual = (
        outcome(inside, after, lambda run: run()),
        outcome(inside, after, lambda run: with_recipes(run, keep)),
    )
    if "refused" in (expected, actual):
        assert actual == expected
    else:
        same(actual, expected, 1e-12)


@pytest.mark.parametrize("keep", ["narrow", "pieces", "inputs"])
@pytest.mark.parametrize("step", ["data", "part of data", "data without grad", "numpy", "poisson"])
def test_a_write_that_moves_no_version_or_a_draw_at_each_place(step, keep):
    layer = [(name, 0, 3) for name in ("cat", "batch norm", "relu", "conv")]
    for place, back in itertools.product(range(1, 9), range(5)):
        steps = layer * 2
        steps[place:place] = [(step, back, 0)]
        scopes = (lambda run: with_recipes(run, keep)), (lambda run: run())
        same(*(outcome(steps, [], scope) for scope in scopes), 1e-12)


def test_an_array_that_is_written_between_two_concatenations():
    def forward():
        array = (piece := x * 2).detach().numpy()
        first = F.conv2d(torch.cat([piece, x], 1), weight)
        array[:] *= 3
        second = F.conv2d(torch.cat([piece, x], 1), weight)
        array[:] = 0
        return (first * second).sum()

    x, weight = inputs()
    same(*(torch.autograd.grad(loss, weight) for loss in (with_recipes(forward)[0], forward())), 0)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: torch.einsum("nctv,vw->nctw", x, torch.ones(8, 8)),
        lambda x: F.conv1d(x.reshape(-1, 8, 8), torch.ones(8, 8, 1)).view(x.shape),
        lambda x: F.scaled_dot_product_attention(x, x, x),
    ],
)
def test_a_product_that_grows_along_another_axis_is_not_kept(mix):
    def forward(x):
        for _ in range(8):
            made.append(weakref.ref((mixed := mix(x.relu())).untyped_storage()))
            x = torch.cat([x, F.conv2d(mixed, torch.ones(2, x.shape[1], 1, 1).requires_grad_())], 1)
        return x

    made = []
    out, _ = with_recipes(lambda: forward(torch.randn(2, 2, 8, 8)))
    assert out.requires_grad and all(storage() is None for storage in made[1:])


def dense_step(x, weight):
    new = F.conv2d(x, weight[:, :2]).tanh()
    joined = F.batch_norm(torch.cat([x, new], 1), None, None, training=True).relu_()
    return F.conv2d(joined, weight), new


def inputs():
    return torch.randn(2, 2, 4, 4).double().requires_grad_(), torch.randn(
        2, 4, 1, 1
    ).double().requires_grad_()


def test_outer_hooks_see_the_pieces_and_no_concatenation():
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append(x) or x, lambda x: x):
        with_recipes(lambda: dense_step(*inputs()))
    assert {x.shape[1] for x in seen if x.shape[2:] == (4, 4)} == {2}


ALIASES = {
    "detach": torch.Tensor.detach,
    "data": lambda x: x.data,
    "numpy": lambda x: x.detach().numpy(),
    "dlpack": lambda x: np.from_dlpack(x.detach()),
}


@pytest.mark.parametrize("around", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize("keep", ["narrow", "pieces"])
@pytest.mark.parametrize("alias", ALIASES)
def test_a_piece_that_is_edited_after_the_end(alias, keep, around):
    def gradients(scope):
        def forward():
            piece = F.conv2d(x, weight[:, :2])
            seen.append(ALIASES[alias](piece))
            return F.conv2d(torch.cat([piece, x], 1), weight)

        with around():
            loss = scope(forward).square().sum()
        seen.pop()[:] *= 3
        return torch.autograd.grad(loss, weight)

    (x, weight), seen = inputs(), []
    same(gradients(lambda f: with_recipes(f, keep)[0]), gradients(lambda f: f()), 0)


@pytest.mark.parametrize("alias", ["data", "numpy", "dlpack"])
def test_a_piece_that_its_relu_has_saved_may_be_scaled(alias):
    def gradients(scope):
        def forward():
            seen.append(F.conv2d(x, weight[:, :2]).relu())
            return F.conv2d(torch.cat([seen[0], x], 1), weight)

        loss = scope(forward).square().sum()
        ALIASES[alias](seen.pop())[:] *= 255
        return torch.autograd.grad(loss, weight)

    (x, weight), seen = inputs(), []
    same(gradients(lambda f: with_recipes(f)[0]), gradients(lambda f: f()), 0)


@pytest.mark.parametrize("alias", ALIASES)
def test_an_edit_of_an_input_that_torch_saves_too_is_refused(alias):
    x, weight = inputs()
    out, _ = with_recipes(lambda: dense_step(x, weight)[0])
    ALIASES[alias](x)[:] *= 3
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def through_a_pointer(x):
    values = (ctypes.c_double * x.numel()).from_address(x.data_ptr())
    return np.ctypeslib.as_array(values)


@pytest.mark.parametrize("keep", ["narrow", "pieces", "inputs"])
@pytest.mark.parametrize("taken_early", [False, True])
@pytest.mark.parametrize("alias", [through_a_pointer, ALIASES["dlpack"]])
def test_a_pointer_that_writes_to_what_would_be_rebuilt(alias, taken_early, keep):
    def forward():
        joined = torch.cat([x, x.sin()], 1)
        early = alias(joined) if taken_early else None
        joined.mul_(2)
        (alias(joined) if early is None else early).flat[5] = 7
        return F.conv2d(joined, weight).square().sum()

    x, weight = inputs()
    losses = with_recipes(forward, keep)[0], forward()
    same(*(torch.autograd.grad(loss, weight) for loss in losses), 0)


def test_a_pointer_that_only_reads_costs_no_memory():
    def forward():
        joined = torch.cat([x, x.sin()], 1)
        made.append(weakref.ref(joined.untyped_storage()))
        return F.conv2d(joined, weight) * through_a_pointer(joined).sum()

    (x, weight), made = inputs(), []
    out, _ = with_recipes(forward)
    assert made[0]() is None
    same(*(torch.autograd.grad(y.square().sum(), weight) for y in (out, forward())), 0)


def test_a_pointer_that_writes_to_a_piece_is_refused():
    def forward():
        out = F.conv2d(torch.cat([piece := x * 2, x], 1), weight)
        through_a_pointer(piece)[5] = 7
        return out

    x, weight = inputs()
    with pytest.raises(RuntimeError, match="pointer"):
        with_recipes(forward)[0].sum().backward()


def test_a_write_that_only_a_function_declares():
    class Negates(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            x.detach().numpy()[:] *= -1
            return x

        @staticmethod
        def backward(ctx, grad):
            return -grad

    x, weight = inputs()

    def forward():
        return F.conv2d(Negates.apply(torch.cat([x, x.sin()], 1)), weight).sum()

    same(*(torch.autograd.grad(loss, weight) for loss in (with_recipes(forward)[0], forward())))


def test_a_checkpoint_inside_and_outside():
    leaves = inputs()

    def inner(*given):
        return with_recipes(lambda: checkpoint(dense_step, *given, use_reentrant=False))[0]

    def outer(*given):
        return checkpoint(lambda: with_recipes(lambda: dense_step(*given))[0], use_reentrant=False)

    grads = [
        torch.autograd.grad(loss_of(f(*leaves)[0]), leaves) for f in (inner, outer, dense_step)
    ]
    same(grads[:2], [grads[2]] * 2)


def test_a_concatenation_is_rebuilt_once(monkeypatch):
    built, run = [], recipes.Recipe.run
    monkeypatch.setattr(recipes.Recipe, "run", lambda r, x: built.append(r.is_cat) or run(r, x))
    leaves = inputs()
    with_recipes(lambda: dense_step(*leaves))[0][0].sum().backward()
    assert sorted(built) == [False, False, True]  # the norm and the ReLU, too


def test_the_result_of_sync_batch_norms_function_is_rebuilt():
    def elementwise(x, weight, bias, mean, inverse, eps):
        return (x - mean[:, None, None]) * inverse[:, None, None]

    def forward():
        joined = torch.cat([x, x.sin()], 1)
        with torch.no_grad():
            out = torch.batch_norm_elemt(joined, None, None, *torch.rand(2, 4).double(), 0)
        made.append(weakref.ref(out.untyped_storage()))
        return F.conv2d(out, weight).square().sum()

    (x, weight), made, grads = inputs(), [], []
    with torch.library._scoped_library("aten", "IMPL") as kernels:  # torch has one only for CUDA
        kernels.impl("batch_norm_elemt", elementwise, "CPU")
        for run, kept in ((forward, True), (lambda: with_recipes(forward)[0], False)):
            torch.manual_seed(0)
            loss = run()
            assert (made[-1]() is not None) == kept
            grads.append(torch.autograd.grad(loss, weight))
    same(*grads, 0)


@pytest.mark.parametrize("make", [torch.empty_like, torch.zeros_like])
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_a_new_tensor_that_an_extension_fills(make, value):
    def forward():
        joined = torch.cat([x, x.sin()], 1)
        gain = make(joined)
        gain.numpy()[:] = value
        return F.conv2d(joined * gain.add_(1), weight).square().sum()

    x, weight = inputs()
    same(*(torch.autograd.grad(loss, weight) for loss in (with_recipes(forward)[0], forward())), 0)
