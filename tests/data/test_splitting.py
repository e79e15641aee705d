import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from densenet_efficient.app.data.config import DataConfig
from densenet_efficient.app.data.examples import Examples, Source
from densenet_efficient.app.data.seen import Seen
from densenet_efficient.app.data.splitting import hold_out
from densenet_efficient.errors import InputError


def split(labels, groups=None, digests=None, seen=None, **flags):
    paths = [str(n) for n in range(len(labels))]
    examples = Examples(
        torch.tensor(labels), paths, digests=torch.tensor(digests or range(len(paths)))
    )
    source = Source([], {"train": examples}, dict(zip(paths, map(str, groups or ()))))
    hold_out(source, DataConfig(**flags), seen or Seen())
    return source


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(0, 90)), min_size=9))
@pytest.mark.parametrize("flags", [{"valid_size": 3}, {"folds": 2, "fold": 0}])
def test_no_patient_and_no_copy_is_in_both_splits(flags, rows):
    rows += [(0, 98, 98), (1, 99, 99)]
    source = split(*map(list, zip(*rows)), **flags)
    assert sorted(map(int, source.paths())) == [*range(len(rows))]
    for column in (1, 2):
        train, valid = (
            {rows[int(x)][column] for x in y.paths} for y in (source.train, source.valid)
        )
        assert train and valid and not train & valid


@pytest.mark.parametrize("seed", range(3))
def test_validation_is_stratified(seed):
    labels = [0] * 700 + [1] * 200 + [2] * 96 + [3] * 3 + [4]
    assert split(labels, seed=seed).valid.labels.bincount(minlength=5).tolist() == pytest.approx(
        [70, 20, 10, 1, 0], abs=1
    )
    assert 3 in split(labels, seed=seed).valid.labels


def test_a_rare_finding_and_large_groups_reach_validation():
    findings = np.stack([np.arange(200) % 2, np.arange(200) < 20], 1).astype(int).tolist()
    assert split(findings, [n // 2 for n in range(200)]).valid.labels.sum(0).tolist() == [10, 2]
    source = split([n // 50 for n in range(100)], [n // 10 for n in range(100)])
    assert source.valid.labels.bincount().tolist() == [10, 10]


@pytest.mark.parametrize("flags", [{}, {"folds": 4, "fold": 1}])
def test_what_earlier_weights_saw_stays_out_of_validation(flags):
    labels, groups = [0, 1] * 40, [n // 2 for n in range(80)]
    seen = Seen(torch.arange(20), frozenset(map(str, range(10, 25))))
    source = split(labels, groups, seen=seen, **flags)
    assert min(map(int, source.valid.paths)) >= 50 and len(source.paths()) == 80
    with pytest.raises(InputError, match="--valid_size 0"):
        split(labels, seen=Seen(torch.arange(80)), **flags)
