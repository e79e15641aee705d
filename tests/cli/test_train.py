import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from PIL import Image

from densenet_efficient import DenseNet
from densenet_efficient.app import text as _text
from densenet_efficient.app.data.prepare import load_data
from densenet_efficient.app.training import loop
from densenet_efficient.app.training.config import Config
from densenet_efficient.app.training.metrics import Scores
from densenet_efficient.app.training.schedule import epoch_batches

ROOT = Path(__file__).parents[2]


def saved_config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_demo_learns_through_the_script(run_at):
    command = [sys.executable, ROOT / "train_cifar.py", "--efficient"]
    command += ["--config", "configs/demo.yaml", "--n_epochs", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "generated images" in done.stdout
    assert "\r" not in done.stdout + done.stderr
    assert float(run_at("runs/demo-1").rows()[-1]["test_error"]) < 0.3  # chance is 0.83


def test_what_a_run_shows_and_writes(cli, tiny, run_at):
    out = cli(*tiny, "--n_epochs", 2).out
    run = run_at("runs/run-1")
    model = DenseNet(4, (1, 1, 1), num_init_features=8, num_classes=3)
    model.load_state_dict(run.load("model.pt"))
    assert all(tensor.is_contiguous() for tensor in run.load("model.pt").values())
    count = sum(parameter.numel() for parameter in model.parameters())
    assert f"DenseNet-BC-10 (k=4), {count:,} parameters" in out
    assert "36 training, 6 validation, 15 test; 3 classes; 8x8" in out
    assert re.search(r"^device +cpu", out, re.M) and re.search(r"^backend +\w+ \(fused", out, re.M)
    header = (run.path / "results.csv").read_text().splitlines()[0]
    assert header.startswith("epoch,train_loss,train_error,valid_loss,valid_error,test_error,")
    assert [row["epoch"] for row in run.rows()] == ["1", "2"]
    for row in run.rows():
        assert 0 <= float(row["train_error"]) <= 1
        assert float(row["seconds"]) > 0 and float(row["peak_memory_mib"]) > 0
    with Image.open(run.path / "curves.png") as picture:
        assert picture.size == (1000, 400)


def test_the_saved_config_reproduces_the_run_in_a_new_folder(cli, tiny, run_at):
    cli(*tiny, "--n_epochs", 2, "--drop_rate", 0.2, "--seed", 3, "--weight_decay", "1e-5")
    cli("train", "--config", "runs/run-1/config.yaml")
    run_at("runs/config-1").assert_identical(run_at("runs/run-1"))
    cli("train", "--config", "runs/run-1/config.yaml", "--seed", 4)
    assert run_at("runs/config-2").metrics() != run_at("runs/run-1").metrics()


def test_flags_override_yaml_which_overrides_defaults(cli, tiny):
    Path("c.yaml").write_text("lr: 0.5\nmomentum: 0\nn_epochs: 9\n")
    cli(*tiny, "--config", "c.yaml", "--n-epochs=1", "--lr", "2e-2", "--save", "a")
    config = saved_config("a")
    assert (config["lr"], config["momentum"], config["weight_decay"]) == (0.02, 0, 1e-4)


@pytest.mark.parametrize(
    ("flags", "efficient"),
    [
        ("", True),
        ("--efficient", True),
        ("--efficient True", True),
        ("--efficient False", False),
        ("--no-efficient", False),
        ("--no_efficient --no-recompute-bottleneck", False),
    ],
)
def test_efficient_flag(cli, tiny, flags, efficient):
    out = cli(*tiny, *flags.split(), "--n_epochs", 1, "--save", "a").out
    assert saved_config("a")["efficient"] is efficient
    assert ("plain route" in out) is not efficient


@pytest.mark.parametrize("pieces", [1, 3])
def test_updates_equal_a_plain_loop(cli, tiny, images, run_at, pieces):
    """With 3 pieces a batch of 8 is cut unevenly, and every image must still weigh the same."""
    flags = "--n_epochs 2 --no-augment --no-efficient --label_smoothing 0.1 --weight_decay 0.01"
    cli(*tiny, *flags.split(), "--accumulation_steps", pieces, "--save", "a")

    config = Config(data=str(images), valid_size=6, batch_size=8, accumulation_steps=pieces)
    config, data = load_data(config)
    x = (data.train.images / 255 - torch.tensor(config.mean)) / torch.tensor(config.std)
    x, y = x.permute(0, 3, 1, 2), data.train.labels
    torch.manual_seed(0)
    model = DenseNet(4, (1, 1, 1), num_init_features=8, num_classes=3, efficient=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01, nesterov=True)
    for epoch, rate in enumerate([0.1, 0.01]):
        optimizer.param_groups[0]["lr"] = rate
        total = seen = 0
        for batch in epoch_batches(config, len(y), epoch, 1):
            logits = torch.cat([model(x[piece]) for piece in batch.tensor_split(pieces)])
            loss = F.cross_entropy(logits, y[batch], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, seen = total + loss.item() * len(batch), seen + len(batch)
    run = run_at("a")
    torch.testing.assert_close(run.load()["model"], model.state_dict(), atol=1e-3, rtol=1e-3)
    assert float(run.rows()[-1]["train_loss"]) == pytest.approx(total / seen, rel=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        "--precision bf16",
        "--precision float16",
        "--recompute_bottleneck",
        "--no-bottleneck --drop_rate 0.2 --drop_after conv",
        "--schedule cosine --warmup_epochs 0.5",
        "--image_size 72 --workers 0",
    ],
)
def test_options_learn(cli, tiny, run_at, flags):
    cli(*tiny, *flags.split(), "--n_epochs", 3, "--save", "a")
    first, *_, last = (float(row["train_loss"]) for row in run_at("a").rows())
    assert last < 0.8 * first


def test_compile_trains_like_eager(cli, tiny, run_at, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, _inputs):  # Inductor would take minutes
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda model: compile_(model, backend=backend))
    cli(*tiny, "--n_epochs", 1, "--batch_size", 12, "--save", "eager")
    cli(*tiny, "--n_epochs", 1, "--batch_size", 12, "--save", "compiled", "--compile")
    assert graphs
    weights = [run_at(name).load("model.pt") for name in ("compiled", "eager")]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=1e-3)


def test_validation_picks_the_model_and_the_test_set_does_not(cli, tiny, run_at, monkeypatch):
    errors, snapshots = iter([0.5, 0.1, 0.2, 0.9, 0.4, 0.0]), []  # validation, test, in turn

    def scripted(model, batches):
        snapshots.append({name: value.clone() for name, value in model.state_dict().items()})
        labels = torch.cat([labels for _, labels in batches])
        wrong = torch.arange(len(labels)) < next(errors) * len(labels)
        return [Scores.of(F.one_hot((labels + wrong) % 3, 3), labels)]

    monkeypatch.setattr(loop, "score", scripted)
    out = cli(*tiny, "--n_epochs", 3, "--save", "a").out
    torch.testing.assert_close(run_at("a").load("model.pt"), snapshots[2], atol=0, rtol=0)
    assert "is epoch 2" in out


def test_without_validation_the_last_epoch_is_kept(cli, tiny, run_at):
    cli(*tiny, "--n_epochs", 2, "--valid_size", 0, "--save", "a")
    run = run_at("a")
    torch.testing.assert_close(run.load("model.pt"), run.load()["model"], atol=0, rtol=0)
    assert [row["valid_error"] for row in run.rows()] == ["", ""]


@pytest.mark.parametrize("classes", [3, 2])
def test_fine_tuning_starts_from_the_weights(cli, tiny, run_at, write_images, classes):
    cli(*tiny, "--n_epochs", 1, "--save", "a")
    colours = {name: 60 * index for index, name in enumerate("xyz"[:classes])}
    data = write_images(Path("other"), {"": 8}, colours=colours)
    out = cli(*tiny, "--n_epochs", 1, "--data", data, "--weights", "a", "--save", "b").out
    source, start = (
        run_at("a").load("model.pt"),
        run_at("b").load("checkpoint-previous.pt")["model"],
    )
    for name, value in source.items():
        if classes == 3 or not name.startswith("classifier"):
            assert torch.equal(start[name], value), name
    assert len(start["classifier.bias"]) == classes
    assert ("new classifier" in out) == (classes == 2)
    assert json.loads(Path("b/model.json").read_text())["classes"] == list(colours)
    err = cli(*tiny, "--depth", 16, "--weights", "a/model.pt", status=2).err
    assert "--weights a/model.pt" in err and "denselayer2" in err


def test_weights_of_unknown_order_are_refused_with_the_cure(cli, tiny, run_at):
    cli(*tiny, "--n_epochs", 1, "--save", "a")
    state = {}
    for key, value in run_at("a").load("model.pt").items():
        key = re.sub(r"block(\d).denselayer(\d)", lambda m: f"{m[1]}.{int(m[2]) - 1}", key)
        for old, new in {"features.": "", "conv0": "conv1", "norm5": "bn", "norm": "bn"}.items():
            key = key.replace(old, new)
        key = key.replace("transition", "trans").replace("classifier", "fc")
        state[key] = torch.ones_like(value) if "running" in key else value
    torch.save({"net": state}, "copy.pth")
    err = cli(*tiny, "--weights", "copy.pth", status=2).err
    assert "new_channels='first'" in err and "with --weights" in err and "must match" not in err


def test_tensorboard_has_each_epoch_once_across_a_resume(cli, tiny, run_at):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    cli(*tiny, "--n_epochs", 2, "--tensorboard", "--save", "a")
    cli("train", "--resume", "--n_epochs", 3, "--save", "a")
    scalars = events.EventAccumulator("a/tensorboard").Reload().Scalars("train_loss")
    assert [event.step for event in scalars] == [1, 2, 3]
    expected = [float(row["train_loss"]) for row in run_at("a").rows()]
    assert [event.value for event in scalars] == pytest.approx(expected)


def test_a_log_gets_plain_lines_and_a_terminal_a_bar(cli, tiny, monkeypatch):
    monkeypatch.setattr(_text, "LOG_EVERY_SECONDS", 0)
    monkeypatch.setattr(_text, "QUIET_SECONDS", 0)
    log = cli(*tiny, "--n_epochs", 1).err
    assert re.search(r"^epoch 1/1.* step 3/5, loss [\d.]+, \d+ images/s, [\d:]+ left$", log, re.M)
    assert "\r" not in log
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "\repoch 1/1" in cli(*tiny, "--n_epochs", 1).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--depth 101", "Nearest valid: 100 and 106"),
        ("--depht 40", "did you mean --depth?"),
        ("--lr fast", "--lr is 'fast'; it must be a number"),
        ("--efficient maybe", "--efficient is 'maybe'; it must be true or false"),
        ("--valid_size 42", "below the 42 training images"),
        ("--accumulation_steps 9", "batch_size is 8; it must be at least 9"),
        ("--device cuda:99", "--device cuda:99 is not available"),
        ("--device gpu", "such as cpu, cuda"),
        ("--image_size 2", "image_size 2 does not suit the model"),
        ("--mean 0.5", "mean must have 3 values"),
        ("--mean 125.3,123.0,113.9", "it must be on a scale of 0 to 1"),
        ("--std 63.0,62.1,66.7", "it must be on a scale of 0 to 1"),
        ("--mean 0.5 0.4 0.3", "Join numbers with commas"),
        ("--image_size 4 --accumulation_steps 5", "batch_size must be at least 2 x processes"),
        ("--config dmeo", "did you mean demo?"),
        ("--config demo", "add --dataset auto"),
        ("--data nowhere", "--data nowhere does not exist"),
        ("--weights nowhere.pt", "nowhere.pt does not exist"),
        ("--overwrite", "--overwrite needs --save"),
        (f"--save {os.devnull}", "must be a writable folder"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_behind(cli, tiny, flags, message):
    assert message in cli(*tiny, *flags.split(), status=2).err
    assert not list(Path().glob("runs/*"))


def test_running_out_of_memory_names_the_flags_that_help(cli, tiny, monkeypatch):
    monkeypatch.setattr(F, "cross_entropy", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    err = cli(*tiny, status=1).err
    assert "out of memory" in err and "--recompute_bottleneck" in err and "--accumulation" in err


def test_single_images_train_while_the_maps_are_larger_than_a_pixel(cli, tiny, run_at):
    cli(*tiny, "--n_epochs", 1, "--accumulation_steps", 8, "--save", "a")
    assert run_at("a").position() == (1, 0)


def test_a_failed_compilation_says_how_to_go_on(cli, tiny, run_at, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("no working C++ compiler")

    # Around a function of its own, so that the whole network need not be traced.
    failing = torch.compile(lambda images: images + 1, backend=no_compiler)
    monkeypatch.setattr(torch, "compile", lambda _: failing)
    err = cli(*tiny, "--n_epochs", 1, "--compile", "--save", "a", status=1).err
    assert "no working C++ compiler" in err and "--resume --no-compile" in err
    cli("train", "--save", "a", "--resume", "--no-compile")
    assert run_at("a").position() == (1, 0)


def test_a_value_error_of_ours_is_not_blamed_on_the_input(cli, tiny, monkeypatch):
    monkeypatch.setattr(F, "cross_entropy", lambda *_, **__: int("bug"))
    with pytest.raises(ValueError, match="bug"):
        cli(*tiny)


@pytest.mark.parametrize(
    ("name", "value"),
    [("WORLD_SIZE", "two"), ("WORLD_SIZE", "2"), ("DENSENET_EFFICIENT_BACKEND", "fast")],
)
def test_a_bad_environment_variable_is_bad_input(cli, tiny, monkeypatch, name, value):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setenv(name, value)
    assert name in cli(*tiny, status=2).err


WITHOUT_DISTRIBUTED = """
import os, sys

class Build:  # torch.distributed takes itself to be absent if the extension lacks these
    def find_spec(self, name, *_):
        if name == "torch.distributed":
            extension = sys.modules["torch._C"]
            for entry in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
                vars(extension).pop(entry, None)

sys.meta_path.insert(0, Build())
import torch.distributed as dist
assert not dist.is_available() and not hasattr(dist, "GradBucket")
from densenet_efficient.app.cli import main
train = [*sys.argv[1:], "--n_epochs", "1"]
assert main([*train, "--save", "a"]) == main(["evaluate", "a"]) == 0
assert main(["predict", "a", "a/curves.png"]) == 0
os.environ["WORLD_SIZE"] = "2"
assert main(train) == 2
"""


def test_a_torch_built_without_distributed(tiny):
    command = [sys.executable, "-c", WITHOUT_DISTRIBUTED, *tiny]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert "this torch has no torch.distributed" in done.stderr
