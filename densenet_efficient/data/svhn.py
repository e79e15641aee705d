"""SVHN's cropped digits, from its MATLAB files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import InputError, require
from .examples import Source, checked_labels, first_with, join


@dataclass(frozen=True)
class Svhn:
    train: tuple[str, ...]

    def find(self, path: Path) -> Path | None:
        return first_with([path, path / "svhn", path / "SVHN"], [f"{self.train[-1]}_32x32.mat"])

    def read(self, path: Path) -> Source:
        parts = [_read_split(path / f"{name}_32x32.mat") for name in (*self.train, "test")]
        return Source(list("0123456789"), join(parts[:-1]), join(parts[-1:]))


def _read_split(path: Path) -> tuple[np.ndarray, np.ndarray]:
    require("SVHN", "scipy")
    from scipy.io import loadmat

    if not path.is_file():
        raise InputError(f"{path} is missing; use a complete copy of SVHN")
    try:
        content = loadmat(path, variable_names=("X", "y"))
        images, labels = content["X"], content["y"]
    except MemoryError:
        raise
    except Exception:
        raise InputError(f"{path} is truncated or damaged; replace it with a whole copy") from None
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[:3] != (32, 32, 3):
        raise InputError(f"{path}: X must be a uint8 array of 32 x 32 x 3 x N")
    labels = checked_labels(labels, images.shape[3], range(11), path)
    return images.transpose(3, 0, 1, 2), labels % 10  # the digit 0 is stored as 10


SVHN = Svhn(("train",))
SVHN_EXTRA = Svhn(("train", "extra"))
