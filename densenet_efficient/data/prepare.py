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
from .sources import DEFAULT_FOLDER, open_source
from .splitting import at_random, by_fold
from .survey import (
    Facts,
    depth_notes,
    digest_of,
    losses,
    read_all,
    repeats,
    skipped,
    survey,
    typical_size,
)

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
    files: dict[str, Files]  # the splits' files, in their order, if they have any
    groups: dict[str, str]
    trained_on: Tensor  # the `marks` of the training images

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
    reader = replace(reader, old_dicom=config.reading_version < 3)
    if config.legacy_reading:
        reader = replace(reader, whole_up_to=MAX_PIXELS)

    paths = [path for x in splits.values() if isinstance(x, Files) for path in x.paths]
    keep = size <= SMALL_IMAGE and len(paths) * size * size * 3 <= MAX_RESIDENT_BYTES
    facts, broken = survey(list(dict.fromkeys(paths)), reader, keep)
    warnings += skipped(broken, len(facts) + len(broken), config.skip_missing)
    if broken:
        readable = {name: x.where(facts.__contains__) for name, x in source.files().items()}
        splits = {name: split for name, split in (splits | readable).items() if split}
        if "train" not in splits:
            raise InputError(f"no training image can be read: {some(broken)}")
    deep = any(x.extremes or config.window == "image" for x in facts.values())
    deep = deep and not config.legacy_reading
    digest = hashlib.sha256()
    splits = {name: _settle(x, source, facts, keep, deep, digest) for name, x in splits.items()}
    if groups := _groups(splits["train"], source):  # they decide the split
        digest.update(repr(groups).encode())
    valid_size = _hold_out(splits, config, source, notes)
    if config.folds:  # another scikit-learn may cut them otherwise
        _settle(splits["valid"], source, facts, keep, deep, digest)

    files = {name: split for name, split in splits.items() if isinstance(split, Files)}
    trained_on = marks(splits["train"], facts)
    warnings += repeats(files, facts)
    if deep:
        config = replace(config, window=config.window or _window(files["train"], facts))
        reader = replace(reader, window=config.window)
        if window := reader.fixed_window:
            notes.append("deep images: {:g} is black and {:g} is white".format(*window))
        keep = keep and 4 * len(paths) * size * size * reader.channels <= MAX_RESIDENT_BYTES
    elif config.window:
        warnings.append("window is not used, since the images are read at 8 bits")
    notes += depth_notes(facts, reader)
    warnings += losses(facts, reader)
    for name, split in splits.items():
        if isinstance(split, Pixels):
            splits[name] = with_channels(split, reader.channels)
        elif keep:
            kept = [x for path in split.paths if (x := facts[path].pixels) is not None]
            images = read_all(split.paths, reader) if deep else np.stack(kept)
            splits[name] = Pixels(torch.from_numpy(images), split.labels)
    warnings += _unscored(splits, source.classes)

    mean, std = _statistics(splits["train"], reader)
    config = replace(
        config,
        dataset=dataset,
        data=location,
        test_data=config.test_data and _location(Path(config.test_data)),
        image_size=reader.size,
        in_channels=reader.channels,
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
        files,
        source.groups,
        trained_on,
    )


def marks(examples: Examples, facts: dict[str, Facts]) -> Tensor:
    """A number for each image, by which the same pixels are known again in any file."""
    if isinstance(examples, Files):
        digests = (facts[path].digest for path in examples.paths)
    else:
        digests = (digest_of(image.shape[1], [image]) for image in examples.images.numpy())
    return torch.tensor([int.from_bytes(digest[:8], "little", signed=True) for digest in digests])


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
    return source.splits()


def _settle(
    examples: Examples,
    source: Source,
    facts: dict[str, Facts],
    keep: bool,
    deep: bool,
    digest: "hashlib._Hash",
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
    ranks = labels
    if source.first_seen:  # so that sorting the classes does not change a seed's split
        seen, own = torch.tensor(source.first_seen), examples.labels
        ranks = (own[:, seen] if own.dim() == 2 else seen.argsort()[own]).tolist()
    order = sorted(range(len(labels)), key=lambda index: (ranks[index], hashes[index]))
    digest.update(b"".join(b"%r:%b" % (labels[index], hashes[index]) for index in order))
    return examples.take(torch.tensor(order))


def _groups(examples: Examples, source: Source) -> list[str]:
    paths = examples.paths if source.groups and isinstance(examples, Files) else []
    return [source.groups[path] for path in paths]


def _hold_out(splits: Splits, config: DataConfig, source: Source, notes: list[str]) -> int | None:
    """Move validation images out of the training split, and return how many were asked for."""
    train, wanted = splits["train"], config.valid_size
    if config.folds and config.fold is not None:
        notes.append(f"validating on fold {config.fold} of 0 to {config.folds - 1}")
        if isinstance(train, Files):
            if isinstance(valid := splits.get("valid"), Files):
                train = Files.join([train, valid])
                notes.append("the folds are cut from the training and the validation split")
            # By path, so that runs with other image sizes get the same folds.
            train = train.take(torch.from_numpy(np.argsort(train.paths, kind="stable")))
        parts = by_fold(train.labels, _groups(train, source), config.folds, config.fold)
    else:
        if wanted is None:
            wanted = 0 if "valid" in splits else min(5000, len(train) // 10)
        if not wanted:
            return 0
        parts = at_random(len(train), _groups(train, source), wanted, config.seed)
    splits["train"], splits["valid"] = train.take(parts[0]), train.take(parts[1])
    return wanted


def _window(train: Files, facts: dict[str, Facts]) -> tuple[float, float]:
    """It clips no training pixel. Values stay floats, so an outlier costs no grey levels."""
    extremes = [x for path in train.paths if (x := facts[path].extremes)]
    low = min((low for low, _ in extremes), default=math.inf)
    high = max((high for _, high in extremes), default=-math.inf)
    if not low < high or max(-low, high) >= 1e30:
        found = f"run from {low:g} to {high:g}" if low <= high else "are not in the training split"
        raise InputError(f"the values of the deep images {found}; add --window LOW,HIGH")
    return low, high


def _unscored(splits: Splits, names: list[str]) -> list[str]:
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
        elif split == "valid":
            counts = examples.labels.bincount(minlength=len(names))
            if lacking := [name for name, count in zip(names, counts) if not count]:
                warnings.append(
                    f"validation has no images of {some(lacking, 10)}, so the choice of the best "
                    "epoch ignores them; raise --valid_size, or use --folds"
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
