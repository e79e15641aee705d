"""The metrics that `evaluate` reports, with their confidence intervals.

A bootstrap resample is stored as a weight for each group: how often the group was drawn. Every
metric follows from sums of those weights, so one sparse matrix product serves many resamples. The
AUROC and average precision themselves come from scikit-learn, but it would sort the images again
for each resample.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..data.examples import UNKNOWN
from ..training.metrics import Scores
from . import intervals
from .intervals import Interval, Size

RESAMPLES = 1000
_WEIGHTS_AT_A_TIME = 2**23
_MEANS = {  # each mean, and the per-output metric that it is computed from
    "balanced accuracy": "error",
    "mean AUROC": "auroc",
    "mean average precision": "average_precision",
}

Key = tuple[str, int | None]  # a metric's name, and its output's index or None if it is overall
Thresholds = Sequence[float | None] | None
Tally = Callable[..., np.ndarray]


class Figure(NamedTuple):
    """A metric with its 95% confidence interval. None means undefined."""

    value: float | None
    low: float | None
    high: float | None


def figures(
    scores: Scores, thresholds: Thresholds, groups: Sequence[str] | None = None
) -> dict[Key, Figure]:
    """Compute every metric. With `groups`, also compute intervals by resampling whole groups."""
    members = np.unique(groups or [""] * scores.count, return_inverse=True)[1]
    count = int(members.max()) + 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # 0 / 0, for a class without images
        found = resampled(scores, thresholds, members, np.ones((count, 1)))
        ranked: dict[Key, float | None] = {("mean AUROC", None): scores.auroc}
        ranked["mean average precision", None] = scores.average_precision
        for output, pair in enumerate(zip(scores.aurocs, scores.average_precisions)):
            ranked["auroc", output], ranked["average_precision", output] = pair
        values = {key: ranked.get(key, float(x[0])) for key, x in found.items()}
        known = {key: x for key, x in values.items() if x is not None and not np.isnan(x)}
        draws = dict(zip(found, _bootstrap(scores, thresholds, members))) if count > 1 else {}
        ends = _intervals(scores, members, known, draws) if draws else {}
    return {key: Figure(known.get(key), *ends.get(key, (None, None))) for key in found}


def _intervals(
    scores: Scores, members: np.ndarray, values: dict[Key, float], draws: dict[Key, np.ndarray]
) -> dict[Key, Interval]:
    """Each interval spans the bootstrap's and, except for the loss, a small-sample interval."""

    def size(counted: np.ndarray) -> Size:
        """`counted` holds, for each image, the number of its labels that the metric counts."""
        return Size(int(counted.sum()), len(np.unique(members[counted > 0])))

    labels = scores.labels.numpy()
    every = size((labels != UNKNOWN).reshape(len(labels), -1).sum(1))
    sizes = [(size(truth == 1), size(truth == 0)) for truth, _ in scores.by_output()]
    small: dict[Key, Interval] = {}
    for (name, output), value in values.items():
        variance = float(np.nanvar(draws[name, output]))
        if name == "auroc" and output is not None:
            small[name, output] = intervals.auroc(value, *sizes[output], variance)
        elif name != "loss" and name not in _MEANS:
            # Average precision too is a mean over the positives (Boyd and others, 2013).
            own = every if output is None else sizes[output][name == "specificity"]
            small[name, output] = intervals.proportion(value, own, variance)
    for title, name in _MEANS.items():
        keys = [(name, output) for output in range(len(sizes)) if (name, output) in small]
        if keys and (title, None) in values:
            is_one_curve = name == "auroc" and len(sizes) == 2 and not scores.multi_label
            low, high = intervals.mean([(values[x], *small[x]) for x in keys[is_one_curve:]])
            small[title, None] = (1 - high, 1 - low) if name == "error" else (low, high)

    # A resample that lacks a rare class is left out. SciPy's bootstrap would give no interval.
    ends = {x: [*np.nanpercentile(draws[x], [2.5, 97.5]), *small.get(x, ())] for x in values}
    return {key: (float(np.nanmin(x)), float(np.nanmax(x))) for key, x in ends.items()}


def _bootstrap(scores: Scores, thresholds: Thresholds, members: np.ndarray) -> np.ndarray:
    """The bootstrapped metrics, with shape (metrics, resamples)."""
    count, random = int(members.max()) + 1, np.random.default_rng(0)
    at_a_time, found = max(1, _WEIGHTS_AT_A_TIME // scores.count), []
    for done in range(0, RESAMPLES, at_a_time):
        drawn = random.integers(count, size=(min(at_a_time, RESAMPLES - done), count))
        weights = np.stack([np.bincount(x, minlength=count) for x in drawn], 1, dtype=float)
        found.append([*resampled(scores, thresholds, members, weights).values()])
    return np.hstack(found)


def resampled(
    scores: Scores, thresholds: Thresholds, members: np.ndarray, weights: np.ndarray
) -> dict[Key, np.ndarray]:
    """Each metric for each column of `weights`. Image i has the weights in row `members[i]`."""
    from scipy.sparse import csr_array

    def tally(amounts: np.ndarray, bins: np.ndarray | None = None, size: int = 1) -> np.ndarray:
        """The weighted sums of the images' amounts, with shape (bins, resamples)."""
        (used,) = amounts.nonzero()
        places = 0 * used if bins is None else bins[used], members[used]
        return csr_array((amounts[used].astype(float), places), (size, len(weights))) @ weights

    labels, outputs = scores.labels.numpy(), scores.logits.shape[1]
    known = tally((labels != UNKNOWN).reshape(len(labels), -1).sum(1))[0]
    found: dict[Key, np.ndarray] = {
        ("loss", None): tally(scores.losses.numpy())[0] / known,
        ("error", None): tally(scores.misses.numpy())[0] / known,
    }
    if outputs > 2 and not scores.multi_label:
        found["top-5 error", None] = tally(scores.top5_misses.numpy())[0] / known
    found["accuracy", None] = 1 - found["error", None]
    if not scores.multi_label:
        images = tally(np.ones(len(labels)), labels, outputs)
        errors = tally(scores.misses.numpy(), labels, outputs) / images
        found |= {("error", output): error for output, error in enumerate(errors)}
        found["balanced accuracy", None] = 1 - np.nanmean(errors, 0)
    for output, (truth, odds) in enumerate(scores.by_output()):
        found["auroc", output], found["average_precision", output] = _areas(truth, odds, tally)
        if thresholds:
            # Two classes share one threshold, and the lower of its two probabilities is more
            # precise.
            pair = outputs == 2 and not scores.multi_label
            at = int(np.argmin([x or 0 for x in thresholds])) if pair else output
            threshold, chances = thresholds[at], scores.probabilities[:, at].numpy()
            called = (chances >= (threshold or 0)) == (at == output)
            for name, label in (("sensitivity", 1), ("specificity", 0)):
                right = (called == label).astype(int)
                counts = tally((truth == label) & (threshold is not None), right, 2)
                found[name, output] = counts[1] / counts.sum(0)
    for title, name in (("mean AUROC", "auroc"), ("mean average precision", "average_precision")):
        found[title, None] = np.nanmean([found[name, output] for output in range(outputs)], 0)
    return found


def _areas(truth: np.ndarray, odds: np.ndarray, tally: Tally) -> tuple[np.ndarray, np.ndarray]:
    """AUROC and average precision."""
    # Odd bins are the positives' distinct scores from the highest down, and even ones the gaps.
    cuts = np.unique(-odds[truth == 1])
    bins = cuts.searchsorted(-odds, "left") + cuts.searchsorted(-odds, "right")
    positives = tally(truth == 1, bins // 2, len(cuts))
    false = tally(truth == 0, bins, 2 * len(cuts) + 1).cumsum(0)
    above, reached, true = false[:-1:2], false[1::2], positives.cumsum(0)
    total = np.where(false[-1] > 0, positives.sum(0), np.nan)
    auroc = 1 - (positives * (above + reached)).sum(0) / (2 * total * false[-1])
    return auroc, (positives * true / (true + reached).clip(1)).sum(0) / total
