"""Searches for the deepest network whose step fits in a given amount of tensor memory."""

from collections.abc import Callable

import numpy as np

_FIRST_TRIES = (2, 4, 8)


def most_layers(measure: Callable[[int], int | None], budget: int) -> tuple[int, int | None, bool]:
    """The most layers a block that fit, their bytes, and whether it was the budget that ended it.

    `measure` gives None if the machine runs out of memory.

    Deep steps take minutes, so each try is where a parabola through the nearest three says the
    budget ends. The answer and the next depth are both measured.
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
    # A far guess is a poor one, and may be far too large to run.
    options = range(fits + 1, fails or 4 * fits + 1)
    return next((layers for layers in options if curve(layers + 1) > budget), options[-1])
