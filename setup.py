"""Builds the package and, where a C++ compiler with OpenMP exists, its CPU kernels."""

import copy
import os
import platform
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("densenet_efficient/kernels/native/src")
FLAGS = ["-std=c++17", "-O2", "-g0", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno"]
FLAGS += ["-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
BUILDS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    BUILDS |= {"avx2": AVX2, "avx512": AVX512, "avx512bf16": [*AVX512, "-mavx512bf16"]}

EXTRAS = {
    "onnx": ["onnx", "onnxscript"],
    "peers": ["timm", "monai"],
    "safetensors": ["safetensors"],
    "svhn": ["scipy"],
    "tensorboard": ["tensorboard"],
    "triton": ["triton>=3.6; sys_platform == 'linux'"],
}
EXTRAS["test"] = [
    *(package for packages in EXTRAS.values() for package in packages),
    *(
        "pytest",
        "pytest-xdist",
        "hypothesis",
        "onnxruntime",
        "grad-cam",
        "higher",
        "build",
        "setuptools>=70.1",
    ),
]


class BuildKernels(build_ext):
    """Compiles one source once for each instruction set, side by side."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extension(self, ext: Extension) -> None:
        # Object files are named after the source, so each build needs a folder of its own.
        builder = copy.copy(self)
        builder.build_temp = os.path.join(self.build_temp, ext.name)
        build_ext.build_extension(builder, ext)


setup(
    name="densenet-efficient",
    version="0.1.0",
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
        "pillow>=10.1",
        "filelock",
        "psutil",
        "tqdm",
        "matplotlib",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["densenet-efficient = densenet_efficient.cli:main"]},
    cmdclass={"build_ext": BuildKernels},
    # Plain shared libraries, loaded through ctypes: they use neither Python's nor torch's headers.
    ext_modules=[
        Extension(
            f"densenet_efficient.kernels.native.lib_{name}",
            sources=[(SOURCES / "kernels.cpp").as_posix()],
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-fopenmp"],
            language="c++",
            optional=True,
        )
        for name, flags in BUILDS.items()
    ],
)
