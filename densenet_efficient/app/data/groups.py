"""Groups, such as patients, that stay in one split: from a table's column, or from the paths."""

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
# The surest sign first. With each is the number of different names that it takes to believe it.
_PATIENT_SIGNS = (
    (rf"(?<![a-z])(?:{_PEOPLE}){_NUMBER}", 1),
    (rf"(?<![^/])(?:{_PEOPLE})(?:s/|[-_ ])[^/]+(?=/)", 5),
    (rf"(?<![a-z])(?:(?:{_SHORT}){_NUMBER}|p\d{{4,}}(?=[/_]))", 1),
)
_PART_SIGN = (rf"(?<![a-z])(?:{_PARTS}){_NUMBER}", 1)
_NUMBERED = re.compile(rf"(?:(?:{_PEOPLE}|{_SHORT}|{_PARTS}|p)(?:\W?_?(?:id|no))?[\W_]*)?0*(\d+)")


def match(pattern: str, text: str) -> str | None:
    """What the pattern's parentheses match, or without any all that it matches."""
    found = re.search(pattern, text)
    return found and ("/".join(filter(None, found.groups())) or found[0])


def group_key(name: str) -> str:
    """Patient 007 of a path is patient 7 of a table."""
    name = class_key(plain_integer(plain_number(name)))
    return found[1] if (found := _NUMBERED.fullmatch(name)) else name


def group_table(
    source: Source, sheet: Sheet, rows: dict[str, int], config: DataConfig, lenient: bool
) -> None:
    """`rows` has each image's row. A patient, wherever named, goes before a lesion or a study."""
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
    # The most complete column, and of those the one with the widest groups.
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
    """Whether the paths name groups. If `lenient`, the config's pattern may be for other data.

    With `has_column`, a column names lesions or the like, and only a patient in every path wins.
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
        for sign, fewest in (*_PATIENT_SIGNS, *[_PART_SIGN] * (not has_column))
        if len(set((found := _find(sign, texts, source.classes)).values())) >= fewest
        and (len(found) == len(texts) or not has_column)
    ]
    # A folder that holds all the data may have such a name too.
    several = (found for found in choices if len(set(found.values())) > 1)
    return _set(source, next(several, choices[0] if choices else {}), "the paths")


def _find(sign: str, texts: dict[str, str], classes: list[str]) -> dict[str, str]:
    """A class such as person1 is no patient, and nor is person_1.png in the class person."""
    search, names = re.compile(sign, re.IGNORECASE).search, set(map(class_key, classes))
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
            "unless you add --group_column none" + f". {rest:,} images name none" * (rest > 0)
        )
        source.groups |= groups
    return bool(groups)
