"""Fashion-MNIST, from its IDX files, gzipped or not."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from ..errors import InputError
from .examples import Pixels, Source, checked_labels, first_with, join

MAX_BYTES = 2**30  # the largest official file has 47 MB


def find(path: Path) -> Path | None:
    folders = [path, path / "fashion-mnist", path / "FashionMNIST" / "raw", path / "raw"]
    return first_with(folders, ["train-images-idx3-ubyte", "train-images-idx3-ubyte.gz"])


def read(path: Path) -> Source:
    from torchvision.datasets import FashionMNIST  # slow to import

    return Source(list(FashionMNIST.classes), _read_split(path, "train"), _read_split(path, "t10k"))


def _read_split(folder: Path, split: str) -> Pixels:
    images, _ = _read_idx(folder / f"{split}-images-idx3-ubyte", (28, 28))
    labels, where = _read_idx(folder / f"{split}-labels-idx1-ubyte", ())
    return join([(images[..., None], checked_labels(labels, len(images), range(10), where))])


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> tuple[np.ndarray, Path]:
    if not path.is_file():
        path = path.with_name(path.name + ".gz")
    if not path.is_file():
        raise InputError(f"{path} is missing; use a complete copy of Fashion-MNIST")
    dims = len(item_shape) + 1
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{dims + 1}I", file.read(4 * dims + 4))
            if magic == 0x800 + dims and tuple(shape[1:]) == item_shape:
                content = file.read(min(math.prod(shape), MAX_BYTES) + 1)
                return np.frombuffer(content, np.uint8).reshape(shape), path
    except (OSError, EOFError, ValueError, struct.error, zlib.error):
        pass
    raise InputError(f"{path} is truncated or damaged; replace it with a whole copy")
