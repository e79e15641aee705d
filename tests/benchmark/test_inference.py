import json
from importlib.util import find_spec

import pytest

from densenet_efficient.benchmark import compare, system
from densenet_efficient.cli import main

TINY = ["benchmark", "--depth", "10", "--batch_size", "1", "--image_size", "8", "--device", "cpu"]


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    """A process for each measurement would export the network four times."""
    monkeypatch.setattr(compare, "in_worker", lambda _, measure, *args, **__: measure(*args))
    monkeypatch.setattr(system, "limit_memory", lambda *_: None)
    monkeypatch.setattr(system, "fma_peak", lambda: None)


def test_inference_beside_the_runtimes(tmp_path):
    """The command itself checks that their logits agree."""
    names, file = ["efficient-frozen", "onnxruntime", "openvino"], tmp_path / "out.json"
    arguments = ["--inference", "--rounds", "1", "--json", str(file), "--contenders", *names]
    assert main([*TINY, *arguments]) == 0
    ours, *peers = json.loads(file.read_text())["results"][0]["rows"]
    assert ours["tensor_bytes"] > 0 and ours["median_seconds"] > 0
    for row in peers:
        if all(map(find_spec, (row["name"], "onnxscript"))):
            assert "tensor_bytes" not in row
            assert ours["speed_up"] <= row["median_seconds"] / ours["median_seconds"]
        else:
            assert "not installed" in row["failure"]


def test_a_runtime_does_not_train(capsys):
    assert main([*TINY, "--contenders", "openvino", "efficient-frozen"]) == 0
    assert capsys.readouterr().out.count("add --inference") == 2
