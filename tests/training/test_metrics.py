import pytest
import torch
import torch.nn.functional as F

from densenet_efficient.app.training.metrics import Scores, score


def test_scores_weigh_images_not_batches():
    logits = torch.arange(7.0).flip(0).expand(4, 7)  # class 0 first, class 6 last
    labels = torch.tensor([0, 4, 5, 0])
    scores = Scores.join(score(torch.nn.Identity(), zip(logits.split(3), labels.split(3))))
    assert (scores.count, scores.error) == (4, 0.5)
    assert scores.top5_misses.tolist() == [False, False, True, False]
    assert scores.loss == pytest.approx(F.cross_entropy(logits, labels).item())
    assert scores.by_class() == [(2, 0), (0, 0), (0, 0), (0, 0), (1, 1), (1, 1), (0, 0)]


def test_findings_skip_what_is_unknown():
    logits = torch.tensor([[2.0, 1, 0], [1, -9, 0], [1, 1, 0], [-1, 2, 0]])
    labels = torch.tensor([[1, 0, 1], [1, -1, 1], [0, -1, 1], [0, 1, -1]], dtype=torch.int8)
    scores, known = Scores.of(logits, labels), labels >= 0
    assert scores.aurocs == [0.875, 1.0, None] and scores.auroc == 0.9375
    expected = F.binary_cross_entropy_with_logits(logits[known], labels[known].float())
    assert (scores.loss, scores.error) == pytest.approx((expected.item(), 5 / 9))


def test_scores_are_ranked_where_probabilities_round_to_one():
    logits, labels = torch.tensor([[0.0, 800], [0, 900], [0, 1000]]), torch.tensor([0, 1, 1])
    assert Scores.of(logits, labels).aurocs == [1, 1]
    assert Scores.of(logits[:, 1:], labels[:, None]).aurocs == [1]
    scores = Scores.of(torch.randn(9, 4), torch.arange(9) % 4)
    torch.testing.assert_close(scores.log_odds.sigmoid(), scores.probabilities)
