"""Loads a data set, splits it for a run, and resolves the config's `auto` values."""

import hashlib
import math
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from ..._text import some
from ...errors import InputError
from . import audit, manifest, survey
from .augment import SMALL_IMAGE
from .config import DataConfig
from .examples import Examples, Source
from .images import ImageReader, to_grey
from .seen import Seen
from .sources import open_source
from .splitting import hold_out

C = TypeVar("C", bound=DataConfig)

MAX_RESIDENT_BYTES = 2 * 2**30
_LARGEST_AUTO_SIZE = 224


@dataclass(kw_only=True)
class Data(Source):
    """A data set with the splits of a run."""

    fingerprint: str
    reader: ImageReader
    decoding_cost: int  # bytes needed to decode the largest image file
    limits: survey.Limits
    inherited: Seen = field(default_factory=Seen)  # what the initial weights were trained on

    def to(self, device: torch.device) -> "Data":
        splits = {
            name: x if x.images is None else replace(x, images=x.images.to(device))
            for name, x in self.splits.items()
        }
        return replace(self, splits=splits)


def load_data(config: C, seen: Seen | None = None) -> tuple[C, Data]:
    """Returns `config` with its data-dependent `auto` values filled in, and the splits.

    `seen` is what the initial weights were trained on. It is kept out of validation and test.
    """
    config, source = open_source(config)
    _check_splits(source, config)
    if not config.built_in:
        audit.check_masks(source)
        audit.check_groups(source, merged=bool(config.folds))
    reader = _reader(source, config)
    facts = audit.read_images(source, reader, fits_in_memory(source, reader), config.skip_missing)
    if not any(x.levels or config.window == "image" for x in facts.values()):
        source.notes += ["window is not used, since the images have 8 bits"] * bool(config.window)
        reader = replace(reader, window=None)
    elif not config.window:
        reader = audit.automatic_window(source, facts, reader)
    if window := reader.fixed_window:
        source.notes.append("intensity window: {:g} is black and {:g} is white".format(*window))
    audit.check_pixels(source, facts, reader, survey.Limits(), config.skip_missing)

    inherited = (seen or Seen()).resolved(source)
    seen = Seen() if config.include_trained else inherited
    if not config.built_in:
        audit.leave_out_copies(source)
        for name in [
            x for x in source.splits if x == "test" or (x == "valid" and not config.folds)
        ]:
            seen.leave_out(source, name, "--weights")
    source.check()
    if "train" not in source.splits:
        raise InputError("no training image is left: all are unreadable, or are held out too")
    _hold_in_memory(source, reader)
    source.splits = {name: _by_content(split) for name, split in source.splits.items()}
    valid_size = hold_out(source, config, seen)
    audit.warn_of_labels(source)

    data = replace(_data(source, reader, facts), inherited=inherited)
    mean, std = _statistics(data.train, reader)
    config = replace(
        config,
        image_size=reader.size,
        in_channels=reader.channels,
        fit=reader.fit,
        window=(window[0], window[1]) if window else config.window,
        augmentation=config.augmentation or ("standard" if config.built_in else "gentle"),
        valid_size=valid_size,
        mean=_per_channel("mean", config.mean, mean),
        std=_per_channel("std", config.std, std),
    )
    return config, data


def load_listed(source: Source, reader: ImageReader) -> Data:
    """Loads the images of a manifest, or of another source with fixed splits and digests."""
    facts = read_unchanged(source, reader, fits_in_memory(source, reader))
    source.check()
    _hold_in_memory(source, reader)
    return _data(source, reader, facts)


def read_unchanged(
    source: Source, reader: ImageReader, keep: bool, may_skip: bool = False
) -> dict[str, survey.Facts]:
    """Like `audit.read_images`, but also reports files whose recorded digest has changed."""
    before = source.digests_by_path()
    facts = audit.read_images(source, reader, keep, may_skip)
    now = source.digests_by_path().items()
    if changed := [path for path, digest in now if before.get(path, digest) != digest]:
        source.problems.append(f"these images have changed since the run began: {some(changed)}")
    return facts


def fits_in_memory(source: Source, reader: ImageReader, bytes_per_pixel: int = 3) -> bool:
    size = len(source.paths()) * reader.size**2 * bytes_per_pixel
    return reader.size <= SMALL_IMAGE and size <= MAX_RESIDENT_BYTES


def with_channels(examples: Examples, channels: int) -> Examples:
    if (images := examples.images) is None:
        return examples
    if images.shape[3] > channels:
        grey = to_grey(images.flatten(0, 1).numpy())
        images = torch.from_numpy(grey).view(*images.shape[:3], 1)
    return replace(examples, images=images.expand(-1, -1, -1, channels).contiguous())


def _data(source: Source, reader: ImageReader, facts: dict[str, survey.Facts]) -> Data:
    source.splits = {name: with_channels(x, reader.channels) for name, x in source.splits.items()}
    return Data(
        **vars(source),
        fingerprint=manifest.fingerprint(source),
        reader=reader,
        decoding_cost=max((x.cost for x in facts.values()), default=0),
        limits=survey.Limits.of_training(facts.values(), reader),
    )


def _hold_in_memory(source: Source, reader: ImageReader) -> None:
    """Rereads the images now that their window is known. Without one, the survey has kept them."""
    fits = fits_in_memory(source, reader, 4 * reader.channels)
    for name, own in source.splits.items():
        if reader.window and own.paths:
            images = survey.read_all(own.paths, reader) if fits else None
            source.splits[name] = replace(own, images=images)


def _by_content(examples: Examples) -> Examples:
    """Sorts in-memory images by label and pixels, so the file layout does not affect training."""
    if examples.images is None:
        return examples
    hashes = [hashlib.sha256(image).digest() for image in examples.images.numpy()]
    keys = list(zip(examples.labels.tolist(), hashes))
    return examples.take(torch.tensor(sorted(range(len(keys)), key=keys.__getitem__)))


def _reader(source: Source, config: DataConfig) -> ImageReader:
    fit = config.fit or ("crop" if config.built_in else "pad")
    size, channels = config.image_size, 3
    if (images := source.train.images) is not None:
        size, channels = size or images.shape[2], images.shape[3]
    elif not size:
        typical = survey.typical_size(source.train.paths, min if fit == "crop" else max)
        size = min(typical, _LARGEST_AUTO_SIZE)
    channels = config.in_channels or channels
    return ImageReader(size, channels, fit, config.window, config.background, config.first_page)


def _check_splits(source: Source, config: DataConfig) -> None:
    if source.valid and config.valid_size:
        source.problems.append("the data has its own validation split; leave --valid_size out")
    if "train" not in source.splits:
        where = "in the train split" if config.dataset == "table" else "under train/CLASS/"
        source.problems = source.problems or [f"--data {config.data} has no images {where}"]
        source.check()
    if len(source.classes) < (1 if source.multi_label else 2) and not source.problems:
        found = f"has one class, {source.classes[0]}" if source.classes else "lists no findings"
        source.problems.append(
            f"--data {config.data} {found}; training needs at least two classes. Name the folder "
            "that directly holds the class folders, or a table of labels"
        )


def _per_channel(
    key: str, given: tuple[float, ...] | None, measured: tuple[float, ...]
) -> tuple[float, ...]:
    if given and len(given) != len(measured):
        raise InputError(
            f"{key} must have {len(measured)} values, one per channel, not {len(given)}"
        )
    return given or measured


def _statistics(train: Examples, reader: ImageReader) -> tuple[tuple[float, ...], ...]:
    """Per-channel means and standard deviations, from a sample if the images are not in memory."""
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
