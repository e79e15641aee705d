"""The checkpoint format: plain containers and tensors, described in docs/checkpoints.md."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ...weights.tensor_files import read_tensor_file
from ..data.seen import Seen
from ..files import serialize
from . import upgrade
from .config import Settings

FORMAT_VERSION = 4
_MAX_MANIFEST_BYTES = 2**32

Row = dict[str, float | None]


class DamagedFileError(InputError):
    pass


@dataclass
class Progress:
    """The position of a run. The sums cover the finished steps of the current epoch."""

    epoch: int = 0  # epochs finished
    step: int = 0  # steps finished in the current epoch
    loss_sum: float = 0.0
    wrong: int = 0
    seen: int = 0  # images
    known: int = 0  # known labels: one per image, or several in a multi-label run
    train_seconds: float = 0.0
    peak_memory_mib: float = 0.0
    rows: list[Row] = field(default_factory=list)
    best_epoch: int = 0  # the epoch in model.pt, counted from 1; 0 before the first


@dataclass
class Checkpoint:
    config: Settings
    spec: dict[str, Any]
    data_fingerprint: str
    progress: Progress
    model: dict[str, Tensor]
    best_model: dict[str, Tensor]
    momentum: dict[str, Tensor]  # by parameter name
    scaler: dict[str, float]
    adam: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by parameter name
    ema: dict[str, Tensor] = field(default_factory=dict)
    manifest: bytes = b""  # empty for a data set that is stored as arrays
    trained_on: Seen = field(default_factory=Seen)
    inherited: Seen = field(default_factory=Seen)  # from the run that --weights named
    origin: upgrade.Origin | None = None  # set only for formats 1 to 3, and never stored

    def to_bytes(self) -> bytes:
        state = {"format_version": FORMAT_VERSION, **vars(self), "progress": vars(self.progress)}
        del state["origin"]
        packed = bytearray(zlib.compress(self.manifest, 1))
        state["manifest"] = torch.frombuffer(packed, dtype=torch.uint8)
        for name, seen in (("trained_on", self.trained_on), ("inherited", self.inherited)):
            state[name], state[f"{name}_groups"] = seen.digests, sorted(seen.groups)
        return serialize(state)


def read_checkpoint(path: Path) -> Checkpoint:
    state = read_tensors(path)
    version = state.pop("format_version", None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {version} and this release reads up to "
            f"{FORMAT_VERSION}; upgrade densenet_efficient"
        )
    try:
        state = upgrade.checkpoint(state, version)
        for name in [x for x in ("trained_on", "inherited") if x in state]:
            state[name] = Seen(state[name], frozenset(state.pop(f"{name}_groups", ())))
        if "manifest" in state:
            packed = state["manifest"].numpy()
            state["manifest"] = zlib.decompressobj().decompress(packed, _MAX_MANIFEST_BYTES)
        return Checkpoint(**{**state, "progress": Progress(**state["progress"])})
    except (KeyError, TypeError, AttributeError, zlib.error):
        raise DamagedFileError(f"{path} is not a training checkpoint") from None


def read_tensors(path: Path) -> dict[str, Any]:
    """Read a dictionary that torch.save wrote, checking for damage and running no code."""
    try:
        contents = read_tensor_file(path)
    except InputError as error:
        raise DamagedFileError(str(error)) from None
    if contents.skipped or not isinstance(contents.value, dict):
        raise DamagedFileError(f"{path} is damaged, or holds more than tensors and plain values")
    return contents.value
