"""Groups, such as patients, that only the images' paths tell."""

import os
import re
from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from .examples import Source

_LIKE_A_PATIENT = re.compile(
    r"(?<![a-z])((patient|subject|sub|person|case)[-_ ]?(?=\d)|p(?=\d{4}))", re.IGNORECASE
)


def group_of(text: str, pattern: str) -> str:
    """What the pattern's parentheses match, or without any all that it matches."""
    if not (found := re.search(pattern, text)):
        raise InputError(f"--group_pattern {pattern} matches nothing in {text}")
    return "/".join(filter(None, found.groups())) or found[0]


def with_groups(source: Source, root: Path, pattern: str | None) -> Source:
    """Without a pattern, it warns if the paths below `root` suggest one."""
    splits, start = source.files(), os.path.join(os.path.abspath(root), "")
    below = {
        path: os.path.abspath(path).removeprefix(start).replace(os.sep, "/")
        for files in splits.values()
        for path in files.paths
    }
    if not pattern:
        known = len(set(source.groups.values())) or len(below)
        return replace(source, warnings=source.warnings + _suggestion([*below.values()], known))
    if not below:
        raise InputError("group_pattern needs image files, and this data set has none")
    groups = {path: group_of(text, pattern) for path, text in below.items()}
    first: dict[str, tuple[str, str]] = {}
    for split, files in splits.items():
        for path in files.paths:
            other, where = first.setdefault(groups[path], (path, split))
            if where != split:
                raise InputError(
                    f"group {groups[path]} has {other} in the {where} split, and {path} in the "
                    f"{split} split; keep it in one, or change --group_pattern"
                )
    note = f"{len(first):,} groups from the paths, such as {next(iter(first))}"
    return replace(source, groups=groups, notes=[*source.notes, note])


def _suggestion(paths: list[str], known: int) -> list[str]:
    """If it would make fewer groups than the `known` number."""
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
