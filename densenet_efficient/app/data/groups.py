"""Finds groups of images that must stay in one split, such as patients, in a table or in paths."""

import re
from pathlib import Path

from ..._text import some
from .columns import PATIENT_NAMES, is_missing, names_groups
from .config import DataConfig
from .examples import Source, class_key
from .listing import below
from .sheet import Column, Sheet, plain_integer, plain_number

_PEOPLE, _SHORT = "patient|subject|participant|person|mrn", "subj?|pat|pt"
_PARTS = "lesion|case|slide|specimen"
_NUMBER = r"(?:[-_ ]?(?:id|no))?(?:[-_ =(]{1,2}[a-z]{0,3})?\d+"
# Patterns for a patient ID in a path, most reliable first, with how many distinct IDs each needs.
_PATIENT_PATTERNS = (
    (rf"(?<![a-z])(?:{_PEOPLE}){_NUMBER}", 1),
    (rf"(?<![^/])(?:{_PEOPLE})(?:s/|[-_ ])[^/]+(?=/)", 5),
    (rf"(?<![a-z])(?:(?:{_SHORT}){_NUMBER}|p\d{{4,}}(?=[/_]))", 1),
)
_PART_PATTERN = (rf"(?<![a-z])(?:{_PARTS}){_NUMBER}", 1)
_NUMBERED = re.compile(rf"(?:(?:{_PEOPLE}|{_SHORT}|{_PARTS}|p)(?:\W?_?(?:id|no))?[\W_]*)?0*(\d+)")


def match(pattern: str, text: str) -> str | None:
    """The text of the pattern's capture groups, or the whole match if it has none."""
    found = re.search(pattern, text)
    return found and ("/".join(filter(None, found.groups())) or found[0])


def group_key(name: str) -> str:
    """Normalises an ID, so that patient007 in a path equals 7 in a table."""
    name = class_key(plain_integer(plain_number(name)))
    return found[1] if (found := _NUMBERED.fullmatch(name)) else name


def group_table(
    source: Source, sheet: Sheet, rows: dict[str, int], config: DataConfig, lenient: bool
) -> None:
    """Sets the groups, preferring patient IDs to lesion or study IDs. `rows` maps paths to rows."""
    if name := config.group_column:
        if name != "none":
            _by_column(source, sheet, sheet.column(name, "--group_column"), rows, config)
        return
    labels = config.label_columns or ()
    named = [
        column for column in sheet.columns if names_groups(column) and column.name not in labels
    ]
    people = [column for column in named if PATIENT_NAMES.fullmatch(column.key)]
    by_path = config.group_pattern or not people
    if (by_path and group_by_path(source, sheet.folder, config, lenient, bool(named))) or not named:
        return
    # Take the column with the fewest blanks, and on a tie the one with the largest groups.
    column = min(people or named, key=lambda x: (x.counts[""], len(x.counts)))
    _by_column(source, sheet, sheet.use(column), rows, config)


def _by_column(
    source: Source, sheet: Sheet, column: Column, rows: dict[str, int], config: DataConfig
) -> None:
    names = {cell: cell for cell in column.counts if not is_missing(cell)}
    if not config.group_column:
        advice = f'--group_column "{column.name}" takes each such image as a group of its own'
        unnamed = (cell for cell in column.counts if cell not in names)
        sheet.fault(column, unnamed, f", so it may be in two splits. Fill it in; {advice}")
    elif pattern := config.group_pattern:
        names = {cell: match(pattern, cell) or "" for cell in names}
        unnamed = (cell for cell in names if not names[cell])
        sheet.fault(column, unnamed, f", in which --group_pattern {pattern} matches nothing")
    keys = {cell: group_key(name) for cell, name in names.items()}
    found = {path: keys[cell] for path, row in rows.items() if (cell := column.cells[row]) in keys}
    _set(source, found, f"column {column.name}")


def group_by_path(
    source: Source, root: Path, config: DataConfig, lenient: bool, has_column: bool = False
) -> bool:
    """Sets the groups from IDs in the image paths, and returns whether it found any.

    If `lenient`, --group_pattern may match nothing, since it may be meant for other data. With
    `has_column`, the table has lesion IDs or the like, which only a patient in every path replaces.
    """
    if config.group_column == "none":
        return False
    texts = {path: below(path, root) for path in source.paths()}
    if pattern := config.group_pattern:
        found = {path: group_key(x) for path, text in texts.items() if (x := match(pattern, text))}
        if found or not lenient:
            if rest := [texts[x] for x in texts if x not in found]:
                source.problems.append(f"--group_pattern {pattern} matches nothing in {some(rest)}")
            return _set(source, found, f"--group_pattern {pattern}")
    choices = [
        found
        for regex, fewest in (*_PATIENT_PATTERNS, *[_PART_PATTERN] * (not has_column))
        if len(set((found := _find(regex, texts, source.classes)).values())) >= fewest
        and (len(found) == len(texts) or not has_column)
    ]
    # Prefer a pattern that finds several IDs: one ID may just be the name of the data's folder.
    several = (found for found in choices if len(set(found.values())) > 1)
    return _set(source, next(several, choices[0] if choices else {}), "the paths")


def _find(regex: str, texts: dict[str, str], classes: list[str]) -> dict[str, str]:
    """Each path's ID, ignoring a class named person1, or person_1.png in the class person."""
    search, names = re.compile(regex, re.IGNORECASE).search, set(map(class_key, classes))
    found = {}
    for path, text in texts.items():
        if (named := search(text)) and (name := class_key(named[0])) not in names:
            is_stem = text[named.end() :].startswith(".")
            if not (is_stem and name.rstrip("0123456789-_ (") in names):
                found[path] = group_key(name)
    return found


def _set(source: Source, groups: dict[str, str], origin: str) -> bool:
    if groups:
        count, rest = len(set(groups.values())), len(source.paths()) - len(groups)
        path, name = next(iter(groups.items()))
        source.notes.append(
            f"{count:,} groups from {origin}, such as {name} for {path}. Each stays in one split, "
            "unless you add --group_column none" + f". {rest:,} images have no group" * (rest > 0)
        )
        source.groups |= groups
    return bool(groups)
