import os
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch

from densenet_efficient.app.cli import main
from densenet_efficient.app.training import loop
from densenet_efficient.app.training.run_folder import claim

FIXTURE = Path(__file__).with_name("checkpoint-format-1.pt")


@pytest.fixture(scope="module")
def recipe(tiny):
    """The rate drops after epoch 1 of 2, and dropout makes the random state matter."""
    return [*tiny, "--n_epochs", "2", "--drop_rate", "0.2"]


@pytest.fixture(scope="module")
def unbroken(recipe, tmp_path_factory, run_at):
    run = run_at(tmp_path_factory.mktemp("unbroken"))
    assert main([*recipe, "--save", str(run.path)]) == 0
    assert [row["lr"] for row in run.rows()] == ["0.1", "0.01"]
    return run


@pytest.fixture
def finished(unbroken, run_at):
    return run_at(shutil.copytree(unbroken.path, "a"))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("name", "step", "position"),
    [("SIGINT", 2, (0, 2)), ("SIGTERM", 5, (0, 5)), ("SIGTERM", 8, (1, 3)), ("SIGKILL", 8, (1, 0))],
)
def test_a_signal_then_resume(
    recipe, unbroken, spawn, finish, at_step, cli, run_at, name, step, position
):
    process = spawn([*recipe, "--save", "a"], at_step(step, f"signal.raise_signal(signal.{name})"))
    assert finish(process) == (-9 if name == "SIGKILL" else 128 + getattr(signal, name))
    assert "Traceback" not in Path("stderr.txt").read_text()
    assert run_at("a").position() == position
    cli("train", "--resume", "--save", "a")
    run_at("a").assert_identical(unbroken)


@pytest.mark.parametrize("rename", [*range(1, 10), 12])
def test_kill_9_before_each_rename_then_resume(
    recipe, unbroken, spawn, finish, cli, run_at, rename
):
    """1 to 4 are at start-up, 5 to 9 follow the first epoch, and 12 is the final model.pt."""
    prelude = (
        "import itertools, pathlib\n"
        "count, replace = itertools.count(1), pathlib.Path.replace\n"
        "pathlib.Path.replace = lambda *paths: "
        f"signal.raise_signal(9) if next(count) == {rename} else replace(*paths)"
    )
    assert finish(spawn(recipe, prelude)) == -9
    cli(*recipe, "--resume")
    run_at("runs/run-1").assert_identical(unbroken)


def test_a_signal_during_evaluation(recipe, unbroken, cli, run_at, monkeypatch):
    score, handler = loop.score, signal.getsignal(signal.SIGINT)  # a background job ignores it
    with monkeypatch.context() as patch:
        patch.setattr(loop, "score", lambda *args: signal.raise_signal(2) or score(*args))
        assert "--resume --save a" in cli(*recipe, "--save", "a", status=130).out
    assert run_at("a").position() == (0, 5)
    assert signal.getsignal(signal.SIGINT) is handler
    cli(*recipe, "--save", "a", "--resume")
    run_at("a").assert_identical(unbroken)


@pytest.mark.parametrize(
    ("send", "status", "method"),
    [
        ("os.killpg(0, signal.SIGTERM)", 143, "fork"),
        ("signal.raise_signal(9)", -9, "fork"),
        ("signal.raise_signal(9)", -9, "forkserver"),
    ],
)
def test_streaming_resumes_with_any_number_of_workers(
    recipe, spawn, finish, at_step, cli, run_at, send, status, method
):
    """SIGTERM goes to the workers too. SIGKILL orphans them, and they must not live on."""
    streamed = [*recipe, "--image_size", 66]
    os.mkfifo("alive")  # as standard output of the trainer and all that it starts
    prelude = (
        "os.setpgrp(); os.dup2(os.open('alive', os.O_RDWR), 1); sys.stdout = open(1, 'w')\n"
        f"import multiprocessing; multiprocessing.set_start_method({method!r}, force=True)\n"
        "multiprocessing.set_forkserver_preload(['densenet_efficient.app.cli'])\n"
    )
    process = spawn([*streamed, "--workers", 2, "--save", "a"], prelude + at_step(2, send))
    subprocess.run(["cat", "alive"], check=True, timeout=240)  # ends once all of them have
    assert finish(process) == status
    assert "streamed" in cli("train", "--resume", "--workers", 0, "--save", "a").out
    cli(*streamed, "--workers", 0, "--save", "b")
    run_at("a").assert_identical(run_at("b"))


def test_the_float16_loss_scale_is_resumed(recipe, spawn, finish, at_step, cli, run_at):
    half = [*recipe, "--precision", "float16"]
    assert finish(spawn([*half, "--save", "a"], at_step(3, "signal.raise_signal(2)"))) == 130
    cli(*half, "--save", "a", "--resume")
    cli(*half, "--save", "b")
    run_at("a").assert_identical(run_at("b"))
    assert run_at("a").load()["scaler"] == run_at("b").load()["scaler"] != {}


def test_a_full_disk_leaves_the_checkpoint_before(
    recipe, unbroken, spawn, finish, at_step, cli, run_at
):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    assert finish(spawn([*recipe, "--save", "a"], at_step(7, limit))) == 1
    assert "error: cannot write a/checkpoint.pt" in Path("stderr.txt").read_text()
    assert run_at("a").position() == (1, 0)
    assert not list(Path("a").glob("*.partial"))
    cli(*recipe, "--save", "a", "--resume")
    run_at("a").assert_identical(unbroken)


@pytest.mark.parametrize("damage", ["empty", "truncated", "one bit"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(finished, unbroken, cli, damage):
    path = finished.path / "checkpoint.pt"
    content = bytearray(path.read_bytes())
    if damage == "one bit":
        with zipfile.ZipFile(path) as archive:
            content[content.index(archive.read("archive/data/0"))] ^= 1
    else:
        del content[0 if damage == "empty" else len(content) // 2 :]
    path.write_bytes(content)
    assert "checkpoint.pt is damaged" in cli("train", "--resume", "--save", "a").err
    finished.assert_identical(unbroken)
    assert finished.load("checkpoint-previous.pt")["progress"]["epoch"] == 1


def test_without_a_usable_checkpoint_resume_touches_nothing(finished, recipe, cli):
    (finished.path / "checkpoint.pt").write_bytes(b"x")
    (finished.path / "checkpoint-previous.pt").unlink()
    before = contents("a")
    assert "cannot resume" in cli(*recipe, "--resume", "--save", "a", status=2).err
    assert contents("a") == before


def test_a_newer_format_is_refused_rather_than_skipped(finished, cli):
    torch.save({**finished.load(), "format_version": 99}, "a/checkpoint.pt")
    assert "format 99" in cli("train", "--resume", "--save", "a", status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--resume"),
        ("--overwrite --depth 11", "depth 11 is impossible"),
        ("--resume --depth 16 --growth_rate 6", "depth 10, not 16; growth_rate 4, not 6"),
        ("--resume --no-bottleneck", "bottleneck True, not False"),
        ("--resume --seed 1", "seed 0, not 1"),
        ("--resume --n_epochs 1", "n_epochs must be at least 2"),
        ("--resume --data other", "not the ones it was trained on"),
    ],
)
def test_a_refused_command_leaves_the_old_run(finished, recipe, cli, write_images, flags, message):
    write_images(Path("other"), {"": 5})
    before = contents("a")
    assert message in cli(*recipe, "--save", "a", *flags.split(), status=2).err
    assert contents("a") == before


def test_overwrite_replaces_the_run_and_nothing_else(finished, recipe, cli):
    Path("a/notes.txt").write_text("mine")
    cli(*recipe, "--save", "a", "--overwrite", "--n_epochs", 1)
    assert len(finished.rows()) == 1
    assert Path("a/notes.txt").read_text() == "mine"


def test_resume_reports_what_it_changes(finished, cli):
    out = cli("train", "--resume", "--save", "a", "--n_epochs", 3, "--lr", 0.5).out
    again = cli("train", "--resume", "--save", "a", "--valid_size", "auto", "--device", "auto").out
    assert "device changes from cpu to None" in again and "6 validation" in again
    assert "lr changes from 0.1 to 0.5" in out
    assert [row["lr"] for row in finished.rows()] == ["0.1", "0.01", "0.05"]


def test_a_changed_setting_survives_a_kill(finished, spawn, finish, at_step, cli):
    resume = ["train", "--resume", "--save", "a"]
    kill = at_step(1, "os.kill(os.getpid(), signal.SIGKILL)")
    assert finish(spawn([*resume, "--n_epochs", 3, "--lr", 0.5], kill)) == -signal.SIGKILL
    assert finished.load("checkpoint-previous.pt")["progress"]["epoch"] == 1
    cli(*resume)
    assert [row["lr"] for row in finished.rows()] == ["0.1", "0.01", "0.05"]


def test_a_resume_keeps_the_record_of_the_first_weights(finished, tiny, cli):
    command = [*tiny, "--n_epochs", 1, "--weights", "a", "--save", "b"]
    cli(*command)
    before = Path("b/config.yaml").read_text()
    assert f"weights: {Path('a').resolve()}" in before
    cli(*command, "--resume")
    assert Path("b/config.yaml").read_text() == before


@pytest.mark.parametrize("save", [[], ["--save", "out/first"]])
def test_a_run_inside_its_data_is_not_a_class(tiny, cli, write_images, save):
    write_images(Path(), {"": 6})
    command = [*tiny, "--data", ".", *save]
    assert "; 3 classes;" in cli(*command, "--n_epochs", 1).out
    assert "resuming after 1 epoch" in cli(*command, "--n_epochs", 2, "--resume").out


def test_divergence_that_only_the_test_set_shows(recipe, cli, run_at, monkeypatch):
    def overflowing(*args):
        scores = score(*args)
        scores[0].losses[0] = torch.inf
        return scores

    score = loop.score
    monkeypatch.setattr(loop, "score", overflowing)
    assert "non-finite test loss" in cli(*recipe, "--valid_size", 0, "--save", "a", status=1).err
    assert run_at("a").position() == (0, 0)


def test_a_killed_worker_gets_a_message(recipe, spawn, finish):
    prelude = (
        "from densenet_efficient.app.data import images, prepare\n"
        "prepare.MAX_RESIDENT_BYTES = 0\n"
        "torch.multiprocessing.set_start_method('fork', force=True)\n"
        "images.ImageReader.read = lambda *_: os.kill(os.getpid(), signal.SIGKILL)"
    )
    assert finish(spawn([*recipe, "--workers", 1], prelude)) == 1
    err = Path("stderr.txt").read_text()
    assert "fewer --workers" in err and "Traceback" not in err


def test_two_runs_cannot_share_a_folder(recipe, spawn, finish):
    with claim("a", "run", resume=False, overwrite=False):
        assert finish(spawn([*recipe, "--save", "a", "--overwrite"])) == 2
    assert "another run is using a" in Path("stderr.txt").read_text()


@pytest.mark.parametrize("step", [7, 10])
def test_divergence_keeps_the_last_good_checkpoint(
    recipe, unbroken, spawn, finish, at_step, cli, run_at, step
):
    """After step 10, the last, no further training loss can show the damage."""
    poison = "_[0].param_groups[0]['params'][-1].grad.fill_(float('nan'))"
    assert finish(spawn([*recipe, "--save", "a"], at_step(step, poison))) == 1
    assert "error: training diverged: non-finite" in Path("stderr.txt").read_text()
    assert run_at("a").position() == (1, 0)
    cli("train", "--resume", "--save", "a")
    run_at("a").assert_identical(unbroken)


def test_losing_the_log_does_not_lose_the_run(recipe, unbroken, spawn, finish, at_step, run_at):
    break_pipe = "r, w = os.pipe(); os.close(r); os.dup2(w, 1)"
    assert finish(spawn([*recipe, "--save", "a"], at_step(2, break_pipe))) == 0
    run_at("a").assert_identical(unbroken)


def test_format_1_still_opens(cli, run_at, tmp_path):
    """The fixture was stopped in its second epoch. Never write it again with newer code."""
    os.mkdir("a")
    shutil.copy(FIXTURE, "a/checkpoint.pt")
    stored = run_at("a").load()
    assert stored["format_version"] == 1
    data = tmp_path / "grey"
    for index in range(24):
        (data / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = bytes((index % 2) * 100 + (index * 7 + i * 13) % 100 for i in range(64))
        (data / "ab"[index % 2] / f"{index}.pgm").write_bytes(b"P5 8 8 255\n" + pixels)
    out = cli("train", "--resume", "--save", "a", "--data", data).out
    assert "resuming after 1 epoch and 2 steps" in out
    first, second = (float(row["train_loss"]) for row in run_at("a").rows())
    assert first == pytest.approx(stored["progress"]["rows"][0]["train_loss"])
    assert second == pytest.approx(0.10848423, rel=1e-3)  # that of the unbroken run


def test_overwrite_keeps_the_old_run_if_the_first_write_fails(finished, recipe, spawn, finish):
    before = contents("a")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    assert finish(spawn([*recipe, "--save", "a", "--overwrite"], limit)) == 1
    assert "What was saved before is intact" in Path("stderr.txt").read_text()
    assert contents("a") == before


def test_a_kill_during_overwrite_leaves_no_mixture(finished, recipe, spawn, finish, cli, at_step):
    kill = "import pathlib; pathlib.Path.unlink = lambda *_: signal.raise_signal(9)"
    assert finish(spawn([*recipe, "--save", "a", "--overwrite", "--seed", 1], kill)) == -9
    resume = ["train", "--resume", "--save", "a"]
    assert finish(spawn(resume, at_step(1, "signal.raise_signal(9)"))) == -9
    assert set(contents("a")) - {".lock", "manifest.csv"} == {
        "checkpoint.pt",
        "config.yaml",
        "model.json",
    }
    assert "seed 1" in cli(*resume).out
