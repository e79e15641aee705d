"""Searches for the deepest network whose step fits in a given amount of tensor memory."""

from collections.abc import Callable

import numpy as np
import torch

from ...errors import InputError
from ...memory.measure import measure_memory
from .compare import Settings
from .contenders import Contender, unavailable
from .system import limit_memory
from .worker import in_worker
from .workload import Json, Workload

_FIRST_TRIES = (2, 4, 8)


def compare_depths(workload: Workload, names: list[str], settings: Settings, gib: float) -> Json:
    workload.flops()  # refuses an input that is too small
    for name in names:
        if reason := unavailable(name, workload):
            raise InputError(f"{name} cannot take part: {reason}")

    def deepened(layers: int) -> Workload:
        return workload.with_network({"block_config": [layers] * 3})

    def search(name: str) -> Json:
        layers, size, by_budget = most_layers(
            lambda n: in_worker(name, _bytes, deepened(n), name, settings).get("bytes"),
            int(gib * 2**30),
        )
        depth = deepened(layers).depth if layers else None
        note = "" if by_budget else "the next depth ran out of memory"
        note = note if layers else "none fits"
        return {"name": name, "depth": depth, "bytes": size, "note": note}

    title = f"Deepest within {gib:g} GiB of tensors, parameters included"
    return {"title": f"{title}, like {workload.describe()}", "rows": list(map(search, names))}


def _bytes(workload: Workload, name: str, settings: Settings) -> Json:
    limit_memory(torch.device(workload.device), settings.memory_limit)
    step = Contender(name, workload, settings.formats[0] == "channels_last")
    return {"bytes": step.parameter_bytes() + measure_memory(step, workload.device)}


def most_layers(measure: Callable[[int], int | None], budget: int) -> tuple[int, int | None, bool]:
    """Return the most layers per block that fit, their bytes, and whether the budget was the limit.

    `measure` returns None if the machine runs out of memory.

    A deep step takes minutes, so each depth to try is predicted from a parabola through the three
    measurements nearest the budget. The answer and the next depth are both measured.
    """
    sizes: dict[int, int] = {}
    fits, fails = 0, None
    while fails is None or fails - fits > 1:
        guess = _guess(sizes, budget, fits, fails)
        size = measure(guess)
        if size is not None:
            sizes[guess] = size
        if size is not None and size <= budget:
            fits = guess
        else:
            fails = guess
    return fits, sizes.get(fits), fails in sizes


def _guess(sizes: dict[int, int], budget: int, fits: int, fails: int | None) -> int:
    if fails is not None and (fails not in sizes or len(sizes) < 3):
        return (fits + fails) // 2
    if len(sizes) < 3:
        return _FIRST_TRIES[len(sizes)]
    nearest = sorted(sizes, key=lambda layers: abs(sizes[layers] - budget))[:3]
    curve = np.polynomial.Polynomial.fit(nearest, [sizes[layers] for layers in nearest], 2)
    # Extrapolating far is unreliable, and may give a network that is much too large to run.
    options = range(fits + 1, fails or 4 * fits + 1)
    return next((layers for layers in options if curve(layers + 1) > budget), options[-1])
