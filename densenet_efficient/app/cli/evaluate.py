"""`densenet-efficient evaluate`: one run's scores in detail, or several runs side by side."""

import argparse
import math
import statistics
from pathlib import Path

from ..._files import write_atomically
from ..._text import table
from ...errors import InputError, RunError
from ..data.examples import UNKNOWN
from ..evaluation.evaluation import Evaluation, evaluate
from ..evaluation.figures import Figure, Key, figures
from ..evaluation.pictures import scores_picture
from ..evaluation.trained import TrainedModel
from ..text import Cell, warn
from .keys import add_keys, given_keys
from .options import add_run_arguments, files_of_run, open_run
from .outputs import check_output, is_our_plot, table_kind, write_csv

_TEXTS = {
    "data": "evaluate on this data instead of the run's own",
    "dataset": "the data set to use, if --data holds several",
    **dict.fromkeys(
        ("image_column", "label_columns", "split_column", "group_column"),
        "for a table under --data; by default as in training, if the table has that column",
    ),
    **dict.fromkeys(
        ("label_separator", "label_pattern", "group_pattern", "blank", "uncertain", "merge_rows"),
        "for --data; by default as in training",
    ),
    "exclude": "files and folders of --data to leave out; by default as in training",
    "image_root": "the image folder for a table under --data; by default the table's folder",
    "include_trained": "also score the images and patients that the run was trained on",
    "skip_missing": "skip missing and unreadable images; by default as in training",
}
_TITLES = {"auroc": "AUROC", "average_precision": "average precision"}
_PLOT_FORMATS = (".png", ".svg", ".pdf")
_FIGURES = "(error|auroc|average_precision|sensitivity|specificity)(_low|_high)?|threshold"
_KINDS = {
    "csv": table_kind(
        f"(class,images,wrong|finding,known,positive)(,({_FIGURES}))+|metric,.*,mean,std"
    ),
    "predictions": table_kind(r"file,.*,'?probability_[^,]*(,run)?(,id)?"),
    "plot": is_our_plot,
}

Table = tuple[list[str], list[list[Cell]]]  # the header and the rows
FigureRows = list[list[Cell | Figure]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="run", help="a run's folder")
    add_run_arguments(parser, "the table")
    add_keys(parser.add_argument, _TEXTS, _TEXTS)
    parser.add_argument(
        "--predictions", metavar="FILE", help="write each image's label and probabilities as CSV"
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
        spec = trained.spec
        if set(spec.classes) != set(first.classes) or spec.multi_label != first.multi_label:
            raise InputError(f"{args.runs[0]} and {trained.folder.path} have different classes")
    given = {key: value for key, value in given_keys(args, _TEXTS).items() if value is not None}
    kept = [given.get("data", ""), *(path for x in opened for path in files_of_run(x.folder))]
    for name, kind in _KINDS.items():
        if (path := getattr(args, name)) not in (None, "-"):
            check_output(f"--{name}", Path(path), kind, args.overwrite, kept)
    written = [Path(name).resolve() for name in (args.csv, args.predictions) if name]
    if len(set(written)) < len(written):
        raise InputError("--csv and --predictions must name different files")

    results = [evaluate(trained, given) for trained in opened]
    lines = [("data", what) for what in dict.fromkeys(x.what for x in results)]
    for trained, x in zip(opened, results):
        lines += [("picture", str(path)) for path in _draw(trained, x, args.plot)]
    if len(results) > 1:
        header, rows = _side_by_side(args.runs, results)
        cells = [[_shown(str(row[0]), value) for value in row] for row in rows]
    else:
        found = figures(results[0].scores, results[0].thresholds, results[0].groups)
        lines += _summary(results[0], found)
        header, rows = _by_output(results[0], found)
        cells = [[*map(_shown, header, row)] for row in rows]

    if args.predictions:
        write_csv(args.predictions, *_predictions(args.runs, results))
    if args.csv:
        write_csv(args.csv, *_with_interval_columns(header, rows))
    if "-" not in (args.csv, args.predictions):
        print(table((), lines, "<<"), table(header, cells, "<" + ">" * len(header)), sep="\n\n")
    return 0


def _draw(trained: TrainedModel, result: Evaluation, asked: Path | None) -> list[Path]:
    path = asked or (trained.folder.roc if trained.spec.multi_label else trained.folder.confusion)
    title = f"{trained.folder.path.resolve().name}: {result.scores.count:,} {result.what}"
    picture = scores_picture(result.scores, result.classes, title, path.suffix[1:].lower())
    try:
        write_atomically(path, picture)
    except RunError as error:
        if asked:
            raise
        warn(f"{error}. --plot FILE draws it elsewhere")  # the run's folder may be read-only
        return []
    return [path]


def _summary(result: Evaluation, found: dict[Key, Figure]) -> list[tuple[str, str]]:
    groups, count = len(set(result.groups)), result.scores.count
    lines = [("images", str(count))]
    if result.left_out:
        lines.append(
            ("left out", f"{result.left_out}, as the run trained on them or their patients")
        )
    lines += [(name, _shown(name, x)) for (name, at), x in found.items() if at is None]
    drawn = f"{groups:,} groups" if groups < count else "the images"
    lines.append(("intervals", f"95%, over {drawn}"))
    if result.thresholds:
        same = ", which are among these: sensitivity and specificity are too high"
        lines.append(("thresholds", "from the validation images" + same * result.is_validation))
    return lines


def _by_output(result: Evaluation, found: dict[Key, Figure]) -> tuple[list[str], FigureRows]:
    scores, names = result.scores, [name for name, at in found if at == 0]
    if scores.multi_label:
        header = ["finding", "known", "positive", *names]
        counts = [(int((x != UNKNOWN).sum()), int((x == 1).sum())) for x in scores.labels.T]
    else:
        header, counts = ["class", "images", "wrong", *names], scores.by_class()
    rows: FigureRows = []
    for at, output in enumerate(result.classes):
        threshold = [result.thresholds[at]] if result.thresholds else []
        rows.append([output, *counts[at], *(found[name, at] for name in names), *threshold])
    return header + (["threshold"] if result.thresholds else []), rows


def _with_interval_columns(header: list[str], rows: FigureRows) -> Table:
    """For a CSV file, put the ends of each metric's interval in two more columns."""
    ends = (("", "_low", "_high") if isinstance(x, Figure) else ("",) for x in rows[0])
    spread = [[y for x in row for y in (x if isinstance(x, Figure) else [x])] for row in rows]
    return [name + end for name, own in zip(header, ends) for end in own], spread


def _side_by_side(runs: list[Path], results: list[Evaluation]) -> tuple[list[str], FigureRows]:
    """A column for each run, followed by the mean and the sample standard deviation."""
    columns: list[dict[str, float | None]] = []
    for result in results:
        columns.append({"images": result.scores.count})
        for (name, at), figure in figures(result.scores, result.thresholds).items():
            title = name if at is None else f"{_TITLES.get(name, name)} {result.classes[at]}"
            columns[-1][title] = figure.value
    rows: FigureRows = []
    for name in dict.fromkeys(name for column in columns for name in column):
        values = [column.get(name) for column in columns]
        known = [value for value in values if value is not None and math.isfinite(value)]
        whole = len(known) == len(values)
        spread = [statistics.fmean(known), statistics.stdev(known)] if whole else [None, None]
        rows.append([name, *values, *spread])
    return ["metric", *map(str, runs), "mean", "std"], rows


def _predictions(runs: list[Path], results: list[Evaluation]) -> Table:
    """A row for each image. Several runs get a `run` column, and the first run's class order."""
    names, multi_label = results[0].classes, results[0].scores.multi_label
    header = ["file", *(names if multi_label else ["label"]), *(f"probability_{x}" for x in names)]
    rows, several, has_ids = [], len(runs) > 1, any(result.ids for result in results)
    for run, result in zip(runs, results):
        order, scores = [result.classes.index(name) for name in names], result.scores
        chances = scores.probabilities[:, order].tolist()
        for file, label, own in zip(result.files, scores.labels.tolist(), chances):
            if multi_label:
                truth = [None if label[at] == UNKNOWN else label[at] for at in order]
            else:
                truth = [result.classes[label]]
            rows.append([file, *truth, *own, *[str(run)] * several])
            rows[-1] += [result.ids.get(file)] * has_ids
    return header + ["run"] * several + ["id"] * has_ids, rows


def _shown(name: str, value: Cell | Figure) -> str:
    if isinstance(value, Figure):
        middle, low, high = (_shown(name, x) for x in value)
        return middle if value.low is None else f"{middle} ({low} to {high})"
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    usual = ".2%" if "error" in name.split()[:2] or name == "accuracy" else ".4f"
    return format(value, {"images": ".0f", "threshold": ".4g"}.get(name, usual))
