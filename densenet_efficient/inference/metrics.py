"""Scoring a model on labelled images."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.examples import UNKNOWN


@dataclass(frozen=True)
class Scores:
    """A row for each image. Means are over images or, for findings, over the known labels."""

    labels: Tensor
    outputs: Tensor  # the five likeliest classes, or each finding's logit
    losses: Tensor

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor) -> "Scores":
        logits, labels = logits.cpu().double(), labels.cpu()
        if labels.dim() == 2:
            each = F.binary_cross_entropy_with_logits(logits, labels.double(), reduction="none")
            return cls(labels, logits, (each * (labels != UNKNOWN)).sum(1))
        likeliest = logits.argsort(dim=1, descending=True, stable=True)[:, :5].clone()
        return cls(labels, likeliest, F.cross_entropy(logits, labels, reduction="none"))

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> "Scores":
        columns = zip(*((part.labels, part.outputs, part.losses) for part in parts))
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

    @property
    def error(self) -> float:
        """A finding is taken to be present if its probability is above a half."""
        guesses = self.outputs > 0 if self.multi_label else self.outputs[:, 0]
        return self._mean((guesses != self.labels) & (self.labels != UNKNOWN))

    @property
    def top5_error(self) -> float:
        return self._mean((self.outputs != self.labels[:, None]).all(1))

    def by_class(self, classes: int) -> list[tuple[int, int]]:
        """Images and top-1 misses."""
        missed = self.labels[self.outputs[:, 0] != self.labels]
        return list(zip(*(x.bincount(minlength=classes).tolist() for x in (self.labels, missed))))

    def by_finding(self) -> list[tuple[Tensor, Tensor]]:
        """The known labels, and their logits."""
        pairs = zip(self.labels.T, self.outputs.T)
        return [(truth[truth != UNKNOWN], logits[truth != UNKNOWN]) for truth, logits in pairs]

    @cached_property
    def aurocs(self) -> list[float | None]:
        """None for a finding that lacks positives or negatives."""
        from sklearn.metrics import roc_auc_score  # slow to import

        return [
            float(roc_auc_score(truth, logits))
            if len(truth.unique()) == 2 and logits.isfinite().all()
            else None
            for truth, logits in self.by_finding()
        ]

    @property
    def mean_auroc(self) -> float | None:
        defined = [auroc for auroc in self.aurocs if auroc is not None]
        return statistics.fmean(defined) if defined else None

    def _mean(self, values: Tensor) -> float:
        return values.sum().item() / max(1, int((self.labels != UNKNOWN).sum()))


@torch.no_grad()
def score(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> list[Scores]:
    """Each batch's, to be joined."""
    model.eval()
    return [Scores.of(model(images), labels) for images, labels in batches]
