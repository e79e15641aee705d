"""The one reader of weight files and checkpoints: torch.save's two formats, and safetensors.

torch.load cannot serve. With weights_only it refuses a whole file for one unknown object, and from
torch 2.16 every file older than 1.6. It also ignores the archive's checksums.
"""

import io
import os
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, is_out_of_memory
from .torch_pickle import StorageId, TorchUnpickler

_OLD_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
# torch.save does not compress, and weights that someone has compressed shrink little.
_MOST_EXPANSION, _FREE_EXPANSION = 20, 2**26


@dataclass(frozen=True)
class Contents:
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
                return _read_old_format(file.read())
            if start[8:9] == b"{":  # a length of eight bytes, then JSON
                return _read_safetensors(file.read())
        except ImportError:
            raise InputError(f"reading {path} needs safetensors: pip install safetensors") from None
        except Exception as error:  # a damaged file can fail in any way
            if is_out_of_memory(error):
                raise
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
        records = {}
        for entry in entries:
            with archive.open(entry) as record:
                records[entry.filename.partition("/")[2]] = _copy(record.read(entry.file_size))
    if "data.pkl" not in records:
        raise UnpicklingError("torch.save did not write this zip; if it holds a file, unpack it")
    order = records["byteorder"].numpy().tobytes().decode() if "byteorder" in records else "little"
    unswapped = set(records) if order != sys.byteorder else set()

    def read_storage(storage: StorageId) -> Tensor:
        name = f"data/{storage.key}"
        if name not in records or len(records[name]) < storage.nbytes:
            raise UnpicklingError(f"it lacks the {storage.nbytes} bytes that it promises in {name}")
        if name in unswapped:
            unswapped.remove(name)
            records[name].untyped_storage().byteswap(storage.dtype)
        return records[name][: storage.nbytes]

    unpickler = TorchUnpickler(io.BytesIO(records["data.pkl"].numpy().tobytes()), read_storage)
    return Contents(unpickler.load(), unpickler.skipped)


def _check_sizes(entries: list[zipfile.ZipInfo], size: int) -> None:
    if any(e.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries):
        raise UnpicklingError("it is compressed in a way that torch does not read")
    packed, unpacked = sum(e.compress_size for e in entries), sum(e.file_size for e in entries)
    if packed > size or unpacked > max(_MOST_EXPANSION * size, _FREE_EXPANSION):
        raise UnpicklingError(f"its {size} bytes claim to hold {max(packed, unpacked)}")


def _read_old_format(content: bytes) -> Contents:
    """Three pickles of header, the object, its storages' keys, and then each length and storage."""
    stream = io.BytesIO(content)
    # Only the object's pickle says how wide a storage's numbers are, so it is read twice.
    promised: dict[str, StorageId] = {}

    def note(storage: StorageId) -> None:
        promised.setdefault(storage.key, storage)

    for _ in range(3):
        TorchUnpickler(stream, note).load()
    start = stream.tell()
    TorchUnpickler(stream, note).load()
    storages = {}
    for key in TorchUnpickler(stream, note).load():
        storage, length = promised[key], int.from_bytes(stream.read(8), "little")
        if storage.nbytes > len(content) - stream.tell():
            raise UnpicklingError(f"it ends before the {storage.nbytes} bytes of a storage do")
        if length * storage.dtype.itemsize != storage.nbytes:
            raise UnpicklingError("it gives two lengths for one storage")
        storages[key] = _copy(stream.read(storage.nbytes))
        if sys.byteorder != "little":
            storages[key].untyped_storage().byteswap(storage.dtype)
    stream.seek(start)
    unpickler = TorchUnpickler(stream, lambda storage: storages[storage.key])
    return Contents(unpickler.load(), unpickler.skipped)


def _read_safetensors(content: bytes) -> Contents:
    from safetensors.torch import load

    return Contents(load(content), [])


def _copy(content: bytes) -> Tensor:
    """In torch's own memory, which is writable and aligned as its kernels expect."""
    tensor = torch.empty(len(content), dtype=torch.uint8, device="cpu")
    tensor.numpy()[:] = np.frombuffer(content, np.uint8)
    return tensor
