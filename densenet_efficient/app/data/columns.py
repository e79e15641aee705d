"""Infers which columns of a table hold the labels, the splits and the patient IDs.

A finding is one binary label of a multi-label task, such as a column of 1s and 0s.
"""

import re
from contextlib import suppress
from functools import lru_cache

from ..._text import some
from ..keys import as_text
from .examples import SPLITS, UNKNOWN
from .layouts import MORE_SPLIT_NAMES
from .sheet import IMAGE_NAMES, LABEL_NAMES, Column, Sheet, name_key, plain_integer, plain_number

# These patterns match column names that `name_key` has normalised.
_ID = r"\W?((uu?)?id[a-z]*|index|number|num|no\.?|nr|#|hash|ref)"
_PEOPLE = "(patient|subject|participant|person|donor|mrn|medicalrecord)s?"
PATIENT_NAMES = re.compile(
    rf"(id|anon[a-z]*)?{_PEOPLE}(name|code|key)?|[a-z]*{_PEOPLE}{_ID}|(pat|pt?|subj?)(id|no|num)"
)
_PART_NAMES = re.compile(  # IDs of things that belong to one patient
    rf"(lesion|case|study|exam|series|accession|slide|specimen|animal|group)(instance)?({_ID})?"
)
_METADATA = re.compile(  # metadata, which is a label only if --label_columns names it
    r"id|index|(patient)?(sex|gender|age)|(is)?(fe)?male|k?fold|notes?|comments?|date"
    r"|followup#?|width|height|frontal/lateral|ap/pa|view(position)?"
)
_SPLITS = "|".join(MORE_SPLIT_NAMES)
_SPLIT_FLAG = re.compile(rf"(is|in|used?for|for)?({_SPLITS})(set|split|flag|image|data|sample)?")
_SPLIT_WORD = re.compile(rf"({_SPLITS})(set|[a-z]?\d*)")  # as in test_a or val2017

# Merging an image's rows takes the maximum, so the order is 1 > uncertain > 0 > blank.
UNCERTAIN, BLANK = 0.5, UNKNOWN
_NUMBERS = {1.0: 1, 0.0: 0, -1.0: UNCERTAIN}
_WORDS = {
    **dict.fromkeys(("true", "yes", "y"), 1),
    **dict.fromkeys(("false", "no", "n"), 0),
    **dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null"), BLANK),
}
_TICKS = {"x", "X", "\u2713", "\u2714"}


@lru_cache(4096)
def state(cell: str) -> float | None:
    """Parses a cell as a finding: 1, 0, UNCERTAIN or BLANK, or None if it is none of these."""
    text = name_key(cell) if cell.isalpha() else plain_number(cell).lower()
    with suppress(ValueError):
        return _NUMBERS.get(float(text.replace(",", ".")), _WORDS.get(text))
    return _WORDS.get(text)


def states(column: Column) -> dict[str, float | None]:
    """The `state` of each distinct cell. In a column of only ticks and blanks, a tick is 1."""
    ticked = column.counts.keys() - _TICKS == {""}
    return {cell: 1 if ticked and cell else state(cell) for cell in column.counts}


def is_finding(column: Column, strictly: bool = False) -> bool:
    own = states(column)
    return None not in own.values() if strictly else column.mostly(lambda x: own[x] is not None)


def is_missing(cell: str) -> bool:
    is_spreadsheet_error = cell.startswith("#") and cell.isupper()  # such as #REF!
    return state(cell) == BLANK or cell == "?" or is_spreadsheet_error


def is_fraction(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d*[.,]\d+", plain_integer(cell)))


def names_groups(column: Column) -> bool:
    """Whether the column clearly holds IDs of patients, or of lesions, studies or the like."""
    if not any(column.counts):
        return False
    if PATIENT_NAMES.fullmatch(column.key):
        return bool(re.search(f"{_ID}$", column.key)) or not is_finding(column, strictly=True)
    if not (part := _PART_NAMES.fullmatch(column.key)):
        return False
    return bool(part[3]) or (len(column.counts) > 4 and column.mostly(re.compile(r"\d").search))


def may_be_labels(column: Column) -> bool:
    describes = _METADATA.fullmatch(column.key) or IMAGE_NAMES.fullmatch(column.key)
    is_filled = any(column.counts) or LABEL_NAMES.fullmatch(column.key)
    return bool(is_filled) and not (describes or names_groups(column))


def label_columns(sheet: Sheet) -> list[Column]:
    """Finds the label columns among the unused ones. If that is ambiguous, records a problem."""
    rest = sheet.unused()
    possible = [*filter(may_be_labels, rest)]
    named = [column for column in possible if LABEL_NAMES.fullmatch(column.key)]
    findings = [x for x in possible if x not in named and (is_finding(x) or _has_odd_cell(x))]
    rivals = (x for x in possible if x not in findings and (_repeats(x) or _is_soft(x)))
    classes = named or list(rivals)
    choices = [[column] for column in classes] + [findings] * bool(findings)
    # A single column that is not named like a label is taken only if it is the only candidate.
    if len(choices) != 1 or not (named or findings[1:] or len(possible) == 1):
        flags = (f'--label_columns "{as_text([x.name for x in xs])}"' for xs in choices[:6])
        names = some([column.name for column in possible or rest], 30) or "it has no other columns"
        sheet.problems.append(
            f"{sheet.path}: cannot tell which columns hold the labels ({names}). Name one column "
            "of classes or of label lists, or one 0/1 column for each finding, with "
            + (" or ".join(flags) or "--label_columns")
        )
        return []
    return [*map(sheet.use, choices[0])]


def _has_odd_cell(column: Column) -> bool:
    """Whether the column is a finding with one or two invalid cells, even if mostly blank."""
    own = states(column)
    odd = sum(column.counts[cell] for cell, value in own.items() if value is None)
    return odd < min(3, len(column.cells) / 2) and bool({0, 1} & set(own.values()))


def _is_soft(column: Column) -> bool:
    return column.mostly(re.compile(r"0([.,]\d+)?|1([.,]0+)?").fullmatch)


def _repeats(column: Column) -> bool:
    """Whether the column's values repeat like class names, rather than like measurements or IDs."""
    parts = {cell: re.split("[|;]", cell) for cell in column.counts if cell}
    names = {name for own in parts.values() for name in own}
    total = sum(column.counts[cell] * len(own) for cell, own in parts.items())
    varies = len(column.counts) > 1
    return varies and 2 * len(names) <= total and not any(map(is_fraction, names))


def worded_split_columns(sheet: Sheet) -> list[Column]:
    return [c for c in sheet.unused() if c.key == "split" and any(c.counts)] or [
        column
        for column in sheet.unused()
        if not LABEL_NAMES.fullmatch(column.key)  # "train" may be a class
        and column.mostly(lambda cell: len(cell) < 20 and _split_named(cell))
    ]


def splits_of_rows(sheet: Sheet, name: str | None) -> list[str]:
    """Each row's split, from a column of train, val and test, or yes/no columns like is_test."""
    if name:
        columns = [] if name == "none" else [sheet.column(name, "--split_column")]
    else:
        flags = [x for x in sheet.unused() if _marked_split(x)]
        columns = worded_split_columns(sheet)
        if columns[1:] or any(x.key == "train" for x in flags):  # "train" may be a finding
            sheet.problems.append(
                f"{sheet.path}: choose the split column with --split_column "
                f"({some([x.name for x in columns + flags])}, or none)"
            )
        columns = [*map(sheet.use, columns[:1] + flags)]
    ranks = [0] * len(sheet.numbers)
    for column in columns:
        marked = _marked_split(column)
        odd = (cell for cell in column.counts if not (marked or _split_named(cell)))
        sheet.fault(column, odd, "; it must be train, val or test")
        splits = {cell: _split_named(cell) or "train" for cell in column.counts}
        if marked:  # if is_train is the only split column, its other rows are test rows
            other = "test" if marked == "train" and not columns[1:] else "train"
            splits = {cell: marked if x == 1 else other for cell, x in states(column).items()}
        ranks = [max(old, SPLITS.index(splits[x])) for old, x in zip(ranks, column.cells)]
        sheet.notes.append(f"splits from column {column.name}")
    return [SPLITS[rank] for rank in ranks]


def _split_named(cell: str) -> str | None:
    return MORE_SPLIT_NAMES[found[1]] if (found := _SPLIT_WORD.fullmatch(name_key(cell))) else None


def _marked_split(column: Column) -> str | None:
    found = _SPLIT_FLAG.fullmatch(column.key)
    return MORE_SPLIT_NAMES[found[2]] if found and is_finding(column, strictly=True) else None
