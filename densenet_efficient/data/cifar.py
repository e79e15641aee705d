"""CIFAR-10 and CIFAR-100: Python or binary version, unpacked or still in the archive."""

import lzma
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from ..errors import InputError
from .examples import Source, checked_labels, first_with, join
from .pickles import read_pickle

MAX_MEMBER_BYTES = 2**30  # the largest official file has 155 MB
_IMAGE_BYTES = 3 * 32 * 32

CIFAR10_CLASSES = [
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
]


@dataclass(frozen=True)
class Cifar:
    num_classes: int
    train: tuple[str, ...]
    test: str
    folders: tuple[str, ...]
    meta: str
    names_file: str  # the binary version's class names
    key_prefix: str
    label_bytes: int  # before each binary image; the last is the label that is used

    def find(self, path: Path) -> Path | None:
        """The folder of batch files or the archive, at `path` or directly in it."""
        if path.is_file():
            return path if self._is_my_archive(path) else None
        names = [name + end for name in (*self.train, self.test) for end in ("", ".bin")]
        folder = first_with([path, *(path / name for name in self.folders)], names)
        archives = (
            path / f"cifar-{self.num_classes}-{version}{end}"
            for version in ("python", "binary")
            for end in (".tar.gz", ".tgz", ".tar")
        )
        return folder or next((archive for archive in archives if archive.is_file()), None)

    def read(self, path: Path) -> Source:
        files = self._read_files(path)
        batches = (*self.train, self.test)
        end = "" if any(name in files for name in batches) else ".bin"
        if missing := [name + end for name in batches if name + end not in files]:
            raise InputError(f"{path} lacks {', '.join(missing)}; use a complete copy")
        if end and len({len(files[name + end]) for name in self.train}) > 1:
            # Cut at the end of a record, a binary batch is well formed but for its length.
            sizes = {name + end: len(files[name + end]) for name in self.train}
            short = min(sizes, key=sizes.__getitem__)
            if max(sizes.values()) - sizes[short] > self.label_bytes + _IMAGE_BYTES:
                raise InputError(
                    f"{path / short} is truncated: it has {sizes[short]} bytes and another batch "
                    f"has {max(sizes.values())}; replace it with a whole copy"
                )
        parse = self._parse_binary if end else self._parse_pickle
        parts = []
        for name in batches:
            where = str(path / (name + end))
            rows, labels = parse(files.pop(name + end), where)
            labels = checked_labels(labels, len(rows), range(self.num_classes), where)
            parts.append((rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels))
        return Source(self._classes(files, path), join(parts[:-1]), join(parts[-1:]))

    def _wanted(self) -> set[str]:
        batches = {name + end for name in (*self.train, self.test) for end in ("", ".bin")}
        return batches | {self.meta, self.names_file}

    def _is_my_archive(self, path: Path) -> bool:
        with _archive(path) as archive:
            names = (PurePosixPath(member.name).name for member in archive if member.isfile())
            first = next((n for n in names if any(n in kind._wanted() for kind in _KINDS)), None)
        return first in self._wanted()

    def _read_files(self, path: Path) -> dict[str, bytes]:
        wanted = self._wanted()
        if path.is_dir():
            return {name: (path / name).read_bytes() for name in wanted if (path / name).is_file()}
        # Members are read into memory. Nothing is extracted, so no name can reach the disk.
        files = {}
        with _archive(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name not in wanted or not member.isfile():
                    continue
                if member.size > MAX_MEMBER_BYTES:
                    raise InputError(f"{path}: {name} is over the limit of 1 GiB for a batch")
                if file := archive.extractfile(member):
                    files[name] = file.read()
            while archive.fileobj and archive.fileobj.read(2**20):
                pass  # gzip verifies its checksum only at the very end
        return files

    def _parse_pickle(self, content: bytes, where: str) -> tuple[np.ndarray, object]:
        batch = read_pickle(content, where)
        rows = batch.get("data")
        is_bytes = isinstance(rows, np.ndarray) and rows.dtype == np.uint8
        if rows is None or not is_bytes or rows.shape[1:] != (_IMAGE_BYTES,):
            raise InputError(f"{where}: 'data' must be a uint8 array of N x {_IMAGE_BYTES}")
        return rows, batch.get(f"{self.key_prefix}labels")

    def _parse_binary(self, content: bytes, where: str) -> tuple[np.ndarray, object]:
        record = self.label_bytes + _IMAGE_BYTES
        if len(content) % record or not content:
            raise InputError(
                f"{where} is truncated: {len(content)} bytes are not a whole number of "
                f"{record}-byte records; replace it with a whole copy"
            )
        records = np.frombuffer(content, np.uint8).reshape(-1, record)
        return records[:, self.label_bytes :], records[:, self.label_bytes - 1]

    def _classes(self, files: dict[str, bytes], path: Path) -> list[str]:
        if self.meta in files:
            where = path / self.meta
            names = read_pickle(files[self.meta], str(where)).get(f"{self.key_prefix}label_names")
        elif self.names_file in files:
            where = path / self.names_file
            names = files[self.names_file].decode("utf-8-sig", "replace").split()
        else:
            return CIFAR10_CLASSES if self.num_classes == 10 else list(map(str, range(100)))
        if not isinstance(names, list) or [type(n) for n in names] != [str] * self.num_classes:
            raise InputError(f"{where} must list {self.num_classes} class names")
        return names


@contextmanager
def _archive(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path) as archive:
            yield archive
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError):
        advice = "fetch it again, or name a data folder"
        raise InputError(f"{path} is not a whole tar archive; {advice}") from None


CIFAR10 = Cifar(
    num_classes=10,
    train=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test="test_batch",
    folders=("cifar-10-batches-py", "cifar-10-batches-bin"),
    meta="batches.meta",
    names_file="batches.meta.txt",
    key_prefix="",
    label_bytes=1,
)
CIFAR100 = Cifar(
    num_classes=100,
    train=("train",),
    test="test",
    folders=("cifar-100-python", "cifar-100-binary"),
    meta="meta",
    names_file="fine_label_names.txt",
    key_prefix="fine_",
    label_bytes=2,
)
_KINDS = (CIFAR10, CIFAR100)
