"""Whether Triton is the default here: what `check --save` recorded, and any failure since.

A record holds for one model of GPU and one version each of torch, Triton and this package. It is
read once in a process, so that a block saves the same tensors when checkpointing recomputes it.
"""

import functools
import hashlib
import importlib.metadata
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from ..._files import write_atomically
from ..._torch import constant_when_compiled

COMMAND = "`densenet-efficient check --save`"

_failures: list[str] = []


def _folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "densenet_efficient")


def _machine(device: torch.device) -> dict[str, str]:
    import triton

    # A checkout's kernels can change while its version does not.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    installed = importlib.metadata.distributions(name="densenet-efficient")
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter",
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "densenet-efficient": next((package.version for package in installed), "a checkout"),
        "kernels": hashlib.sha256(sources).hexdigest(),
    }


def _path(machine: dict[str, str]) -> Path:
    """One file per configuration, so that machines with a shared home folder keep their own."""
    digest = hashlib.sha256(json.dumps(machine).encode()).hexdigest()
    return _folder() / f"triton-{digest[:16]}.json"


def save(device: torch.device, types: Sequence[str]) -> Path:
    """Record the dtypes, possibly none, in which Triton is exact and faster on this device."""
    machine = _machine(device)
    path = _path(machine)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps({**machine, "default_for": list(types)}, indent=2) + "\n")
    _read.cache_clear()
    return path


@functools.cache
def _read(device: torch.device) -> list[object] | None:
    try:
        if not _folder().is_dir():  # then Triton need not even be imported
            return None
        types = json.loads(_path(_machine(device)).read_bytes())["default_for"]
    except (OSError, ImportError, ValueError, KeyError, TypeError):
        return None
    return types if isinstance(types, list) else None


@constant_when_compiled
def why_not_recorded(device: torch.device, dtype: torch.dtype) -> str | None:
    if (types := _read(device)) is None:
        return f"it has not been checked here, and {COMMAND} makes it the default if it is faster"
    if str(dtype).removeprefix("torch.") not in types:
        return f"it was not both exact and faster in {dtype} when checked here"
    return None


@constant_when_compiled
def failure() -> str | None:
    return _failures[0] if _failures else None


def disable(reason: str) -> None:
    """Stop using Triton by default for the rest of this process. It can still be forced."""
    _failures.append(reason)
    if len(_failures) == 1:
        warnings.warn(
            f"{reason}. densenet_efficient goes on with torch's own kernels, and the same results. "
            f"Run {COMMAND} again to make that the default",
            RuntimeWarning,
            stacklevel=2,
        )
