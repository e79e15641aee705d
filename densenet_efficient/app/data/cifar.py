"""CIFAR-10 and CIFAR-100: Python or binary version, unpacked or still in the archive."""

import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from ...errors import InputError, reading
from .arrays import Part, from_parts, labelled
from .examples import Source
from .pickles import read_pickle

MAX_MEMBER_BYTES = 2**30  # the largest official file has 155 MB
_IMAGE_BYTES = 3 * 32 * 32
_NOT_A_TAR = "is not an intact tar archive; fetch it again, or name a data folder"

CIFAR10_CLASSES = [
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
]


@dataclass(frozen=True)
class Cifar:
    num_classes: int
    batches: tuple[str, ...]  # the last is for testing
    folders: tuple[str, ...]
    meta: str
    names_file: str  # the binary version's class names
    key_prefix: str
    label_bytes: int  # label bytes before each binary image; the last one is used

    @property
    def batch_files(self) -> list[str]:
        return [name + end for name in self.batches for end in ("", ".bin")]

    @property
    def files(self) -> set[str]:
        return {*self.batch_files, self.meta, self.names_file}

    def archive(self, path: Path) -> Path | None:
        """Finds this data set's archive: `path` itself, or a file directly inside that folder."""
        if path.is_file():
            with reading(path, _NOT_A_TAR), tarfile.open(path) as archive:
                names = (PurePosixPath(member.name).name for member in archive if member.isfile())
                first = next((x for x in names if x in CIFAR10.files | CIFAR100.files), None)
            return path if first in self.files else None
        archives = (
            path / f"cifar-{self.num_classes}-{version}{end}"
            for version in ("python", "binary")
            for end in (".tar.gz", ".tgz", ".tar")
        )
        return next(filter(Path.is_file, archives), None)

    def read(self, path: Path) -> Source:
        files = self._read_files(path)
        end = "" if files.keys() & self.batches else ".bin"
        names = [name + end for name in self.batches]
        if missing := [name for name in names if name not in files]:
            raise InputError(f"{path} lacks {', '.join(missing)}; use a complete copy")
        # A binary batch that is truncated between two records can be detected only by its length.
        sizes = {name: len(files[name]) for name in names[:-1]}
        short, full = min(sizes, key=sizes.__getitem__), max(sizes.values())
        if end and full - sizes[short] > self.label_bytes + _IMAGE_BYTES:
            raise InputError(
                f"{path / short} is truncated: it has {sizes[short]} bytes and another batch "
                f"has {full}; replace it with an intact copy"
            )
        parts = [self._batch(files.pop(name), path / name) for name in names]
        return from_parts(self._classes(files, path), parts)

    def _read_files(self, path: Path) -> dict[str, bytes]:
        if path.is_dir():
            return {x: (path / x).read_bytes() for x in self.files if (path / x).is_file()}
        # Members are read into memory. Nothing is extracted, so their paths cannot do harm.
        files = {}
        with reading(path, _NOT_A_TAR), tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in self.files and member.isfile() and (file := archive.extractfile(member)):
                    if member.size > MAX_MEMBER_BYTES:
                        raise InputError(f"{path}: {name} is over the limit of 1 GiB for a batch")
                    files[name] = file.read()
            while archive.fileobj and archive.fileobj.read(2**20):
                pass  # gzip verifies its checksum only at the very end
        return files

    def _batch(self, content: bytes, where: Path) -> Part:
        labels: object
        if where.suffix == ".bin":
            record = self.label_bytes + _IMAGE_BYTES
            if len(content) % record or not content:
                raise InputError(
                    f"{where} is truncated: {len(content)} bytes are not a whole number of "
                    f"{record}-byte records; replace it with an intact copy"
                )
            records = np.frombuffer(content, np.uint8).reshape(-1, record)
            rows, labels = records[:, self.label_bytes :], records[:, self.label_bytes - 1]
        else:
            batch = read_pickle(content, where)
            data, labels = batch.get("data"), batch.get(f"{self.key_prefix}labels")
            rows = data if isinstance(data, np.ndarray) else np.empty(0, np.uint8)
            if rows.dtype != np.uint8 or rows.shape[1:] != (_IMAGE_BYTES,):
                raise InputError(f"{where}: 'data' must be a uint8 array of N x {_IMAGE_BYTES}")
        images = rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return labelled(images, labels, self.num_classes, where)

    def _classes(self, files: dict[str, bytes], path: Path) -> list[str]:
        if self.meta in files:
            where = path / self.meta
            names = read_pickle(files[self.meta], where).get(f"{self.key_prefix}label_names")
        elif self.names_file in files:
            where = path / self.names_file
            names = files[self.names_file].decode("utf-8-sig", "replace").split()
        else:
            return CIFAR10_CLASSES if self.num_classes == 10 else list(map(str, range(100)))
        if not isinstance(names, list) or [type(n) for n in names] != [str] * self.num_classes:
            raise InputError(f"{where} must list {self.num_classes} class names")
        return names


CIFAR10 = Cifar(
    num_classes=10,
    batches=(*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"),
    folders=("cifar-10-batches-py", "cifar-10-batches-bin"),
    meta="batches.meta",
    names_file="batches.meta.txt",
    key_prefix="",
    label_bytes=1,
)
CIFAR100 = Cifar(
    num_classes=100,
    batches=("train", "test"),
    folders=("cifar-100-python", "cifar-100-binary"),
    meta="meta",
    names_file="fine_label_names.txt",
    key_prefix="fine_",
    label_bytes=2,
)
