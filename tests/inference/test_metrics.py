import pytest
import torch
import torch.nn.functional as F

from densenet_efficient.inference.metrics import score


def test_scores_weigh_images_not_batches():
    logits = torch.arange(7.0).flip(0).expand(4, 7)  # class 0 first, class 6 last
    labels = torch.tensor([0, 4, 5, 0])
    scores = score(torch.nn.Identity(), zip(logits.split(3), labels.split(3)), 7)
    assert (scores.count, scores.error, scores.top5_error) == (4, 0.5, 0.25)
    assert scores.loss == pytest.approx(F.cross_entropy(logits, labels).item())
    assert scores.by_class() == [(2, 0), (0, 0), (0, 0), (0, 0), (1, 1), (1, 1), (0, 0)]
