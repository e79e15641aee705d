"""Readers for SVHN and Fashion-MNIST, and the checks for any data set stored as arrays."""

import gzip
import math
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from ...errors import InputError, reading
from .examples import Examples, Source

MAX_IDX_BYTES = 2**30  # the largest official file has 47 MB

Part = tuple[np.ndarray, np.ndarray]  # N x H x W x C images, in any strides, and their labels


def labelled(images: np.ndarray, labels: object, classes: int, where: Path) -> Part:
    """Checks that `labels` has one integer from 0 to `classes - 1` for each image."""
    if isinstance(labels, (list, tuple)) and all(isinstance(x, (int, float)) for x in labels):
        labels = np.asarray(labels)
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iuf":
        raise InputError(f"{where}: the labels must be a list of whole numbers")
    labels, count = labels.reshape(-1), len(images)
    if len(labels) != count or count == 0:
        raise InputError(f"{where} has {count} images and {len(labels)} labels; it is incomplete")
    if len(wrong := np.flatnonzero(~np.isin(labels, range(classes)))):
        raise InputError(
            f"{where}: image {wrong[0]} has label {labels[wrong[0]]}; labels must be from "
            f"0 to {classes - 1}"
        )
    return images, labels.astype(np.int64)


def from_parts(classes: Iterable[str], parts: list[Part]) -> Source:
    """The last part is the test split, and the others are for training."""
    source = Source(list(classes))
    for name, own in (("train", parts[:-1]), ("test", parts[-1:])):
        images, labels = zip(*own)
        out = torch.empty(sum(map(len, images)), *images[0].shape[1:], dtype=torch.uint8)
        np.concatenate(images, out=out.numpy())
        source.splits[name] = Examples(torch.from_numpy(np.concatenate(labels)), images=out)
    return source


def read_svhn(folder: Path, train: tuple[str, ...] = ("train",)) -> Source:
    from scipy.io import loadmat  # slow to import

    parts = []
    for path in (folder / f"{split}_32x32.mat" for split in (*train, "test")):
        if not path.is_file():
            raise InputError(f"{path} is missing; use a complete copy of SVHN")
        with reading(path):
            content = loadmat(path, variable_names=("X", "y"))
            images, labels = content["X"], content["y"]
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[:3] != (32, 32, 3):
            raise InputError(f"{path}: X must be a uint8 array of 32 x 32 x 3 x N")
        images, labels = labelled(images.transpose(3, 0, 1, 2), labels, 11, path)
        parts.append((images, labels % 10))  # the digit 0 is stored as 10
    return from_parts("0123456789", parts)


def is_fashion(folder: Path) -> bool:
    """Checks the first labels and the path, since MNIST uses the same file names."""
    start = _read_idx(folder / "train-labels-idx1-ubyte", ())[0][:10].tolist()
    named = "fashion" in "/".join(folder.resolve().parts[-2:]).lower()
    return start == [9, 0, 0, 3, 0, 2, 7, 2, 5, 5] or named


def read_fashion_mnist(folder: Path) -> Source:
    from torchvision.datasets import FashionMNIST  # slow to import

    parts = []
    for split in ("train", "t10k"):
        images, _ = _read_idx(folder / f"{split}-images-idx3-ubyte", (28, 28))
        labels, where = _read_idx(folder / f"{split}-labels-idx1-ubyte", ())
        parts.append(labelled(images[..., None], labels, 10, where))
    return from_parts(FashionMNIST.classes, parts)


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> tuple[np.ndarray, Path]:
    if not path.is_file():
        path = path.with_name(path.name + ".gz")
    if not path.is_file():
        raise InputError(f"{path} is missing; use a complete copy of Fashion-MNIST")
    dims = len(item_shape) + 1
    with reading(path), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        magic, *shape = struct.unpack(f">{dims + 1}I", file.read(4 * dims + 4))
        if magic != 0x800 + dims or tuple(shape[1:]) != item_shape:
            raise ValueError("its header is wrong")
        content = file.read(min(math.prod(shape), MAX_IDX_BYTES) + 1)
        return np.frombuffer(content, np.uint8).reshape(shape), path
