"""Reads all weight files and checkpoints: torch.save's two formats, and safetensors."""

import io
import zipfile
from pathlib import Path
from pickle import UnpicklingError
from typing import BinaryIO

import torch

from .._text import gib
from ..errors import InputError, is_out_of_memory
from .torch_pickle import Contents, ForcedRefusal, Skipped, restricted_load

_OLD_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
# Limits on how far an archive may expand. torch.save does not compress, and weights compress
# poorly, so a valid file stays below them.
_MAX_EXPANSION, _FREE_EXPANSION = 20, 2**26
_IS_FOLDER = 0x10  # in an entry's attributes


def read_tensor_file(path: Path) -> Contents:
    """Read a file. Raises InputError if it is invalid, and OSError if it cannot be opened."""
    with path.open("rb") as file:
        start, size = file.read(32), path.stat().st_size
        try:
            if start.startswith(b"PK\x03\x04"):
                return _read_archive(file, size)
            if _OLD_MAGIC in start:
                # Given a real file, torch would first try to unpack it as a tar archive.
                return restricted_load(io.BytesIO(path.read_bytes()), size)
            if start[8:9] == b"{":  # a length of eight bytes, then JSON
                from safetensors.torch import load

                return Contents(load(path.read_bytes()), [])
        except ImportError:
            raise InputError(f"reading {path} needs safetensors: pip install safetensors") from None
        except ForcedRefusal as error:
            raise InputError(
                f"torch refuses {path} because TORCH_FORCE_WEIGHTS_ONLY_LOAD is set: the file "
                "holds objects other than tensors, is from before torch 1.6, or is damaged. Unset "
                "the variable to read it with this package's allow-list, which also runs no code"
            ) from error
        except Exception as error:  # a damaged file can fail in any way
            if is_out_of_memory(error):
                message = f"out of memory while reading {path}, which has {gib(size)}"
                raise MemoryError(message) from None
            reason = " ".join(str(error).split())[:300] or "it ends too early"
            raise InputError(f"{path} is damaged: {reason}") from error
    found = f"starts with {start!r}" if start else "is empty"
    raise InputError(f"{path} is damaged, or is not from torch.save or safetensors: it {found}")


def _read_archive(file: BinaryIO, size: int) -> Contents:
    """Check the archive's sizes and checksums, which torch.load does not do, and then load it."""
    if not zipfile.is_zipfile(file):
        raise EOFError  # a zip's index is at its end
    with zipfile.ZipFile(file) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        claimed = sum(max(entry.file_size, entry.compress_size) for entry in entries)
        if claimed > max(_MAX_EXPANSION * size, _FREE_EXPANSION):
            raise UnpicklingError(f"its {size} bytes claim to hold {claimed}")
        for entry in entries:
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UnpicklingError("it is compressed in a way that torch does not read")
            if entry.external_attr & _IS_FOLDER:  # torch would return uninitialised memory
                raise UnpicklingError(f"{entry.filename} is marked as a folder")
        if not any(entry.filename.endswith("/data.pkl") for entry in entries):
            raise UnpicklingError("torch.save did not write this zip; unpack it")
        # A file that was saved under set_crc32_options(False) has no checksums.
        if any(entry.CRC for entry in entries) and (name := archive.testzip()):
            raise UnpicklingError(f"Bad CRC or header for {name}")
    file.seek(0)
    # Before 2.16, torch.load hands such an archive to torch.jit.load, which runs its code.
    if "constants.pkl" in torch.PyTorchFileReader(file).get_all_records():
        return Contents(Skipped(), ["a TorchScript module"])
    file.seek(0)
    return restricted_load(file, claimed)
