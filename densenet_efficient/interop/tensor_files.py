"""The one reader of weight files and checkpoints: torch.save's two formats, and safetensors.

torch.load cannot serve. With weights_only it refuses a whole file for one unknown object, and from
torch 2.16 every file older than 1.6. It also ignores the archive's checksums.
"""

import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from pickle import UnpicklingError
from typing import BinaryIO, NamedTuple

from .._text import gib
from ..errors import InputError, is_out_of_memory
from .torch_pickle import TorchUnpickler

_OLD_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
# torch.save does not compress, and weights that someone has compressed shrink little.
_MOST_EXPANSION, _FREE_EXPANSION = 20, 2**26


class Contents(NamedTuple):
    value: object  # containers, plain values and CPU tensors, with `Skipped` for all else
    skipped: list[str]  # the names of what was not built


def read_tensor_file(path: Path) -> Contents:
    """Raises InputError for what is in the file, and OSError if it cannot be opened."""
    with path.open("rb") as file:
        start = file.read(32)
        file.seek(0)
        try:
            if start.startswith(b"PK\x03\x04"):
                return _read_archive(file)
            if _OLD_MAGIC in start:
                return _read_old_format(path.read_bytes())
            if start[8:9] == b"{":  # a length of eight bytes, then JSON
                from safetensors.torch import load

                return Contents(load(file.read()), [])
        except ImportError:
            raise InputError(f"reading {path} needs safetensors: pip install safetensors") from None
        except Exception as error:  # a damaged file can fail in any way
            if is_out_of_memory(error):
                size = gib(os.fstat(file.fileno()).st_size)
                raise MemoryError(f"out of memory while reading {path}, which has {size}") from None
            raise InputError(f"{path} is damaged: {_reason(error)}") from error
    found = f"starts with {start!r}" if start else "is empty"
    raise InputError(f"{path} is damaged, or is not from torch.save or safetensors: it {found}")


def _reason(error: Exception) -> str:
    if isinstance(error, EOFError):
        return "it ends too early"
    is_worded = isinstance(error, (UnpicklingError, zipfile.BadZipFile))
    return (str(error) if is_worded else f"{type(error).__name__}: {error}")[:300]


def _read_archive(file: BinaryIO) -> Contents:
    """Since torch 1.6: a zip of one folder, which holds data.pkl and data/KEY for each storage."""
    if not zipfile.is_zipfile(file):
        raise EOFError  # a zip's index is at its end
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        _check_sizes(entries, os.fstat(file.fileno()).st_size)
        if not any(entry.CRC for entry in entries):  # saved under set_crc32_options(False)
            for entry in entries:
                del entry.CRC
        named = {entry.filename.partition("/")[2]: entry for entry in entries}

        def read(name: str) -> bytes:
            with archive.open(named[name]) as record:
                return record.read(named[name].file_size)

        # Reading a record checks its checksum.
        others = {name: read(name) for name in named if not name.startswith("data/")}
        if "data.pkl" not in others:
            raise UnpicklingError(
                "torch.save did not write this zip; if it holds a file, unpack it"
            )
        room = sum(entry.file_size for entry in entries)
        unpickler = TorchUnpickler(io.BytesIO(others["data.pkl"]), room)
        value = unpickler.load()
        stored = ((name.removeprefix("data/"), read(name)) for name in named if name not in others)
        unpickler.fill(stored, others.get("byteorder", b"little").decode())
    return Contents(value, unpickler.skipped)


def _check_sizes(entries: list[zipfile.ZipInfo], size: int) -> None:
    if any(e.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries):
        raise UnpicklingError("it is compressed in a way that torch does not read")
    packed, unpacked = sum(e.compress_size for e in entries), sum(e.file_size for e in entries)
    if packed > size or unpacked > max(_MOST_EXPANSION * size, _FREE_EXPANSION):
        raise UnpicklingError(f"its {size} bytes claim to hold {max(packed, unpacked)}")


def _read_old_format(content: bytes) -> Contents:
    """Three pickles of header, the object, its storages' keys, and then each length and storage."""
    stream = io.BytesIO(content)
    for _ in range(3):
        TorchUnpickler(stream).load()
    unpickler = TorchUnpickler(stream, len(content))
    value = unpickler.load()

    def stored() -> Iterator[tuple[str, bytes]]:
        for key in TorchUnpickler(stream).load():
            storage, length = unpickler.storages[key], int.from_bytes(stream.read(8), "little")
            if length > len(storage):
                raise UnpicklingError("it gives two lengths for one storage")
            yield key, stream.read(length * storage.itemsize)

    unpickler.fill(stored(), "little")
    return Contents(value, unpickler.skipped)
