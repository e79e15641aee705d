from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from densenet_efficient.app.evaluation.figures import figures, resampled
from densenet_efficient.app.training.metrics import Scores


def made_up(findings, count=60, outputs=3):
    """With many tied scores."""
    labels = torch.randint(-1, 2, (count, outputs)) if findings else torch.arange(count) % outputs
    hint = labels if findings else torch.nn.functional.one_hot(labels)
    return Scores.of((torch.randn(count, outputs) + hint).round(), labels)


@pytest.mark.parametrize("findings", [False, True])
def test_a_resample_scores_as_scikit_learn_scores_the_drawn_images(findings):
    scores, members = made_up(findings), np.arange(60) // 2
    weights = np.random.default_rng(0).multinomial(30, [1 / 30] * 30, 3).T
    found = resampled(scores, [0.4] * 3, members, weights.astype(float))
    for draw, counts in enumerate(weights.T):
        rows = np.repeat(np.arange(60), counts[members])
        drawn = Scores.of(scores.logits[rows], scores.labels[rows])
        expected = {("loss", None): drawn.loss, ("error", None): drawn.error}
        expected["mean AUROC", None] = drawn.auroc
        expected["mean average precision", None] = drawn.average_precision
        for output, (truth, odds) in enumerate(drawn.known()):
            expected["auroc", output] = metrics.roc_auc_score(truth, odds)
            expected["average_precision", output] = metrics.average_precision_score(truth, odds)
            recalls = metrics.recall_score(truth, odds >= np.log(0.4 / 0.6), average=None)
            expected["specificity", output], expected["sensitivity", output] = recalls
        if not findings:
            balanced = metrics.balanced_accuracy_score(drawn.labels, drawn.logits.argmax(1))
            expected["balanced accuracy", None] = balanced
            assert drawn.balanced_accuracy == pytest.approx(balanced)
        assert {key: found[key][draw] for key in expected} == pytest.approx(expected)


def test_intervals_are_binomial_and_copies_within_a_group_do_not_narrow_them():
    scores = made_up(False, 400, 2)
    copies = Scores.join([scores] * 4)
    width = 2 * 1.96 * (scores.error * (1 - scores.error) / 400) ** 0.5
    for groups, share in ((range(1600), 0.5), ([*range(400)] * 4, 1)):
        found = figures(copies, None, [*map(str, groups)])
        value, low, high = found["error", None]
        assert low < value < high and high - low == pytest.approx(share * width, rel=0.1)
    assert ("top-5 error", None) not in found


@pytest.mark.parametrize(("wrong", "copies"), [(0, 1), (1, 1), (0, 20)])
def test_few_errors_get_the_exact_binomial_interval_of_the_groups(wrong, copies):
    labels = torch.arange(10) % 2
    logits = torch.nn.functional.one_hot((labels + (torch.arange(10) < wrong)) % 2)
    found = figures(
        Scores.join([Scores.of(logits, labels)] * copies), None, [*"abcdefghij"] * copies
    )
    low, high = stats.binomtest(wrong, 10).proportion_ci()
    assert found["error", None] == pytest.approx((wrong / 10, min(low, low * (wrong == 0)), high))
    assert found["accuracy", None].low == pytest.approx(1 - high)


@pytest.mark.slow
@pytest.mark.parametrize("auroc", [0.8, 0.95])
@pytest.mark.parametrize(("images", "positives"), [(200, 5), (200, 10), (30, 15)])
def test_intervals_cover_the_truth_in_small_samples(images, positives, auroc, studies=200):
    """Scores are normal in each class, and the threshold lies halfway between their means."""
    shift, labels = (
        2**0.5 * stats.norm.ppf(auroc),
        (torch.arange(images) < positives).char()[:, None],
    )
    right, covered = stats.norm.cdf(shift / 2), Counter()
    truths = {("auroc", 0): auroc, ("mean AUROC", None): auroc, ("accuracy", None): right}
    truths |= {("sensitivity", 0): right, ("specificity", 0): right}
    for _ in range(studies):
        scores = Scores.of(torch.randn(images, 1) + shift * (labels - 0.5), labels)
        found = figures(scores, [0.5], [*map(str, range(images))])
        covered.update(
            {key: int(found[key].low <= x <= found[key].high) for key, x in truths.items()}
        )
    print({key[0]: count / studies for key, count in covered.items()})
    assert min(covered[key] for key in truths) >= 0.9 * studies


def test_a_finding_with_one_positive_or_none():
    labels = torch.zeros(20, 2, dtype=torch.int8)
    labels[19, 0] = 1
    scores = Scores.of(torch.linspace(-1, 1, 20)[:, None].expand(20, 2), labels)
    found = figures(scores, scores.thresholds(), [*map(str, range(20))])
    assert found["sensitivity", 0] == pytest.approx((1, 0.025, 1))
    assert found["specificity", 0] == pytest.approx((1, 0.025 ** (1 / 19), 1))
    assert found["auroc", 0].value == found["auroc", 0].high == 1 and found["auroc", 0].low < 0.5
    assert found["auroc", 1] == found["sensitivity", 1] == (None, None, None)


@pytest.mark.parametrize("scale", [1, 100, -100])
def test_two_classes_share_one_cut_through_ties_and_huge_logits(scale):
    odds = (scale * torch.tensor([1.0, 2, 3, 4])).sort().values  # two cuts are as good
    scores = Scores.of(torch.stack([0 * odds, odds], 1), torch.tensor([0, 1, 0, 1]))
    assert sum(scores.thresholds()) == pytest.approx(1)
    found = figures(scores, scores.thresholds())
    assert found["sensitivity", 1].value == found["specificity", 0].value == 0.5
    assert found["specificity", 1].value == found["sensitivity", 0].value == 1
