"""`densenet-efficient export`: writes a run's model as an ONNX or torch.export file."""

import argparse
from pathlib import Path

import torch

from ..._files import write_atomically
from ..._text import printable
from ...errors import InputError
from ..evaluation.export import to_onnx, to_pt2
from ..evaluation.trained import TrainedModel
from ..files import is_export
from .options import files_of_run
from .outputs import add_overwrite, check_output

_FORMATS = {"onnx": to_onnx, "pt2": to_pt2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run's folder")
    parser.add_argument(
        "--format",
        choices=_FORMATS,
        help="pt2 is torch.export's format (default: the extension of --output, or onnx)",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: RUN/model.FORMAT")
    add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    kind = args.format or (args.output.suffix[1:].lower() if args.output else "onnx")
    if kind not in _FORMATS:
        raise InputError(f"--output {args.output} must end in .onnx or .pt2, or come with --format")
    trained = TrainedModel(args.run, torch.device("cpu"), efficient=False)
    output = args.output or trained.folder.path / f"model.{kind}"
    check_output("--output", output, is_export, args.overwrite, files_of_run(trained.folder))
    spec = trained.spec
    write_atomically(output, _FORMATS[kind](trained.model, spec))
    window = " (each image's lowest value to its highest)" if spec.window else ""
    if fixed := spec.reader.fixed_window:
        window = " (black is {:g} and white {:g})".format(*fixed)
    print(
        f"wrote {printable(str(output))}: float32 images from 0 to 1{window}, "
        f"N x {len(spec.mean)} x {spec.image_size} x {spec.image_size}, "
        f"to logits, N x {len(spec.classes)}"
        + ("; the sigmoid of each is a finding's probability" if spec.multi_label else "")
    )
    return 0
