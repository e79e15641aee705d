import csv
import multiprocessing
import socket
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets

from densenet_efficient.app.cli import main

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
TIMINGS = ("seconds", "images_per_second", "peak_memory_mib")


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Run:
    """Reads a run's folder the way a user's script would."""

    def __init__(self, path):
        self.path = Path(path)

    def rows(self):
        with (self.path / "results.csv").open() as file:
            return list(csv.DictReader(file))

    def metrics(self):
        return [{k: v for k, v in row.items() if k not in TIMINGS} for row in self.rows()]

    def load(self, name="checkpoint.pt"):
        return torch.load(self.path / name, weights_only=True)

    def position(self):
        progress = self.load()["progress"]
        return progress["epoch"], progress["step"]

    def assert_identical(self, other):
        assert self.metrics() == other.metrics()
        exactly = {"rtol": 0, "atol": 0}
        torch.testing.assert_close(self.load("model.pt"), other.load("model.pt"), **exactly)
        for part in ("model", "momentum", "adam", "ema"):
            torch.testing.assert_close(self.load()[part], other.load()[part], **exactly)


@pytest.fixture(scope="session")
def run_at():
    return Run


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """An empty working folder, and a download address that refuses connections."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/cifar-10-python.tar.gz"
        monkeypatch.setattr(datasets.CIFAR10, "url", url)
        yield


@pytest.fixture
def cli(capsys):
    def call(*args, status=0):
        found = main([str(arg) for arg in args])
        outcome = Outcome(found, *capsys.readouterr())
        assert found == status, outcome.err
        return outcome

    return call


@pytest.fixture(scope="session")
def write_images():
    def write(root, counts, size=8, colours=COLOURS):
        random = np.random.default_rng(0)
        for split, count in counts.items():
            for name, colour in colours.items():
                (root / split / name).mkdir(parents=True)
                for index in range(count):
                    pixels = random.normal(colour, 30, (size, size, 3)).clip(0, 255)
                    Image.fromarray(pixels.astype("uint8")).save(
                        root / split / name / f"{index}.png"
                    )
        return root

    return write


@pytest.fixture(scope="session")
def images(tmp_path_factory, write_images):
    return write_images(tmp_path_factory.mktemp("images"), {"train": 14, "test": 5})


@pytest.fixture(scope="session")
def tiny(images):
    """36 training images in 5 steps an epoch, the last one short."""
    flags = "--depth 10 --growth_rate 4 --batch_size 8 --valid_size 6 --device cpu"
    return ["train", "--data", str(images), *flags.split()]


@pytest.fixture(scope="session")
def spawn():
    """Start the command line in a real process, after running `prelude` there."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["densenet_efficient.app.cli", "matplotlib.figure", "torch._dynamo"]
    )

    def start(args, prelude=""):
        code = (
            "import os, signal, sys, torch\n"
            "from densenet_efficient.app.cli import main\n"
            f"torch.set_num_threads({torch.get_num_threads()})\n"
            f"os.chdir({str(Path.cwd())!r})\n"
            "os.dup2(os.open('stderr.txt', os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)\n"
            "os.dup2(os.open('stdout.txt', os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)\n"
            f"{prelude}\n"
            f"sys.exit(main({[str(arg) for arg in args]!r}))"
        )
        process = context.Process(target=exec, args=(code, {}))
        process.start()
        return process

    return start


@pytest.fixture(scope="session")
def finish():
    def wait(process):
        process.join(240)
        if process.is_alive():
            process.kill()
            pytest.fail("the process hung")
        return process.exitcode

    return wait


@pytest.fixture(scope="session")
def at_step():
    """A prelude for `spawn` that runs a statement in the given optimizer step."""

    def prelude(step, statement):
        return (
            "import itertools\n"
            "from torch.optim.optimizer import register_optimizer_step_pre_hook\n"
            "steps = itertools.count(1)\n"
            "def hook(*_):\n"
            f"    if next(steps) == {step}: {statement}\n"
            "register_optimizer_step_pre_hook(hook)"
        )

    return prelude
