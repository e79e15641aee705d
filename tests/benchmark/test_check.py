"""`densenet-efficient check`, with faults put into the backends that it examines."""

import itertools
import json

import pytest
import torch

from densenet_efficient.app.benchmark import agreement, check, system
from densenet_efficient.app.cli import check as command
from densenet_efficient.app.cli import main
from densenet_efficient.kernels import batch_norm
from densenet_efficient.kernels.accelerator import as_on_accelerator
from densenet_efficient.kernels.selection import BACKENDS, choose_backend
from densenet_efficient.kernels.triton import default as triton_default
from densenet_efficient.kernels.triton import launch
from densenet_efficient.kernels.triton.backend import TritonBackend

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SHALLOW = {case.title: case for case in agreement.cases("cpu") if not check._deep(case)}
needs_triton = pytest.mark.skipif(bool(TritonBackend.missing()), reason="Triton is not installed")


def outcomes(case, precisions=("float32",)):
    return list(agreement.compare(SHALLOW[case], "torch", CPU, precisions))


@pytest.mark.parametrize("case", SHALLOW)
def test_the_accelerators_path_passes(case):
    with as_on_accelerator.set(True):
        assert all(o.agrees for o in outcomes(case, ["float32", "bfloat16", "float16"]))


@pytest.mark.parametrize(
    ("case", "factors", "worst"),
    [
        ("ragged, SiLU", [1.001], "gradient"),
        ("1D", [1.001], "gradient"),
        ("ragged", [torch.nan], "gradient"),
        ("ragged", [1] * 22 + [1.01], "between runs"),
    ],
    ids=["large", "small", "NaN", "now and then"],
)
def test_a_wrong_sum_shows(monkeypatch, case, factors, worst):
    reduce, factors = batch_norm.reduce, itertools.cycle(factors)

    def spoiled(*arguments):
        weight, bias = reduce(*arguments)
        return weight * next(factors), bias

    monkeypatch.setattr(batch_norm, "reduce", spoiled)
    (outcome,) = outcomes(case)
    assert not outcome.agrees and worst in outcome.worst


@pytest.mark.parametrize("amx", [False, True])
def test_bfloat16_is_timed_on_a_cpu_that_has_it(monkeypatch, amx):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": amx})
    small = check._workloads("interpreter")
    monkeypatch.setattr(check, "_workloads", lambda _: small)
    timed = [cost["precision"] for cost in check._costs("torch", CPU, "cpu")]
    assert timed == ["float32", "bfloat16"][: 1 + amx]


@pytest.mark.parametrize(("free", "batch"), [(2**40, 32), (1500, 10), (1, 2)])
def test_triton_is_judged_at_a_large_batch_that_fits(monkeypatch, free, batch):
    def median_seconds(steps, *_):
        """Triton's launches cost the host more, and its kernels cost the GPU less."""
        (size,) = {len(step.images) for step in steps.values()}
        return {row: max(3, size / 2) if row == "triton" else size for row in steps}

    monkeypatch.setattr(check, "median_seconds", median_seconds)
    monkeypatch.setattr(check, "measure_memory", lambda *_: 100)
    monkeypatch.setattr(check, "memory_of", lambda _: (free, 2**40))
    usual, large = check._costs("triton", CPU, "interpreter")
    assert usual["seconds"]["triton"] > usual["seconds"]["torch"]
    assert large["workload"].endswith(f", {batch}x3x3x3")
    assert large["seconds"].keys() == {"triton", "torch"}
    faster = check.faster_types({"status": "agrees", "costs": [usual, large]})
    assert faster == ["float32"] * (batch > 2)


def test_each_backend_has_a_process_of_its_own(monkeypatch, tmp_path, capsys):
    """The first one dies, as after an illegal access, and the next is still examined."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, pathlib\n"
        f"mark = pathlib.Path({str(tmp_path / 'died')!r})\n"
        "if not mark.exists():\n"
        "    mark.touch()\n"
        "    os._exit(139)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(check, "scale_of", lambda *_: "interpreter")
    monkeypatch.setattr(BACKENDS["native"], "missing", lambda: None)
    assert main(["check", "--device", "cpu", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    statuses = {name: result["status"] for name, result in report["backends"].items()}
    assert statuses == {"native": "failed", "torch": "agrees", "triton": "unavailable"}
    (cost,) = report["backends"]["torch"]["costs"]
    assert min(cost["seconds"].values()) > 0 and cost["tensor_bytes"]["torchvision"] > 0
    assert report["versions"]["torch"] in torch.__version__ and not report["ok"]


@pytest.fixture
def gpu(monkeypatch, cache):
    """A GPU that Triton takes, with workers whose answers the test gives."""
    monkeypatch.setattr(TritonBackend, "refuses", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A GPU")
    monkeypatch.setattr(command, "pick_device", lambda *_, **__: GPU)
    monkeypatch.setattr(system, "in_worker", lambda _, describe, *given: describe(*given))

    def run(*flags, error=0.0, **triton_seconds):
        outcome = agreement.Outcome("ragged", "float32", "output", error, 1e-5)
        costs = [
            {
                **{"workload": str(number), "precision": precision, "decides": number > 0},
                "seconds": {"triton": seconds, "torch": 1, "torchvision": 1},
                "tensor_bytes": {"triton": 1, "torch": 1, "torchvision": None},
            }
            for precision, times in triton_seconds.items()
            for number, seconds in enumerate(times)
        ]
        status = "agrees" if outcome.agrees else "disagrees"
        rows = [{**outcome._asdict(), "agrees": outcome.agrees}]
        answer = {"status": status, "agreement": rows, "costs": costs}
        monkeypatch.setattr(check, "in_worker", lambda *_: answer)
        return main(["check", *flags])

    return run


@needs_triton
def test_triton_becomes_the_default_and_stops_being_it(gpu, capsys):
    times = {"float32": [0.5, 0.5, 1.1], "bfloat16": [1.5, 0.5, 0.9]}  # the first is host-bound
    assert gpu(**times) == 0 and "faster in bfloat16. Add --save" in capsys.readouterr().out
    backend, why = choose_backend(GPU, torch.bfloat16)
    assert (
        backend == "torch"
        and "not been checked" in why
        and "densenet-efficient check --save" in why
    )

    assert gpu("--save", **times) == 0
    assert "is now the default here for bfloat16" in capsys.readouterr().out
    assert choose_backend(GPU, torch.bfloat16)[0] == "triton"
    assert choose_backend(GPU, torch.bfloat16, layers=True)[0] == "torch"
    backend, why = choose_backend(GPU, torch.float32)
    assert backend == "torch" and "not both exact and faster" in why

    assert gpu("--save", error=1e-3, **times) == 1
    assert "triton: DISAGREES" in capsys.readouterr().out
    assert choose_backend(GPU, torch.bfloat16)[0] == "torch"


@needs_triton
def test_json_has_no_infinity(gpu, capsys):
    assert gpu("--json", error=float("inf")) == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert report["backends"]["torch"]["agreement"][0]["error"] is None


@needs_triton
def test_a_kernel_that_does_not_compile_is_a_reason(monkeypatch, cache):
    def find_kernel(_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(TritonBackend, "refuses", lambda *_: None)
    monkeypatch.setattr(launch, "find_kernel", find_kernel)
    result = check._examine("triton", CPU, "interpreter")
    assert result["status"] == "unavailable" and "C compiler" in result["reason"]
    assert check.faster_types(result) == [] and triton_default.failure() is None


def test_a_device_that_is_not_there(capsys):
    assert main(["check", "--device", "cuda:99"]) == 2
    assert "--device cuda:99 is not available" in capsys.readouterr().err


def test_a_worker_imports_the_same_copy_of_the_package(monkeypatch, tmp_path):
    """And not an unbuilt checkout in the current folder."""
    (tmp_path / "densenet_efficient").mkdir()
    (tmp_path / "densenet_efficient" / "__init__.py").write_text("raise SystemExit('another copy')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(check, "scale_of", lambda *_: "interpreter")
    assert check.examine("torch", CPU)["status"] == "agrees"
