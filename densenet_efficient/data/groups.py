"""Groups, such as patients, that stay in one split: from a table's column, or from the paths."""

import re
from pathlib import Path

from .._text import some
from .columns import PATIENT_NAMES, is_missing, names_groups
from .config import DataConfig
from .examples import Source, class_key
from .listing import below
from .sheet import Column, Sheet, plain_integer, plain_number

_NUMBER = r"[-_ ]?(?:id|no)?(?:[-_ ][a-z]{0,3})?\d+"
_PATIENT_IN_PATH = re.compile(
    rf"(?<![a-z])(?:(?:patient|subject|participant|person|subj?|pat|pt|mrn){_NUMBER}"
    r"|(?:patient|subject)s/\d+(?=/)|p\d{4,}(?=[/_]))",
    re.IGNORECASE,
)
_PART_IN_PATH = re.compile(rf"(?<![a-z])(?:lesion|case|slide|specimen){_NUMBER}", re.IGNORECASE)
_SAID = ", each kept in one split (--group_column none turns that off)"


def match(pattern: str, text: str) -> str | None:
    """What the pattern's parentheses match, or without any all that it matches."""
    found = re.search(pattern, text)
    return found and ("/".join(filter(None, found.groups())) or found[0])


def group_key(name: str) -> str:
    """A spreadsheet drops the zeros of 007, and a second table may spell P-7 as p7."""
    name = class_key(plain_integer(plain_number(name)))
    return re.sub(r"^([a-z]*)[-_ ]?0*(\d+)$", r"\1\2", name) if name[:1] != "-" else name


def group_table(
    source: Source, sheet: Sheet, rows: dict[str, int], config: DataConfig, lenient: bool
) -> None:
    """`rows` has each image's row. A patient, wherever named, goes before a lesion or a study."""
    if config.group_column:
        if config.group_column != "none":
            _by_column(
                source, sheet, sheet.column(config.group_column, "--group_column"), rows, config
            )
        return
    named = [
        x for x in sheet.columns if names_groups(x) and x.name not in (config.label_columns or ())
    ]
    people = [column for column in named if PATIENT_NAMES.fullmatch(column.key)]
    if config.group_pattern or not people:
        found = group_by_path(source, sheet.folder, config, lenient, parts=not named)
        if found or not named:
            return
    # The most complete column, and of those the one with the widest groups.
    column = min(people or named, key=lambda x: (x.counts[""], len(x.counts)))
    _by_column(source, sheet, sheet.use(column), rows, config)


def _by_column(
    source: Source, sheet: Sheet, column: Column, rows: dict[str, int], config: DataConfig
) -> None:
    names = {cell: cell for cell in column.counts if not is_missing(cell)}
    for cell in [cell for cell in column.counts if cell not in names][:1]:
        if not config.group_column:
            advice = f'--group_column "{column.name}" takes each such image as a group of its own'
            sheet.fault(column, cell, f", so it may be in two splits. Fill it in; {advice}")
    if config.group_column and (pattern := config.group_pattern):
        names = {cell: match(pattern, cell) or "" for cell in names}
        for cell in [cell for cell in names if not names[cell]][:1]:
            sheet.fault(column, cell, f", in which --group_pattern {pattern} matches nothing")
    keys = {cell: group_key(name) for cell, name in names.items()}
    found = {path: keys[cell] for path, row in rows.items() if (cell := column.cells[row]) in keys}
    _set(source, found, f"column {column.name}")


def group_by_path(
    source: Source, root: Path, config: DataConfig, lenient: bool, parts: bool = True
) -> bool:
    """Whether the paths name groups. If `lenient`, the config's pattern may be for other data."""
    if config.group_column == "none":
        return False
    texts = {path: below(path, root) for path in source.paths()}
    if pattern := config.group_pattern:
        found = {path: group_key(x) for path, text in texts.items() if (x := match(pattern, text))}
        if (found or not lenient) and (rest := [texts[x] for x in texts if x not in found]):
            source.problems.append(f"--group_pattern {pattern} matches nothing in {some(rest)}")
        if found or not lenient:
            return _set(source, found, "the paths")
    for words in (_PATIENT_IN_PATH, _PART_IN_PATH)[: 1 + parts]:
        found = {
            path: group_key(named[-1])
            for path, text in texts.items()
            if (named := words.findall(text))
        }
        # Where people are to be told apart, person1 is a class.
        if found and not set(found.values()) <= set(map(group_key, source.classes)):
            return _set(source, found, "the paths")
    return False


def _set(source: Source, groups: dict[str, str], origin: str) -> bool:
    if groups:
        names, rest = list(dict.fromkeys(groups.values())), len(source.paths()) - len(groups)
        note = f"{len(names):,} groups from {origin}, such as {names[0]}{_SAID}"
        source.notes.append(note + f"; {rest:,} images name none" * (rest > 0))
        source.groups |= groups
    return bool(groups)
