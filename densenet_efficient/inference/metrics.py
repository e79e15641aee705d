"""Scoring a model on labelled images."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Scores:
    """Sums by true class, in float64: images, loss, top-1 misses and top-5 misses."""

    sums: Tensor  # 4 x classes

    def _mean(self, row: int) -> float:
        return (self.sums[row].sum() / self.sums[0].sum()).item()

    @property
    def count(self) -> int:
        return int(self.sums[0].sum())

    @property
    def loss(self) -> float:
        return self._mean(1)

    @property
    def error(self) -> float:
        return self._mean(2)

    @property
    def top5_error(self) -> float:
        return self._mean(3)

    def by_class(self) -> list[tuple[int, int]]:
        """Images and top-1 misses."""
        return [(int(count), int(wrong)) for count, _, wrong, _ in self.sums.T.tolist()]


@torch.no_grad()
def score(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], num_classes: int) -> Scores:
    model.eval()
    sums = torch.zeros(4, num_classes, dtype=torch.float64)
    for images, labels in batches:
        logits, labels = model(images).cpu().double(), labels.cpu()
        wrong = logits.argmax(1) != labels
        in_top5 = (logits.topk(min(5, num_classes)).indices == labels[:, None]).any(1)
        loss = F.cross_entropy(logits, labels, reduction="none")
        sums.index_add_(1, labels, torch.stack([torch.ones_like(loss), loss, wrong, ~in_top5]))
    return Scores(sums)
