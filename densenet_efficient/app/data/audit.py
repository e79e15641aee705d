"""Checks of a whole data set. Each problem is recorded with the flag that resolves it."""

import os
import re
from collections.abc import Container
from dataclasses import replace

import torch

from ..._text import some
from ..text import bullets
from .examples import SPLITS, Source
from .images import ImageReader
from .picture import FAINT
from .survey import Facts, Limits, cautions, survey, with_facts

_SAMPLE = 1000
_DEPTHS = (8, 10, 12, 14, 16)
_MASK = r"masks?|seg|segs|segmentations?|gt|ground[-_ ]?truths?|annotations?|labels"
_MASK_WORD = re.compile(rf"([-_. ]?)(?<![a-z])({_MASK}|label)(?![a-z])", re.IGNORECASE)
_MASK_FOLDER = re.compile(rf"(.*[-_ ])?({_MASK})", re.IGNORECASE)
_WORDS = {"train": "training", "valid": "validation", "test": "test"}


def check_masks(source: Source) -> None:
    """Reports segmentation masks among the images, found by their file or folder names."""
    globs: dict[str, list[str]] = {}
    files = [os.path.split(path) for path in source.paths()]
    folders = dict.fromkeys(folder for folder, _ in files)
    if suspects := [file for file in files if _MASK_WORD.search(file[1])]:
        labels = dict(source.labelled_files())

        def pairing_keys(folder: str, name: str) -> set[object]:
            """Keys that a mask shares with its image: the start of the name, or its numbers."""
            stem, label = name.rpartition(".")[0], str(labels[os.path.join(folder, name)])
            word = _MASK_WORD.search(stem)
            rest = (stem[: word.start()] or stem[word.end() + 1 :]) if word else stem
            return {(folder, label, x) for x in (rest, tuple(re.findall(r"\d+", stem))) if x}

        images = {
            key for file in files if not _MASK_WORD.search(file[1]) for key in pairing_keys(*file)
        }
        for folder, name in suspects:
            if pairing_keys(folder, name) & images and (word := _MASK_WORD.search(name)):
                glob = f"*{word[0]}*" if word.start() else name[: word.end() + 1] + "*"
                globs.setdefault(glob, []).append(os.path.join(folder, name))
    # A folder named mask may be a real class, unless another class is named images.
    classes = () if {"images", "imgs"} & {x.lower() for x in source.classes} else source.classes
    others = [x for x in folders if not _MASK_FOLDER.fullmatch(os.path.basename(x))]
    beside_images = {*others, *map(os.path.dirname, others)}
    for folder in folders:
        parent, own = os.path.split(folder)
        is_class = own in classes or (source.ids and own.lower().endswith("mask"))
        if _MASK_FOLDER.fullmatch(own) and parent in beside_images and not is_class:
            globs.setdefault(own, []).append(folder)
    if masks := [path for paths in globs.values() for path in paths]:
        source.problems.append(
            f"these look like segmentation masks: {some(masks)}. "
            f'Leave them out with --exclude "{",".join(list(globs)[:5])}", or rename them'
        )


def check_groups(source: Source, merged: bool) -> None:
    """Reports patients or other groups that appear in two splits.

    With `merged`, training and validation will be pooled for cross-validation, so they may overlap.
    """
    groups = {
        name: {*map(source.groups.get, x.paths)} - {None} for name, x in source.splits.items()
    }
    for one, other in [("train", "valid"), ("train", "test"), ("valid", "test")][merged:]:
        if shared := sorted(map(str, groups.get(one, set()) & groups.get(other, set()))):
            source.problems.append(
                f"{len(shared):,} patients or other groups are in both the {_WORDS[one]} and the "
                f"{_WORDS[other]} split: {some(shared)}. Keep each group in one split. If these "
                "are different groups that share a name, add --group_column none"
            )
    for name, own in groups.items():
        if groups.get("train") and not own:
            source.warnings.append(
                f"the {_WORDS[name]} images have no patient IDs, so they were checked for overlap "
                "with the training images by their pixels only"
            )


def read_images(
    source: Source, reader: ImageReader, keep: bool, may_skip: bool
) -> dict[str, Facts]:
    """Decodes every file, drops the unreadable ones, and stores each image's digest."""
    paths = source.paths()
    if source.problems and len(paths) > 2 * _SAMPLE:  # the run will stop, so check only a sample
        source.keep_files(set(paths[:: len(paths) // _SAMPLE]).__contains__)
    facts, broken = survey(source.paths(), reader, keep)
    _drop(source, facts, broken, "cannot be read", may_skip)
    source.splits = {name: with_facts(x, facts) for name, x in source.splits.items()}
    return facts


def check_pixels(
    source: Source, facts: dict[str, Facts], reader: ImageReader, limits: Limits, may_skip: bool
) -> None:
    faults = {path: fault for path, x in facts.items() if (fault := x.fault(reader, limits))}
    lines = [f"{path}: {fault}" for path, fault in faults.items()]
    _drop(
        source,
        facts.keys() - faults.keys(),
        lines,
        "would lose their content when converted",
        may_skip,
    )
    source.warnings += cautions({x: facts[x] for x in facts if x not in faults}, reader)


def _drop(
    source: Source, good: Container[str], faults: list[str], what: str, may_skip: bool
) -> None:
    if not faults:
        return
    text = f"{len(faults):,} of {len(set(source.paths())):,} images"
    source.keep_files(good.__contains__)
    if may_skip and source.splits:
        source.warnings.append(f"skipped {text}, which {what}: {some(faults)}")
    else:
        hint = " (--skip_missing skips them)" * bool(source.splits)
        source.problems.append(f"{text} {what}{hint}:{bullets(sorted(faults), 10)}")


def automatic_window(source: Source, facts: dict[str, Facts], reader: ImageReader) -> ImageReader:
    """Sets the reader's intensity window to the range of the training images' values.

    To ignore outliers, it extends at most 25% beyond the range of their typical values.
    """
    paths = source.train.paths if "train" in source.splits else []
    levels = [x for path in paths if (x := facts[path].levels)]
    low, high = (
        min([x.extremes[0] for x in levels] or [0]),
        max([x.extremes[1] for x in levels] or [0]),
    )
    if not low < high or max(-low, high) >= 1e30:
        found = f"run from {low:g} to {high:g}" if levels else "are not in the training split"
        source.problems.append(
            f"the values of the high-bit-depth images {found}; add --window LOW,HIGH"
        )
        return replace(reader, window="image")
    bottom, top = min(x.usual[0] for x in levels), max(x.usual[1] for x in levels)
    if margin := (top - bottom) / 4:
        low, high = max(low, bottom - margin), min(high, top + margin)
    reader = replace(reader, window=(low, high))
    dark = [
        path
        for path, x in facts.items()
        if x.levels and 0 < x.contrast(reader) < FAINT and x.levels.usual[1] < FAINT * high
    ]
    # Without a header, infer n bits if an image nearly reaches 2**n and none needs n + 1 bits.
    tops = [int(x.usual[1]) for x in levels if x.usual[1] > 0]
    lengths = {top.bit_length() for top in tops}
    filled = {n for top in tops if top >= 0.9 * 2 ** (n := top.bit_length()) and n in _DEPTHS}
    bits = sorted(
        {x.bits for x in facts.values() if x.bits} or {n for n in filled if n + 1 not in lengths}
    )
    if dark or bits[1:]:
        sign = (
            f"are nearly black: {some(dark)}" if dark else f"store {some([*map(str, bits)])} bits"
        )
        source.problems.append(
            f"the bit depths seem mixed. The values reach {high:g}, and some images {sign}. "
            f"--window image scales each image by its own range; --window {low:g},{high:g} keeps "
            "one scale for all"
        )
    return reader


def leave_out_copies(source: Source) -> None:
    """Keeps an image that is in several splits only in the last of train, valid and test."""
    for at, name in enumerate(SPLITS):
        for other in filter(source.splits.__contains__, SPLITS[at + 1 :]):
            if own := source.splits.get(name):
                copies = torch.isin(own.digests, source.splits[other].digests)
                if copies.any():
                    count = source.keep(name, ~copies)
                    source.notes.append(
                        f"left out {count:,} {_WORDS[name]} images that are identical to "
                        f"{_WORDS[other]} images: {some(own.where(copies).paths)}"
                    )


def warn_of_labels(source: Source) -> None:
    first: dict[int, tuple[object, str]] = {}
    conflicts, names = [], source.classes
    for split, own in source.splits.items():
        for path, label, digest in zip(own.paths, own.labels.tolist(), own.digests.tolist()):
            if (before := first.setdefault(digest, (label, path)))[0] != label:
                conflicts.append(f"{before[1]} = {path}")
        if source.multi_label:
            has = (own.labels == 0).any(0) & (own.labels == 1).any(0)
        else:
            has = own.labels.bincount(minlength=len(names))
        if lacking := some([name for name, found in zip(names, has) if not found], 10):
            what = "both a 1 and a 0 for" if source.multi_label else "images of"
            result = "they cannot be learnt" if split == "train" else "its scores leave them out"
            source.warnings.append(f"the {_WORDS[split]} split lacks {what} {lacking}, so {result}")
    if conflicts:
        source.warnings.append(f"the same image appears under two labels: {some(conflicts, 5)}")
