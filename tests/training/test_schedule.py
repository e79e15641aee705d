import pytest
import torch

from densenet_efficient.app.training.config import Config
from densenet_efficient.app.training.schedule import epoch_batches, learning_rate


def test_the_rate_drops_at_half_and_three_quarters():
    rates = [learning_rate(Config(), epoch, 5, 10) for epoch in range(300)]
    assert rates == pytest.approx([0.1] * 150 + [0.01] * 75 + [0.001] * 75)


@pytest.mark.parametrize("warmup", [0, 1])
def test_cosine_equals_torchs_after_a_linear_warm_up(warmup):
    config = Config(schedule="cosine", n_epochs=3, warmup_epochs=warmup)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12 - 4 * warmup)
    expected = [0.025, 0.05, 0.075, 0.1] * warmup
    while len(expected) < 12:
        expected += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    rates = [learning_rate(config, epoch, step, 4) for epoch in range(3) for step in range(4)]
    assert rates == pytest.approx(expected)


def test_an_epoch_is_a_new_order_of_every_image():
    first, second = (torch.cat(epoch_batches(Config(), 50_000, epoch, 2)) for epoch in (0, 1))
    assert torch.equal(first.sort().values, torch.arange(50_000))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("count", "processes", "sizes"), [(9, 1, [8]), (10, 1, [8, 2]), (11, 2, [8]), (3, 2, [3])]
)
def test_a_last_batch_too_small_to_share_is_left_out(count, processes, sizes):
    assert [len(b) for b in epoch_batches(Config(batch_size=8), count, 0, processes)] == sizes
