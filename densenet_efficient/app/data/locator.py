"""Finding the image files, or the folders of them, that a table's cells name."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from .listing import EXTENSIONS, Lister

Parts = tuple[str, ...]  # the components of a path
Find = Callable[[str], list[str]]  # returns up to two paths that a cell could name

_WITHOUT_EXTENSION = re.compile(rf"(.+)(?:{'|'.join(map(re.escape, EXTENSIONS))})", re.DOTALL)
_WITHOUT_LETTER = re.compile(r"[a-z](\d+)")  # MIMIC keeps study 50414267 in s50414267


def finders(root: Path, lister: Lister, moved: bool) -> tuple[Find, Find]:
    """Returns a lookup function for files, and one for folders.

    They list `root` only if a cell is not a path relative to it. If the images have `moved`, the
    cells may use another name for `root`.
    """
    name = () if moved else _parts(root.name)
    files = cache(lambda: lister.images_in(root))

    def folders() -> Iterable[str]:
        found: dict[str, None] = {}
        for path in files():
            while len(path := os.path.dirname(path)) > len(str(root)):
                found[path] = None
        return found

    return (
        _finder(root, name, os.path.isfile, files, _WITHOUT_EXTENSION),
        _finder(root, name, os.path.isdir, folders, _WITHOUT_LETTER),
    )


def _finder(
    root: Path,
    root_name: Parts,
    exists: Callable[[str], bool],
    below: Callable[[], Iterable[str]],
    short: re.Pattern[str],
) -> Find:
    @cache
    def listed() -> tuple[dict[str, Parts], int]:
        """Each path's components, and the most that any has. Top-level paths get `root_name`."""
        start = len(str(root))
        paths = {path: x if (x := _parts(path[start:]))[1:] else root_name + x for path in below()}
        return paths, max(map(len, paths.values()), default=1)

    @cache
    def by_end(length: int) -> dict[Parts, tuple[str, ...]]:
        """Indexes paths by their last components, so lookups stay fast if many share a name."""
        ends: dict[Parts, tuple[str, ...]] = {}
        for path, parts in listed()[0].items():
            end, name = parts[-length:], short.fullmatch(parts[-1])
            for key in (end, (*end[:-1], name[1])) if name else (end,):
                ends[key] = (*ends.get(key, ())[:1], path)
        return ends

    def find(cell: str) -> list[str]:
        if not (parts := _parts(cell)):
            return []
        if exists(path := os.path.normpath(os.path.join(root, cell.replace("\\", "/")))):
            return [path]
        # Match from the end, over as many components as both the cell and the path have.
        ends = by_end(min(len(parts), listed()[1]))
        return [path for at in range(len(parts)) for path in ends.get(parts[at:], ())][:2]

    return find


def _parts(path: str) -> Parts:
    comparable = unicodedata.normalize("NFC", path.replace("\\", "/")).casefold()
    return tuple([part for part in comparable.split("/") if part not in ("", ".")])
