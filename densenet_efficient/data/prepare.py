"""From a stored data set to the splits of a run, settling the config's automatic values."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from ..errors import InputError
from .config import DataConfig
from .examples import Examples, Files, Pixels
from .feed import SMALL_IMAGE
from .folders import decode, typical_size
from .seeds import generator
from .sources import DEFAULT_FOLDER, open_source

C = TypeVar("C", bound=DataConfig)

MAX_RESIDENT_BYTES = 2 * 2**30
_LARGEST_AUTO_SIZE = 224
TITLES = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "svhn": "SVHN",
    "svhn-extra": "SVHN with its extra images",
    "fashion-mnist": "Fashion-MNIST",
    "folder": "class folders",
    "generated": "generated images (not a real data set)",
}


@dataclass(frozen=True)
class Data:
    name: str
    classes: list[str]
    train: Examples
    valid: Examples | None
    test: Examples | None
    flip: bool  # whether a mirror image keeps its class
    fingerprint: str
    notes: list[str]

    def to(self, device: torch.device) -> "Data":
        moved = {
            name: Pixels(split.images.to(device), split.labels)
            for name, split in vars(self).items()
            if isinstance(split, Pixels)
        }
        return replace(self, **moved)  # type: ignore[arg-type]


def load_data(config: C) -> tuple[C, Data]:
    """The splits, and `config` with everything filled in that depends on them."""
    dataset, source = open_source(config.dataset, config.data)
    location = (
        None if dataset == "generated" else str(Path(config.data or DEFAULT_FOLDER).resolve())
    )
    if source.train is None:
        raise InputError(f"--data {location} has no images under train/CLASS/")
    if len(source.classes) < 2:
        raise InputError(
            f"--data {location} has one class, {source.classes[0]}; training needs at least two. "
            "Name the folder that directly holds the class folders, or train and test"
        )
    if source.valid and config.valid_size:
        raise InputError(f"{location} has its own validation folder; leave valid_size out")

    size = config.image_size or _natural_size(source.train)
    stored = (source.train, source.valid, source.test)
    total_bytes = sum(len(split) for split in stored if split) * size * size * 3
    keep = size <= SMALL_IMAGE and total_bytes <= MAX_RESIDENT_BYTES
    digest = hashlib.sha256()
    train, valid, test = (split and _settle(split, size, keep, digest) for split in stored)
    assert train

    valid_size = config.valid_size
    if valid_size is None:
        valid_size = 0 if valid else min(5000, len(train) // 10)
    if valid_size >= len(train):
        raise InputError(
            f"valid_size is {valid_size}; it must be below the {len(train)} training images"
        )
    if valid_size:
        order = torch.randperm(len(train), generator=generator(config.seed, "split"))
        train, valid = train.take(order[valid_size:]), train.take(order[:valid_size])

    mean, std = _statistics(train, size)
    for key, given in (("mean", config.mean), ("std", config.std)):
        if given and len(given) != len(mean):
            raise InputError(f"{key} must have {len(mean)} values, one a channel, not {len(given)}")
    config = replace(
        config,
        dataset=dataset,
        data=location,
        image_size=size,
        valid_size=valid_size,
        mean=config.mean or mean,
        std=config.std or std,
    )
    flip = not dataset.startswith("svhn")
    fingerprint = digest.hexdigest()
    return config, Data(
        TITLES[dataset], source.classes, train, valid, test, flip, fingerprint, source.notes
    )


def _natural_size(examples: Examples) -> int:
    if isinstance(examples, Pixels):
        return examples.images.shape[1]
    return min(typical_size(examples), _LARGEST_AUTO_SIZE)


def _settle(examples: Examples, size: int, keep: bool, digest: "hashlib._Hash") -> Examples:
    """Check a split, order it and add it to `digest`.

    Images in memory are ordered by content, so every layout of one data set trains alike.
    """
    if isinstance(examples, Files):
        examples = decode(examples, size, 3, keep)
    labels = examples.labels.tolist()
    if isinstance(examples, Files):
        keys = [(label, os.path.getsize(path)) for label, path in zip(labels, examples.paths)]
        digest.update(repr(keys).encode())
        return examples
    hashes = [hashlib.sha256(image).digest() for image in examples.images.numpy()]
    order = sorted(range(len(labels)), key=lambda index: (labels[index], hashes[index]))
    digest.update(b"".join(b"%d:%b" % (labels[index], hashes[index]) for index in order))
    return examples.take(torch.tensor(order))


def _statistics(train: Examples, size: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Channel means and deviations, from exact counts. Streamed sets are sampled."""
    if isinstance(train, Files):
        sample = train.take(torch.arange(0, len(train), max(1, len(train) // 500)))
        train = decode(sample, min(size, _LARGEST_AUTO_SIZE), 3, keep=True)
    assert isinstance(train, Pixels)
    levels = np.arange(256) / 255
    means, deviations = [], []
    for channel in train.images.unbind(3):
        counts = sum(part.flatten().bincount(minlength=256) for part in channel.split(4096))
        mean = np.average(levels, weights=counts)
        deviation = np.sqrt(np.average((levels - mean) ** 2, weights=counts))
        means.append(round(float(mean), 4))
        deviations.append(round(float(deviation), 4) or 1.0)
    return tuple(means), tuple(deviations)
