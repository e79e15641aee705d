"""The commands on an accelerator, beside the same commands on the CPU."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from densenet_efficient.benchmark import check
from densenet_efficient.cli import main
from densenet_efficient.training.learner import Learner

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
        assert status == 0, output
        return output.out

    return call


def weights(folder):
    return torch.load(f"{folder}/model.pt", weights_only=True)


def test_train_evaluate_and_predict(sim, run):
    tables = []
    for device in ("cpu", "sim"):
        run(f"train --data data {TINY} --device {device} --save {device}")
        run(f"evaluate {device} --device {device}")
        text = run(f"predict {device} data/test/red --device {device} --csv")
        tables.append([float(number) for number in re.findall(r"\d\.\d+", text)])
    torch.testing.assert_close(weights("sim"), weights("cpu"), rtol=1e-3, atol=1e-4)
    assert tables[0] and tables[1] == pytest.approx(tables[0], abs=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        "--precision bfloat16 --accumulation_steps auto --memory_budget 1MiB --drop_rate 0.2",
        "--precision float16 --optimizer adamw --ema 0.9 --mixup 0.2 --clip_grad_norm 1",
    ],
)
def test_a_resumed_run_is_the_whole_run(sim, run, monkeypatch, flags):
    command = f"train --data data {TINY} {flags} --device sim"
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


def test_plan_measures_the_device(sim, run):
    text = run("plan --depth 16 --image_size 16 --budget 16MiB --batch_size 4 --device sim")
    assert "~" not in text and re.search(r"^default +\d\d", text, re.M)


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
