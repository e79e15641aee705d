"""`.ci/gpu` as it runs on a GPU, with an interpreter that only notes its arguments."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from densenet_efficient.app.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs bash and coreutils")
SCRIPT = Path(__file__).parents[1] / ".ci/gpu"


def stages(folder, *names, failing="nothing"):
    python = folder / "python"
    python.write_text(
        f'#!/bin/sh\necho "$*" >>{folder}/calls\necho "triton: agrees"\n'
        f'case "$*" in *{failing}*) exit 1;; esac\n'
    )
    python.chmod(0o755)
    variables = {"PATH": os.environ["PATH"], "PYTHON": str(python)}
    return subprocess.run([SCRIPT, folder / "out", *names], env=variables).returncode


def test_every_command_is_one_that_the_package_takes(tmp_path, capsys):
    assert stages(tmp_path) == 0
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    commands = [call[2:] for call in calls if call[:2] == ["-m", "densenet_efficient"]]
    assert {command[0] for command in commands} == {"train", "plan", "benchmark", "check"}
    for command in commands:  # it must get as far as looking for the device
        assert main([*command, "--device", "cuda:99"]) == 2
        assert "cuda:99 is not available" in capsys.readouterr().err


def test_a_failure_stops_nothing_and_is_reported(tmp_path):
    assert stages(tmp_path, "tests", "speed", failing="--tb") == 1
    outcomes = [line.split()[0] for line in (tmp_path / "out/summary.txt").read_text().splitlines()]
    assert outcomes == ["FAILED"] * 2 + ["passed"] * 4


def test_nothing_runs_without_a_gpu_or_with_a_wrong_stage(tmp_path):
    assert stages(tmp_path, failing="get_device_name") == 1 and stages(tmp_path, "sped") == 2
    assert not (tmp_path / "out/summary.txt").exists()
