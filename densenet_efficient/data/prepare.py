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
from . import survey
from .augment import SMALL_IMAGE
from .config import DATASETS, DataConfig
from .examples import Examples, Source
from .images import ImageReader, to_grey
from .picture import MAX_PIXELS
from .sources import DEFAULT_FOLDER, open_source
from .splitting import groups_of, hold_out
from .survey import Facts

C = TypeVar("C", bound=DataConfig)

MAX_RESIDENT_BYTES = 2 * 2**30
_LARGEST_AUTO_SIZE = 224


@dataclass(kw_only=True)
class Data(Source):
    """A data set with the splits of a run."""

    name: str
    flip: bool  # whether augmentation mirrors
    fingerprint: str
    reader: ImageReader
    decoding_cost: int  # of the largest image file, in bytes
    trained_on: Tensor  # the `marks` of the training images

    def to(self, device: torch.device) -> "Data":
        splits = {
            name: x if x.images is None else replace(x, images=x.images.to(device))
            for name, x in self.splits.items()
        }
        return replace(self, splits=splits)


def load_data(config: C) -> tuple[C, Data]:
    """The splits, and `config` with everything filled in that depends on them."""
    dataset, source = open_source(config)
    location = None if dataset == "generated" else _location(Path(config.data or DEFAULT_FOLDER))
    _check_splits(source, config, location)
    reader, notes, warnings = _reader(source.train, config), source.notes, source.warnings

    area = len(source.paths()) * reader.size**2
    keep = reader.size <= SMALL_IMAGE and 3 * area <= MAX_RESIDENT_BYTES
    facts, broken = survey.survey(source.paths(), reader, keep)
    warnings += survey.skipped(broken, len(facts) + len(broken), config.skip_missing)
    if broken:
        source.keep_files(facts.__contains__)
        if "train" not in source.splits:
            raise InputError(f"no training image can be read: {some(broken)}")
    deep = any(x.extremes or config.window == "image" for x in facts.values())
    deep = deep and not config.legacy_reading

    hashes = {path: _hash(x, deep) for path, x in facts.items()} if keep else {}
    splits, digest = source.splits, hashlib.sha256()
    for name, split in splits.items():
        splits[name] = _ordered(split, source, hashes, digest)
    if groups := groups_of(source.train, source):  # they decide the split
        digest.update(repr(groups).encode())
    valid_size = hold_out(source, config)
    if config.folds:  # another scikit-learn may cut them otherwise
        _ordered(splits["valid"], source, hashes, digest)

    trained_on = marks(source.train, facts)
    warnings += survey.repeats(splits, facts)
    if deep:
        config = replace(config, window=config.window or _window(source.train, facts))
        reader = replace(reader, window=config.window)
        if window := reader.fixed_window:
            notes.append("deep images: {:g} is black and {:g} is white".format(*window))
        keep = keep and 4 * area * reader.channels <= MAX_RESIDENT_BYTES
    elif config.window:
        warnings.append("window is not used, since the images are read at 8 bits")
    notes += survey.depth_notes(facts, reader)
    warnings += survey.pixel_warnings(facts, reader) + _unscored(source)
    for name, split in splits.items():
        if keep and split.paths:
            images = survey.read_all(split.paths, reader) if deep else stacked(split.paths, facts)
            split = replace(split, images=images)
        splits[name] = with_channels(split, reader.channels)

    mean, std = _statistics(source.train, reader)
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
        **vars(source),
        name=DATASETS[dataset],
        flip=usually if config.flip is None else config.flip,
        fingerprint=digest.hexdigest(),
        reader=reader,
        decoding_cost=max((x.cost for x in facts.values()), default=0),
        trained_on=trained_on,
    )


def marks(examples: Examples, facts: dict[str, Facts]) -> Tensor:
    """A number for each image, by which the same pixels are known again in any file."""
    digests = [facts[path].digest for path in examples.paths]
    if not digests and examples.images is not None:
        digests = [survey.digest_of(x.shape[1], [x]) for x in examples.images.numpy()]
    return torch.tensor([int.from_bytes(digest[:8], "little", signed=True) for digest in digests])


def stacked(paths: list[str], facts: dict[str, Facts]) -> Tensor:
    """The images that the survey kept."""
    return torch.from_numpy(np.stack([x for p in paths if (x := facts[p].pixels) is not None]))


def with_channels(examples: Examples, channels: int) -> Examples:
    if (images := examples.images) is None:
        return examples
    if images.shape[3] > channels:
        grey = to_grey(images.flatten(0, 1).numpy())
        images = torch.from_numpy(grey).view(*images.shape[:3], 1)
    return replace(examples, images=images.expand(-1, -1, -1, channels).contiguous())


def _reader(train: Examples, config: DataConfig) -> ImageReader:
    if train.images is not None:
        size, channels = train.images.shape[2:]
    else:
        size = config.image_size or min(survey.typical_size(train.paths), _LARGEST_AUTO_SIZE)
        channels = 3
    reader = ImageReader(config.image_size or size, config.in_channels or channels, config.fit)
    reader = replace(reader, old_dicom=config.reading_version < 3)
    return replace(reader, whole_up_to=MAX_PIXELS) if config.legacy_reading else reader


def _location(path: Path) -> str:
    # A table that is a link still names images beside the link.
    return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())


def _check_splits(source: Source, config: DataConfig, location: str | None) -> None:
    if "train" not in source.splits:
        where = "in the train split" if Path(location or "").is_file() else "under train/CLASS/"
        raise InputError(f"--data {location} has no images {where}")
    if len(source.classes) < 2 and not source.multi_label:
        raise InputError(
            f"--data {location} has one class, {source.classes[0]}; training needs at least two. "
            "Name the folder that directly holds the class folders, or a table of labels"
        )
    if not source.classes:
        raise InputError(f"--data {location} lists no findings")
    if source.valid and config.valid_size:
        raise InputError(f"{location} has its own validation folder or rows; leave valid_size out")


def _hash(facts: Facts, deep: bool) -> bytes:
    """Hashes the pixels that the network gets, unless they await a window."""
    if deep or facts.pixels is None:
        return facts.digest
    return hashlib.sha256(facts.pixels.tobytes()).digest()


def _ordered(
    examples: Examples, source: Source, by_path: dict[str, bytes], digest: "hashlib._Hash"
) -> Examples:
    """Order a split and add it to `digest`. `by_path` has the hashes of files that are kept.

    Images in memory are ordered by content, so every layout of one data set trains alike.
    """
    labels = examples.labels.tolist()
    if examples.images is not None:
        hashes = [hashlib.sha256(image).digest() for image in examples.images.numpy()]
    elif by_path:
        hashes = [by_path[path] for path in examples.paths]
    else:
        digest.update(repr([*zip(labels, map(os.path.getsize, examples.paths))]).encode())
        return examples
    ranks = labels
    if source.first_seen:  # so that sorting the classes does not change a seed's split
        seen, own = torch.tensor(source.first_seen), examples.labels
        ranks = (own[:, seen] if own.dim() == 2 else seen.argsort()[own]).tolist()
    order = sorted(range(len(labels)), key=lambda index: (ranks[index], hashes[index]))
    digest.update(b"".join(b"%r:%b" % (labels[index], hashes[index]) for index in order))
    return examples.take(torch.tensor(order))


def _window(train: Examples, facts: dict[str, Facts]) -> tuple[float, float]:
    """The training images' range. Values stay floats, so an outlier costs no grey levels."""
    extremes = [x for path in train.paths if (x := facts[path].extremes)]
    low = min((low for low, _ in extremes), default=math.inf)
    high = max((high for _, high in extremes), default=-math.inf)
    if not low < high or max(-low, high) >= 1e30:
        found = f"run from {low:g} to {high:g}" if low <= high else "are not in the training split"
        raise InputError(f"the values of the deep images {found}; add --window LOW,HIGH")
    return low, high


def _unscored(source: Source) -> list[str]:
    warnings, names = [], source.classes
    for split, examples in source.splits.items():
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
    """Channel means and deviations. Streamed sets are sampled."""
    if (images := train.images) is None:
        small = replace(reader, size=min(reader.size, _LARGEST_AUTO_SIZE))
        images = survey.read_all(train.paths[:: max(1, len(train) // 500)], small)
    digits = ".6g" if images.is_floating_point() else ".4f"
    means, deviations = [], []
    for channel in images.unbind(3):
        sums = [(x.sum(), x @ x) for x in (part.double().flatten() for part in channel.split(64))]
        first, second = (torch.tensor(sums).sum(0) / channel.numel()).tolist()
        means.append(float(format(first / 255, digits)))
        deviations.append(float(format(math.sqrt(max(second - first**2, 0)) / 255, digits)) or 1.0)
    return tuple(means), tuple(deviations)
