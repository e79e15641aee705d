"""Inference runtimes as peers. Each is given the plain network, through ONNX."""

import functools
import json
import os
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from ..models.densenet import DenseNet
from .workload import Workload

Forward = Callable[[Tensor], Tensor]


def load(name: str, workload: Workload) -> Forward:
    """Only a measuring process calls this, since it changes that process's settings."""
    # Both would otherwise report to their makers, from the moment that they are imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return RUNTIMES[name](_exported(json.dumps(workload.architecture), workload.input_size))


@functools.lru_cache(maxsize=1)
def _exported(architecture: str, size: tuple[int, ...]) -> bytes:
    torch.manual_seed(0)
    model = DenseNet(**json.loads(architecture), efficient=False).eval()
    program = torch.onnx.export(model, (torch.zeros(size),), input_names=["x"], verbose=False)
    assert program is not None
    return program.model_proto.SerializeToString()


def _onnxruntime(model: bytes) -> Forward:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def _openvino(model: bytes) -> Forward:
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # it would take bfloat16 wherever it can
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda x: torch.from_numpy(request.infer([x.numpy()], share_inputs=True)[0])


RUNTIMES = {"onnxruntime": _onnxruntime, "openvino": _openvino}
