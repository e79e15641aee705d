"""Reads runs with checkpoint formats 1 to 3. No other module knows about those formats.

Such a run stored only a hash of its data. `rebuild` lists, orders and splits the data as the code
that wrote the run did. The hash confirms the result, which then becomes the run's manifest.
"""

import hashlib
import os
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import columns, folders, groups, labels, sources, splitting, survey, table
from ..data.config import DataConfig
from ..data.examples import SPLITS, Examples, Source, class_key, join
from ..data.images import ImageReader
from ..data.layouts import MORE_SPLIT_NAMES, SPLIT_NAMES
from ..data.listing import EXTENSIONS, PICTURE_EXTENSIONS, Lister, below
from ..data.picture import BLANK, FAINT
from ..data.seen import Seen
from ..data.sheet import LABEL_NAMES, Column, Sheet, name_key, plain_integer, plain_number
from ..keys import Parser, boolean
from ..text import warn

Keys = dict[str, Any]

RETIRED_KEYS: dict[str, Parser[object]] = {"legacy_reading": boolean, "reading_version": int}


class Origin(NamedTuple):
    """How an old run read its data."""

    plain_folders: bool  # classes and splits are exactly the folder names, as in format 1
    plain_tables: bool  # one image per row, and classes in table order, as in format 2


def origin_of(config: Keys) -> Origin | None:
    """How an old run read its data, which its config's keys show. None for the current format."""
    if "valid_data" in config:
        return None
    return Origin(config.get("legacy_reading", True), config.get("reading_version", 2) < 3)


def config_of_run(config: Keys) -> Keys:
    kept = _without_retired(config)
    return {"fit": "crop", "augmentation": "standard", **kept} if origin_of(config) else kept


def config_for_new_run(config: Keys, path: Path) -> Keys:
    if config.get("legacy_reading") or config.get("reading_version", 3) < 3:
        warn(
            f"{path} asks to read data as early runs of release 0.1.0 did, and a new run does not. "
            "For the old run's images and splits, evaluate it, and pass its manifest.csv to --data"
        )
    return _without_retired(config)


def _without_retired(config: Keys) -> Keys:
    return {key: value for key, value in config.items() if key not in RETIRED_KEYS}


def spec(stored: Keys) -> Keys:
    """Upgrade the contents of model.json."""
    if "min_contrast" in stored:
        return stored
    keys = {"multi_label": False, "fit": "crop", "window": None, **stored}
    keys["raw_dicom"] = keys.pop("reading_version", 2) < 3 and keys["window"] is not None
    # The run may have been trained on low-contrast images. Without a window, its std shows that.
    min_contrast = BLANK if keys["window"] else min(FAINT, min(keys["std"]) / 2)
    return keys | {"first_page": True, "min_contrast": min_contrast, "max_clipped": 1.0}


def checkpoint(state: Keys, version: object) -> Keys:
    if not (origin := origin_of(state["config"])):
        return state
    config, progress = config_of_run(state["config"]), state["progress"]
    if version == 1:
        progress = {**progress, "known": progress["seen"]}
        config["in_channels"] = len(config["mean"])
    return {
        **state,
        "config": config,
        "spec": spec(state["spec"]),
        "progress": progress,
        "origin": origin,
    }


@dataclass(frozen=True)
class SeenAtScale(Seen):
    """Format 3's digests, which cover all channels of a grey image, and a large JPEG at the scale
    at which the run decoded it.
    """

    reader: ImageReader | None = None

    def resolved(self, source: Source) -> Seen:
        assert self.reader
        own = source.digests_by_path()
        facts = survey.survey(list(own), self.reader, keep=False, side=None)[0]
        known = torch.isin(survey.as_numbers(x.digest for x in facts.values()), self.digests)
        return self | Seen(torch.tensor([own[path] for path in facts]).long()[known])


@dataclass
class _Listed:
    source: Source
    groups: dict[str, str]  # each path's group, spelled as the old run did
    table_order: list[int]  # the classes in table order, if the old run sorted its images by that


def rebuild(
    config: DataConfig, origin: Origin, classes: list[str], reader: ImageReader
) -> tuple[Source, str]:
    """Return the run's splits in their original order, without digests, and their old hash."""
    listed = _list(config, origin, classes)
    source, digest = listed.source, hashlib.sha256()
    if config.test_data:
        _add_test_data(source, config, origin, classes)
    in_memory = reader.size <= 64 and 3 * len(source.paths()) * reader.size**2 <= 2**31
    facts = survey.survey(source.paths(), reader, in_memory and not reader.window, side=None)[0]
    source.keep_files(facts.__contains__)

    def ordered(examples: Examples) -> Examples:
        own = examples.labels.tolist()
        if not examples.paths and examples.images is not None:
            hashes = [hashlib.sha256(image).digest() for image in examples.images.numpy()]
        elif in_memory:
            found = map(facts.__getitem__, examples.paths)
            hashes = [x.digest if x.pixels is None else _sha256(x.pixels) for x in found]
        else:
            digest.update(repr([*zip(own, map(os.path.getsize, examples.paths))]).encode())
            return examples
        ranks = _in_order(examples.labels, listed.table_order).tolist()
        order = sorted(range(len(own)), key=lambda index: (ranks[index], hashes[index]))
        digest.update(b"".join(b"%r:%b" % (own[index], hashes[index]) for index in order))
        return examples.take(torch.tensor(order))

    source.splits = {x: ordered(source.splits[x]) for x in SPLITS if x in source.splits}
    if "train" in source.splits:
        if listed.groups:
            digest.update(repr([listed.groups[path] for path in source.train.paths]).encode())
        _hold_out(source, listed.groups, config)
        if config.folds:
            ordered(source.splits["valid"])
    return Source(classes, source.splits, source.groups, source.ids), digest.hexdigest()


def _sha256(pixels: np.ndarray) -> bytes:
    return hashlib.sha256(pixels.tobytes()).digest()


def _in_order(values: Tensor, order: list[int]) -> Tensor:
    if not order:
        return values
    return values[:, order] if values.dim() == 2 else torch.tensor(order).argsort()[values]


def _hold_out(source: Source, named: dict[str, str], config: DataConfig) -> None:
    if not (config.folds or config.valid_size):
        return
    train = splitting.pool_for_folds(source) if config.folds else source.train
    names = [named[path] for path in train.paths] if named else range(len(train))
    members = np.unique(names, return_inverse=True)[1]
    if config.folds:
        parts = splitting.by_fold(train.labels, members, config.folds, config.fold or 0)
    else:
        none = np.zeros_like(members)
        parts = splitting.at_random(members, none, none, config.valid_size or 0, config.seed)
    source.splits["train"], source.splits["valid"] = map(train.take, parts)


def _list(config: DataConfig, origin: Origin, classes: list[str]) -> _Listed:
    path = Path(config.data or "")
    if sources.is_table(path):
        listed, root = _table(path, config, origin, classes), path.parent
    elif origin.plain_folders and config.dataset == "folder":
        listed, root = _Listed(_plain_folders(path), {}, []), path
    else:
        source = sources.open_source(replace(config, test_data=None))[1]
        if origin.plain_folders and source.paths():  # a built-in data set, in class folders
            source = _plain_folders(path)
            for name, own in source.splits.items():
                source.splits[name] = sources.relabel(own, source, classes, multi_label=False)
        listed, root = _Listed(source, {}, []), path
    if (pattern := config.group_pattern) and not config.group_column:
        paths = listed.source.paths()
        listed.groups = {x: groups.match(pattern, below(x, root)) or "" for x in paths}
    return listed


def _add_test_data(source: Source, config: DataConfig, origin: Origin, classes: list[str]) -> None:
    path = Path(config.test_data or "")
    if source.test_is_valid:
        source.splits["valid"] = source.splits.pop("test")
    if sources.is_table(path) and len((sheet := Sheet(path)).columns) == 1:
        wanted = {x for xs in sheet.images(sheet.columns[0], True) for x in xs}
        every = join(source.splits.values())
        test = every.where([file in wanted for file in every.paths])
    else:
        other = _list(sources.for_other_data(config, str(path), None), origin, classes).source
        test = sources.relabel(other.held_out()[1], other, classes, source.multi_label)
        source.groups, source.ids = source.groups | other.groups, source.ids | other.ids
    taken = set(test.paths)
    source.keep_files(lambda file: file not in taken)
    source.splits["test"] = test


class _PlainLister(Lister):
    def is_image(self, path: str) -> bool:
        return path.lower().endswith(PICTURE_EXTENSIONS)

    def _follows(self, link: str) -> bool:
        return os.path.exists(link) or link.lower().endswith(EXTENSIONS)


def _plain_folders(root: Path) -> Source:
    lister, listed = _PlainLister(), folders.Listed()
    named = [x for x in lister.subfolders(root) if x.name.lower() in SPLIT_NAMES]
    if not (any(map(lister.subfolders, named)) or named == lister.subfolders(root)):
        named = []
    for split, top in ({SPLIT_NAMES[x.name.lower()]: x for x in named} or {"train": root}).items():
        for folder in lister.subfolders(top):
            if not folders.holds_only_runs(folder, images := lister.images_in(folder)):
                name = unicodedata.normalize("NFC", folder.name)
                listed.setdefault(split, {}).setdefault(name, []).extend(images)
    return folders.from_listed({x: own for x, own in listed.items() if any(own.values())}, Source())


class _PlainLabels(labels.Labels):
    def _separator(self, column: Column) -> str:
        return "none"

    def _keys(self, names: list[str]) -> dict[str, str]:
        return {name: (name if self.lists else plain_integer(name)).casefold() for name in names}


def _table(path: Path, config: DataConfig, origin: Origin, classes: list[str]) -> _Listed:
    sheet = Sheet(path)
    files = sheet.image_column(config.image_column)
    group = sheet.column(config.group_column, "--group_column") if config.group_column else None
    asked = [sheet.column(name, "--label_columns") for name in config.label_columns or ()]
    worded = [column.name for column in columns.worded_split_columns(sheet) if _is_plain(column)]
    splits = columns.splits_of_rows(sheet, config.split_column or [*worded, "none"][0])

    # If the run inferred its label columns, its class names identify them.
    findings = [x for x in asked or sheet.unused() if x.name in classes and columns.is_finding(x)]
    chosen = findings or asked or [max(sheet.unused(), key=lambda x: _agreement(x, classes))]
    keys = replace(config, blank=config.blank or "unknown")
    if not findings:
        printed = chosen[0].mostly(lambda cell: cell.startswith("[")) and not origin.plain_tables
        separator = "|" if not printed and "|" in "".join(chosen[0].counts) else None
        blank = "unknown" if printed else "class"
        keys = replace(config, blank=blank, uncertain="class", label_separator=separator)
    kind = _PlainLabels if origin.plain_tables else labels.Labels
    read = kind(sheet, chosen, keys, classes if findings else ())

    found = sheet.images(files, skip_missing=True)
    rows = list(table.rows_by_image(found, splits).items())
    if origin.plain_tables:
        rows = [(file, [row]) for row, paths in enumerate(found) for file in paths]
    examples = Examples(read.of_images([own for _, own in rows]), [file for file, _ in rows])
    order = [*map(read.names.index, read.in_table_order)]
    if origin.plain_tables and order:
        examples = replace(examples, labels=_in_order(examples.labels, order))
        read.names, order = read.in_table_order, []
    source = Source(read.names, lists=read.lists)
    for name in SPLITS:
        if part := examples.where([splits[own[0]] == name for _, own in rows]):
            source.splits[name] = part
    first = {file: own[0] for file, own in rows}
    source.ids = {file: files.cells[row] for file, row in first.items()}
    groups.group_table(source, sheet, first, config, lenient=True)

    cells = group.cells if group else files.cells if any(paths[1:] for paths in found) else []
    if group:
        cells = [groups.match(config.group_pattern or "(?s).*", cell) or "" for cell in cells]
        cells = cells if origin.plain_tables else [class_key(plain_number(x)) for x in cells]
        cells = [plain_integer(cell).casefold() for cell in cells]
    return _Listed(source, {file: cells[row] for file, row in first.items() if cells}, order)


def _is_plain(column: Column) -> bool:
    return all(name_key(cell) in MORE_SPLIT_NAMES for cell in column.counts)


def _agreement(column: Column, classes: list[str]) -> tuple[bool, float, bool]:
    """A sort key that is highest for the column that `classes` came from."""
    printed = column.mostly(lambda cell: cell.startswith("["))
    own = {
        x
        for cell in column.counts
        for x in (cell, *labels.items(cell, "printed" if printed else "|"))
    }
    ours, theirs = (
        {class_key(plain_integer(plain_number(x))) for x in xs} for xs in (own, classes)
    )
    is_named = bool(LABEL_NAMES.fullmatch(column.key) and ours & theirs)
    return is_named, len(ours & theirs) / len(ours | theirs), columns.may_be_labels(column)
