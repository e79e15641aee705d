"""A table as a data set: its images, with their labels, splits and groups."""

import re
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from .._text import some
from ..errors import InputError
from .config import DataConfig
from .examples import UNKNOWN, Files, Source, class_key
from .groups import group_of
from .labels import GROUP_NAMES, Labels, is_finding, is_missing, is_no_finding, label_columns
from .layouts import MORE_SPLITS
from .sheet import LABEL_NAMES, Column, Sheet, fold, plain_number, whole

_SPLIT_FLAG = re.compile(r"(is|in)?(train(ing)?|val(id(ation)?)?|test(ing)?)(set)?")
_HELD_OUT_FIRST = ("test", "valid", "train")

Image = tuple[str, list[int]]  # its path, and the rows that name it


def read_table(
    path: Path, config: DataConfig, known: Collection[str] = (), other: bool = False
) -> Source:
    """`known` has names that are certainly classes. With `other`, faulty groups only warn."""
    sheet = Sheet(path)
    notes, warnings = sheet.notes, sheet.warnings
    files = sheet.image_column(config.image_column)
    group = sheet.column(config.group_column, "--group_column") if config.group_column else None
    asked = [sheet.column(name, "--label_columns") for name in config.label_columns or ()]
    rest = _without(sheet.columns, files, group, *asked)
    split = _split_column(sheet, config.split_column, rest)
    rest = _without(rest, split)
    columns = list(dict.fromkeys(asked)) or label_columns(sheet, rest)
    unused = _without(rest, *columns)

    notes.append(f"images from column {files.name}")
    found = sheet.images(files, config.skip_missing)
    labels = Labels(sheet, columns, config, known)
    splits = _splits(sheet, split) if split else ["train"] * len(found)
    images: list[Image] = [(path, [row]) for row, paths in enumerate(found) for path in paths]
    if config.reading_version > 2:
        images = _one_for_each_file(sheet, images, splits)
    classes, values = _merged(sheet, labels, images)

    groups: list[str] = []  # of each row
    if group:
        try:
            groups = _groups(sheet, group, config)
            notes.append(f"{len(set(groups)):,} groups from column {group.name}")
            _check_groups(sheet, group, groups, splits)
        except InputError as error:
            if not other:
                raise
            warnings.append(str(error) if groups else f"these images get no groups, since {error}")
    elif any(paths[1:] for paths in found):  # the images of a study stay together
        groups = files.cells
    notes += [f"splits from column {split.name}"] if split else []
    notes += [f"columns not used: {some([c.name for c in unused], 12)}"] if unused else []
    warnings += sheet.locator.lister.warnings() + [
        f"column {c.name} repeats, so one {c.name} may be in training and in validation; "
        f'--group_column "{c.name}" prevents that'
        for c in unused
        if not (group or config.group_pattern)
        and GROUP_NAMES.fullmatch(c.key)
        and len({c.cells[rows[0]] for _, rows in images}) < len({x[0] for _, x in images})
    ]
    warnings += [
        f"column {c.name} looks like a split, but is "
        + ("learnt as a finding" if c in columns else "not used")
        + "; a split column holds the words train, val and test"
        for c in rest
        if not split and _SPLIT_FLAG.fullmatch(c.key) and is_finding(c, strictly=True)
    ]

    def part(name: str) -> Files | None:
        own = [index for index, (_, rows) in enumerate(images) if splits[rows[0]] == name]
        return Files([path for path, _ in images], values).take(torch.tensor(own)) if own else None

    train, test, valid = map(part, ("train", "test", "valid"))
    if train and values.dim() == 1:
        seen = set(train.labels.tolist())
        absent = [name for label, name in enumerate(classes) if label not in seen]
        notes += [f"no train images of {some(absent)}"] if absent else []
    by_path = {path: groups[rows[0]] for path, rows in images} if groups else {}
    lists = labels.lists or values.dim() > labels.values.dim()
    order = labels.first_seen if values.dim() == labels.values.dim() else []
    return Source(classes, train, test, valid, notes, warnings, by_path, lists, first_seen=order)


def _without(columns: list[Column], *others: Column | None) -> list[Column]:
    taken = set(others)
    return [column for column in columns if column not in taken]


def _one_for_each_file(sheet: Sheet, images: list[Image], splits: list[str]) -> list[Image]:
    """An image's first row is the one whose split it takes."""
    by_path: dict[str, list[int]] = {}
    for path, rows in images:
        by_path.setdefault(path, []).extend(rows)
    if len(by_path) < len(images):
        sheet.notes.append(f"{len(images):,} rows name {len(by_path):,} images")
    torn = [path for path, rows in by_path.items() if len({splits[row] for row in rows}) > 1]
    for path in torn:
        by_path[path].sort(key=lambda row: _HELD_OUT_FIRST.index(splits[row]))
    if torn:
        sheet.warnings.append(f"these have rows in two splits, and are held out: {some(torn)}")
    return list(by_path.items())


def _merged(sheet: Sheet, labels: Labels, images: list[Image]) -> tuple[list[str], Tensor]:
    """Each image's labels. Of a finding's rows, 1 outranks -1, then 0, then blank."""
    owners = torch.tensor([index for index, (_, rows) in enumerate(images) for _ in rows])
    used = [row for _, rows in images for row in rows]
    names, values = labels.names, labels.values[used]
    first = labels.values[[rows[0] for _, rows in images]]
    if values.dim() == 1:
        if not len(mixed := owners[values != first[owners]].unique()):
            return names, first
        numbers = [str(sheet.numbers[row]) for row in images[mixed[0]][1]]
        sheet.warnings.append(
            f"{len(mixed):,} images have rows with different labels, as rows {some(numbers)} do, "
            "so each label is learnt as a finding. If an image has one class, correct those rows"
        )
        kept = [label for label, name in enumerate(names) if not is_no_finding(name)]
        names = [names[label] for label in kept]
        values, first = ((x[:, None] == torch.tensor(kept)).char() for x in (values, first))
    places = owners[:, None].expand_as(values)
    first.scatter_reduce_(0, places, values, "amax")
    if labels.uncertain is not None:
        doubted = torch.zeros_like(first).scatter_reduce_(0, places, labels.uncertain[used], "amax")
        first[doubted > first] = UNKNOWN
    return names, first


def _split_column(sheet: Sheet, name: str | None, rest: list[Column]) -> Column | None:
    if name:
        return sheet.column(name, "--split_column")
    found = [c for c in rest if c.key == "split" and any(c.counts)] or [
        column
        for column in rest
        if not LABEL_NAMES.fullmatch(column.key)  # "train" may be a class
        and column.mostly(lambda cell: len(cell) < 20 and fold(cell) in MORE_SPLITS)
    ]
    if len(found) > 1:
        names = some([column.name for column in found])
        raise InputError(f"{sheet.path}: choose the splits' column with --split_column ({names})")
    return sheet.checked(found[0]) if found else None


def _splits(sheet: Sheet, column: Column) -> list[str]:
    for cell in column.counts:
        if fold(cell) not in MORE_SPLITS:
            raise sheet.cell_error(column, cell, "; it must be train, val or test")
    return [MORE_SPLITS[fold(cell)] for cell in column.cells]


def _groups(sheet: Sheet, column: Column, config: DataConfig) -> list[str]:
    if "" in column.counts:
        raise sheet.cell_error(column, "", "; every image needs a group")
    if missing := [*filter(is_missing, column.counts)]:
        sheet.warnings.append(
            f"in column {column.name}, these are each taken as one group: {some(missing)}. If they "
            "mean unknown, one patient may be in training and in validation"
        )
    cells = column.cells
    if config.group_pattern:
        cells = [group_of(cell, config.group_pattern) for cell in cells]
    if config.reading_version > 2:
        cells = [class_key(plain_number(cell)) for cell in cells]
    return [whole(cell).casefold() for cell in cells]


def _check_groups(sheet: Sheet, column: Column, groups: list[str], splits: list[str]) -> None:
    first: dict[str, int] = {}
    for index, (group, split) in enumerate(zip(groups, splits)):
        if splits[other := first.setdefault(group, index)] != split:
            raise sheet.error(
                index,
                f"{column.name} {column.cells[index]} is in the {split} split, and on row "
                f"{sheet.numbers[other]} in the {splits[other]} split; keep it in one",
            )
