"""Sweeps, and the user's own network, weights and images."""

import csv
import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from densenet_efficient import DenseNet
from densenet_efficient.app.benchmark import compare, contenders
from densenet_efficient.app.cli import main

pytestmark = pytest.mark.usefixtures("in_this_process")

NETWORKS = """
import torch
from torch import nn

class Block(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = torch.cat([x, layer(x)], 1)
        return x

def segmenter():
    block = Block(
        nn.Sequential(nn.BatchNorm2d(n), nn.ReLU(), nn.Conv2d(n, 4, 3, padding=1), nn.Dropout())
        for n in range(4, 36, 4)
    )
    return nn.Sequential(nn.Conv2d(1, 4, 1), block, nn.Conv2d(36, 2, 1))

def one_size():
    return nn.Sequential(segmenter(), nn.Linear(130, 1))

def efficient():
    from densenet_efficient import DenseNet
    return DenseNet(4, (8,), num_init_features=8)

def shared(model=nn.Linear(1, 1)):
    return model
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "own_networks.py").write_text(NETWORKS)


def benchmark(arguments):
    assert main(f"benchmark --device cpu --rounds 0 --json out.json {arguments}".split()) == 0
    with open("out.json") as file:
        return json.load(file)["results"]


def test_sweeps_take_every_combination():
    flags = "--depth 10 --batch_size 4 2 --image_size 8 --growth_rate 2 4 --contenders plain"
    results = benchmark(f"{flags} --csv out.csv")
    with open("out.csv") as file:
        rows = list(csv.DictReader(file))
    assert [x["growth_rate"] + x["batch_size"] for x in rows] == ["22", "24", "42", "44"]
    sizes = [result["rows"][0]["tensor_bytes"] for result in results]
    assert [float(x["tensor MiB"]) * 2**20 for x in rows] == sizes
    assert sizes[0] < sizes[1] < sizes[3] and sizes[0] < sizes[2] < sizes[3]


def test_a_model_is_compared_plain_and_converted():
    (result,) = benchmark("--model own_networks:segmenter --in_channels 1 --image_size 16")
    sizes = {row["name"]: row["tensor_bytes"] for row in result["rows"]}
    assert list(sizes) == ["efficient", "efficient-recompute", "plain"]
    assert sizes["efficient-recompute"] <= sizes["efficient"] < 0.6 * sizes["plain"]


def test_plain_is_plain_even_if_the_model_is_efficient():
    flags = "--model own_networks:efficient --image_size 16 --contenders efficient plain"
    ours, plain = benchmark(flags)[0]["rows"]
    assert ours["tensor_bytes"] < 0.6 * plain["tensor_bytes"]


@pytest.mark.parametrize(("model", "tried"), [("segmenter", [128]), ("one_size", [128, 130])])
def test_converting_runs_the_plain_network_on_small_images(model, tried, monkeypatch):
    sides, convert = [], contenders.convert

    def noting(model, example_inputs, **options):
        sides.append(example_inputs[0].size(-1))
        return convert(model, example_inputs=example_inputs, **options)

    monkeypatch.setattr(contenders, "convert", noting)
    flags = f"--model own_networks:{model} --in_channels 1 --image_size 130 --batch_size 1"
    ours, plain = benchmark(f"{flags} --contenders efficient plain")[0]["rows"]
    assert sides == tried and ours["tensor_bytes"] < 0.6 * plain["tensor_bytes"]


SMALL = "--depth 10 --batch_size 2 --image_size 8 --rounds 1"


def test_a_row_has_one_format_and_the_fastest_peer(monkeypatch):
    def times(case, names, settings):
        return {
            name: {"memory_format": "contiguous", "seconds": [s], "median_seconds": s}
            for name, s in zip(names, (2, 3, 1))
        }

    def memory(case, name, settings):
        return {
            "loss": 1,
            "tensor_bytes": {"channels_last": 1, "contiguous": 2}[settings.formats[0]],
        }

    monkeypatch.setattr(compare, "_times", times)
    monkeypatch.setattr(compare, "_memory", memory)
    ours, *_ = benchmark(f"{SMALL} --contenders efficient plain torchvision-compile")[0]["rows"]
    assert (ours["tensor_bytes"], ours["speed_up"]) == (2, 0.5)


def test_only_a_contender_that_ran_out_of_memory_is_marked(monkeypatch, tmp_path):
    monkeypatch.setattr(compare, "_times", lambda *_: {"failure": "out of memory"})
    (row,) = benchmark(f"{SMALL} --contenders plain --plot a.svg")[0]["rows"]
    assert row["note"].startswith("not timed") and row["tensor_bytes"] > 0
    assert b"out of memory" not in (tmp_path / "a.svg").read_bytes()


def test_a_sweep_that_fails_keeps_its_table(monkeypatch, tmp_path):
    losses = iter([1, float("nan")])
    monkeypatch.setattr(compare, "_memory", lambda *_: {"loss": next(losses)})
    flags = "--device cpu --depth 10 16 --rounds 0 --contenders plain --csv a.csv"
    assert main(["benchmark", *flags.split()]) == 1
    assert "BC-10" in (tmp_path / "a.csv").read_text(encoding="utf-8")


def test_weights_and_images_reach_every_contender(tmp_path, capsys):
    torch.manual_seed(1)
    model = DenseNet(4, (2, 1), num_init_features=6, efficient=False).eval()
    torch.save(model.state_dict(), "net.pt")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    (tmp_path / "photos/cats").mkdir(parents=True)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(f"photos/cats/{index}.png")
    flags = "--weights net.pt --data photos --batch_size 3 --image_size 8 --eval"
    (result,) = benchmark(f"{flags} --contenders efficient torchvision")

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    images = ((torch.from_numpy(pixels[[0, 1, 0]]) / 255 - mean) / std).permute(0, 3, 1, 2)
    labels = torch.randint(10, (3,), generator=torch.Generator().manual_seed(0))
    loss = torch.nn.functional.cross_entropy(model(images), labels).item()
    assert [row["loss"] for row in result["rows"]] == pytest.approx([loss] * 2, 1e-5)
    assert (result["workload"]["weights"], result["workload"]["data"]) == ("net.pt", "photos")
    assert "weights net.pt, images in photos" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model own_networks:missing", "package.module:function"),
        ("--model builtins:len", "runs with no arguments"),
        ("--model own_networks:shared", "a new network at each call"),
        ("--model builtins:dict", "not a Module"),
        ("--model own_networks:segmenter --depth 40", "--depth does not apply"),
        ("--weights missing.pt", "does not exist"),
        ("--data missing", "must be a folder"),
        ("--data .", "holds no images"),
        ("--data . --spatial_dims 3", "2D images"),
        ("--batch_size 4 -1", "must be positive"),
        ("--depth 10 16 --batch_size 1 2 --plot a.png", "one axis"),
        ("--json a.png --plot a.png", "different files"),
        ("--csv own_networks.py", "--overwrite"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["benchmark", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
