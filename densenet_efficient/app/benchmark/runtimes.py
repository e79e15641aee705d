"""Inference runtimes as peers. Each is given the plain network, through ONNX."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]
INT8 = "openvino-int8"
RUNTIMES = ("onnxruntime", "openvino", INT8)


def load(name: str, model: nn.Module, images: Tensor, scratch: Path) -> Forward:
    """Load `model` into a runtime. Call it only in a worker, since it changes global settings."""
    # onnxruntime, OpenVINO and NNCF would otherwise send telemetry once imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    if not (file := scratch / "model.onnx").exists():
        torch.onnx.export(model, (images,), file, input_names=["x"], verbose=False)
    if name == "onnxruntime":
        return _onnxruntime(file)
    return _openvino(_quantized(file, images) if name == INT8 else file)


def _quantized(model: Path, images: Tensor) -> Path:
    """NNCF's post-training quantization, calibrated on the one batch."""
    import nncf
    import openvino

    if not (file := model.with_name("int8.xml")).exists():
        graph = openvino.Core().read_model(model)
        # Without this, int8 sums saturate on processors that lack VNNI instructions.
        fix = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
        batch = nncf.Dataset([images.numpy()])
        graph = nncf.quantize(graph, batch, subset_size=1, advanced_parameters=fix)
        openvino.save_model(graph, file, compress_to_fp16=False)
    return file


def _onnxruntime(model: Path) -> Forward:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def _openvino(model: Path) -> Forward:
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the CPU has it
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: torch.from_numpy(request.infer([x.numpy()], share_inputs=True)[0])
