"""A trained model as a file that runs without this package."""

import io
import json
from dataclasses import asdict

import torch
from torch import nn

from ...errors import require
from ..training.spec import ModelSpec


def to_pt2(model: nn.Module, spec: ModelSpec) -> bytes:
    buffer = io.BytesIO()
    extra_files = {f"{name}.json": text for name, text in _metadata(spec).items()}
    torch.export.save(_program(model, spec), buffer, extra_files=extra_files)
    return buffer.getvalue()


def to_onnx(model: nn.Module, spec: ModelSpec) -> bytes:
    require("ONNX export", "onnx", "onnxscript")
    program = torch.onnx.export(
        _program(model, spec),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props.update(_metadata(spec))
    return program.model_proto.SerializeToString()


def _metadata(spec: ModelSpec) -> dict[str, str]:
    return {"classes": json.dumps(spec.classes), "model": json.dumps(asdict(spec))}


def _program(model: nn.Module, spec: ModelSpec) -> torch.export.ExportedProgram:
    from torchvision.transforms.v2 import Normalize  # slow to import

    example = torch.zeros(2, len(spec.mean), spec.image_size, spec.image_size)
    return torch.export.export(
        nn.Sequential(Normalize(spec.mean, spec.std), model).eval(),  # callers need no mean or std
        (example,),
        dynamic_shapes=({0: torch.export.Dim("batch", min=1)},),
    )
