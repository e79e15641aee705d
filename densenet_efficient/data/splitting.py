"""Choosing the validation images among the training ones."""

import warnings

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .config import DataConfig
from .examples import Examples, Source, join_files
from .seeds import generator


def hold_out(source: Source, config: DataConfig) -> int | None:
    """Move validation images out of the training split, and return how many were asked for."""
    train, wanted = source.train, config.valid_size
    if config.folds and config.fold is not None:
        source.notes.append(f"validating on fold {config.fold} of 0 to {config.folds - 1}")
        if source.valid:
            train = join_files([train, source.valid])
            source.notes.append("the folds are cut from the training and the validation split")
        if train.paths:  # by path, so that runs with other image sizes get the same folds
            train = train.take(torch.from_numpy(np.argsort(train.paths, kind="stable")))
        parts = _by_fold(train.labels, groups_of(train, source), config.folds, config.fold)
    else:
        if wanted is None:
            wanted = 0 if source.valid else min(5000, len(train) // 10)
        if not wanted:
            return 0
        parts = _at_random(len(train), groups_of(train, source), wanted, config.seed)
    source.splits["train"], source.splits["valid"] = map(train.take, parts)
    return wanted


def groups_of(examples: Examples, source: Source) -> list[str]:
    return [source.groups[path] for path in examples.paths] if source.groups else []


def _at_random(count: int, groups: list[str], wanted: int, seed: int) -> tuple[Tensor, Tensor]:
    """Indices for training and for validation, which gets whole groups nearest to `wanted`."""
    if wanted >= count:
        raise InputError(f"valid_size is {wanted}; it must be below the {count} training images")
    _, members, sizes = np.unique(groups or range(count), return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise InputError("all training images are of one group; add --valid_size 0")
    shuffled = torch.randperm(len(sizes), generator=generator(seed, "split"))
    ends = torch.from_numpy(sizes)[shuffled].cumsum(0)[:-1]
    order = shuffled.argsort()[torch.from_numpy(members)].argsort(stable=True)
    wanted = int(ends[(ends - wanted).abs().argmin()])
    return order[wanted:], order[:wanted]


def _by_fold(labels: Tensor, groups: list[str], folds: int, fold: int) -> tuple[Tensor, Tensor]:
    """Indices for training and validation. They ignore the seed, so each run may have its own."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # slow to import

    _, members = np.unique(groups or np.arange(len(labels)), return_inverse=True)
    if (count := int(members.max()) + 1) < folds:
        units = "groups" if groups else "images"
        raise InputError(f"folds is {folds}, but there are only {count} training {units}")
    members = torch.randperm(count, generator=generator(0, "folds")).numpy()[members]
    order, strata = members.argsort(kind="stable"), _strata(labels, folds)
    splitter = (StratifiedGroupKFold if count < len(labels) else StratifiedKFold)(folds)
    with warnings.catch_warnings():  # of rare classes, which the trainer names itself
        warnings.simplefilter("ignore", UserWarning)
        train, valid = list(splitter.split(order, strata[order], members[order]))[fold]
    if not len(valid):
        raise InputError(f"fold {fold} of {folds} gets no images; use fewer --folds")
    return torch.from_numpy(order[train]), torch.from_numpy(order[valid])


def _strata(labels: Tensor, folds: int) -> np.ndarray:
    """Each image's class, or its rarest finding."""
    if labels.dim() == 2:
        present = labels == 1
        rarest = present[:, present.sum(0).argsort(stable=True)].char().argmax(1)
        labels = torch.where(present.any(1), rarest + 1, 0)
    # scikit-learn refuses if no class could be in every fold.
    return (labels * (labels.bincount().max() >= folds)).numpy()
