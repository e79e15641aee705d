"""Stands in for torch.cuda's graphs on the simulated device.

As on a GPU, a capture changes no tensor and may not wait for the device. A replay runs no Python of
the model's, but the same operators with the same scalars on the same memory.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from densenet_efficient.app.training import learner
from densenet_efficient.guards.context import OwnMode, written_by


class Recording(OwnMode):
    """It keeps aliases, since autograd copies a gradient that anything else refers to."""

    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    def run(self, func, args, kwargs):
        self.undo += [(x.detach(), x.clone()) for x in written_by(func, args, kwargs)]
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        out = func(*args, **kwargs)
        self.calls.append((func, *given, [x.detach() for x in tensors(out)]))
        return out

    def signature(self):
        """The calls, with each tensor's layout in its place."""
        calls = [call[:3] for call in self.calls]
        return tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), calls)

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, results in self.calls:
            for result, x in zip(results, tensors(func(*args, **kwargs)), strict=True):
                if x.data_ptr() != result.data_ptr():
                    result.copy_(x)


def tensors(tree):
    return [x for x in tree_leaves(tree) if torch.is_tensor(x)]


@contextlib.contextmanager
def capture(graph, **_):
    torch.ops.sim.take_counts()
    try:
        with torch.random.fork_rng(devices=[]), graph:
            yield
    finally:
        for x, before in reversed(graph.undo):
            x.copy_(before)
    if {"host waits", "uploads"} & torch.ops.sim.take_counts().keys():
        raise RuntimeError("operation not permitted when stream is capturing")


def install(monkeypatch):
    monkeypatch.setattr(learner, "GRAPHED_ON", ("sim",))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "default_generators", [mock.create_autospec(torch.Generator)])
