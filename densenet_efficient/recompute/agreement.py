"""Checks that a second run of some modules has saved the same tensors as the first."""

import torch
from torch import Tensor

from .. import _torch
from ..guards.context import is_capturing, may_use_tf32
from ..kernels.interface import sum_dtype
from .sources import storage_of
from .versions import checksum, is_dense

_SAMPLES = 61  # values sampled from each tensor

Saved = dict[int, Tensor]  # keyed by the order in which they were saved


class Samples:
    """A few values of each saved tensor and, if `exact` is set, its checksum."""

    def __init__(self, saved: Saved, exact: bool = False) -> None:
        self._shapes = _shapes(saved)
        self._values = _sample(saved)
        self._checksums = _checksums(saved) if exact else None

    def are_exactly(self, saved: Saved) -> bool:
        return self._checksums == _checksums(saved)

    def differ(self, saved: Saved) -> bool:
        return any(not torch.equal(x, self._values[key]) for key, x in _sample(saved).items())

    def agree(self, saved: Saved, autocast: torch.dtype | None) -> bool:
        """Whether `saved` matches up to summation order. This synchronises with the device."""
        if self._shapes != _shapes(saved):
            return False
        for (device, dtype), second in _sample(saved).items():
            first = self._values[device, dtype]
            if is_capturing(device) or torch.equal(first, second):
                continue
            if not (dtype.is_floating_point or dtype.is_complex):
                first, second, dtype = first.float(), second.float(), torch.float32
            allowed = first.abs().amax(1, keepdim=True) * _tolerance(autocast or dtype, device)
            # A GPU may choose other algorithms the second time, and their errors add up.
            if (
                (second - first).abs() > allowed * (1 if first.is_cpu else len(first) ** 0.5)
            ).any():
                return False
        return True


def _shapes(saved: Saved) -> dict[int, tuple[torch.Size, torch.dtype]]:
    return {index: (x.shape, x.dtype) for index, x in saved.items()}


def _dense(saved: Saved) -> list[Tensor]:
    return [x for x in saved.values() if storage_of(x) is not None and x.numel() and not x.is_meta]


def _sample(saved: Saved) -> dict[tuple[torch.device, torch.dtype], Tensor]:
    """Sample each tensor into one row, and stack the rows by device and dtype."""
    rows: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    with _torch.without_subclasses(), _torch.without_dispatch_modes():
        for x in _dense(saved):
            x, count = x if is_dense(x) else x.contiguous(), x.numel()
            if count < _SAMPLES:
                x, count = x.reshape(-1).repeat(_SAMPLES), _SAMPLES
            step = ((count - 1) // (_SAMPLES - 1) - 1) | 1  # odd, to reach many columns
            rows.setdefault((x.device, x.dtype), []).append(x.as_strided((_SAMPLES,), (step,)))
        return {key: torch.stack(row) for key, row in rows.items()}


def _checksums(saved: Saved) -> list[list[int]]:
    with _torch.without_subclasses():
        return [
            one if isinstance(one, list) else one.tolist() for one in map(checksum, _dense(saved))
        ]


def _tolerance(precision: torch.dtype, device: torch.device) -> float:
    """The error from another summation order. 16-bit dtypes are summed in float32, then rounded."""
    if precision == torch.float32 and may_use_tf32(device):
        return 2**-7
    return max(torch.finfo(precision).eps, 64 * torch.finfo(sum_dtype(precision)).eps)
