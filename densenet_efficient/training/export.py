"""A trained model as a file that runs without this package."""

import io
import json
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from ..errors import InputError
from .spec import ModelSpec


class _Normalized(nn.Module):
    """Takes images on a scale of 0 to 1, so that the caller needs no statistics."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("mean", torch.tensor(spec.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(spec.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.model((images - self.mean) / self.std)


def to_pt2(model: nn.Module, spec: ModelSpec) -> bytes:
    buffer = io.BytesIO()
    extra_files = {"classes.json": json.dumps(spec.classes)}
    torch.export.save(_program(model, spec), buffer, extra_files=extra_files)
    return buffer.getvalue()


def to_onnx(model: nn.Module, spec: ModelSpec) -> bytes:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("ONNX export needs two packages: pip install onnx onnxscript")
    program = torch.onnx.export(
        _program(model, spec),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(spec.classes)
    return program.model_proto.SerializeToString()


def _program(model: nn.Module, spec: ModelSpec) -> torch.export.ExportedProgram:
    example = torch.zeros(2, len(spec.mean), spec.image_size, spec.image_size)
    return torch.export.export(
        _Normalized(model, spec).eval(),
        (example,),
        dynamic_shapes=({0: torch.export.Dim("batch", min=1)},),
    )
