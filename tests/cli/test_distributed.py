import csv
import io
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.fixture
def launch(spawn, finish):
    """Real processes with torchrun's variables. `prelude` runs in the last one only."""

    def run(size, args, prelude=""):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        processes = []
        for rank in range(size):
            variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": size}
            variables |= {"RANK": rank, "LOCAL_RANK": rank}
            setup = f"os.environ.update({ {key: str(value) for key, value in variables.items()} })"
            setup += "\ntorch.set_num_threads(1)\n" + (prelude if rank == size - 1 else "")
            processes.append(spawn(args, setup))
        return [finish(process) for process in processes]

    return run


def test_torchrun_equals_one_process_with_the_same_pieces(tiny, cli, run_at):
    flags = [*tiny[1:], "--n_epochs", "2", "--batch_size", "9"]  # shares of 5 and 4
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2"]
    torchrun += ["--rdzv_backend", "c10d", "--rdzv_endpoint", "127.0.0.1:0"]
    done = subprocess.run(
        [*torchrun, "--local_addr", "127.0.0.1", ROOT / "train_cifar.py", *flags],
        capture_output=True,
        text=True,
        timeout=240,
        env={**os.environ, "OMP_NUM_THREADS": "2"},  # one thread hides the warning below
    )
    assert done.returncode == 0, done.stderr
    assert "Grad strides" not in done.stderr
    assert done.stdout.count("epoch 2/2  loss") == 1 and "processes: 2" in done.stdout
    assert os.listdir("runs") == ["run-1"]

    cli("train", *flags, "--accumulation_steps", 2, "--save", "one")
    two, one = run_at("runs/run-1"), run_at("one")
    for name in one.load()["momentum"]:
        weights = two.load()["model"][name], one.load()["model"][name]
        torch.testing.assert_close(*weights, atol=1e-3, rtol=1e-3)
    for ours, theirs in zip(two.rows(), one.rows(), strict=True):
        assert float(ours["train_loss"]) == pytest.approx(float(theirs["train_loss"]), rel=1e-3)


def test_each_held_out_image_counts_once(tiny, launch, cli, run_at, write_images):
    """Nine images over two processes, scored by the weights and statistics that are saved."""
    data = write_images(Path("noise"), {"train": 8, "val": 3, "test": 3})
    flags = ["--data", data, "--valid_size", 0, "--n_epochs", 1, "--save", "a"]
    assert launch(2, [*tiny, *flags]) == [0, 0]
    (row,) = run_at("a").rows()
    table = list(csv.DictReader(io.StringIO(cli("evaluate", "a", "--csv").out)))
    assert float(row["test_error"]) == pytest.approx(sum(int(r["wrong"]) for r in table) / 9)
    loss = cli("evaluate", "a", "--data", data / "val").out.split("loss")[-1].split()[0]
    assert float(row["valid_loss"]) == pytest.approx(float(loss), abs=1e-4)


@pytest.mark.parametrize(("size", "pieces"), [(2, 2), (3, 1)])
def test_a_signal_to_one_process_stops_all_and_resume_is_exact(
    tiny, launch, at_step, run_at, size, pieces
):
    recipe = [*tiny, "--n_epochs", 2, "--drop_rate", 0.2, "--accumulation_steps", pieces]
    assert launch(size, [*recipe, "--save", "whole"]) == [0] * size
    stop = at_step(2, "signal.raise_signal(signal.SIGTERM)")
    assert launch(size, [*recipe, "--save", "a"], stop) == [143] * size
    assert run_at("a").position() == (0, 2)
    assert launch(size, ["train", "--resume", "--save", "a"]) == [0] * size
    run_at("a").assert_identical(run_at("whole"))


def test_a_killed_process_ends_the_others_with_a_message(tiny, launch, at_step, run_at):
    kill = at_step(7, "signal.raise_signal(signal.SIGKILL)")
    assert launch(2, [*tiny, "--n_epochs", 2, "--save", "a"], kill) == [1, -9]
    err = Path("stderr.txt").read_text()
    assert "another process of this run has gone" in err and "Traceback" not in err
    assert run_at("a").position() == (1, 0)


def test_a_process_that_fails_shows_its_own_error(tiny, launch, at_step):
    fail = at_step(2, "raise RuntimeError('Broken pipe to the logger')")
    assert launch(2, [*tiny, "--save", "a"], fail) == [1, 1]
    err = Path("stderr.txt").read_text()
    assert "RuntimeError: Broken pipe to the logger" in err
    assert err.count("another process of this run has gone") == 1


def test_weights_that_the_main_process_reads_reach_all(tiny, launch, cli, run_at):
    cli(*tiny, "--n_epochs", 2, "--save", "first")
    tune = [*tiny, "--n_epochs", 1, "--weights", "first", "--lr", "1e-9"]
    assert launch(2, [*tune, "--save", "two"]) == [0, 0]
    cli(*tune, "--accumulation_steps", 2, "--save", "one")
    two, one = (float(run_at(name).rows()[0]["train_loss"]) for name in ("two", "one"))
    assert two == pytest.approx(one, rel=1e-4)
    cli("train", "--resume", "--save", "two", "--n_epochs", 2)  # with fewer processes
    assert [row["epoch"] for row in run_at("two").rows()] == ["1", "2"]


def test_what_the_main_process_refuses_ends_all(tiny, launch):
    Path("a").mkdir()
    Path("a/model.pt").write_text("old")
    assert launch(2, [*tiny, "--save", "a"]) == [2, 2]
    err = Path("stderr.txt").read_text()
    assert "already holds a run" in err and "Traceback" not in err


def test_todays_recipes_resume_exactly_in_two_processes(tiny, images, launch, cli, at_step, run_at):
    rows = [
        f"{path},{int('red' in path.parts)},{'' if n % 5 == 0 else int('blue' in path.parts)}"
        for n, path in enumerate(sorted(images.glob("train/*/*.png")))
    ]
    Path("t.csv").write_text("\n".join(["file,red,blue", *rows]))
    cli(*tiny, "--n_epochs", 1, "--save", "first")
    flags = "--data t.csv --weights first --freeze_epochs 1 --ema 0.9 --optimizer adamw --mixup 1"
    recipe = [*tiny, *flags.split(), "--n_epochs", 2, "--accumulation_steps", "auto"]
    assert launch(2, [*recipe, "--save", "whole"]) == [0, 0]
    assert launch(2, [*recipe, "--save", "a"], at_step(7, "signal.raise_signal(15)")) == [143] * 2
    assert launch(2, ["train", "--resume", "--save", "a"]) == [0, 0]
    run_at("a").assert_identical(run_at("whole"))
    best = run_at("a").rows()[run_at("a").load()["progress"]["best_epoch"] - 1]
    assert re.search(rf"^loss +{float(best['valid_loss']):.4f}", cli("evaluate", "a").out, re.M)
