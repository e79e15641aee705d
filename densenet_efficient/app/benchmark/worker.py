"""Runs a measurement in a fresh process, which isolates its memory use and its crashes."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from ...errors import RunError, is_out_of_memory
from .workload import Json

_OUT_OF_MEMORY = {"failure": "out of memory"}
# These variables make glibc keep freed memory. Otherwise every large tensor is mapped afresh, and
# the page faults slow whichever contender allocates most.
_WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def in_worker(title: str, measure: Callable[..., Json], *args: object, warm: bool = False) -> Json:
    """Return `measure(*args)`, or a "failure" if it runs out of memory. Other errors raise."""
    environment = {k: v for k, v in os.environ.items() if k not in _WARM_ALLOCATOR}
    environment |= _WARM_ALLOCATOR if warm else {}
    # Pass on sys.path, so that the worker imports this copy of the package and not a checkout in
    # the current folder.
    path = [*map(str, sys.path)]
    program = f"import sys; sys.path[:] = {path!r}; from {__name__} import main; main()"
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        command, job = [sys.executable, "-c", program, str(answer)], pickle.dumps((measure, args))
        done = subprocess.run(command, input=job, capture_output=True, env=environment)
        if done.returncode == 0:
            return json.loads(answer.read_text())
    errors = done.stderr.decode(errors="replace").strip()
    killed = done.returncode == -getattr(signal, "SIGKILL", 0)  # by the out-of-memory killer
    if killed or "bad_alloc" in errors or "Thread creation failed" in errors:
        return _OUT_OF_MEMORY
    last = errors.rpartition("\n")[2] or f"exit status {done.returncode}"
    raise RunError(f"measuring {title} failed: {last}")


def main() -> None:
    measure, args = pickle.load(sys.stdin.buffer)
    try:
        result = measure(*args)
    except (RuntimeError, MemoryError) as error:
        # oneDNN reports a failed allocation in these words.
        if not is_out_of_memory(error) and "could not create a" not in str(error):
            raise
        result = _OUT_OF_MEMORY
    Path(sys.argv[1]).write_text(json.dumps(result))
