"""Labels from a table: a column of classes, one of `a|b` lists, or a column for each finding."""

import re
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from .._text import printable, some
from ..errors import InputError
from .config import DataConfig
from .examples import UNKNOWN, Files, Source
from .layouts import MORE_SPLITS
from .listing import EXTENSIONS
from .sheet import IMAGE_NAMES, Column, Sheet, fold

# Columns' names, folded.
_LABELS = re.compile(
    r"(finding|class)?(labels?|class(es|name)?|category|target|diagnosis)|findings?|tags"
)
_GROUPS = re.compile(r"(patient|subject|study|case|group|lesion)(id|number|no)?")
_ABOUT = re.compile(  # they describe an image, and are labels only if a flag says so
    r"id|index|(patient)?(sex|gender|age)|(is)?(fe)?male|k?fold|notes?|comments?|date"
    r"|is(valid|val|test|train)|followup#?|width|height"
)
_SPLIT_FLAG = re.compile(r"(is|in)?(train(ing)?|val(id(ation)?)?|test(ing)?)(set)?")
_STATES = {
    **dict.fromkeys(("true", "yes", "y"), 1),
    **dict.fromkeys(("false", "no", "n"), 0),
    **dict.fromkeys(("", "\u22121", "na", "n/a", "#n/a", "nan", "null"), UNKNOWN),
}
_MISSING_SHOWN = 10


def read_table(path: Path, config: DataConfig) -> Source:
    if not path.is_file():
        raise InputError(f"dataset is table, so --data {path} must be a CSV or Excel file")
    sheet = Sheet(path)
    images = _image_column(sheet, config.image_column)
    group = sheet.column(config.group_column, "--group_column") if config.group_column else None
    asked = [sheet.column(name, "--label_columns") for name in config.label_columns or ()]
    rest = [column for column in sheet.columns if column not in (images, group, *asked)]
    split = _split_column(sheet, config.split_column, rest)
    rest = [column for column in rest if column is not split]
    columns = list(dict.fromkeys(asked)) or _label_columns(sheet, rest)

    notes = [f"images from column {images.name}"]
    paths = _locate(sheet, images)
    classes, labels = _labels(sheet, columns, notes)
    splits = _splits(sheet, split) if split else ["train"] * len(paths)
    groups = _groups(sheet, group, splits) if group else []
    notes += [f"splits from column {split.name}"] if split else []
    notes += [f"{len(set(groups)):,} groups from column {group.name}"] if group else []
    unused = [column for column in rest if column not in columns]
    notes += [f"columns not used: {some([c.name for c in unused], 12)}"] if unused else []
    warnings = sheet.locator.lister.warnings() + [
        f"column {c.name} repeats, so one {c.name} may be in training and in validation; "
        f'--group_column "{c.name}" prevents that'
        for c in unused
        if not group and _GROUPS.fullmatch(fold(c.name)) and len(set(c.cells)) < len(c.cells)
    ]
    if len(columns) == 1:
        warnings += _doubtful_names(columns[0], classes)

    warnings += [
        f"column {c.name} looks like a split, but is "
        + ("learnt as a finding" if c in columns else "not used")
        + "; a split column holds the words train, val and test"
        for c in rest
        if not split and _SPLIT_FLAG.fullmatch(fold(c.name)) and _is_finding(c, strictly=True)
    ]

    def part(name: str) -> Files | None:
        rows = [index for index, split in enumerate(splits) if split == name]
        return Files(paths, labels).take(torch.tensor(rows)) if rows else None

    train, test, valid = map(part, ("train", "test", "valid"))
    if train and labels.dim() == 1:
        seen = set(train.labels.tolist())
        absent = [name for label, name in enumerate(classes) if label not in seen]
        notes += [f"no train images of {some(absent)}"] if absent else []
    lists = len(columns) == 1 and any("|" in cell for cell in columns[0].cells)
    return Source(classes, train, test, valid, notes, warnings, dict(zip(paths, groups)), lists)


def _image_column(sheet: Sheet, name: str | None) -> Column:
    if name:
        return sheet.column(name, "--image_column")
    found = [c for c in sheet.columns if any(x.lower().endswith(EXTENSIONS) for x in c.cells[:100])]
    found = found or [c for c in sheet.columns if any(map(sheet.locator.matches, c.cells[:100]))]
    if len(found) > 1:
        found = [column for column in found if IMAGE_NAMES.fullmatch(fold(column.name))] or found
    if len(found) != 1:
        names = some([column.name for column in found or sheet.columns], 12)
        raise InputError(f"{sheet.path}: name the images' column with --image_column ({names})")
    return sheet.checked(found[0])


def _locate(sheet: Sheet, column: Column) -> list[str]:
    paths, problems = [], []
    for number, cell in zip(sheet.numbers, column.cells):
        found = sheet.locator.matches(cell)
        paths += found[:1]
        if not cell:
            problems.append(f"row {number}: {column.name} is empty")
        elif not found:
            problems.append(f"row {number}: no file {cell} in or below {sheet.locator.folder}")
        elif len(found) > 1:
            problems.append(f"row {number}: {cell} could be {some(found)}; write its path")
    if problems:
        more = ["..."] if problems[_MISSING_SHOWN:] else []
        raise InputError(
            f"{sheet.path}: cannot find the images of {len(problems)} of {len(column.cells)} "
            "rows:\n  " + "\n  ".join(problems[:_MISSING_SHOWN] + more)
        )
    return paths


def _mostly(column: Column, fitting: list[bool]) -> bool:
    """Of its filled cells. The others are then errors, rather than a reason to ignore it."""
    filled = [fits for cell, fits in zip(column.cells, fitting) if cell]
    return 2 * sum(filled) > len(filled)


def _split_column(sheet: Sheet, name: str | None, rest: list[Column]) -> Column | None:
    if name:
        return sheet.column(name, "--split_column")
    found = [c for c in rest if fold(c.name) == "split" and any(c.cells)] or [
        column
        for column in rest
        if not _LABELS.fullmatch(fold(column.name))  # "train" may be a class
        and _mostly(column, [fold(cell) in MORE_SPLITS for cell in column.cells])
    ]
    if len(found) > 1:
        names = some([column.name for column in found])
        raise InputError(f"{sheet.path}: choose the splits' column with --split_column ({names})")
    return sheet.checked(found[0]) if found else None


def _splits(sheet: Sheet, column: Column) -> list[str]:
    for index, cell in enumerate(column.cells):
        if fold(cell) not in MORE_SPLITS:
            raise sheet.error(
                index, f"{column.name} is {cell[:80]!r}; it must be train, val or test"
            )
    return [MORE_SPLITS[fold(cell)] for cell in column.cells]


def _groups(sheet: Sheet, column: Column, splits: list[str]) -> list[str]:
    groups, first = [_whole(cell).casefold() for cell in column.cells], dict[str, int]()
    for index, (group, split) in enumerate(zip(groups, splits)):
        if not group:
            raise sheet.error(index, f"{column.name} is empty; every image needs a group")
        if splits[other := first.setdefault(group, index)] != split:
            raise sheet.error(
                index,
                f"{column.name} {column.cells[index]} is in the {split} split, and on row "
                f"{sheet.numbers[other]} in the {splits[other]} split; keep it in one",
            )
    return groups


def _whole(cell: str) -> str:
    """A column with blanks often comes out of a program as 1.0, or 1,0."""
    return found[1] if (found := re.fullmatch(r"\+?(-?\d+)(?:[.,]0{1,2})?", cell)) else cell


def _state(cell: str) -> int | None:
    text = fold(cell) if cell.isalpha() else cell.lower()
    with suppress(ValueError):
        if (number := float(text.replace(",", "."))) in (1, 0, UNKNOWN):
            return int(number)
    return _STATES.get(text)


def _states(column: Column) -> list[int | None]:
    meanings = {cell: _state(cell) for cell in set(column.cells)}
    return [meanings[cell] for cell in column.cells]


def _is_finding(column: Column, strictly: bool = False) -> bool:
    fitting = [state is not None for state in _states(column)]
    return all(fitting) if strictly else _mostly(column, fitting)


def _repeats(column: Column) -> bool:
    """As classes do, and unlike measurements or names."""
    names = [name for cell in column.cells for name in cell.split("|")]
    measured = any(re.fullmatch(r"-?\d*[.,]\d+", _whole(name)) for name in names)
    repeats = 2 * len(set(names)) <= len(names) and not measured
    return repeats or _is_finding(column, strictly=True)


def _label_columns(sheet: Sheet, rest: list[Column]) -> list[Column]:
    """Only where no other reading is likely."""
    possible = [
        column
        for column in rest
        if (any(column.cells) or _LABELS.fullmatch(fold(column.name)))
        and not any(kind.fullmatch(fold(column.name)) for kind in (_ABOUT, _GROUPS, IMAGE_NAMES))
    ]
    named = [column for column in possible if _LABELS.fullmatch(fold(column.name))]
    findings = [column for column in possible if _is_finding(column, strictly=bool(named))]
    if len(named) == 1 and set(findings) <= set(named):
        found = named
    elif not named and len(findings) > 1:
        found = findings
    elif len(possible) == 1 and _repeats(possible[0]):
        found = possible
    else:
        names = some([column.name for column in possible or rest], 30) or "it has no other columns"
        raise InputError(
            f"{sheet.path}: cannot tell which columns hold the labels ({names}). Name one column "
            "of classes or of a|b lists, or several of findings, with --label_columns A,B"
        )
    return [sheet.checked(column) for column in found]


def _labels(sheet: Sheet, columns: list[Column], notes: list[str]) -> tuple[list[str], Tensor]:
    column = columns[0]
    is_named = _LABELS.fullmatch(fold(column.name))
    # Alone, a column with a third value may as well hold classes.
    if len(columns) > 1 or (not is_named and _is_lone_finding(column)):
        return _findings(sheet, columns, notes)
    for index, cell in enumerate(column.cells):
        if printable(cell) != cell:
            raise sheet.error(index, f"{column.name} is {cell[:80]!r}, with a control character")
    if any("|" in cell for cell in column.cells):
        return _lists(column, notes)
    for index, cell in enumerate(column.cells):
        if not cell or (cell.startswith("#") and cell.isupper()):  # as in #N/A and #REF!
            raise sheet.error(index, f"{column.name} is {cell!r}; every image needs a class")
    classes, rows = _number([[_whole(cell)] for cell in column.cells], notes)
    notes.append(f"classes from column {column.name}: {some(classes, 12)}")
    return classes, torch.tensor(rows).flatten()


def _doubtful_names(column: Column, names: list[str]) -> list[str]:
    """Each may be a real class, so none is refused."""
    parts = {name: {x.strip(" []'\"") for x in re.split("[;,]", name)} for name in names}
    single = {part for own in parts.values() if len(own) == 1 for part in own}
    kinds = {
        "If they mean unknown, remove their rows": [x for x in names if _state(x) == UNKNOWN],
        "If they list several findings, write them as a|b": [
            name for name, own in parts.items() if len(own) > 1 and own <= single
        ],
    }
    return [
        f"in column {column.name}, these are learnt as labels of their own: {some(found)}. {advice}"
        for advice, found in kinds.items()
        if found
    ]


def _is_lone_finding(column: Column) -> bool:
    others = {cell for cell, state in zip(column.cells, _states(column)) if state is None}
    return _is_finding(column) and not any(_whole(cell).isdecimal() for cell in others)


def _findings(sheet: Sheet, columns: list[Column], notes: list[str]) -> tuple[list[str], Tensor]:
    states = [_states(column) for column in columns]
    for column, found in zip(columns, states):
        if None in found:
            index = found.index(None)
            raise sheet.error(
                index,
                f"{column.name} is {column.cells[index][:80]!r}; a finding must be 1, 0, or blank "
                "or -1 for unknown. If that column is no finding, name those that are with "
                "--label_columns",
            )
    labels = torch.tensor(states, dtype=torch.int8).T.contiguous()
    names = [column.name for column in columns]
    unknown = int((labels == UNKNOWN).sum())
    notes.append(f"findings from columns {some(names, 30)}; {unknown:,} cells unknown")
    return names, labels


def is_no_finding(name: str) -> bool:
    return fold(name) in ("", "nofinding", "nofindings", "none")


def _lists(column: Column, notes: list[str]) -> tuple[list[str], Tensor]:
    lists = [[x.strip() for x in cell.split("|") if not is_no_finding(x)] for cell in column.cells]
    names, rows = _number(lists, notes)
    labels = [[label in row for label in range(len(names))] for row in rows]
    notes.append(
        f"findings from the lists in column {column.name}: {some(names, 30)}; "
        f"{sum(not row for row in rows):,} images have none"
    )
    return names, torch.tensor(labels, dtype=torch.int8)


def _number(lists: list[list[str]], notes: list[str]) -> tuple[list[str], list[list[int]]]:
    """Names in order of appearance, whatever their letter case, and each row's numbers."""
    first: dict[str, str] = {}
    usual = {name: first.setdefault(name.casefold(), name) for row in lists for name in row}
    if merged := [f"{name} as {other}" for name, other in usual.items() if name != other]:
        notes.append(f"read {some(merged)}")
    numbers = {name: number for number, name in enumerate(first.values())}
    return list(numbers), [[numbers[usual[name]] for name in row] for row in lists]
