"""Finds the compiled library that suits this processor, and declares what it exports."""

import ctypes
import functools
import os
import platform
import sys
import warnings
from ctypes import POINTER, Structure, c_double, c_int64, c_void_p
from pathlib import Path

import torch

BUILD_VARIABLE = "DENSENET_EFFICIENT_ISA"
_ARM = platform.machine().lower() in ("aarch64", "arm64")
# Each needs more than the one before.
BUILDS = ("neon",) if _ARM else ("portable", "avx2", "avx512", "avx512bf16")
FOLDER = Path(__file__).parent
DTYPES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2}
TILE = 64

Axes = c_int64 * 3


def _fields(*groups: tuple[type, str]) -> list[tuple[str, type]]:
    """From each type and the names of the fields in a row that have it."""
    return [(name, kind) for kind, names in groups for name in names.split()]


class Threads(Structure):
    _fields_ = _fields((c_int64, "count"), (c_void_p, "run"), (c_int64, "fewest_tasks"))


class Job(Structure):
    _fields_ = _fields(
        (c_int64, "batch"),
        (Axes, "size"),
        (c_int64, "dtype"),
        (Threads, "threads"),
        (c_void_p, "scratch"),
        (c_int64, "scratch_bytes"),
    )


class View(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "tile_stride channels"))


class Strided(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "image_stride channel_stride position_stride"))


class Activation(Structure):
    _fields_ = _fields((c_int64, "kind"), (c_double, "a b"))


class Norm(Structure):
    _fields_ = _fields(
        (c_void_p, "mean var weight bias"),
        (c_double, "eps"),
        (c_int64, "batch"),
        (Activation, "activation"),
    )


class Pending(Structure):
    _fields_ = _fields((View, "sums values"), (c_void_p, "mean p q"))


class NormGrads(Structure):
    _fields_ = _fields((c_void_p, "weight bias"))


class Filter(Structure):
    _fields_ = _fields(
        (c_void_p, "data"),
        (c_int64, "output_stride input_stride tap_stride"),
        (Axes, "size dilation"),
    )


class Window(Structure):
    _fields_ = _fields((c_int64, "maximum"), (Axes, "size stride padding"))


class StemInput(Structure):
    _fields_ = _fields(
        (c_void_p, "data"),
        (c_int64, "channels image_stride channel_stride"),
        (Axes, "size tap_stride position_stride"),
    )


class LayerNormSecond(Structure):
    _fields_ = _fields(
        (c_int64, "rows width parts"), (c_double, "eps"), (c_void_p, "x g u w v s dx dg dw")
    )


class UnitRows(Structure):
    _fields_ = _fields(
        (c_int64, "rows width"), (c_double, "eps"), (c_void_p, "x y norms dy d_norms")
    )


class Matrix(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "rows cols row_stride col_stride"))


class Steps(Structure):
    _fields_ = _fields(
        (POINTER(c_int64), "sizes"),
        (c_int64, "count rows width descending"),
        (c_double, "eps"),
        (c_void_p, "weight affine from_input from_hidden hidden_before cell_before"),
        (c_void_p, "hidden cell out"),
    )


class Slot(Structure):
    _fields_ = _fields((c_int64, "buffer stride first_channel"))


class Stage(Structure):
    _fields_ = _fields(
        (c_int64, "kind inputs outputs"),
        (Axes, "size stride padding dilation"),
        (Slot, "source target"),
        (c_void_p, "scale shift weights bias"),
        (Activation, "before after"),
    )


class Program(Structure):
    _fields_ = _fields(
        (POINTER(Stage), "stages"), (c_int64, "count inputs outputs"), (Slot, "first last")
    )


# Each also takes a Job first. Structures go by reference.
_SIGNATURES: dict[str, tuple[type, ...]] = {
    "de_load": (Strided, View, c_int64),
    "de_store": (View, Strided, c_int64),
    "de_statistics": (View, c_void_p, c_void_p),
    "de_finish": (Pending,),
    "de_conv": (View, Norm, Filter, View, c_void_p, c_void_p),
    "de_conv_backward": (Norm, Filter, Pending, Pending, c_int64, c_void_p, NormGrads),
    "de_pool": (View, Norm, Window, View),
    "de_pool_backward": (Norm, Window, View, Pending, NormGrads),
    "de_stem_conv": (StemInput, *[c_void_p] * 5),
    "de_stem_filter_grad": (StemInput, c_void_p, c_void_p),
    "de_stem_pool": (c_void_p, Norm, Window, c_void_p),
    "de_stem_pool_backward": (c_void_p, Norm, Window, c_void_p, c_void_p, NormGrads),
    "de_pack": (Stage, c_void_p, c_void_p),
    "de_run_frozen": (Program, Strided, Strided),
    "de_prefer_huge_pages": (c_int64, c_int64),
    "de_multiply_add": (c_void_p, c_int64),
    "de_layer_norm_second": (LayerNormSecond,),
    "de_unit_rows": (UnitRows,),
    "de_matmul": (Matrix, Matrix, Matrix, c_int64),
    "de_lstm": (Steps, c_int64),
    "de_lstm_backward": (Steps, c_void_p, c_void_p, c_void_p),
}


@functools.cache
def _parallel_for() -> int | None:
    """The address of torch's parallel loop, in the library that torch has already loaded."""
    on_macos = str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.dylib")
    name = {"win32": "torch_cpu.dll", "darwin": on_macos}.get(sys.platform, "libtorch_cpu.so")
    return ctypes.cast(ctypes.CDLL(name).torch_parallel_for, c_void_p).value


def threads(count: int | None = None) -> Threads:
    """That many of torch's threads, or all."""
    return Threads(count or torch.get_num_threads(), _parallel_for(), sys.maxsize)


@functools.cache
def _open(build: str) -> ctypes.CDLL | None:
    path = FOLDER / f"lib_{build}{'.dll' if sys.platform == 'win32' else '.so'}"
    if not path.exists():
        return None
    library = ctypes.CDLL(str(path))
    for name, types in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = [POINTER(t) if issubclass(t, Structure) else t for t in (Job, *types)]
        function.restype = c_int64
    return library


@functools.cache
def _survey() -> tuple[tuple[str, ...], str]:
    """The builds that can run here, and the reason to give if there are none."""
    try:
        first = _open(BUILDS[0])
        if first is None:
            return (), "it was not compiled; install g++ or clang++, and reinstall the package"
        _parallel_for()
        return tuple(name for name in BUILDS[: first.de_cpu_level() + 1] if _open(name)), ""
    except (OSError, AttributeError) as error:
        return (), f"its library does not load ({error}); reinstall the package"


def usable_builds() -> tuple[str, ...]:
    """The builds that were compiled and that this processor can run, the fastest last."""
    return _survey()[0]


def missing() -> str | None:
    return _survey()[1] or None


@functools.cache
def announce_missing() -> None:
    """Tell the user, once."""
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
    opened = _open(chosen_build())
    assert opened is not None
    return opened


def call(library: ctypes.CDLL, name: str, job: Job, *arguments: object) -> None:
    """Scratch is a tensor, so that it is measured with the rest and ends with `job`."""
    while wanted := getattr(library, name)(job, *arguments):
        job.tensor, job.scratch_bytes = None, 0  # the old one goes first
        job.tensor = torch.empty(wanted, dtype=torch.uint8, device="cpu")
        job.scratch, job.scratch_bytes = job.tensor.data_ptr(), wanted
