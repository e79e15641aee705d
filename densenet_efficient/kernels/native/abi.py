"""Finds the compiled library that suits this processor, and calls it.

The structs marked "ABI" in src/ have only fields of 8 bytes, so each is passed as a tuple of its
fields in order: a float for a double, an int for an Index, a tensor or None for a pointer, and a
tuple for an array or an inner struct.
"""

import ctypes
import functools
import os
import platform
import struct
import sys
import warnings
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._torch import constant_when_compiled
from ..interface import three_axes

BUILD_VARIABLE = "DENSENET_EFFICIENT_ISA"
_ARM = platform.machine().lower() in ("aarch64", "arm64")
# Each build needs more CPU features than the previous one.
BUILDS = ("neon",) if _ARM else ("portable", "avx2", "avx512", "avx512bf16")
FOLDER = Path(__file__).parent
DTYPES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2}
TILE = 64
_FUNCTIONS = (
    "load store statistics finish conv conv_backward pool pool_backward prefer_huge_pages "
    "stem_conv stem_filter_grad stem_pool stem_pool_backward skips pack run_frozen multiply_add "
    "layer_norm_second unit_rows matmul lstm lstm_backward"
)


class Job(ctypes.Structure):
    """The first argument of every C++ function. Both Python and C++ write to its fields."""

    _fields_ = (
        ("batch", c_int64),
        ("size", c_int64 * 3),
        ("dtype", c_int64),
        ("threads", c_int64),
        ("parallel_for", c_void_p),
        ("fewest_tasks", c_int64),
        ("scratch", c_void_p),
        ("scratch_bytes", c_int64),
        ("skipping", c_int64),
    )


@functools.cache
def _parallel_for() -> int | None:
    """The address of torch's parallel loop, in the library that torch has already loaded."""
    on_macos = str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.dylib")
    name = {"win32": "torch_cpu.dll", "darwin": on_macos}.get(sys.platform, "libtorch_cpu.so")
    return ctypes.cast(ctypes.CDLL(name).torch_parallel_for, c_void_p).value


def new_job(
    dtype: torch.dtype, batch: int = 0, shape: Sequence[int] = (), threads: int | None = None
) -> Job:
    """Create a job that runs on `threads` of torch's threads, or by default on all of them."""
    threads = threads or torch.get_num_threads()
    return Job(batch, three_axes(shape), DTYPES[dtype], threads, _parallel_for(), sys.maxsize)


def _open(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for name in _FUNCTIONS.split():
        getattr(library, f"de_{name}").restype = c_int64
    return library


@functools.cache
def _survey() -> tuple[dict[str, ctypes.CDLL], str]:
    """The builds that can run here, and the reason to give if there are none."""
    suffix = "dll" if sys.platform == "win32" else "so"
    paths = {build: FOLDER / f"lib_{build}.{suffix}" for build in BUILDS}
    if not paths[BUILDS[0]].exists():
        return {}, "it was not compiled; install g++ or clang++, and reinstall the package"
    try:
        runnable = BUILDS[: _open(paths[BUILDS[0]]).de_cpu_level() + 1]
        _parallel_for()
        return {build: _open(paths[build]) for build in runnable if paths[build].exists()}, ""
    except (OSError, AttributeError) as error:
        return {}, f"its library does not load ({error}); reinstall the package"


def usable_builds() -> tuple[str, ...]:
    """The builds that were compiled and that this processor can run, the fastest last."""
    return tuple(_survey()[0])


@constant_when_compiled
def missing(announce: bool = False) -> str | None:
    """Return why no build can run, or None. With `announce`, also warn the user once."""
    reason = _survey()[1]
    if reason and announce:
        announce_missing()
    return reason or None


@functools.cache
def announce_missing() -> None:
    """Warn that the CPU kernels are missing. The cache limits this to one warning."""
    warnings.warn(
        "densenet_efficient is running without its CPU kernels. Results and the saving in memory "
        f"are the same, but it is about half as fast. The native backend is missing: {missing()}. "
        "(pip install -v shows why a build fails. DENSENET_EFFICIENT_BACKEND=torch hides this.)",
        RuntimeWarning,
        stacklevel=2,
    )


def chosen_build() -> str:
    builds = usable_builds()
    name = os.environ.get(BUILD_VARIABLE) or builds[-1]
    if name not in builds:
        raise RuntimeError(f"{BUILD_VARIABLE} is {name!r}; usable here: {', '.join(builds)}")
    return name


def library() -> ctypes.CDLL:
    return _survey()[0][chosen_build()]


def _words(fields: Sequence[Any], out: list[int]) -> list[int]:
    """Appends each field's 8 bytes, as an integer."""
    for field in fields:
        kind = type(field)
        if kind is int:
            out.append(field)
        elif kind is Tensor and (address := _torch.address(field)):
            out.append(address)
        elif isinstance(field, tuple):
            _words(field, out)
        elif field is None or kind is bool:
            out.append(field or 0)
        elif isinstance(field, float):
            out += struct.unpack("q", struct.pack("d", field))
        elif not isinstance(field, Tensor):
            out.append(field)
        elif (address := _torch.address(field)) or field.numel() == 0:
            out.append(address)
        else:
            raise RuntimeError(f"a tensor of size {tuple(field.shape)} has had its storage freed")
    return out


def encode(fields: Sequence[object]) -> bytes:
    """Encode a struct as bytes. The caller must keep the tensors that it points to alive."""
    words = _words(fields, [])
    return struct.pack(f"{len(words)}q", *words)


def prepare(arguments: Sequence[object]) -> list[bytes | c_int64]:
    """Convert arguments for ctypes. Structs are passed by reference."""
    return [encode(x) if isinstance(x, tuple) else c_int64(*_words([x], [])) for x in arguments]


def invoke(library: ctypes.CDLL, name: str, job: Job, prepared: Sequence[object]) -> int:
    return getattr(library, name)(ctypes.byref(job), *prepared)


def call(library: ctypes.CDLL, name: str, job: Job, prepared: Sequence[object]) -> None:
    """Call a kernel, allocating scratch memory and retrying for as long as it asks for more.

    The scratch is a tensor, so that memory measurements include it and it is freed with `job`.
    """
    while wanted := invoke(library, name, job, prepared):
        job.tensor, job.scratch_bytes = None, 0  # free the old scratch first
        job.tensor = torch.empty(wanted, dtype=torch.uint8, device="cpu")
        job.scratch, job.scratch_bytes = job.tensor.data_ptr(), wanted
