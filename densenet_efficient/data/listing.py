"""Finding image files under a folder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .._text import some

PICTURE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm"),
)
EXTENSIONS = (*PICTURE_EXTENSIONS, ".dcm", ".dicom")
_CLUTTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini", "__pycache__", "dicomdir")


def visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _CLUTTER]
    return sorted(kept, key=lambda entry: entry.name)


def is_dicom(path: str) -> bool:
    """By its mark, since scanners often write files without an extension."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(132)[128:] == b"DICM"


@dataclass
class Lister:
    """Follows links, and remembers those that it would not."""

    legacy: bool = False  # follow links to parents as far as a circle, and know no DICOM
    dangling: set[str] = field(default_factory=set)
    upward: set[str] = field(default_factory=set)

    def entries(self, folder: str | Path) -> list[os.DirEntry[str]]:
        return [e for e in visible_entries(folder) if not e.is_symlink() or self._follows(e.path)]

    def subfolders(self, folder: str | Path) -> list[Path]:
        return [Path(entry.path) for entry in self.entries(folder) if entry.is_dir()]

    def walk(self, folder: str | Path, parents: tuple[str, ...] = ()) -> Iterator[str]:
        """Visible files at any depth, in order."""
        if (real := os.path.realpath(folder)) in parents:
            return
        for entry in self.entries(folder):
            if os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
                yield from self.walk(entry.path, (*parents, real))
            else:
                yield entry.path

    def is_image(self, path: str) -> bool:
        if self.legacy:
            return path.lower().endswith(PICTURE_EXTENSIONS)
        return path.lower().endswith(EXTENSIONS) or is_dicom(path)

    def warnings(self) -> list[str]:
        kinds = {"leads nowhere": self.dangling, "leads to a folder above it": self.upward}
        return [
            f"skipped, as a link that {kind}: {some(sorted(links))}"
            for kind, links in kinds.items()
            if links
        ]

    def _follows(self, link: str) -> bool:
        if not os.path.exists(link):
            if link.lower().endswith(EXTENSIONS):
                return True  # it will be named among the broken images
            self.dangling.add(link)
            return False
        if self.legacy or not os.path.isdir(link):
            return True
        target = Path(link).resolve()
        above = Path(os.path.abspath(link)).parents
        if any(parent.resolve().is_relative_to(target) for parent in above):
            self.upward.add(link)
            return False
        return True
