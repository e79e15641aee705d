"""The peak of tensor memory during a call."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.autograd import profiler

from .. import _torch


def measure_memory(fn: Callable[[], object], device: torch.device | str | None = None) -> int:
    """Call `fn` and return the most bytes that tensors allocated during it held at one time.

    It counts what torch's allocator hands out, temporaries inside operators included, and not
    what was there before, such as parameters. Gradients count if they were None before. On the
    CPU it sees this thread, and none that `fn` starts.

    Args:
        device: "cpu" or a CUDA device. By default the current CUDA device if `fn` allocates
            there, and otherwise the CPU; it is then an error for `fn` to compute anywhere else,
            such as on the meta device. Measuring on CUDA resets torch's own peak statistics.
    """
    device = None if device is None else torch.device(device)
    if device is None:
        on_cpu = []
        on_cuda = _cuda_peak(lambda: on_cpu.append(_cpu_peak(fn, alone=True)), None)
        return on_cuda or on_cpu[0]
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"measure_memory measures the CPU or CUDA, not {device}")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("measure_memory was asked for CUDA, which is not available")
    return _cpu_peak(fn) if device.type == "cpu" else _cuda_peak(fn, device)


def _cuda_peak(fn: Callable[[], object], device: torch.device | None) -> int:
    before = 0
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    fn()
    return torch.cuda.max_memory_allocated(device) - before if torch.cuda.is_initialized() else 0


@contextmanager
def _quiet_profiler() -> Iterator[None]:
    """Unless told otherwise, the profiler's library logs every start and stop to stderr."""
    ours = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if ours:
            del os.environ["KINETO_LOG_LEVEL"]


def _cpu_peak(fn: Callable[[], object], alone: bool = False) -> int:
    """With `alone`, the figure will pass for the whole, so it refuses work on other devices."""
    if _torch.profiler_enabled is not None and _torch.profiler_enabled():
        raise RuntimeError("measure_memory needs torch's profiler, which is already running")
    recording = profiler.profile(profile_memory=True, record_shapes=alone, use_kineto=True)
    with _quiet_profiler(), recording as profile:
        fn()
    assert profile.kineto_results is not None
    pending, changes = list(profile.kineto_results.experimental_event_tree()), []
    while pending:
        event = pending.pop()
        if event.name == _torch.SHAPES_ONLY:
            continue
        pending.extend(event.children)
        fields = event.extra_fields
        if event.name == "[memory]" and fields.device.type == "cpu":
            changes.append((event.start_time_ns, fields.alloc_size, fields.ptr))
        for given in getattr(fields, "inputs", ()) if alone else ():
            kind = getattr(getattr(given, "device", None), "type", "cpu")
            if kind not in ("cpu", "cuda"):
                raise ValueError(
                    f"measure_memory measures the CPU or CUDA, but {event.name} ran on the {kind} "
                    'device. Move the work, or pass device="cpu" for the CPU\'s share alone'
                )

    live: dict[int, int] = {}
    total = peak = 0
    for _, size, address in sorted(changes):
        # Freeing what was allocated before the call is no saving of the call's.
        total -= live.pop(address, 0)
        if size > 0:
            live[address] = size
            total += size
            peak = max(peak, total)
    return peak
