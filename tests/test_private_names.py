"""A release of torch may drop any private name."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from densenet_efficient import _torch

ROOT = Path(__file__).parents[1]
# One process imports torch, and a fork of it imports the package without each name in turn. torch
# itself needs most of them, so the name comes back once the package has looked for it.
PROGRAM = """
import copy, functools, importlib, os, sys, traceback, warnings
from unittest import mock
import torch, torch._dynamo

def without(name):
    home, path = name.split(":")
    *parents, last = path.split(".")
    owner = functools.reduce(getattr, parents, importlib.import_module(home))
    with mock.patch.object(owner, last, None, create=True):
        import densenet_efficient as de
    assert not de._torch.PROBED[name]

    torch.manual_seed(0)
    model = de.DenseNet(2, (2, 2), small_inputs=False).double()
    x = torch.randn(2, 3, 16, 16).double()
    plain = torch.nn.Sequential(*copy.deepcopy(model).features)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        de.measure_memory(lambda: model.features(x).square().sum().backward())
        de.nn.L2Normalize()(de.nn.LayerNorm(16).double()(x)).sum().backward()
        de.nn.LayerNormLSTM(16, 2).double()(x[0])[0].sum().backward()
        de.concat_bn_relu([x.clone().requires_grad_()], None, None, training=True).sum().backward()
        with de.kernels.accelerator.as_on_accelerator.set(True):
            copy.deepcopy(model)(x).sum().backward()
        with de.use_backend("torch"), de.kernels.accelerator.as_on_accelerator.set(True):
            copy.deepcopy(model)(x)
        route = de.explain(model, x)[0].route
    with de.use_route("plain"):
        plain(x).square().sum().backward()
    state = lambda m: [*(p.grad for p in m.parameters()), *m.buffers()]
    torch.testing.assert_close(state(model.features), state(plain))
    said = {w.category for w in caught if last in str(w.message)}
    assert (de.MemoryFallbackWarning in said) == (route == "plain"), said
    unused = last in ("_profiler_enabled", "BackendCompilerFailed") or "cudnn" in last
    assert said or unused, "no warning"

for name in sys.argv[1:]:
    if not os.fork():
        try:
            without(name)
            print("survives", name, flush=True)
        except BaseException:
            print("FAILS", name, traceback.format_exc(), flush=True)
        os._exit(0)
    os.wait()
"""


def test_this_torch_has_them_all():
    assert all(_torch.PROBED.values()) and _torch.missing_name() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_without_each_in_turn():
    command = [sys.executable, "-c", PROGRAM, *_torch.PROBED]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout.count("survives") == len(_torch.PROBED), done.stdout + done.stderr


def test_no_other_module_uses_one():
    """Every private name that the package reads must be one that it defines, or Python's."""
    trees = {p: ast.parse(p.read_bytes()) for p in (ROOT / "densenet_efficient").rglob("*.py")}
    ours = {path.stem for path in trees} | {"_replace", "_make", "_fields", "_asdict"}
    ours |= {"_actions", "_exit", "_Hash", "_Unpickler"}
    used = set()
    for path, tree in trees.items():
        for node in ast.walk(tree) if path.name != "_torch.py" else ():
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                ours.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                ours.add(node.id)
            elif isinstance(node, ast.Attribute):
                ours.add(node.attr) if isinstance(node.ctx, ast.Store) else used.add(node.attr)
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                names = [getattr(node, "module", None) or "", *(a.name for a in node.names)]
                used.update(part for name in names for part in name.split("."))
    assert {n for n in used - ours if n.startswith("_") and not n.endswith("_")} == set()
