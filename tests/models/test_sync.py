"""SyncBatchNorm in two gloo processes with unequal batches, against one with the whole batch."""

import contextlib
import copy
import datetime
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from densenet_efficient import (
    DenseBlock,
    MemoryFallbackWarning,
    measure_memory,
    use_backend,
    use_route,
)
from densenet_efficient.kernels.accelerator import as_on_accelerator
from densenet_efficient.kernels.selection import BACKENDS
from densenet_efficient.routes import plan
from tests.support import images, matches_plain, plainly, routes, same, scramble, small


def synchronised(model):
    return nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))


@pytest.mark.parametrize("training", [True, False])
def test_one_process_alone(fused, training):
    model = synchronised(small(fused.device, small_inputs=False)).train(training)
    matches_plain(model, images(fused.device), fused)


def let_torchs_own_run_on_the_cpu():
    """Gives the CPU the five CUDA kernels that it is made of. Its collectives are real."""

    def axes(x):
        return [0, *range(2, x.dim())]

    def each(vector, x):
        return vector.view(-1, *[1] * (x.dim() - 2))

    def stats(x, eps):
        var, mean = torch.var_mean(x, axes(x), correction=0)
        return mean, (var + eps).rsqrt()

    def gather(x, means, inverses, running_mean, running_var, momentum, eps, counts):
        total, shares = counts.sum(), (counts / counts.sum())[:, None]
        mean = (means * shares).sum(0)
        var = ((inverses**-2 - eps + (means - mean) ** 2) * shares).sum(0)
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(var * total / (total - 1), momentum)
        return mean, (var + eps).rsqrt()

    def apply(x, weight, bias, mean, inverse, eps):
        return (x - each(mean, x)) * each(inverse * weight, x) + each(bias, x)

    def reduce(grad, x, mean, inverse, *_):
        total, moment = grad.sum(axes(x)), (grad * (x - each(mean, x))).sum(axes(x))
        return total, moment, moment * inverse, total.clone()

    def finish(grad, x, mean, inverse, weight, total, moment, counts):
        terms = each(total, x) + (x - each(mean, x)) * each(moment * inverse**2, x)
        return (grad - terms / counts.sum()) * each(weight * inverse, x)

    torch.batch_norm_stats, torch.batch_norm_gather_stats_with_counts = stats, gather
    torch.batch_norm_elemt, torch.batch_norm_backward_reduce = apply, reduce
    torch.batch_norm_backward_elemt = finish
    # The module asks for the name of one more device that it may run on.
    asker, name = nn.SyncBatchNorm.forward.__code__, torch._C._get_privateuse1_backend_name()
    torch._C._get_privateuse1_backend_name = lambda: (
        "cpu" if sys._getframe(1).f_code is asker else name
    )


def agrees(model, sizes=(3, 1), shape=(3, 13, 10), context=contextlib.nullcontext, wrap=None):
    """Returns the routes taken. `wrap` takes this process's model, and returns what to call."""
    torch.manual_seed(1)
    whole, x = copy.deepcopy(model), images(size=(sum(sizes), *shape)).requires_grad_()
    with plainly():
        out = whole(x)
    weights = torch.randn_like(out)
    (out * weights).sum().backward()

    ours, log = synchronised(model), []
    own, own_weights, own_out, own_grad = (
        t.detach().split(sizes)[dist.get_rank()] for t in (x, weights, out, x.grad)
    )
    forward = wrap(ours) if wrap else ours
    with context(), plan.choices.set(log):
        result = forward(own.requires_grad_())
        taken = [route for _, route, _, _ in log]
        (result * own_weights).sum().backward()
    same(result, own_out)
    same(own.grad if len(own) else own_grad, own_grad)
    same(list(ours.buffers()), list(whole.buffers()))
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in ours.parameters()]
    total = torch.cat([grad.flatten() for grad in grads])
    dist.all_reduce(total)
    same(total, torch.cat([p.grad.flatten() for p in whole.parameters()]))
    return taken


@contextlib.contextmanager
def engine(name):
    with (
        use_backend("torch" if name == "accelerator" else name),
        as_on_accelerator.set(name == "accelerator"),
    ):
        yield


def on_one(context):
    return context if dist.get_rank() else contextlib.nullcontext


def hooked(name):
    def wrap(model):
        if dist.get_rank():
            model.get_submodule(name).register_forward_hook(lambda *_: None)
        return model

    return wrap


class Tagged(torch.Tensor):
    """Like MONAI's MetaTensor, it changes no number."""


def tagged(model):
    return lambda x: model(x.as_subclass(Tagged) if dist.get_rank() else x).as_subclass(
        torch.Tensor
    )


def block(layers=3, **options):
    torch.manual_seed(0)
    return scramble(DenseBlock(layers, 3, 2, 4, **options)).double()


def fused_blocks():
    """With torch as it is, which refuses SyncBatchNorm on a CPU: no module of it is called."""
    names = ["torch", "accelerator", *([] if BACKENDS["native"].missing() else ["native"])]
    biased = block()
    biased.denselayer2.conv1, biased.denselayer1.norm2.momentum = nn.Conv2d(7, 8, 1).double(), None
    variants = [{}, {"bottleneck": False}, {"recompute_bottleneck": True, "act_layer": nn.SiLU}]
    for model in (biased, *(block(**options) for options in variants)):
        for index in range(len(names)):
            for name in (names[index], names[index - dist.get_rank()]):  # alike, and then unlike
                for sizes in ((3, 1), (0, 2)):
                    assert agrees(model, sizes, context=lambda n=name: engine(n)) == ["fused"]
    assert agrees(block(spatial_dims=3), shape=(3, 3, 4, 5)) == ["fused"]
    for wrap in (tagged, lambda m: lambda x: checkpoint(m, x, use_reentrant=False)):
        assert agrees(block(), wrap=wrap) == ["fused"]


def only_new_channels_are_exchanged():
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        synchronised(block())(images())
    _vote, *sent = (call.args[1].shape for call in gather.call_args_list)
    assert sent == [(2, 3), *[(2, 8), (2, 4)] * 3]


def memory_stays():
    model, x = DenseBlock(12, 24), torch.randn(2, 24, 32, 32)
    for name in ("torch", "accelerator"):
        with engine(name):
            alone, shared = (
                measure_memory(lambda m=m: m(x).sum().backward())
                for m in (copy.deepcopy(model), synchronised(model))
            )
        assert shared <= 1.1 * alone


def refusals_reach_every_process():
    with pytest.raises(ValueError, match="expected input tensor to be on GPU"):
        agrees(block(), wrap=hooked("denselayer1.norm1"))
    x = images().requires_grad_()
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        torch.autograd.grad(synchronised(block())(x).sum(), x, create_graph=True)


def whole_networks():
    let_torchs_own_run_on_the_cpu()
    torch.manual_seed(0)
    model, both = small(small_inputs=False), ["fused", "fused"]
    for name in ("torch", "accelerator"):
        assert agrees(model, context=lambda n=name: engine(n)) == both
        assert agrees(model, (2, 0), context=lambda n=name: engine(n)) == both
    for name in ("denseblock1", "transition1.norm", "relu0"):
        assert agrees(model, wrap=hooked(f"features.{name}")) == both


def unlike_processes():
    assert agrees(block(), wrap=hooked("denselayer2.conv2")) == ["layerwise"]
    assert agrees(block(), context=on_one(lambda: use_route("layerwise"))) == ["layerwise"]
    with pytest.warns(MemoryFallbackWarning, match="cannot all take the same route"):
        assert agrees(block(), wrap=hooked("denselayer2.norm1")) == ["plain"]
    recomputed = block(recompute_bottleneck=True)
    assert agrees(recomputed, wrap=hooked("denselayer2.conv2")) == ["plain"]
    for sizes in ((0, 2), (2, 0)):
        assert agrees(block(), sizes, wrap=hooked("denselayer2.conv2")) == ["plain"]
    for context in (plainly, lambda: FlopCounterMode(display=False)):
        assert agrees(block(), context=on_one(context)) == ["plain"]
    frozen = synchronised(block())
    frozen.denselayer1.norm2.eval()
    assert routes(frozen, images()) == ["layerwise"]


def one_compiled():
    def wrap(model):
        return torch.compile(model, backend="aot_eager") if dist.get_rank() else model

    torch.manual_seed(0)
    assert agrees(small(), wrap=wrap) == ["fused", "fused"]


SCENARIOS = [
    *(fused_blocks, only_new_channels_are_exchanged, memory_stays, refusals_reach_every_process),
    *(whole_networks, unlike_processes, one_compiled),
]


def test_two_processes(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.models.test_sync", str(rank), tmp_path],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in (0, 1)
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in workers]
    finally:
        for process in workers:
            process.kill()
    assert [output.count(" passes") for output in outputs] == [len(SCENARIOS)] * 2, "".join(outputs)


if __name__ == "__main__":
    warnings.simplefilter("ignore", MemoryFallbackWarning)
    meeting, patience = Path(sys.argv[2], "meeting").as_uri(), datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", meeting, patience, world_size=2, rank=int(sys.argv[1]))
    for scenario in SCENARIOS:
        scenario()
        print(scenario.__name__, "passes", flush=True)
    dist.destroy_process_group()
