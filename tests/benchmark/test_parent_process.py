"""A GPU in exclusive-process mode admits a worker only if the command has left CUDA alone."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from densenet_efficient.app.benchmark import system
from densenet_efficient.app.cli import main

BENCHMARK = "benchmark --depth 10 --batch_size 2 --rounds 1 --contenders efficient torchvision"


@pytest.mark.parametrize("device", ["", "--device cuda:1"])
@pytest.mark.parametrize("command", ["check", BENCHMARK, "benchmark --preset layers"])
def test_only_workers_initialise_cuda(monkeypatch, capsys, command, device):
    """There seem to be two GPUs, on which every measurement runs out of memory."""
    machine, jobs, run = system.describe(torch.device("cpu"), torch.float32), [], subprocess.run

    def worker(arguments, input=None, **options):
        if input is None:
            return run(arguments, **options)
        jobs.append(job := pickle.loads(input))
        answer = machine if job[0] is system._describe else {"failure": "out of memory"}
        Path(arguments[-1]).write_text(json.dumps(answer))
        return subprocess.CompletedProcess(arguments, 0)

    monkeypatch.setattr(subprocess, "run", worker)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialised"))
    assert main(f"{command} {device}".split()) == (command == "check")
    assert "out of memory" in capsys.readouterr().out
    assert len(jobs) >= 3 and all("cuda" in repr(arguments) for _, arguments in jobs)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_on_a_real_gpu():
    program = (
        "import sys, torch; from densenet_efficient.app.cli import main\n"
        "assert main(sys.argv[1:]) == 0 and not torch.cuda.is_initialized()"
    )
    subprocess.run(
        [sys.executable, "-c", program, *BENCHMARK.split(), "--device", "cuda"], check=True
    )
