"""Groups, such as patients, that stay in one split: from a table's column, or from the paths."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._text import some
from ..errors import InputError
from .config import DataConfig
from .examples import Source, class_key
from .labels import is_missing
from .sheet import Column, Sheet, plain_integer, plain_number

_LIKE_A_PATIENT = re.compile(
    r"(?<![a-z])((patient|subject|sub|person|case)[-_ ]?(?=\d)|p(?=\d{4}))", re.IGNORECASE
)


@contextmanager
def only_warning(source: Source, lenient: bool) -> Iterator[None]:
    """If `lenient`, a fault in the groups becomes a warning."""
    try:
        yield
    except InputError as error:
        if not lenient:
            raise
        lost = "" if source.groups else "these images get no groups, since "
        source.warnings.append(f"{lost}{error}")


def groups_of_rows(sheet: Sheet, column: Column, config: DataConfig) -> list[str]:
    if "" in column.counts:
        raise sheet.cell_error(column, "", "; every image needs a group")
    if missing := [*filter(is_missing, column.counts)]:
        sheet.warnings.append(
            f"in column {column.name}, these are each taken as one group: {some(missing)}. If they "
            "mean unknown, one patient may be in training and in validation"
        )
    cells = column.cells
    if config.group_pattern:
        cells = [_match(cell, config.group_pattern) for cell in cells]
    if config.reading_version > 2:
        cells = [class_key(plain_number(cell)) for cell in cells]
    return [plain_integer(cell).casefold() for cell in cells]


def group_by_path(source: Source, root: Path, pattern: str | None) -> None:
    """Without a pattern, it warns if the paths below `root` suggest one."""
    start = os.path.join(os.path.abspath(root), "")
    below = {x: os.path.abspath(x).removeprefix(start).replace(os.sep, "/") for x in source.paths()}
    if not pattern:
        known = len(set(source.groups.values())) or len(below)
        source.warnings += _suggestion([*below.values()], known)
        return
    if not below:
        raise InputError("group_pattern needs image files, and this data set has none")
    groups = {path: _match(text, pattern) for path, text in below.items()}
    first: dict[str, tuple[str, str]] = {}
    for split, examples in source.splits.items():
        for path in examples.paths:
            other, where = first.setdefault(groups[path], (path, split))
            if where != split:
                raise InputError(
                    f"group {groups[path]} has {other} in the {where} split, and {path} in the "
                    f"{split} split; keep it in one, or change --group_pattern"
                )
    source.groups = groups
    source.notes.append(f"{len(first):,} groups from the paths, such as {next(iter(first))}")


def _match(text: str, pattern: str) -> str:
    """What the pattern's parentheses match, or without any all that it matches."""
    if not (found := re.search(pattern, text)):
        raise InputError(f"--group_pattern {pattern} matches nothing in {text}")
    return "/".join(filter(None, found.groups())) or found[0]


def _suggestion(paths: list[str], known: int) -> list[str]:
    """A warning that names a pattern, if it would make fewer groups than the `known` number."""
    if not (paths and (word := _LIKE_A_PATIENT.search(paths[0]))):
        return []
    pattern = word[0] + (r"\d+" if len(word[0]) > 1 else r"\d{4,}")
    found = {match[0] if (match := re.search(pattern, path)) else None for path in paths}
    if None in found or not 1 < len(found) < known:
        return []
    return [
        f"paths such as {paths[0]} seem to name patients, so one may be in training and in "
        f'validation; --group_pattern "{pattern}" prevents that'
    ]
