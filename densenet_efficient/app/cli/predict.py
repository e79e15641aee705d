"""`densenet-efficient predict`: labels, probabilities and heat maps for image files."""

import argparse
import itertools
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ..._files import write_atomically
from ..._text import table
from ...errors import InputError, RunError
from ..data.listing import EXTENSIONS, Lister
from ..data.sheet import Sheet
from ..data.sources import is_table
from ..evaluation.pictures import heat_map, heat_map_ground
from ..text import Cell, warn
from ..training.config import Settings
from ..training.run_folder import RunFolder
from .keys import add_keys, given_keys
from .options import add_run_arguments, files_of_run, open_run
from .outputs import check_output, table_kind, write_csv

_SUFFIX = ".heatmap.png"
_KIND = table_kind("file,rank,label,probability(,heatmap)?(,id)?")
_TEXTS = {
    "image_column": "a table's column of image files; by default as in training",
    "image_root": "the folder of a table's images; by default the table's folder",
    "exclude": "files and folders to leave out, such as *_mask.png",
    "skip_missing": "skip missing and unreadable images, and exit with status 0",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run's folder")
    parser.add_argument("images", nargs="+", help="image files, folders to search, or tables")
    add_run_arguments(parser, "the predictions")
    add_keys(parser.add_argument, _TEXTS, _TEXTS)
    parser.add_argument(
        "--top", type=int, metavar="K", help="labels per image (default: 1, or all if multi-label)"
    )
    parser.add_argument(
        "--heatmaps", type=Path, metavar="DIR", help="write a class activation map for each label"
    )


def run(args: argparse.Namespace) -> int:
    if args.top is not None and args.top < 1:
        raise InputError(f"--top is {args.top}; it must be at least 1")
    trained = open_run(args.run, args)
    if args.csv not in (None, "-"):
        kept = [*files_of_run(trained.folder), *args.images]
        check_output("--csv", Path(args.csv), _KIND, args.overwrite, kept)
    given, paths, ids = given_keys(args, _TEXTS), list[str](), dict[str, str]()
    for name in args.images:
        if is_table(name):
            ids |= (listed := _table_files(Path(name), trained.folder, given))
            paths += listed
        else:
            paths += _image_files(name, given.get("exclude") or ())
    spec = trained.spec
    top = min(args.top or (len(spec.classes) if spec.multi_label else 1), len(spec.classes))
    if args.heatmaps:
        try:
            args.heatmaps.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"--heatmaps {args.heatmaps} must be a folder: {error.strerror}"
            ) from None

    rows: list[list[Cell]] = []
    taken = set[str]()
    for path, outcome in trained.predict(paths):
        best = outcome.probabilities.topk(top)
        ground = heat_map_ground(path, spec.reader) if args.heatmaps else None
        for rank, (label, p) in enumerate(zip(best.indices.tolist(), best.values.tolist()), 1):
            rows.append([path, rank, spec.classes[label], float(f"{p:.6g}")])
            if ground is not None:
                target = args.heatmaps / _free_name(Path(path).stem, spec.classes[label], taken)
                write_atomically(target, heat_map(ground, trained.activation_map(outcome, label)))
                rows[-1].append(str(target))
            rows[-1] += [ids.get(path, "")] * bool(ids)
    header = ["file", "rank", "label", "probability"]
    header += ["heatmap"] * bool(args.heatmaps) + ["id"] * bool(ids)
    if args.csv:
        write_csv(args.csv, header, rows)
    else:
        cells = ([f"{x:.4f}" if isinstance(x, float) else str(x) for x in row] for row in rows)
        print(table(header, cells, "<><><<"))
    unreadable = len(paths) - len(rows) // top
    if unreadable and not (rows and given.get("skip_missing")):
        raise RunError(f"{unreadable} of {len(paths)} images got no prediction")
    return 0


def _free_name(stem: str, label: str, taken: set[str]) -> str:
    """An unused file name that is valid on every file system. Repeated names are numbered."""
    encoding = sys.getfilesystemencoding()
    short = (x.encode(encoding, "replace")[:100].decode(encoding, "ignore") for x in (stem, label))
    stem, label = (re.sub(r"[^\w-]+", "_", x) for x in short)
    names = (f"{stem}{f'-{n}' if n > 1 else ''}-{label}{_SUFFIX}" for n in itertools.count(1))
    name = next(name for name in names if name.casefold() not in taken)
    taken.add(name.casefold())
    return name


def _table_files(path: Path, run: RunFolder, given: Settings) -> dict[str, str]:
    """Map each image file of a table to the cell that names it. The table needs no labels."""
    sheet = Sheet(path, given.get("image_root"), given.get("exclude") or ())
    own = run.read_config().image_column if run.config.exists() else None
    column = sheet.image_column(given.get("image_column") or sheet.present(own))
    rows = sheet.images(column, given.get("skip_missing", False))
    sheet.check()
    for message in sheet.warnings:
        warn(message)
    return {path: cell for cell, paths in zip(column.cells, rows) for path in paths}


def _image_files(name: str, exclude: Sequence[str]) -> list[str]:
    if os.path.isfile(name):
        return [name]
    if not os.path.isdir(name):
        raise InputError(f"{name} is not a file or a folder")
    lister = Lister(name, exclude)
    images, others = lister.scan([name])[0]
    images = [path for path in images if not path.endswith(_SUFFIX)]
    for message in lister.report().warnings:
        warn(message)
    if not images:
        raise InputError(f"{name} holds no images ({' '.join(EXTENSIONS)})")
    if others:
        warn(f"skipped {len(others)} files without an image's extension, such as {others[0]}")
    return images
