"""`densenet-efficient evaluate`: one run's scores in detail, or several runs side by side."""

import argparse
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from .._files import write_atomically
from .._text import Cell, printable, table, to_csv, warn
from ..data.examples import UNKNOWN
from ..errors import InputError, RunError
from ..inference.evaluation import Evaluation, evaluate
from ..inference.figures import Figure, Key, figures
from ..inference.pictures import scores_picture
from ..inference.trained import TrainedModel
from ..training.metrics import Scores
from .keys import add_keys, given_keys
from .options import add_run_arguments, check_output, open_run, write_csv

_TEXTS = {
    "data": "other data than the run's own",
    "dataset": "which one, if --data holds several",
    "image_column": "for a table under --data; by default as in training, if it has that column",
    **dict.fromkeys(("label_columns", "split_column", "group_column"), "likewise"),
    **dict.fromkeys(
        ("group_pattern", "blank", "uncertain"), "for --data; by default as in training"
    ),
    "skip_missing": "go on without missing and unreadable images; by default as in training",
}
_TITLES = {"auroc": "AUROC", "average_precision": "average precision"}
_PLOT_FORMATS = (".png", ".svg", ".pdf")

Table = tuple[Sequence[str], list[list[Cell]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="run", help="a run's folder")
    add_run_arguments(parser, "the table")
    add_keys(parser, _TEXTS, _TEXTS)
    parser.add_argument(
        "--predictions", metavar="FILE", help="write each image's truth and probabilities as CSV"
    )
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
    first = opened[0].spec
    for trained in opened:
        if (set(trained.spec.classes), trained.spec.multi_label) != (
            set(first.classes),
            first.multi_label,
        ):
            raise InputError(f"{args.runs[0]} and {trained.folder.path} have different classes")
        if args.plot:
            check_output("--plot", args.plot, trained.folder, args.plot.suffix.lower())
        if args.predictions:
            check_output("--predictions", Path(args.predictions), trained.folder, ".csv")
    written = [Path(name).resolve() for name in (args.csv, args.predictions) if name]
    if len(set(written)) < len(written):
        raise InputError("--csv and --predictions need a file each")

    given = {key: value for key, value in given_keys(args, _TEXTS).items() if value is not None}
    results = [evaluate(trained, given, written) for trained in opened]
    lines = [("data", what) for what in dict.fromkeys(x.what for x in results)]
    for trained, x in zip(opened, results):
        lines += [("picture", str(path)) for path in _draw(trained, x.scores, x.what, args.plot)]
    if len(results) > 1:
        header, rows = _side_by_side(args.runs, results)
        cells = [[str(name), *(_shown(name, value) for value in values)] for name, *values in rows]
        shown = header
    else:
        found = figures(results[0].scores, results[0].thresholds, results[0].groups)
        lines += _summary(results[0], found)
        header, rows, shown, cells = _details(results[0], found)

    if args.predictions:
        write_csv(args.predictions, to_csv(*_predictions(args.runs, results)))
    if args.csv:
        write_csv(args.csv, to_csv(header, rows))
    if "-" not in (args.csv, args.predictions):
        for label, text in lines:
            print(f"{label:12} {printable(text)}")
        print("\n" + table(shown, cells, "<" + ">" * len(shown)))
    return 0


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


def _summary(result: Evaluation, found: dict[Key, Figure]) -> list[tuple[str, str]]:
    groups, count = len(set(result.groups)), result.scores.count
    lines = [("images", str(count))]
    lines += [(name, _with_interval(name, x)) for (name, at), x in found.items() if at is None]
    drawn = f"{groups:,} groups" if groups < count else "the images"
    lines.append(("intervals", f"95%, by a bootstrap over {drawn}"))
    if result.thresholds:
        same = ", which are these: sensitivity and specificity are too high"
        lines.append(("thresholds", "from the validation images" + same * result.is_validation))
    return lines


def _details(
    result: Evaluation, found: dict[Key, Figure]
) -> tuple[list[str], list[list[Cell]], list[str], list[list[str]]]:
    """A row for each output: the header and rows of the CSV, and then those to print."""
    scores = result.scores
    if scores.multi_label:
        start = ["finding", "known", "positive"]
        counts = [(int((x != UNKNOWN).sum()), int((x == 1).sum())) for x in scores.labels.T]
    else:
        start, counts = ["class", "images", "wrong"], scores.by_class()
    names = [name for name, at in found if at == 0]
    header = start + [name + end for name in names for end in ("", "_low", "_high")]
    rows: list[list[Cell]] = [
        [output, *counts[at], *(x for name in names for x in found[name, at])]
        for at, output in enumerate(result.classes)
    ]
    cells = [
        [*map(str, row[:3]), *(_with_interval(name, found[name, at]) for name in names)]
        for at, row in enumerate(rows)
    ]
    last = ["threshold"] if result.thresholds else []
    for row, shown, threshold in zip(rows, cells, result.thresholds or ()):
        row.append(threshold)
        shown.append("-" if threshold is None else f"{threshold:.4g}")
    return header + last, rows, start + names + last, cells


def _side_by_side(runs: list[Path], results: list[Evaluation]) -> Table:
    """The spread is the sample standard deviation."""
    columns: list[dict[str, float | None]] = []
    for result in results:
        columns.append({"images": result.scores.count})
        for (name, at), figure in figures(result.scores, result.thresholds).items():
            title = name if at is None else f"{_TITLES.get(name, name)} {result.classes[at]}"
            columns[-1][title] = figure.value
    rows: list[list[Cell]] = []
    for name in dict.fromkeys(name for column in columns for name in column):
        values = [column.get(name) for column in columns]
        known = [value for value in values if value is not None and math.isfinite(value)]
        whole = len(known) == len(values)
        spread = [statistics.fmean(known), statistics.stdev(known)] if whole else [None, None]
        rows.append([name, *values, *spread])
    return ("metric", *map(str, runs), "mean", "std"), rows


def _predictions(runs: list[Path], results: list[Evaluation]) -> Table:
    """Several runs get a column that names them, and the first one's order of outputs."""
    names, multi_label = results[0].classes, results[0].scores.multi_label
    header = ["file", *(names if multi_label else ["label"]), *(f"probability_{x}" for x in names)]
    rows: list[list[Cell]] = []
    for run, result in zip(runs, results):
        order, scores = [result.classes.index(name) for name in names], result.scores
        chances = scores.probabilities[:, order].tolist()
        for file, label, own in zip(result.files, scores.labels.tolist(), chances):
            if multi_label:
                truth = [None if label[at] == UNKNOWN else label[at] for at in order]
            else:
                truth = [result.classes[label]]
            rows.append([file, *truth, *own, *([str(run)] if runs[1:] else [])])
    return header + (["run"] if runs[1:] else []), rows


def _with_interval(name: str, figure: Figure) -> str:
    value, low, high = (_shown(name, x) for x in figure)
    return value if figure.low is None else f"{value} ({low} to {high})"


def _shown(name: Cell, value: Cell) -> str:
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    if name == "images":
        return f"{value:.0f}"
    return f"{value:.2%}" if "error" in str(name).split()[:2] else f"{value:.4f}"
