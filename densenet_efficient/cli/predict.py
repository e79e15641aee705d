"""`densenet-efficient predict`: labels and probabilities for image files."""

import argparse
import os

from .._text import table, to_csv, warn
from ..data.images import EXTENSIONS, is_image_name, walk
from ..errors import InputError, RunError
from .options import add_run_arguments, open_run, write_csv

_HEADER = ("file", "rank", "label", "probability")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "the predictions")
    parser.add_argument("images", nargs="+", help="image files, or folders to search")
    parser.add_argument("--top", type=int, default=1, metavar="K", help="labels for each image")


def run(args: argparse.Namespace) -> int:
    if args.top < 1:
        raise InputError(f"--top is {args.top}; it must be at least 1")
    trained, batch_size = open_run(args)
    paths = [path for name in args.images for path in _image_files(name)]
    classes = trained.spec.classes
    rows, unreadable = [], 0
    for path, outcome in trained.predict(paths, batch_size):
        if isinstance(outcome, InputError):
            warn(str(outcome))
            unreadable += 1
            continue
        best = outcome.topk(min(args.top, len(classes)))
        for rank, (label, p) in enumerate(zip(best.indices.tolist(), best.values.tolist()), 1):
            rows.append((path, rank, classes[label], float(f"{p:.6g}")))
    if args.csv:
        write_csv(args.csv, to_csv(_HEADER, rows))
    else:
        cells = ((path, str(rank), label, f"{p:.4f}") for path, rank, label, p in rows)
        print(table(_HEADER, cells, "<><>"))
    if unreadable:
        raise RunError(f"{unreadable} of {len(paths)} images could not be read")
    return 0


def _image_files(name: str) -> list[str]:
    if os.path.isfile(name):
        return [name]
    if not os.path.isdir(name):
        raise InputError(f"{name} is not a file or a folder")
    files = list(walk(name))
    if not (images := list(filter(is_image_name, files))):
        raise InputError(f"{name} holds no images ({' '.join(EXTENSIONS)})")
    if others := [path for path in files if not is_image_name(path)]:
        warn(f"skipped {len(others)} files without an image's extension, such as {others[0]}")
    return images
