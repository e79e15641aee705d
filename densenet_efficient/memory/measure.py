"""Measures the peak tensor memory of a call."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch.autograd import profiler

from .. import _torch
from .._device import reports_memory

_START = "measure_memory"  # a marker event, which is lost if another profiler replaces ours


def measure_memory(fn: Callable[[], object], device: torch.device | str | None = None) -> int:
    """Call `fn` and measure the peak memory of the tensors that it allocates.

    This counts everything that torch's allocator hands out during the call, including temporaries
    inside operators. It does not count tensors that already existed, such as parameters, so
    gradients count only if they were None before the call. On the CPU it measures the calling
    thread only, and not threads that `fn` starts.

    Args:
        fn: the function to measure. It takes no arguments, and its result is discarded. It must not
            start a profiler, unless `device` is an accelerator.
        device: "cpu", or an accelerator that reports its memory to `torch.accelerator`; measuring
            resets that accelerator's peak statistics. The default is the current accelerator if
            `fn` allocates there, and otherwise the CPU. With the default, computing on any other
            device, such as the meta device, is an error.

    Returns:
        The peak, in bytes.

    Example:
        >>> import torch
        >>> from densenet_efficient import measure_memory
        >>> measure_memory(lambda: torch.ones(1000, dtype=torch.float32), "cpu")
        4000
    """
    if device is not None:
        device = torch.device(device)
        if device.type == "cpu":
            return _cpu_peak(fn)
        if not reports_memory(device):
            raise ValueError(
                "measure_memory measures the CPU, or an accelerator that reports its memory to "
                f"torch.accelerator; {device} is not available or does not"
            )
        return _accelerator_peak(fn, device)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or not reports_memory(accelerator):
        return _cpu_peak(fn, measured=["cpu"])
    on_cpu, kinds = [], ["cpu", accelerator.type]
    return _accelerator_peak(lambda: on_cpu.append(_cpu_peak(fn, kinds)), None) or on_cpu[0]


def _accelerator_peak(fn: Callable[[], object], device: torch.device | None) -> int:
    before = 0
    if torch.accelerator.memory_stats(device):  # empty until the device is first used
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
    fn()
    return torch.accelerator.max_memory_allocated(device) - before


def _cpu_peak(fn: Callable[[], object], measured: Sequence[str] = ()) -> int:
    """If `measured` lists device types, raise if an operator runs on any other device."""
    if _torch.profiler_enabled is not None and _torch.profiler_enabled():
        raise RuntimeError("measure_memory needs torch's profiler, which is already running")
    recording = profiler.profile(profile_memory=True, record_shapes=bool(measured), use_kineto=True)
    with ExitStack() as stack:
        if "KINETO_LOG_LEVEL" not in os.environ:  # otherwise Kineto logs each start and stop
            os.environ["KINETO_LOG_LEVEL"] = "6"
            stack.callback(os.environ.pop, "KINETO_LOG_LEVEL")
        profile = stack.enter_context(recording)
        with profiler.record_function(_START):
            pass
        fn()
    pending, changes = _torch.profiled_events(profile), []
    if not any(event.name == _START for event in pending):
        raise RuntimeError(
            "measure_memory needs torch's profiler, but the function started one of its own"
        )
    while pending:
        event = pending.pop()
        if event.name == _torch.SHAPES_ONLY:
            continue
        pending.extend(event.children)
        fields = event.extra_fields
        if event.name == "[memory]" and fields.device.type == "cpu":
            changes.append((event.start_time_ns, fields.alloc_size, fields.ptr))
        for given in getattr(fields, "inputs", ()) if measured else ():
            kind = getattr(getattr(given, "device", None), "type", "cpu")
            if kind not in measured:
                raise ValueError(
                    f"{event.name} ran on the {kind} device, which measure_memory cannot measure. "
                    'Move the work, or pass device="cpu" to measure CPU memory only'
                )

    live: dict[int, int] = {}
    total = peak = 0
    for _, size, address in sorted(changes):
        # Ignore frees of memory that was allocated before the call.
        total -= live.pop(address, 0)
        if size > 0:
            live[address] = size
            total += size
            peak = max(peak, total)
    return peak
