"""Converted blocks of unknown classes give the original's numbers, however they are used."""

import copy
import os
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.feature_extraction import create_feature_extractor

from densenet_efficient import MemoryFallbackWarning, convert, explain, use_route
from tests.interop import networks
from tests.interop.networks import (
    NETWORKS,
    Conditioned,
    Residual,
    build,
)
from tests.interop.support import SIZE, every_network, pair
from tests.support import images, library, loss_of, relative_error, routes, same, state, step


@pytest.mark.filterwarnings("error::densenet_efficient.MemoryFallbackWarning")
@every_network
def test_the_numbers_stay_at_any_size_and_in_either_mode(name):
    ours, theirs, x = pair(name)
    for training, size in ((True, SIZE), (False, (1, 3, 6, 4)), (True, (3, 3, 5, 7))):
        x = images(size=size).contiguous(
            memory_format=torch.channels_last if size[0] == 3 else torch.contiguous_format
        )
        same(step(ours.train(training), x), step(theirs.train(training), x))
        assert set(routes(ours, x)) == {NETWORKS[name][1]}
    for route in ("layerwise", "plain"):
        same(step(ours, x, lambda route=route: use_route(route)), step(theirs, x))


@every_network
def test_copies_pickles_exports_and_traces(name):
    ours, theirs, x = pair(name)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert routes(other, x) == routes(ours, x)
        same(step(other, x), step(copy.deepcopy(theirs), x))
    ours.eval(), theirs.eval()
    shapes, other = ({0: torch.export.Dim("batch")},), images(size=(3, *SIZE[1:]))
    with warnings.catch_warnings():
        warnings.simplefilter("error", MemoryFallbackWarning)
        same(torch.export.export(ours, (x,), dynamic_shapes=shapes).module()(other), theirs(other))
        same(torch.fx.symbolic_trace(nn.Sequential(ours))(x), theirs(x))


def penalty(model, x):
    (slope,) = torch.autograd.grad(loss_of(model(x)), x, create_graph=True)
    slope.square().sum().backward()


def twice(model, x):
    loss = loss_of(model(x)) * loss_of(model(x.cos()))
    loss.backward(retain_graph=True)
    loss.backward()


def checkpointed(model, x):
    for reentrant in (False, True):
        loss_of(checkpoint(model.eval(), x, use_reentrant=reentrant).sin()).backward()


def offloaded(model, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach().clone()], lambda t: t[0]):
        twice(model, x)


@pytest.mark.filterwarnings("ignore::densenet_efficient.MemoryFallbackWarning")
@pytest.mark.parametrize("use", [penalty, twice, checkpointed, offloaded])
@every_network
def test_autograd(name, use):
    *models, x = pair(name)
    results = []
    for model in models:
        torch.manual_seed(3)
        use(model, leaf := x.clone().requires_grad_())
        for parameter in model.parameters():  # torch gives zeros or None, by the operators' order
            parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            )
        results.append(state(model, input_grad=leaf.grad))
    same(*results, 1e-8)


@every_network
def test_autocast(name):
    ours, theirs, x = pair(name)
    ours, theirs = (
        step(m.float().eval(), x.float(), lambda: torch.autocast("cpu")) for m in (ours, theirs)
    )
    assert ours["out"].dtype == theirs["out"].dtype
    for key in ("out", "input_grad"):
        assert relative_error(ours[key], theirs[key].double()) <= (
            0 if name in ("residual", "post-norm") else 0.15
        )


def test_arguments_and_results_of_any_kind():
    original, x = Conditioned().double(), images(size=SIZE)
    for example in ((x, 2.0), {"x": x, "shift": x.cos()}):
        model = convert(copy.deepcopy(original), example_inputs=example)
        assert [block.route for block in explain(model, x, 3.0, shift=x)] == ["recipes"]
        for each in (model, original):
            each.zero_grad()
            loss_of(each(x, 3.0, shift=x)["image"]).backward()
        same(state(model), state(original))


def test_known_and_unknown_blocks_in_one_model():
    model = nn.Sequential(Residual(), torchvision.models.DenseNet(2, (2, 2), 4, num_classes=3))
    ours, theirs, x = pair(model, images())
    assert routes(ours, x) == ["recipes", "fused", "fused"]
    same(step(ours, x), step(theirs, x))


@every_network
def test_inference_mode(name):
    original, x = build(name).eval(), images(size=SIZE)
    model = copy.deepcopy(original)
    with torch.inference_mode():
        same(convert(model, example_inputs=(x.clone(),))(x), original(x))


@every_network
def test_a_monai_tensor(name):
    x = library("monai.data").MetaTensor(images(size=SIZE))
    ours, theirs, _ = pair(name, x)
    same(step(ours, x), step(theirs, x))


DISTRIBUTED = """
import copy, sys, torch, torch.distributed as dist
from tests.interop.networks import NETWORKS
from tests.interop.support import pair
from tests.support import same, step

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
for name in NETWORKS:
    torch.manual_seed(0)
    *models, x = pair(name)
    wrapped = [torch.nn.parallel.DistributedDataParallel(model) for model in models]
    for _ in range(2):
        same(*(step(model, x + rank) for model in wrapped))
print("agrees", flush=True)
dist.barrier()
"""


def test_distributed_data_parallel(tmp_path, pytestconfig):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    options = {"env": {**os.environ, "GLOO_SOCKET_IFNAME": loopback}, "stdout": subprocess.PIPE}
    commands = (
        [sys.executable, "-c", DISTRIBUTED, rank, (tmp_path / "f").as_uri()] for rank in "01"
    )
    workers = [subprocess.Popen(c, cwd=pytestconfig.rootpath, **options) for c in commands]
    try:
        assert [b"agrees" in worker.communicate(timeout=240)[0] for worker in workers] == [True] * 2
    finally:
        for worker in workers:
            worker.kill()


def test_a_feature_extractor_warns_of_a_block_with_several_arguments():
    class Host(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = networks.Conditioned(8, 4, 8)

        def forward(self, x):
            return self.block(x, 2.0)["image"].tanh()

    model = convert(Host(), example_inputs=(torch.randn(2, 8, 16, 16),))
    with pytest.warns(MemoryFallbackWarning, match="leaf_modules"):
        create_feature_extractor(model, ["tanh"])
