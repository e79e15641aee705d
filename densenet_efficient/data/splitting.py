"""Choosing the validation images among the training ones."""

import warnings

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .seeds import generator


def at_random(
    count: int, groups: list[str] | None, wanted: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Indices for training and for validation, which gets whole groups nearest to `wanted`."""
    if wanted >= count:
        raise InputError(f"valid_size is {wanted}; it must be below the {count} training images")
    source = generator(seed, "split")
    if not groups:
        order = torch.randperm(count, generator=source)
        return order[wanted:], order[:wanted]
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise InputError("all training images are of one group; add --valid_size 0")
    shuffled = torch.randperm(len(sizes), generator=source)
    ends = torch.from_numpy(sizes)[shuffled].cumsum(0)[:-1]
    order = shuffled.argsort()[torch.from_numpy(members)].argsort(stable=True)
    wanted = int(ends[(ends - wanted).abs().argmin()])
    return order[wanted:], order[:wanted]


def by_fold(
    labels: Tensor, groups: list[str] | None, folds: int, fold: int
) -> tuple[Tensor, Tensor]:
    """Likewise. The seed plays no part, so that the K runs may each have their own."""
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
