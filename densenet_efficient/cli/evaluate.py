"""`densenet-efficient evaluate`: one run's scores in detail, or several runs side by side."""

import argparse
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from .._files import write_atomically
from .._text import Cell, printable, table, to_csv, warn
from ..data.sheet import TABLE_EXTENSIONS, Sheet, fold
from ..errors import InputError, RunError
from ..inference.metrics import Scores
from ..inference.pictures import scores_picture
from ..inference.trained import TrainedModel
from ..training.config import Config
from ..training.run_folder import RunFolder
from .keys import add_keys, given_keys
from .options import add_run_arguments, check_output, open_run, write_csv

_TEXTS = {
    "data": "other data than the run's own",
    "dataset": "which one, if --data holds several",
    "image_column": "for a table under --data; by default as in training",
    "label_columns": "likewise",
    "split_column": "its column of train, val and test; as in training if it has that one",
}
_PLOT_FORMATS = (".png", ".svg", ".pdf")

Table = tuple[Sequence[str], list[list[Cell]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="run", help="a run's folder")
    add_run_arguments(parser, "the table")
    add_keys(parser, _TEXTS, _TEXTS)
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="png, svg or pdf (default: confusion.png or roc.png in each run's folder)",
    )


def run(args: argparse.Namespace) -> int:
    if args.plot and (args.plot.suffix.lower() not in _PLOT_FORMATS or len(args.runs) > 1):
        raise InputError(f"--plot takes one run, and must end in {' or '.join(_PLOT_FORMATS)}")
    opened = [open_run(path, args) for path in args.runs]  # all are checked before any is scored
    first = opened[0][0].spec
    for trained, _ in opened:
        if (set(trained.spec.classes), trained.spec.multi_label) != (
            set(first.classes),
            first.multi_label,
        ):
            raise InputError(f"{args.runs[0]} and {trained.folder.path} have different classes")
        if args.plot:
            check_output("--plot", args.plot, trained.folder, args.plot.suffix.lower())

    lines, results, sources = [], [], []
    for trained, batch_size in opened:
        what, examples = trained.held_out(*_data(trained, args))
        results.append(scores := trained.evaluate(examples, batch_size))
        sources.append(what)
        lines += [("picture", str(path)) for path in _draw(trained, scores, what, args.plot)]
    lines[:0] = [("data", what) for what in dict.fromkeys(sources)]
    figures = [_figures(x, trained.spec.classes) for x, (trained, _) in zip(results, opened)]
    if len(opened) > 1:
        header, rows = _side_by_side(args.runs, figures)
        cells = [[str(name), *(_shown(name, value) for value in values)] for name, *values in rows]
    else:
        lines += [(name, _shown(name, x)) for name, x in list(figures[0].items())[:4]]
        header, rows = _details(results[0], first.classes)
        cells = [[_shown(name, value) for name, value in zip(header, row)] for row in rows]

    if args.csv:
        write_csv(args.csv, to_csv(header, rows))
    if args.csv != "-":
        for label, text in lines:
            print(f"{label:12} {printable(text)}")
        print("\n" + table(header, cells, "<" + ">" * len(header)))
    return 0


def _data(
    trained: TrainedModel, args: argparse.Namespace
) -> tuple[Config, Callable[[], str | None] | None]:
    folder = RunFolder(trained.folder.path)
    given = {key: value for key, value in given_keys(args, _TEXTS).items() if value is not None}
    if not given:
        return folder.read_config(), folder.data_fingerprint
    if not given.keys() & {"data", "dataset"}:
        raise InputError(f"--{next(iter(given))} describes other data; name that with --data")
    if Path(given.get("data", "")).suffix.lower() in TABLE_EXTENSIONS and folder.config.exists():
        own = folder.read_config()
        given = {"image_column": own.image_column, "label_columns": own.label_columns, **given}
        # Another column of splits could pass training images off as the test set.
        if own.split_column and (path := Path(given["data"])).is_file():
            names = {fold(column.name) for column in Sheet(path).columns}
            if fold(own.split_column) in names:
                given.setdefault("split_column", own.split_column)
    return Config(**given), None


def _draw(trained: TrainedModel, scores: Scores, what: str, asked: Path | None) -> list[Path]:
    path = asked or (trained.folder.roc if scores.multi_label else trained.folder.confusion)
    title = f"{trained.folder.path.resolve().name}: {scores.count:,} {what}"
    try:
        write_atomically(
            path, scores_picture(scores, trained.spec.classes, title, path.suffix[1:].lower())
        )
    except RunError as error:
        if asked:
            raise
        warn(f"{error}. --plot FILE draws it elsewhere")  # the run's folder may be read-only
        return []
    return [path]


def _figures(scores: Scores, classes: list[str]) -> dict[str, float | None]:
    figures: dict[str, float | None] = {
        "images": scores.count,
        "loss": scores.loss,
        "error": scores.error,
    }
    if not scores.multi_label:
        return {**figures, "top-5 error": scores.top5_error}
    each = {f"AUROC {name}": auroc for name, auroc in zip(classes, scores.aurocs)}
    return {**figures, "mean AUROC": scores.mean_auroc, **each}


def _details(scores: Scores, classes: list[str]) -> Table:
    if scores.multi_label:
        return ("finding", "known", "positive", "auroc"), [
            [name, len(truth), int(truth.sum()), auroc]
            for name, (truth, _), auroc in zip(classes, scores.by_finding(), scores.aurocs)
        ]
    return ("class", "images", "wrong", "error"), [
        [name, count, wrong, wrong / count if count else None]
        for name, (count, wrong) in zip(classes, scores.by_class(len(classes)))
    ]


def _side_by_side(runs: list[Path], figures: list[dict[str, float | None]]) -> Table:
    """The spread is the sample standard deviation."""
    rows: list[list[Cell]] = []
    for name in figures[0]:
        values = [run[name] for run in figures]
        known = [value for value in values if value is not None and math.isfinite(value)]
        whole = len(known) == len(values)
        spread = [statistics.fmean(known), statistics.stdev(known)] if whole else [None, None]
        rows.append([name, *values, *spread])
    return ("metric", *map(str, runs), "mean", "std"), rows


def _shown(name: Cell, value: Cell) -> str:
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    if name == "images":
        return f"{value:.0f}"
    return f"{value:.2%}" if name in ("error", "top-5 error") else f"{value:.4f}"
