"""Scoring a model on labelled images."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.examples import UNKNOWN


@dataclass(frozen=True)
class Scores:
    """A model's results, with a row for each image. `best_by` names one of the properties.

    Loss and error are means over the known labels. AUROC and average precision are means over the
    outputs.
    """

    labels: Tensor
    logits: Tensor
    losses: Tensor

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor) -> "Scores":
        logits, labels = logits.cpu().float(), labels.cpu()
        if labels.dim() == 1:
            return cls(labels, logits, F.cross_entropy(logits.double(), labels, reduction="none"))
        each = F.binary_cross_entropy_with_logits(
            logits.double(), labels.double(), reduction="none"
        )
        return cls(labels, logits, (each * (labels != UNKNOWN)).sum(1))

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> "Scores":
        columns = zip(*((part.labels, part.logits, part.losses) for part in parts))
        return cls(*map(torch.cat, columns))

    @property
    def count(self) -> int:
        return len(self.labels)

    @property
    def multi_label(self) -> bool:
        return self.labels.dim() == 2

    @property
    def loss(self) -> float:
        return self._mean(self.losses)

    @cached_property
    def probabilities(self) -> Tensor:
        return (
            self.logits.double().sigmoid() if self.multi_label else self.logits.double().softmax(1)
        )

    @cached_property
    def log_odds(self) -> Tensor:
        """The log odds, which stay distinct where the probabilities round to 0 or 1."""
        if self.multi_label:
            return self.logits.double()
        logs, top = self.logits.double().log_softmax(1), self.logits.argmax(1, keepdim=True)
        rest = logs.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)
        return logs - (-logs.exp()).log1p().scatter(1, top, rest)

    @property
    def misses(self) -> Tensor:
        """The errors of each image.

        A multi-label output is positive if its probability exceeds 0.5.
        """
        if self.multi_label:
            return (((self.logits > 0) != self.labels) & (self.labels != UNKNOWN)).sum(1)
        return self.logits.argmax(1) != self.labels

    @property
    def top5_misses(self) -> Tensor:
        likeliest = (
            x.argsort(descending=True, stable=True)[:, :5] for x in self.logits.split(4096)
        )
        return torch.cat(
            [(x != y[:, None]).all(1) for x, y in zip(likeliest, self.labels.split(4096))]
        )

    @property
    def error(self) -> float:
        return self._mean(self.misses)

    @property
    def balanced_accuracy(self) -> float:
        """The mean accuracy of the classes that have images."""
        return statistics.fmean(1 - wrong / count for count, wrong in self.by_class() if count)

    def by_class(self) -> list[tuple[int, int]]:
        """The number of images and of top-1 errors in each class."""
        classes, missed = self.logits.shape[1], self.labels[self.misses]
        return list(zip(*(x.bincount(minlength=classes).tolist() for x in (self.labels, missed))))

    def by_output(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each output's targets (1, 0 or UNKNOWN) and log odds. Classes are one-vs-rest."""
        for index, odds in enumerate(self.log_odds.T.numpy()):
            truth = self.labels[:, index] if self.multi_label else (self.labels == index).char()
            yield truth.numpy(), odds

    def known(self) -> Iterator[tuple[np.ndarray, np.ndarray] | None]:
        """Like `by_output`, without the unknown labels.

        Yields None for an output that lacks positives or negatives, or has non-finite log odds.
        """
        for truth, odds in self.by_output():
            usable = (truth == 1).any() and (truth == 0).any() and np.isfinite(odds).all()
            yield (truth[truth != UNKNOWN], odds[truth != UNKNOWN]) if usable else None

    @cached_property
    def aurocs(self) -> list[float | None]:
        from sklearn.metrics import roc_auc_score  # slow to import

        return [float(roc_auc_score(*x)) if x else None for x in self.known()]

    @cached_property
    def average_precisions(self) -> list[float | None]:
        from sklearn.metrics import average_precision_score

        return [float(average_precision_score(*x)) if x else None for x in self.known()]

    @property
    def auroc(self) -> float | None:
        return _mean_of_defined(self.aurocs)

    @property
    def average_precision(self) -> float | None:
        return _mean_of_defined(self.average_precisions)

    def thresholds(self) -> list[float | None] | None:
        """The thresholds that maximize sensitivity plus specificity (Youden's index).

        Returns None for a softmax over more than two classes.
        """
        from scipy.special import expit

        # Beyond log odds of 36 a probability rounds to 1, and beyond 700 its complement underflows.
        if self.multi_label:
            return [float(expit(_youden(*x, 36))) if x else None for x in self.known()]
        if self.logits.shape[1] > 2:
            return None
        second = [*self.known()][-1]
        return expit(np.array([-1, 1]) * _youden(*second, 700)).tolist() if second else [None, None]

    def _mean(self, values: Tensor) -> float:
        return values.sum().item() / max(1, int((self.labels != UNKNOWN).sum()))


def _mean_of_defined(values: list[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return statistics.fmean(defined) if defined else None


def _youden(truth: np.ndarray, odds: np.ndarray, highest: float) -> float:
    """The threshold that maximizes Youden's index, in log odds."""
    from sklearn.metrics import roc_curve

    curve = roc_curve(truth, odds.clip(-700, highest), drop_intermediate=False)
    false, true, cuts = (x[1:] for x in curve)
    best = int((true - false).argmax())
    # Go halfway to the next image's score, so that rounding moves no image across the threshold.
    return float(np.append(cuts, cuts[-1] - 2)[best : best + 2].mean())


@torch.no_grad()
def score(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> list[Scores]:
    """The scores of each batch, for `Scores.join`."""
    model.eval()
    return [Scores.of(model(images), labels) for images, labels in batches]
