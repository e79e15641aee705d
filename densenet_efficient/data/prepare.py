"""From a stored data set to the splits of a run, settling the config's automatic values."""

import hashlib
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from .._text import some
from ..errors import InputError
from .augment import SMALL_IMAGE
from .config import DataConfig
from .decoding import MAX_PIXELS
from .examples import Examples, Files, Pixels, Source
from .images import ImageReader, to_grey
from .seeds import generator
from .sources import DEFAULT_FOLDER, open_source
from .survey import Facts, losses, read_all, repeats, survey, typical_size

C = TypeVar("C", bound=DataConfig)
Splits = dict[str, Examples]  # those of train, valid and test that there are

MAX_RESIDENT_BYTES = 2 * 2**30
_LARGEST_AUTO_SIZE = 224
TITLES = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "svhn": "SVHN",
    "svhn-extra": "SVHN with its extra images",
    "fashion-mnist": "Fashion-MNIST",
    "folder": "class folders",
    "table": "a table of labels",
    "generated": "generated images (not a real data set)",
}


@dataclass(frozen=True)
class Data:
    name: str
    classes: list[str]
    train: Examples
    valid: Examples | None
    test: Examples | None
    flip: bool  # whether augmentation mirrors
    fingerprint: str
    reader: ImageReader
    decoding_cost: int  # of the largest image file, in bytes
    notes: list[str]
    warnings: list[str]

    @property
    def multi_label(self) -> bool:
        return self.train.labels.dim() == 2

    def to(self, device: torch.device) -> "Data":
        moved = {
            name: Pixels(split.images.to(device), split.labels)
            for name, split in vars(self).items()
            if isinstance(split, Pixels)
        }
        return replace(self, **moved)  # type: ignore[arg-type]


def load_data(config: C) -> tuple[C, Data]:
    """The splits, and `config` with everything filled in that depends on them."""
    dataset, source = open_source(config)
    location = None if dataset == "generated" else _location(Path(config.data or DEFAULT_FOLDER))
    splits = _checked_splits(source, config, location)
    first, notes, warnings = splits["train"], list(source.notes), list(source.warnings)
    if isinstance(first, Pixels):
        size, channels = first.images.shape[2:]
    else:
        size, channels = config.image_size or min(typical_size(first), _LARGEST_AUTO_SIZE), 3
    reader = ImageReader(config.image_size or size, config.in_channels or channels, config.fit)
    if config.legacy_reading:
        reader = replace(reader, whole_up_to=MAX_PIXELS)

    paths = [path for x in splits.values() if isinstance(x, Files) for path in x.paths]
    keep = size <= SMALL_IMAGE and len(paths) * size * size * 3 <= MAX_RESIDENT_BYTES
    facts = survey(paths, reader, keep) if paths else {}
    deep = not config.legacy_reading and any(x.extremes for x in facts.values())
    digest = hashlib.sha256()
    splits = {name: _settle(x, facts, keep, deep, digest) for name, x in splits.items()}
    if source.groups:  # they decide the split
        ordered = splits["train"]
        assert isinstance(ordered, Files)
        digest.update(repr([source.groups[path] for path in ordered.paths]).encode())
    valid_size = _hold_out(splits, config, source.groups)

    files = {name: split for name, split in splits.items() if isinstance(split, Files)}
    warnings += repeats(files, facts)
    if deep:
        reader = replace(reader, window=config.window or _window(files["train"], facts))
        notes += _depth_notes(reader, facts)
        keep = keep and 4 * len(paths) * size * size * reader.channels <= MAX_RESIDENT_BYTES
    elif config.window:
        warnings.append("window is not used, since the images are read at 8 bits")
    warnings += losses(facts, reader.window)
    for name, split in splits.items():
        if isinstance(split, Pixels):
            splits[name] = with_channels(split, reader.channels)
        elif keep:
            kept = [x for path in split.paths if (x := facts[path].pixels) is not None]
            images = read_all(split.paths, reader) if deep else np.stack(kept)
            splits[name] = Pixels(torch.from_numpy(images), split.labels)
    warnings += _unscored_findings(splits, source.classes)

    mean, std = _statistics(splits["train"], reader)
    config = replace(
        config,
        dataset=dataset,
        data=location,
        image_size=reader.size,
        in_channels=reader.channels,
        window=tuple(reader.window) if reader.window else config.window,
        valid_size=valid_size,
        mean=_per_channel("mean", config.mean, mean),
        std=_per_channel("std", config.std, std),
    )
    usually = config.augmentation == "standard" and not dataset.startswith("svhn")
    return config, Data(
        TITLES[dataset],
        source.classes,
        splits["train"],
        splits.get("valid"),
        splits.get("test"),
        usually if config.flip is None else config.flip,
        digest.hexdigest(),
        reader,
        max((x.cost for x in facts.values()), default=0),
        notes,
        warnings,
    )


def with_channels(examples: Pixels, channels: int) -> Pixels:
    images = examples.images
    if images.shape[3] > channels:
        grey = to_grey(images.flatten(0, 1).numpy())
        images = torch.from_numpy(grey).view(*images.shape[:3], 1)
    return Pixels(images.expand(-1, -1, -1, channels).contiguous(), examples.labels)


def _location(path: Path) -> str:
    # A table that is a link still names images beside the link.
    return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())


def _checked_splits(source: Source, config: DataConfig, location: str | None) -> Splits:
    if source.train is None:
        where = "in the train split" if Path(location or "").is_file() else "under train/CLASS/"
        raise InputError(f"--data {location} has no images {where}")
    if len(source.classes) < 2 and source.train.labels.dim() == 1:
        raise InputError(
            f"--data {location} has one class, {source.classes[0]}; training needs at least two. "
            "Name the folder that directly holds the class folders, or a table of labels"
        )
    if not source.classes:
        raise InputError(f"--data {location} lists no findings")
    if source.valid and config.valid_size:
        raise InputError(f"{location} has its own validation folder or rows; leave valid_size out")
    stored = {"train": source.train, "valid": source.valid, "test": source.test}
    return {name: split for name, split in stored.items() if split}


def _settle(
    examples: Examples, facts: dict[str, Facts], keep: bool, deep: bool, digest: "hashlib._Hash"
) -> Examples:
    """Order a split and add it to `digest`.

    Images in memory are ordered by content, so every layout of one data set trains alike.
    """
    labels = examples.labels.tolist()
    if isinstance(examples, Pixels):
        hashes = [hashlib.sha256(image).digest() for image in examples.images.numpy()]
    elif keep:
        hashes = [
            x.digest if deep or x.pixels is None else hashlib.sha256(x.pixels.tobytes()).digest()
            for x in map(facts.__getitem__, examples.paths)
        ]
    else:
        keys = [(label, os.path.getsize(path)) for label, path in zip(labels, examples.paths)]
        digest.update(repr(keys).encode())
        return examples
    order = sorted(range(len(labels)), key=lambda index: (labels[index], hashes[index]))
    digest.update(b"".join(b"%r:%b" % (labels[index], hashes[index]) for index in order))
    return examples.take(torch.tensor(order))


def _hold_out(splits: Splits, config: DataConfig, groups: dict[str, str]) -> int:
    """Move validation images out of the training split, and return how many were asked for."""
    train, wanted = splits["train"], config.valid_size
    if wanted is None:
        wanted = 0 if "valid" in splits else min(5000, len(train) // 10)
    if wanted >= len(train):
        raise InputError(
            f"valid_size is {wanted}; it must be below the {len(train)} training images"
        )
    if not wanted:
        return 0
    source = generator(config.seed, "split")
    if groups and isinstance(train, Files):
        order, count = _by_group([groups[path] for path in train.paths], wanted, source)
    else:
        order, count = torch.randperm(len(train), generator=source), wanted
    splits["train"], splits["valid"] = train.take(order[count:]), train.take(order[:count])
    return wanted


def _by_group(groups: list[str], wanted: int, source: torch.Generator) -> tuple[Tensor, int]:
    """The images with whole groups in a random order, and the nearest count at a group's end."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise InputError("all training images are of one group; add --valid_size 0")
    order = torch.randperm(len(sizes), generator=source)
    ends = torch.from_numpy(sizes)[order].cumsum(0)[:-1]
    places = order.argsort()[torch.from_numpy(members)]
    return places.argsort(stable=True), int(ends[(ends - wanted).abs().argmin()])


def _window(train: Files, facts: dict[str, Facts]) -> tuple[float, float]:
    """It clips no training pixel. Values stay floats, so an outlier costs no grey levels."""
    extremes = [x for path in train.paths if (x := facts[path].extremes)]
    low = min((low for low, _ in extremes), default=math.inf)
    high = max((high for _, high in extremes), default=-math.inf)
    if not low < high or max(-low, high) >= 1e30:
        found = f"run from {low:g} to {high:g}" if low <= high else "are not in the training split"
        raise InputError(f"the values of the deep images {found}; add --window LOW,HIGH")
    return low, high


def _depth_notes(reader: ImageReader, facts: dict[str, Facts]) -> list[str]:
    assert reader.window
    low, high = reader.window
    notes = [f"deep images: {low:g} is black and {high:g} is white"]
    ranges = {path: x.extremes for path, x in facts.items()}
    if blank := [path for path, x in ranges.items() if x and (x[1] <= low or x[0] >= high)]:
        notes.append(f"wholly outside that window, and so blank: {some(blank)}")
    if shallow := [path for path, x in ranges.items() if not x]:
        notes.append(f"8-bit images, whose 0 to 255 stands for that window: {some(shallow)}")
    return notes


def _unscored_findings(splits: Splits, names: list[str]) -> list[str]:
    warnings = []
    for split, examples in splits.items():
        if examples.labels.dim() == 2:
            both = (examples.labels == 0).any(0) & (examples.labels == 1).any(0)
            if lacking := [name for name, has in zip(names, both) if not has]:
                result = "they cannot be learnt" if split == "train" else "they get no AUROC"
                warnings.append(
                    f"the {split} split lacks a 1 or a 0 for these findings, so {result}: "
                    + some(lacking, 10)
                )
    return warnings


def _per_channel(
    key: str, given: tuple[float, ...] | None, measured: tuple[float, ...]
) -> tuple[float, ...]:
    if given and len(given) != len(measured):
        raise InputError(f"{key} must have {len(measured)} values, one a channel, not {len(given)}")
    return given or measured


def _statistics(train: Examples, reader: ImageReader) -> tuple[tuple[float, ...], ...]:
    """Channel means and deviations: from exact counts for 8 bits. Streamed sets are sampled."""
    if isinstance(train, Files):
        sample = train.paths[:: max(1, len(train) // 500)]
        small = replace(reader, size=min(reader.size, _LARGEST_AUTO_SIZE))
        train = Pixels(torch.from_numpy(read_all(sample, small)), train.labels)
    levels = np.arange(256) / 255
    means, deviations = [], []
    for channel in train.images.unbind(3):
        if channel.is_floating_point():
            sums = [(x.sum(), x.square().sum()) for x in (p.double() for p in channel.split(64))]
            first, second = (torch.tensor(sums).sum(0) / channel.numel()).tolist()
            means.append(float(f"{first / 255:.6g}"))
            deviations.append(float(f"{math.sqrt(max(second - first**2, 0)) / 255:.6g}") or 1.0)
            continue
        counts = sum(part.flatten().bincount(minlength=256) for part in channel.split(4096))
        mean = np.average(levels, weights=counts)
        deviation = np.sqrt(np.average((levels - mean) ** 2, weights=counts))
        means.append(round(float(mean), 4))
        deviations.append(round(float(deviation), 4) or 1.0)
    return tuple(means), tuple(deviations)
