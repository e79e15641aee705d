"""Two real processes, each comparing our network with torchvision's under the same wrapper."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support import images, loss_of, routes, same, twins


def train(wrapped, device):
    torch.manual_seed(dist.get_rank() + 1)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.02, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(wrapped(images(device))).backward()
        optimizer.step()
    return {k: getattr(v, "full_tensor", v.clone)() for k, v in wrapped.state_dict().items()}


def data_parallel(model):
    return nn.parallel.DistributedDataParallel(model)


def with_unused(model):
    model.unused = nn.Parameter(torch.ones_like(model.classifier.bias))
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    blocks = [model.features.denseblock1, model.features.denseblock2]
    # torch 2.11 refuses to shard any ModuleDict, torchvision's blocks included.
    for module in (
        *(blocks if torch.__version__ >= "2.14" else [model.features.transition1]),
        model,
    ):
        fully_shard(module)
    return model


def synchronised(model):
    return data_parallel(nn.SyncBatchNorm.convert_sync_batchnorm(model))


def worker(rank, folder, kind):
    device = f"cuda:{rank}" if kind == "cuda" else "cpu"
    if kind == "cuda":
        torch.cuda.set_device(device)
    backend, meeting = "nccl" if kind == "cuda" else "gloo", Path(folder, "meeting").as_uri()
    dist.init_process_group(backend, init_method=meeting, rank=rank, world_size=2)
    for wrap in [data_parallel, with_unused, sharded] + [synchronised] * (kind == "cuda"):
        torch.manual_seed(0)
        ours, theirs = map(wrap, twins(device))
        same(train(ours, device), train(theirs, device))
        assert routes(ours, images(device)) == ["fused"] * 2
        print(wrap.__name__, "agrees")
    dist.destroy_process_group()


def test_two_processes(device, tmp_path):
    if device != "cpu" and torch.accelerator.device_count() < 2:
        pytest.skip("needs two GPUs")
    command = [sys.executable, "-m", "tests.models.test_distributed"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    options = {
        "cwd": Path(__file__).parents[2],
        "env": {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    workers = [
        subprocess.Popen([*command, str(rank), tmp_path, device], **options) for rank in (0, 1)
    ]
    try:
        for process in workers:
            output = process.communicate(timeout=240)[0]
            assert process.returncode == 0 and "sharded agrees" in output, output
    finally:
        for process in workers:
            process.kill()


if __name__ == "__main__":
    worker(int(sys.argv[1]), *sys.argv[2:])
