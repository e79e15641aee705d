"""Importing and installing."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import densenet_efficient
from tests.support import needs_native

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd, **variables):
    environment = {**os.environ, "PYTHONPATH": "", **variables}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_loads_and_changes_little():
    program = """
import os, random, sys, warnings, torch
def state():
    return (dict(os.environ), torch.get_num_threads(), torch.get_default_dtype(), random.getstate(),
            torch.get_rng_state().tolist(), list(warnings.filters), torch.backends.cudnn.benchmark)
before = state()
import densenet_efficient, densenet_efficient.nn
assert state() == before
print([m for m in ("matplotlib", "timm", "triton", "monai", "torchvision") if m in sys.modules])
"""
    assert python("-c", program, cwd=ROOT).strip() == "[]"


def test_training_loads_no_other_command_and_none_of_our_triton_kernels(tmp_path):
    program = f"""
import sys
from densenet_efficient.app.cli import main
flags = "train --config demo --n_epochs 1 --device cpu --save".split()
assert main([*flags, {str(tmp_path)!r}]) == 0
print([m for m in sys.modules if m.endswith(("app.benchmark", "app.cli.export", "triton.kernels"))])
"""
    assert python("-c", program, cwd=ROOT).splitlines()[-1] == "[]"


def test_the_public_surface():
    assert set(densenet_efficient.__all__) == {
        *(
            "DenseNet",
            "DenseBlock",
            "Transition",
            "SharedStorage",
            "MemoryFallbackWarning",
            "concat_bn_relu",
        ),
        *(
            "explain",
            "use_backend",
            "use_route",
            "measure_memory",
            "largest_batch",
            "convert",
            "load_weights",
        ),
        "freeze",
        *(f"densenet{depth}" for depth in (121, 161, 169, 201, 264)),
    }


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [pytest.param(True, marks=needs_native), False])
def test_a_wheel_from_the_sdist_trains_elsewhere(tmp_path, compiler):
    pytest.importorskip("build")
    source, site, elsewhere = (tmp_path / name for name in ("source", "site", "elsewhere"))
    for folder in ("densenet_efficient", "configs"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.so", "*.pyc")
        )
    for file in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / file, source)
    missing = {} if compiler else dict.fromkeys(("CC", "CXX", "LDSHARED"), "no-such-compiler")
    python("-m", "build", "--no-isolation", cwd=source, **missing)

    with zipfile.ZipFile(next(source.glob("dist/*-py3-none-*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "densenet_efficient/py.typed").exists()
    elsewhere.mkdir()
    # -S leaves out the hook by which an editable install would answer instead.
    paths = os.pathsep.join([str(site), sysconfig.get_path("purelib"), *filter(None, sys.path[1:])])
    command = ["-S", "-m", "densenet_efficient", "train", "--config", "demo", "--n_epochs", "1"]
    output = python(*command, "--device", "cpu", cwd=elsewhere, PYTHONPATH=paths)
    assert ("native" in output.replace("not native", "")) == compiler
    assert list(elsewhere.rglob("model.pt"))
