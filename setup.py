"""Builds the package and, where GCC, clang or Zig exists, its CPU kernels."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("densenet_efficient/kernels/native/src")
COMPILERS = ("c++", "g++", "clang++")
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-shared"]
FLAGS += ["-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"]
AVX2 = ["-mavx2", "-mfma", "-mbmi"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# Such as linux-x86_64, macosx-11.0-arm64 or win-amd64. _PYTHON_HOST_PLATFORM overrides it.
TARGET = os.environ.get("_PYTHON_HOST_PLATFORM") or sysconfig.get_platform()
SYSTEM, MACHINE = TARGET.split("-")[0], TARGET.split("-")[-1]
if MACHINE == "universal2":  # torch has no such build
    MACHINE = platform.machine()
ARM = MACHINE in ("aarch64", "arm64")
BUILDS: dict[str, list[str]] = {"neon" if ARM else "portable": []}
if ARM and SYSTEM == "linux":
    BUILDS["neon"] = ["-fno-schedule-insns"]  # or GCC loads too early, and spills the 24 sums
if MACHINE in ("x86_64", "amd64"):
    BUILDS |= {"avx2": AVX2, "avx512": AVX512, "avx512bf16": [*AVX512, "-mavx512bf16"]}

EXTRAS = {
    "dicom": ["pydicom>=3"],
    "excel": ["openpyxl"],
    "hub": ["huggingface_hub", "safetensors"],
    "onnx": ["onnx", "onnxscript"],
    "peers": ["timm", "monai"],
    "runtimes": ["onnx", "onnxscript", "onnxruntime", "openvino", "nncf"],
    "safetensors": ["safetensors"],
    "tensorboard": ["tensorboard"],
    "triton": ["triton>=3.6; sys_platform == 'linux'"],
}
EXTRAS["test"] = [
    *(package for packages in EXTRAS.values() for package in packages if package != "nncf"),
    *(
        "pytest",
        "pytest-xdist",
        "hypothesis",
        "onnxruntime",
        "nibabel",
        "grad-cam",
        "higher",
        "peft",
        "captum",
        "accelerate",
        "lightning-fabric",
        "ninja",
        "build",
        "setuptools>=70.1",
    ),
]


def compiler() -> list[str]:
    """The command. MSVC lacks vector extensions, and MinGW's GCC misaligns AVX on the stack."""
    if named := os.environ.get("CXX"):
        return [word.strip('"') for word in shlex.split(named, posix=os.name != "nt")]
    native = sys.platform.replace("darwin", "macosx").startswith(SYSTEM)
    if native and SYSTEM != "win" and (found := next(filter(shutil.which, COMPILERS), None)):
        return [found, *(["-arch", MACHINE] if SYSTEM == "macosx" else [])]
    if find_spec("ziglang"):
        # With no target Zig would use every instruction that this processor has.
        system = {"win": "windows-gnu", "macosx": f"macos.{TARGET.split('-')[1]}"}.get(
            SYSTEM, "linux-gnu"
        )
        machine = "aarch64" if ARM else MACHINE.replace("amd64", "x86_64")
        return [sys.executable, "-m", "ziglang", "c++", "-target", f"{machine}-{system}", "-s"]
    return ["clang++"]


class BuildKernels(build_ext):
    """Compiles one source into a plain shared library for each instruction set, side by side."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + (".dll" if SYSTEM == "win" else ".so")

    def build_extension(self, ext: Extension) -> None:
        library = Path(self.get_ext_fullpath(ext.name))
        newest = max(path.stat().st_mtime for path in (*SOURCES.rglob("*"), Path(__file__)))
        if not self.force and library.exists() and library.stat().st_mtime > newest:
            return
        # Windows' linkers write more files beside the library.
        built = Path(self.build_temp, library.name)
        for path in (library, built):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
        flags = [*FLAGS, *([] if SYSTEM == "win" else ["-fPIC", "-pthread"])]
        flags += [*ext.extra_compile_args, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        flags += shlex.split(os.environ.get("LDFLAGS", ""))
        try:
            subprocess.run([*compiler(), *flags, *ext.sources, "-o", built], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"{error}. The package will work, but more slowly") from None
        shutil.move(built, library)


class AnyPythonWheel(bdist_wheel):
    """The libraries are loaded through ctypes, and use neither Python's headers nor torch's."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2].replace("universal2", MACHINE)


setup(
    name="densenet-efficient",
    version="0.2.0",
    description="A DenseNet for PyTorch with memory linear in depth, faster than the plain one",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=[*find_packages(include=["densenet_efficient*"]), "densenet_efficient.configs"],
    package_dir={"densenet_efficient.configs": "configs"},
    package_data={"densenet_efficient": ["py.typed"], "densenet_efficient.configs": ["*.yaml"]},
    include_package_data=False,
    install_requires=[
        "torch>=2.11",
        "torchvision>=0.26",
        "pyyaml>=6",
        "numpy",
        "pillow>=11",
        "filelock",
        "psutil",
        "tqdm",
        "matplotlib",
        "fonttools",
        "scikit-learn",
        "scipy",
        "tifffile",
        "imagecodecs",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["densenet-efficient = densenet_efficient.app.cli:main"]},
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
    ext_modules=[
        Extension(
            f"densenet_efficient.kernels.native.lib_{name}",
            sources=[(SOURCES / "kernels.cpp").as_posix()],
            depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
            extra_compile_args=flags,
            language="c++",
            optional=True,
        )
        for name, flags in BUILDS.items()
    ],
)
