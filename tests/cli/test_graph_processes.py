"""With a CUDA graph, the learner exchanges weights and gradients without DDP."""

import socket
from pathlib import Path

import torch

from densenet_efficient import DenseNet

# A CPU has no graphs, so every step runs as it does after a failed capture.
WITHOUT_DDP = """
from densenet_efficient.app.training import distributed, graph, learner
learner.GRAPHED_ON, distributed.Group.wrap = ("cpu",), None
torch.cuda.Stream = lambda device: None
graph.Graphed.__call__ = lambda self, inputs: self.passes(inputs)
"""


def test_two_processes_train_as_with_ddp(images, spawn, finish, run_at):
    """Only the first process loads the weights, and the first epoch trains a part of them."""
    torch.save(DenseNet(4, (1, 1)).state_dict(), "start.pt")
    flags = "--weights start.pt --freeze_epochs 1 --n_epochs 2 --batch_size 9 --valid_size 6"
    flags += " --accumulation_steps 2 --ema 0.9 --workers 0 --device cpu"
    for name, more, prelude in (("ddp", [], ""), ("graph", ["--compile"], WITHOUT_DDP)):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"MASTER_ADDR='127.0.0.1', MASTER_PORT='{probe.getsockname()[1]}'"
        command = ["train", "--data", images, *flags.split(), *more, "--save", name]
        variables = (f"{address}, WORLD_SIZE='2', RANK='{n}', LOCAL_RANK='{n}'" for n in range(2))
        processes = [
            spawn(command, f"os.environ.update({x})\ntorch.set_num_threads(1)\n{prelude}")
            for x in variables
        ]
        assert [finish(x) for x in processes] == [0, 0], Path("stderr.txt").read_text()
    run_at("graph").assert_identical(run_at("ddp"))
