import json
import sys
from importlib.util import find_spec

import pytest

from densenet_efficient.app.benchmark.contenders import Contender, unavailable
from densenet_efficient.app.benchmark.runtimes import RUNTIMES
from densenet_efficient.app.benchmark.workload import PRESETS
from densenet_efficient.app.cli import main

TINY = ["benchmark", "--depth", "10", "--batch_size", "1", "--image_size", "8", "--device", "cpu"]
pytestmark = pytest.mark.usefixtures("in_this_process")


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


@pytest.mark.parametrize("name", RUNTIMES)
def test_a_runtime_has_the_precision_of_its_name(name, tmp_path):
    """Where a processor has bfloat16, OpenVINO's default would be off by about 1e-3."""
    workload = PRESETS["bc100"].with_network({"block_config": [1]})
    workload = workload._replace(batch_size=2, image_size=8, training=False, scratch=str(tmp_path))
    if reason := unavailable(name, workload):
        pytest.skip(reason)
    runtime, plain = Contender(name, workload, False), Contender("plain", workload)
    runtime(), plain()
    error = (runtime.logits - plain.logits).norm() / plain.logits.norm()
    assert 1e-4 < error < 0.1 if name.endswith("int8") else error < 1e-5
    assert sys.modules["openvino_telemetry"] is None


def test_a_runtime_does_not_train(capsys):
    assert main([*TINY, "--contenders", "openvino", "efficient-frozen"]) == 0
    assert capsys.readouterr().out.count("add --inference") == 2
