"""95% confidence intervals for small samples, where the bootstrap's intervals are too narrow."""

from typing import NamedTuple

import numpy as np

Interval = tuple[float, float]


class Size(NamedTuple):
    """The size of a sample. One patient's images may carry no more information than one image."""

    images: int
    groups: int

    def effective(self, inflation: float) -> float:
        """The number of independent images with the same variance (Korn and Graubard, 1998)."""
        return float(np.clip(self.images / inflation, self.groups, self.images))


def proportion(value: float, size: Size, variance: float) -> Interval:
    """The Clopper-Pearson interval. `variance` is the bootstrap's, which accounts for groups."""
    from scipy.stats import beta  # slow to import

    count = size.effective(_inflation(variance, value * (1 - value) / size.images))
    hits, misses = value * count, (1 - value) * count
    low = beta.ppf(0.025, hits, misses + 1) if value > 0 else 0
    return float(low), float(beta.ppf(0.975, hits + 1, misses) if value < 1 else 1)


def auroc(value: float, positives: Size, negatives: Size, variance: float) -> Interval:
    """Newcombe's interval (2006, method 5).

    It holds the true AUROCs from which `value` is within 1.96 standard deviations.
    """
    from scipy.optimize import brentq

    def modelled(true: float, m: float, n: float) -> float:
        shape = (1 - true) / (2 - true) + true / (1 + true)
        return true * (1 - true) * (1 + ((m + n) / 2 - 1) * shape) / (m * n)

    inflation = _inflation(variance, modelled(value, positives.images, negatives.images))
    counts = positives.effective(inflation), negatives.effective(inflation)

    def excess(true: float) -> float:
        return abs(true - value) - 1.96 * modelled(true, *counts) ** 0.5

    inside = np.clip(value, 1e-12, 1 - 1e-12)
    return brentq(excess, 0, inside) if value else 0, brentq(excess, inside, 1) if value < 1 else 1


def mean(parts: list[tuple[float, float, float]]) -> Interval:
    """The interval of a mean of independent metrics (Zou and Donner, 2008).

    Each part is a metric's value, lower end and upper end.
    """
    values, lows, highs = np.array(parts).T
    below, above = (float(np.linalg.norm(x - values)) / len(values) for x in (lows, highs))
    return values.mean() - below, values.mean() + above


def _inflation(variance: float, if_independent: float) -> float:
    """The design effect.

    It is infinite if there is no variance, as when no image is wrong, so that only the groups
    count.
    """
    return variance / if_independent if variance > 0 and if_independent > 0 else np.inf
