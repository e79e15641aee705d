import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torchvision.models import DenseNet121_Weights

from densenet_efficient import DenseNet, densenet121
from densenet_efficient.app.training import loop
from densenet_efficient.app.training.config import Config, overlay
from densenet_efficient.app.training.config_file import find_config, read_config
from densenet_efficient.app.training.fine_tuning import Start
from tests.cli.test_manifest import read

SMALL = ["train", "--block_config", 1, "--growth_rate", 2, "--n_epochs", 1]
IMAGENET = {"image_size": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    monkeypatch.setattr(loop.report, "curves_png", lambda *_: b"")


def spec(run):
    return json.loads(Path(run, "model.json").read_text())


def files(run, split):
    return {row["file"] for row in read(f"{run}/manifest.csv") if row["split"] == split}


@pytest.mark.parametrize(
    "network",
    [
        {"growth_rate": 3, "block_config": [2, 1], "num_init_features": 6},
        {"growth_rate": 4, "block_config": [1, 3, 1], "compression": 0.75, "bn_size": 2},
        {"growth_rate": 2, "block_config": [2, 2], "bottleneck": False, "compression": 1.0},
        {"growth_rate": 2, "block_config": [1], "in_channels": 1, "num_init_features": 5},
    ],
)
def test_the_network_is_inferred_from_a_bare_file(cli, images, network):
    state = DenseNet(**network).state_dict()
    torch.save({"net": {f"module.{key}": x for key, x in state.items()}}, "w.pth")
    cli("train", "--data", images, "--weights", "w.pth", "--n_epochs", 1, "--save", "a")
    assert network.items() <= spec("a")["architecture"].items() and spec("a")["image_size"] == 8
    config = yaml.safe_load(Path("a/config.yaml").read_text())
    assert (config["optimizer"], config["lr"], config["batch_size"]) == ("adamw", 5e-4, 32)
    start = torch.load("a/checkpoint-previous.pt")["model"]
    assert torch.equal(start["features.conv0.weight"], state["features.conv0.weight"])
    assert not start["classifier.weight"].any()


def test_the_imagenet_stem_brings_imagenets_inputs_and_flags_override_them(cli, images):
    torch.save(DenseNet(2, [1, 1], small_inputs=False).state_dict(), "w.pth")
    recipe = ["train", "--data", images, "--weights", "w.pth", "--n_epochs", 1, "--workers", 0]
    assert "image_size 224; mean 0.485,0.456,0.406" in cli(*recipe, "--save", "a").out
    assert IMAGENET.items() <= spec("a").items()
    cli(*recipe, "--image_size", 32, "--in_channels", 1, "--save", "b")
    assert (spec("b")["image_size"], spec("b")["mean"]) == (32, [0.449])


def test_default_is_torchvisions_densenet_121(cli, images, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(Path.cwd()))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_: pytest.fail("it downloads"))
    cached = Path(torch.hub.get_dir(), "checkpoints", Path(DenseNet121_Weights.DEFAULT.url).name)
    cached.parent.mkdir(parents=True)
    torch.save(densenet121().state_dict(), cached)
    out = cli("train", "--data", images, "--weights", "DEFAULT", "--dry_run").out
    assert "224x224" in out and "preprocessing from ImageNet" in out


def test_a_hub_name_brings_its_config(cli, images, monkeypatch):
    hub, safetensors = (pytest.importorskip(x) for x in ("huggingface_hub", "safetensors.torch"))
    Path("snapshot").mkdir()
    safetensors.save_file(
        DenseNet(2, [1], small_inputs=False).state_dict(), "snapshot/model.safetensors"
    )
    inputs = {
        "input_size": [3, 24, 24],
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
        "crop_mode": "squash",
    }
    Path("snapshot/config.json").write_text(json.dumps({"pretrained_cfg": inputs}))
    places = {("some/net", "v2"): "snapshot"}
    monkeypatch.setattr(hub, "snapshot_download", lambda x, revision, **_: places[x, revision])
    recipe = ["train", "--data", images, "--n_epochs", 1, "--save", "a", "--overwrite", "--weights"]
    for name in ("snapshot", "hf-hub:some/net@v2"):
        cli(*recipe, name)
        found = [spec("a")[key] for key in ("image_size", "mean", "std", "fit")]
        assert found == [24, [0.5] * 3, [0.25] * 3, "stretch"]
    assert f"weights: {name}" in Path("a/config.yaml").read_text()
    assert "cannot download no/net" in cli(*recipe, "hf-hub:no/net", status=2).err


@pytest.mark.slow
def test_one_flag_fine_tunes_from_the_hub(cli, write_images, run_at):
    pytest.importorskip("huggingface_hub")
    images = write_images(Path("images"), {"train": 40, "test": 20}, size=32)
    # Augmentation would smooth the pixel noise in training alone, and the error would be luck.
    flags = ["--image_size", 32, "--n_epochs", 6, "--batch_size", 8, "--no-augment", "--save", "a"]
    out = cli("train", "--data", images, "--weights", "hf-hub:timm/densenet121.ra_in1k", *flags).out
    assert "DenseNet-BC-121 (k=32)" in out and spec("a")["mean"] == IMAGENET["mean"]
    assert float(run_at("a").rows()[-1]["test_error"]) < 0.2


def test_a_run_brings_how_it_read_images(cli):
    for n, values in enumerate(np.random.default_rng(0).integers(2000, size=(8, 6, 9), dtype="u2")):
        (path := Path("de"[n // 4], "ab"[n % 2], f"{n}.png")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(values).save(path)
    cli(
        *SMALL,
        "--data",
        "d",
        "--window",
        "0,4095",
        "--fit",
        "stretch",
        "--image_size",
        5,
        "--save",
        "a",
    )
    cli(*SMALL, "--data", "e", "--weights", "a", "--save", "b")
    keys = ("window", "mean", "std", "fit", "image_size")
    assert [spec("b")[key] for key in keys] == [spec("a")[key] for key in keys]


def test_a_chain_of_runs_never_validates_on_what_an_earlier_one_trained_on(
    cli, images, write_images
):
    shutil.copytree(images / "train", "photos")
    cli(*SMALL, "--data", "photos", "--save", "a")
    other = write_images(Path("other"), {"": 4}, size=9)
    cli(*SMALL, "--data", other, "--weights", "a", "--save", "b")
    cli(*SMALL, "--data", "photos", "--weights", "b", "--seed", 1, "--image_size", 9, "--save", "c")
    assert files("c", "valid") == files("a", "valid")
    assert (
        "nothing is left"
        in cli(
            "evaluate", "c", "--data", other, "--exclude", Path(*files("b", "valid")).name, status=2
        ).err
    )
    cli(*SMALL, "--data", "photos", "--valid_size", 0, "--save", "all")
    assert "--valid_size 0" in cli(*SMALL, "--data", "photos", "--weights", "all", status=2).err
    cli(*SMALL, "--data", "photos", "--weights", "all", "--include_trained")


def test_a_run_that_ends_at_chance_says_so(cli, tiny, write_images):
    alike = write_images(Path("alike"), {"train": 14, "test": 20}, colours={"a": 99, "b": 99})
    assert "ended at chance" in cli(*tiny, "--data", alike, "--n_epochs", 1).err
    assert "chance" not in cli(*tiny, "--n_epochs", 4).err


def test_the_shipped_configs_fine_tune_by_the_default_recipe():
    torch.save(DenseNet(32, [6, 12, 24, 16], 0.5, 64, small_inputs=False).state_dict(), "w.pth")

    def differences(name):
        given = overlay({}, read_config(find_config(name))) | {"weights": "w.pth"}
        ours, usual = (
            asdict(Config(**Start.of(x).settings)) for x in (given, {"weights": "w.pth"})
        )
        return {key for key in ours if ours[key] != usual[key]}

    assert differences("finetune-121") == set()
    inputs = {"in_channels", "mean", "std", "image_size", "fit", "augmentation", "flip"}
    assert differences("chest-xray") == inputs | {"accumulation_steps", "warmup_epochs"}
