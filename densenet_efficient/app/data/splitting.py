"""Holds out validation images from the training split. A group is never divided."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from .config import DataConfig
from .examples import Examples, Source, join
from .seeds import generator
from .seen import Seen


def hold_out(source: Source, config: DataConfig, seen: Seen) -> int | None:
    """Move validation images out of the training split, and return how many were asked for."""
    train, wanted = source.train, config.valid_size
    if config.folds and config.fold is not None:
        source.notes.append(
            f"validating on fold {config.fold}; the folds are 0 to {config.folds - 1}"
        )
        train = pool_for_folds(source)
        if source.valid:
            source.notes.append(
                "the folds are drawn from both the training and the validation split"
            )
    elif wanted is None:
        wanted = 0 if source.valid else min(5000, len(train) // 10)
    if not (wanted or config.folds):
        return 0

    members, strata = np.arange(len(train)), np.zeros(len(train), int)
    if not config.built_in:
        alone = train.paths if config.folds else map(str, train.digests.tolist())
        names = [source.groups.get(path, name) for path, name in zip(train.paths, alone)]
        members, strata = _components(names, train.digests.numpy()), strata_of(train.labels)
    barred = np.isin(members, members[seen.covers(train, source.groups).numpy()])
    if config.folds and config.fold is not None:
        rest, valid = by_fold(train.labels, members, config.folds, config.fold)
    else:
        rest, valid = at_random(members, strata, barred, wanted or 0, config.seed)
    if (moved := torch.from_numpy(barred)[valid]).all():
        raise InputError(
            "--weights was trained on all the images or patients that validation could take. Add "
            "--valid_size 0, or name new images with --valid_data. If these are different patients "
            "with the same IDs, add --include_trained"
        )
    if barred.any():
        source.notes.append(
            f"{barred.sum():,} images are kept out of validation, as --weights was trained on them"
        )
    source.splits["train"] = train.take(torch.cat([rest, valid[moved]]))
    source.splits["valid"] = train.take(valid[~moved])
    return wanted


def pool_for_folds(source: Source) -> Examples:
    """Pools training and validation, sorted by path so that folds do not depend on image size."""
    pool = join([source.train, source.valid]) if source.valid else source.train
    return (
        pool.take(torch.from_numpy(np.argsort(pool.paths, kind="stable"))) if pool.paths else pool
    )


def _components(groups: Sequence[str], digests: np.ndarray) -> np.ndarray:
    """Each image's connected component, where a shared group or equal pixels connect images."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    ones, others = (np.unique(x, return_inverse=True)[1] for x in (groups, digests))
    others, size = others + len(ones), 2 * len(ones)
    graph = coo_array((np.ones(len(ones), bool), (ones, others)), (size, size))
    return csgraph.connected_components(graph, directed=False)[1][ones]


def at_random(
    members: np.ndarray, strata: np.ndarray, barred: np.ndarray, wanted: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Returns training and validation indices, holding out about `wanted` images in whole groups.

    Each stratum's groups are shuffled and spread evenly from 0 to 1. Validation takes the lowest.
    """
    if wanted >= len(members):
        raise InputError(
            f"valid_size is {wanted}; it must be below the {len(members)} training images"
        )
    if len(sizes := np.bincount(members)) < 2:
        raise InputError(
            "all training images are of one group; add --valid_size 0, or --group_column none"
        )
    shuffled = torch.randperm(len(sizes), generator=generator(seed, "split")).numpy()
    # A group is assigned to the rarest stratum among its images.
    rarity = np.bincount(strata).argsort(kind="stable").argsort()
    of_group = np.full(len(sizes), len(rarity))
    np.minimum.at(of_group, members, rarity[strata])
    places, is_free = np.full(len(sizes), np.inf), np.bincount(members, barred) == 0
    for stratum in np.unique(of_group):
        every = shuffled[of_group[shuffled] == stratum]
        own = every[is_free[every]][: max(1, len(every) - 1)]  # one is left for training
        places[own] = (sizes[own].cumsum() - sizes[own] / 2) / sizes[every].sum()
        # A stratum's first group goes to validation first, or last if it is the only group.
        places[own[:1]] += 1 if len(every) == 1 else -1
    order = shuffled[places[shuffled].argsort(kind="stable")]
    ends = sizes[order].cumsum()[: max(1, min(len(sizes) - 1, np.isfinite(places).sum()))]
    count, least = ends[np.abs(ends - wanted).argmin()], sizes[places < 0].sum()
    # Validate on every stratum if that is affordable, even when large groups exceed `wanted`.
    if (places < 0).sum() <= wanted and least <= len(members) / 3:
        count = max(count, least)
    indices = torch.from_numpy(order.argsort()[members].argsort(kind="stable"))
    return indices[count:], indices[:count]


def by_fold(labels: Tensor, members: np.ndarray, folds: int, fold: int) -> tuple[Tensor, Tensor]:
    """Returns training and validation indices. The folds are the same for every seed."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # slow to import

    if (count := int(members.max()) + 1) < folds:
        units = "groups" if count < len(labels) else "images"
        raise InputError(f"folds is {folds}, but there are only {count} training {units}")
    members = torch.randperm(count, generator=generator(0, "folds")).numpy()[members]
    order, strata = members.argsort(kind="stable"), strata_of(labels)
    # scikit-learn raises unless some stratum has at least one image for each fold.
    strata = strata * (np.bincount(strata).max() >= folds)
    splitter = (StratifiedGroupKFold if count < len(labels) else StratifiedKFold)(folds)
    with warnings.catch_warnings():  # the trainer has its own warning about rare classes
        warnings.simplefilter("ignore", UserWarning)
        train, valid = list(splitter.split(order, strata[order], members[order]))[fold]
    if not len(valid):
        raise InputError(f"fold {fold} of {folds} gets no images; use fewer --folds")
    return torch.from_numpy(order[train]), torch.from_numpy(order[valid])


def strata_of(labels: Tensor) -> np.ndarray:
    """Each image's class, or its rarest finding."""
    if labels.dim() == 2:
        present = labels == 1
        rarest = present[:, present.sum(0).argsort(stable=True)].char().argmax(1)
        labels = torch.where(present.any(1), rarest + 1, 0)
    return labels.numpy()
