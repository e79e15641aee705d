"""The commands on a GPU or the simulated device, beside the same commands on the CPU."""

import gc
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from densenet_efficient import DenseNet
from densenet_efficient.app.benchmark import check
from densenet_efficient.app.cli import main
from densenet_efficient.app.device import memory_format, tuned_convolutions
from densenet_efficient.app.training.budget import fewest_micro_batches
from densenet_efficient.app.training.config import Config
from densenet_efficient.app.training.distributed import Group
from densenet_efficient.app.training.learner import Learner
from densenet_efficient.app.training.objective import Objective
from densenet_efficient.errors import InputError

TINY = "--depth 10 --growth_rate 4 --batch_size 8 --valid_size 6 --n_epochs 2 --workers 0"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for split, count in (("train", 11), ("test", 3)):
        for name, colour in (("blue", (40, 40, 200)), ("red", (200, 40, 40))):
            (folder := Path("data", split, name)).mkdir(parents=True)
            for index in range(count):
                pixels = random.normal(colour, 30, (8, 8, 3)).clip(0, 255).astype("uint8")
                Image.fromarray(pixels).save(folder / f"{index}.png")

    def call(command):
        status, output = main(command.split()), capsys.readouterr()
        assert status == 0 and "eagerly" not in output.err, output
        return output.out

    return call


def weights(folder):
    return torch.load(f"{folder}/model.pt", weights_only=True)


def test_train_evaluate_and_predict(gpu, run):
    tables = []
    for device in ("cpu", gpu):
        run(f"train --data data {TINY} --device {device} --save {device}")
        run(f"evaluate {device} --device {device}")
        text = run(f"predict {device} data/test/red --device {device} --csv")
        tables.append([float(number) for number in re.findall(r"\d\.\d+", text)])
    torch.testing.assert_close(weights(gpu), weights("cpu"), rtol=1e-3, atol=1e-4)
    assert tables[0] and tables[1] == pytest.approx(tables[0], abs=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        "--precision bfloat16 --accumulation_steps auto --memory_budget 1MiB --drop_rate 0.2",
        "--precision float16 --optimizer adamw --ema 0.9 --mixup 0.2 --clip_grad_norm 1",
        "--compile --drop_rate 0.2 --precision bfloat16",
    ],
)
def test_a_resumed_run_is_the_whole_run(gpu, run, monkeypatch, flags):
    command = f"train --data data {TINY} {flags} --device {gpu} --deterministic"
    run(f"{command} --save whole")
    step = Learner.step

    def interrupted(self, *arguments):
        if arguments[-1] == 2:  # in the second epoch
            raise ZeroDivisionError
        return step(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Learner, "step", interrupted)
        run(f"{command} --save parts")
    run("train --resume --save parts")
    torch.testing.assert_close(weights("parts"), weights("whole"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "flags",
    [
        "--batch_size 5 --accumulation_steps 2 --drop_rate 0.2 --drop_after conv --cutmix 1",
        "--batch_size 4 --weights start.pt --freeze_epochs 1 --precision bfloat16 --workers 2",
    ],
)
def test_compile_replays_the_eager_run(gpu, run, monkeypatch, flags):
    """With workers, a thread pins batches during the capture."""
    torch.save(DenseNet(4, (1, 1, 1)).state_dict(), "start.pt")
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(1) or replay(x))
    command = f"train --data data {TINY} {flags} --device {gpu} --deterministic"
    run(f"{command} --save eager")
    assert "as a CUDA graph" in run(f"{command} --compile --save graph") and len(replays) >= 6
    states = (torch.load(f"{name}/checkpoint.pt")["model"] for name in ("graph", "eager"))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("flags", ["", "--optimizer adamw --ema 0.9 --clip_grad_norm 1"])
def test_the_trainers_step_makes_no_wait(sim, run, monkeypatch, flags):
    step, counts = Learner.step, []

    def counted(*arguments):
        torch.ops.sim.take_counts()
        totals = step(*arguments)
        counts.append(torch.ops.sim.take_counts())
        return totals

    monkeypatch.setattr(Learner, "step", counted)
    run(f"train --data data {TINY} {flags} --device sim --save run")
    assert len(counts) == 4 and not any("host waits" in one for one in counts)


def test_a_budget_that_only_the_tensors_fit_is_refused_with_the_reason(sim):
    config = Config(depth=10, image_size=64, memory_budget=5 / 2**10)
    model = DenseNet(**config.architecture(2, 3)).to(sim)
    with pytest.raises(InputError, match=r"4\.. MiB plus the allocator.s fragmentation"):
        fewest_micro_batches(model, torch.zeros(2, 3, 64, 64, device=sim), config, 4, 1)


def test_plan_measures_the_device(sim, run):
    text = run("plan --depth 16 --image_size 16 --budget 16MiB --batch_size 4 --device sim")
    assert "~" not in text and re.search(r"^default +\d\d", text, re.M)


@pytest.fixture
def small_card(gpu, monkeypatch):
    """The allocator refuses more than 4 GiB on a GPU, and 12 MiB more on the simulated device."""
    gc.collect()
    torch.accelerator.empty_cache()
    if gpu.type == "sim":
        capacity = torch.ops.sim.set_capacity(torch.accelerator.memory_allocated() + 12 * 2**20)
        yield
        torch.ops.sim.set_capacity(capacity)
        return
    size, reserved = 2**32, torch.accelerator.memory_reserved
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (size - reserved(), size))
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.usefixtures("small_card")
@pytest.mark.parametrize(
    ("depth", "growth", "precision", "compiled"),
    [(100, 12, "float32", False), (250, 24, "bfloat16", False), (100, 12, "bfloat16", True)],
)
def test_the_batch_that_plan_gives_trains(gpu, run, depth, growth, precision, compiled):
    """A graph may need more memory than there is, and training must then go on without it."""
    if gpu.type == "sim":  # whose graphs keep every temporary
        depth, compiled = 10, False
    settings = {"depth": depth, "growth_rate": growth, "precision": precision}
    flags = " ".join(f"--{key} {value}" for key, value in settings.items())
    size = int(re.search(r"^default +(\d+)", run(f"plan {flags} --device {gpu}"), re.M)[1])
    config, labels = Config(**settings, compile=compiled), torch.zeros(size, dtype=torch.long)
    model = DenseNet(**config.architecture(10, 3)).to(gpu, memory_format=memory_format(gpu))
    learner = Learner(config, model, Objective(config, labels, 10, gpu), Group())
    images = torch.randn(size, 3, 32, 32).to(gpu, memory_format=memory_format(gpu))
    with tuned_convolutions(deterministic=False):
        for step in range(3):
            totals = learner.step([(images, labels.to(gpu))], size, 0.01, (0, step), step)
    assert totals.isfinite().all()
    learner.end_epoch()


def test_check(sim, run, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"from tests.simulated import device\ndevice.add({os.environ['SIMULATED']!r})\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(__file__).parents[2]}")
    monkeypatch.setattr(check, "scale_of", lambda *_: "cpu")  # smaller batches
    report = json.loads(run("check --json"))
    result = report["backends"]["torch"]
    assert report["device"] == "sim" and result["status"] == "agrees"
    assert {row["precision"] for row in result["agreement"]} == {"float32", "bfloat16", "float16"}
    peaks = result["costs"][0]["tensor_bytes"]
    share = 0.7 if os.environ["SIMULATED"] == "cuda" else 0.75  # which makes contiguous copies
    assert 0 < peaks["torch"] < share * peaks["torchvision-checkpoint"]
