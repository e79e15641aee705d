import gc
import itertools
import json
import os
import shlex
import shutil
import signal
import weakref
from pathlib import Path

import pytest
import torch
import yaml
from torch.optim.optimizer import register_optimizer_step_pre_hook

from densenet_efficient import DenseNet, largest_batch
from densenet_efficient.app.cli import main
from densenet_efficient.app.training import learner, loop


def saved(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def stop_at(step):
    steps = itertools.count(1)
    return register_optimizer_step_pre_hook(
        lambda *_: signal.raise_signal(signal.SIGINT) if next(steps) == step else None
    )


@pytest.fixture(scope="module")
def first(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    assert main([*tiny, "--n_epochs", "1", "--save", str(folder)]) == 0
    return folder


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    monkeypatch.setattr(loop.report, "curves_png", lambda *_: b"")  # most of a tiny run's time


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer adamw --lr 0.1",
        "--mixup 0.4",
        "--cutmix 1",
        "--ema 0.9",
        "--clip_grad_norm 0.1",
        "--freeze_epochs 1",
        "--augmentation gentle --flip --flip_vertical",
        "--optimizer adamw --mixup 1 --cutmix 1 --ema 0.9 --clip_grad_norm 1 --freeze_epochs 1 "
        "--precision float16 --accumulation_steps 2 --class_weights",
    ],
)
def test_each_recipe_takes_effect_and_resumes_exactly(cli, tiny, first, run_at, flags):
    usual = [*tiny, "--weights", first, "--n_epochs", 2]
    cli(*usual, "--save", "usual")
    cli(*usual, *flags.split(), "--save", "whole")
    biases = (run_at(x).load("model.pt")["classifier.bias"] for x in ("usual", "whole"))
    assert not torch.equal(*biases)
    with stop_at(3):
        cli(*usual, *flags.split(), "--save", "a b", status=130)
    with stop_at(4):
        out = cli(*usual, *flags.split(), "--save", "a b", "--resume", status=130).out
    assert run_at("a b").position() == (1, 2)
    cli("train", *shlex.split(out[out.rindex("--resume") :]))
    run_at("a b").assert_identical(run_at("whole"))


def test_a_frozen_backbone_keeps_its_weights_and_statistics(cli, tiny, first, run_at):
    cli(*tiny, "--weights", first, "--freeze_epochs", 1, "--n_epochs", 2, "--save", "a")
    start = run_at(first).load("model.pt")
    frozen, free = (run_at("a").load(f"checkpoint{x}.pt")["model"] for x in ("-previous", ""))
    for name, value in start.items():
        assert torch.equal(frozen[name], value) == name.startswith("features"), name
        assert not torch.equal(free[name], value), name


def test_the_accelerators_way_of_stepping_gives_the_same_run(cli, tiny, run_at, monkeypatch):
    """The loss is read every few steps, and the optimizer is the fused one."""
    recipe = [*tiny, "--n_epochs", 2]
    monkeypatch.setattr(learner, "FUSED_ON", ("cpu",))
    cli(*recipe, "--save", "whole")
    monkeypatch.setitem(loop.READ_EVERY, "cpu", 3)
    with stop_at(4):
        cli(*recipe, "--save", "a", status=130)
    cli(*recipe, "--save", "a", "--resume")
    run_at("a").assert_identical(run_at("whole"))


@pytest.mark.parametrize(
    ("flag", "tuned"), [("--no-deterministic", True), ("--deterministic", False)]
)
def test_cudnn_autotunes_unless_determinism_is_asked_for(cli, tiny, flag, tuned):
    cudnn, seen = torch.backends.cudnn, set()
    with register_optimizer_step_pre_hook(
        lambda *_: seen.add((cudnn.benchmark, cudnn.deterministic))
    ):
        cli(*tiny, "--n_epochs", 1, flag)
    assert seen == {(tuned, not tuned)} and not (cudnn.benchmark or cudnn.deterministic)


def test_weights_of_a_run_bring_its_architecture(cli, images):
    data = ["train", "--data", images, "--n_epochs", 1]
    cli(*data, "--block_config", "1,2", "--growth_rate", 3, "--in_channels", 1, "--save", "a")
    assert "DenseNet-BC-9 (k=3)" in cli(*data, "--weights", "a", "--save", "b").out
    cli(*data, "--weights", "a/model.pt", "--in_channels", 3, "--save", "c")
    a, b, c = (json.loads(Path(x, "model.json").read_text())["architecture"] for x in "abc")
    assert a == b == {**c, "in_channels": 1} != c and a["block_config"] == [1, 2]
    assert "block_config (1, 2), not (2, 1)" in (
        cli("train", "--resume", "--save", "a", "--block_config", "2,1", status=2).err
    )


def test_weights_of_a_run_follow_their_classes_names(cli, images, run_at):
    recipe = ["train", "--block_config", 1, "--growth_rate", 2, "--n_epochs", 1]
    paths = sorted(images.glob("train/*/*.png"))[:6]
    for name, classes in {"old": "abc", "new": "cxa"}.items():
        rows = (f"{path},{classes[n % 3]}" for n, path in enumerate(paths))
        Path(f"{name}.csv").write_text("\n".join(["file,label", *rows]))
    cli(*recipe, "--data", "old.csv", "--save", "a")
    cli(*recipe, "--data", "new.csv", "--weights", "a", "--lr", 1e-12, "--save", "b")
    old, new = (run_at(name).load("model.pt") for name in "ab")
    for key in ("classifier.weight", "classifier.bias"):
        torch.testing.assert_close(new[key], old[key][[2, 1, 0]])


@pytest.mark.parametrize(("flags", "growth_rate"), [([], 32), (["--growth_rate", 2], 2)])
def test_depth_121_is_densenet_121(cli, images, flags, growth_rate):
    recipe = ["train", "--data", images, "--depth", 121, "--batch_size", 2, "--image_size", 32]
    for more in (flags, ["--resume"]):
        with stop_at(1):
            out = cli(*recipe, "--save", "a", *more, status=130).out
        assert f"DenseNet-BC-121 (k={growth_rate})" in out and not saved("a")["small_inputs"]


def test_auto_picks_the_fewest_pieces_and_a_resume_repeats_them(cli, tiny, run_at):
    recipe = [*tiny, "--batch_size", 36, "--image_size", 32, "--n_epochs", 1]
    cli(*recipe, "--accumulation_steps", "auto", "--save", "roomy")
    assert saved("roomy")["accumulation_steps"] == 1
    auto = [*recipe, "--accumulation_steps", "auto", "--save", "a"]
    out = cli(*auto, "--memory_budget", "4MiB").out
    pieces = saved("a")["accumulation_steps"]
    assert 2 <= pieces <= 5 and f"batch 36 in {pieces} micro-batches" in out
    cli(*recipe, "--accumulation_steps", pieces, "--save", "b")
    run_at("a").assert_identical(run_at("b"))
    cli(*auto, "--resume", "--n_epochs", 2, "--memory_budget", 1)
    assert saved("a")["accumulation_steps"] == pieces


@pytest.mark.parametrize(
    ("flags", "messages"),
    [
        ("--depth 10000 --growth_rate 12", ("--depth 10000 gives", "58.8 GiB", "is 8.0 GiB")),
        ("--depth 100 --growth_rate 4096", ("Lower --growth_rate", "is 8.0 GiB")),
        ("--block_config 5000,5000 --depth 20003", ("Lower --block_config",)),
        ("--depth 1000 --small_inputs --image_size 200 --batch_size 36 --workers 0", ("auto",)),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_built(cli, tiny, monkeypatch, flags, messages):
    monkeypatch.setattr(DenseNet, "__init__", lambda *_, **__: pytest.fail("it was built"))
    err = cli(*tiny, *flags.split(), "--memory_budget", 8, status=2).err
    assert all(message in err for message in messages), err


def test_results_held_open_do_not_end_the_run(cli, tiny, run_at, monkeypatch):
    def as_on_windows(path, target):
        if Path(target).name == "results.csv" and Path(target).exists():
            raise PermissionError(13, "Access is denied")
        return os.replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_on_windows)
        err = cli(*tiny, "--n_epochs", 3, "--save", "a").err
    assert err.count("is open in another program") == 1 and "--resume --save a" in err
    assert len(run_at("a").rows()) == 1
    cli("train", "--resume", "--save", "a")
    assert len(run_at("a").rows()) == 3


@pytest.mark.parametrize("name", ["model.json", "config.yaml", "manifest.csv"])
def test_a_file_removed_during_the_run_is_written_again(cli, tiny, name):
    with register_optimizer_step_pre_hook(lambda *_: Path("a", name).unlink(missing_ok=True)):
        cli(*tiny, "--n_epochs", 1, "--save", "a")
    assert Path("a", name).exists() and "test images" in cli("evaluate", "a").out


def test_a_removed_folder_is_not_called_intact(cli, tiny):
    with register_optimizer_step_pre_hook(lambda *_: shutil.rmtree("a", ignore_errors=True)):
        err = cli(*tiny, "--n_epochs", 1, "--save", "a", status=1).err
    assert "folder is gone" in err and "intact" not in err


SPAWNED = """
import multiprocessing
from multiprocessing import popen_spawn_posix as spawning
os.setpgrp()
multiprocessing.set_start_method("spawn", force=True)
launch = spawning.Popen._launch
def counted(*args):
    launch(*args)
    print("worker started", flush=True)
    {}
spawning.Popen._launch = counted
"""


def test_spawned_workers_start_once_and_survive_ctrl_c(tiny, spawn, finish, cli, run_at):
    streamed = [*tiny, "--image_size", 66, "--n_epochs", 2]
    ctrl_c = "import time; time.sleep(0.3); os.killpg(0, signal.SIGINT)"  # while it imports torch
    assert finish(spawn([*streamed, "--workers", 1, "--save", "a"], SPAWNED.format(ctrl_c))) == 130
    assert Path("stderr.txt").read_text() == "" and run_at("a").position() == (0, 1)
    assert finish(spawn(["train", "--resume", "--save", "a"], SPAWNED.format("pass"))) == 0
    assert Path("stdout.txt").read_text().count("worker started") == 2
    cli(*streamed, "--workers", 0, "--save", "b")
    run_at("a").assert_identical(run_at("b"))


def test_a_stop_that_kills_the_workers_still_saves(tiny, cli, run_at, monkeypatch):
    """Windows cannot hold a signal back from a process that is starting."""

    def killed(*_):
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("DataLoader worker (pid(s) 1) exited unexpectedly")

    monkeypatch.setattr("densenet_efficient.app.data.workers.Workers.read", killed)
    outcome = cli(*tiny, "--image_size", 66, "--save", "a", status=130)
    assert "--resume --save a" in outcome.out and "memory" not in outcome.err
    assert run_at("a").position() == (0, 0)


def test_no_older_garbage_is_left_to_be_freed_in_a_measured_step():
    """As after --weights. torch's warning of it comes once in a thousand, so cannot be tested."""
    model, alive, cycle = torch.nn.Linear(2, 2), [], torch.zeros(2)
    cycle.itself, garbage = cycle, weakref.ref(cycle)
    model.register_forward_pre_hook(lambda *_: alive.append(garbage() is not None))
    gc.collect()  # it is now too old for the frequent collections
    del cycle
    largest_batch(model, torch.zeros(1, 2), 2**20, limit=4)
    assert alive and not any(alive)
