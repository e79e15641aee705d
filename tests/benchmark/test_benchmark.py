import json

import pytest
import torch
from PIL import Image

from densenet_efficient import measure_memory
from densenet_efficient.app.benchmark import contenders, report
from densenet_efficient.app.benchmark.compare import check_agreement
from densenet_efficient.app.benchmark.deepest import most_layers
from densenet_efficient.app.benchmark.workload import Workload
from densenet_efficient.app.cli import main
from densenet_efficient.errors import RunError
from tests.support import same

MIB = 2**20


def test_measure_memory(device, capfd):
    earlier = [torch.empty(4 * MIB, dtype=torch.uint8, device=device)]

    def allocate():
        first = torch.empty(MIB, dtype=torch.uint8, device=device)
        earlier.clear()
        torch.empty(2 * MIB, dtype=torch.uint8, device=device)
        del first
        return torch.empty(MIB, dtype=torch.uint8, device=device)

    if device != "cpu":  # whose allocator reports only a total
        earlier.clear()
    assert measure_memory(allocate) == measure_memory(allocate, device) == 3 * MIB
    assert measure_memory(lambda: None) == 0
    assert "profiler_start" not in capfd.readouterr().err


def test_measure_memory_sees_backward_and_survives_errors():
    x = torch.ones(MIB, requires_grad=True)
    loss = (x * 2).sum()
    with pytest.raises(ZeroDivisionError):
        measure_memory(lambda: 1 / 0)
    assert 4 * MIB <= measure_memory(loss.backward) < 5 * MIB


def workload(small_inputs=True, **changes):
    architecture = {
        "growth_rate": 4,
        "block_config": [2, 1],
        "num_init_features": 8,
        "num_classes": 3,
    }
    architecture |= {"small_inputs": small_inputs, "bottleneck": True, "spatial_dims": 2}
    return Workload(architecture | changes, 2, 16, "float32", "cpu", True)


@pytest.mark.parametrize("small_inputs", [True, False])
@pytest.mark.parametrize("name", [*contenders.OURS, *contenders.PEERS])
def test_contenders_compute_the_same(name, small_inputs):
    if reason := contenders.unavailable(name, workload()):
        pytest.skip(reason)
    steps = [contenders.Contender(n, workload(small_inputs), n == name) for n in (name, "plain")]
    same(*((step(), step.logits) for step in steps), 1e-4)


def test_networks_that_no_peer_builds():
    assert contenders.default_names(workload(bottleneck=False)) == ["efficient", "plain"]


@pytest.mark.parametrize("change", [{"loss": 2.4}, {"logits": [1.0, -1.0]}, {"loss": float("nan")}])
def test_disagreement_stops_the_benchmark(change):
    row = {"name": "a", "loss": 2.3, "logits": [1.0, 1.0]}
    check_agreement([row, {**row, "name": "b", "loss": 2.3001}], "float32")
    with pytest.raises(RunError, match=r"b .* disagree"):
        check_agreement([row, {**row, "name": "b", **change}], "float32")


@pytest.mark.parametrize("budget", [1, 9, 10**3, 10**5, 10**6])
@pytest.mark.parametrize(
    "size", [lambda n: 5 * n, lambda n: 7 + n * n + n % 3, lambda n: n**3 if n < 40 else None]
)
def test_the_deepest_search_is_exact(size, budget):
    def fits(layers):
        return layers == 0 or (size(layers) or budget + 1) <= budget

    tries = []
    layers, _, by_budget = most_layers(lambda n: tries.append(n) or size(n), budget)
    assert fits(layers) and not fits(layers + 1) and len(tries) < 16
    assert by_budget == (size(layers + 1) is not None)


def test_the_command(tmp_path, capsys):
    arguments = [
        "--depth",
        "10",
        "--batch-size",
        "4",
        "--image_size",
        "8",
        "--rounds",
        "2",
        "--device",
        "cpu",
    ]
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
    assert main(["benchmark", *arguments, "--contenders", "efficient", "torchvision", *files]) == 0
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["hardware"]["threads"] == torch.get_num_threads()
    assert saved["versions"]["torch"] in torch.__version__
    ours, theirs = saved["results"][0]["rows"]
    assert ours["loss"] == pytest.approx(theirs["loss"], 1e-4)
    assert 0 < ours["tensor_bytes"] < ours["process_bytes"] and len(ours["seconds"]) == 2
    assert ours["speed_up"] == theirs["median_seconds"] / ours["median_seconds"]
    assert report.table(saved["results"][0], saved) in capsys.readouterr().out
    assert saved["results"][0]["title"].endswith("random weights, random images")
    assert Image.open(tmp_path / "out.png").format == "PNG"


def test_equal_networks_take_equal_memory(tmp_path):
    """Importing torchvision takes about 90 MiB."""
    arguments = "--depth 16 --batch_size 16 --rounds 0 --device cpu --contenders plain torchvision"
    assert main(["benchmark", *arguments.split(), "--json", str(tmp_path / "out.json")]) == 0
    ours, theirs = json.loads((tmp_path / "out.json").read_text())["results"][0]["rows"]
    assert ours["tensor_bytes"] == theirs["tensor_bytes"]
    assert ours["process_bytes"] == pytest.approx(theirs["process_bytes"], abs=12 * MIB)


def test_running_out_of_memory_is_a_row(capsys):
    arguments = ["--batch_size", "24", "--memory_limit", "0.5", "--rounds", "0", "--device", "cpu"]
    assert main(["benchmark", *arguments, "--contenders", "efficient-recompute", "plain"]) == 0
    *_, ours, plain = capsys.readouterr().out.splitlines()
    assert "out of memory" in plain and "out of memory" not in ours


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--depth 41", "Nearest valid"),
        ("--batch_size 0", "--batch_size"),
        ("--image_size 2", "too small"),
        ("--preset densenet121 --depth 40", "--depth does not apply"),
        ("--device tpu", "--device"),
        ("--json no/such/folder.json", "a folder that exists"),
        ("--plot out.txt", ".png"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["benchmark", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
