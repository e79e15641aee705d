"""`densenet-efficient evaluate`: a run's errors, overall and by class."""

import argparse

from .._text import printable, table, to_csv
from ..training.config import Config, parse_value
from ..training.config_file import read_config
from ..training.run_folder import RunFolder
from .options import add_run_arguments, open_run, write_csv

_HEADER = ("class", "images", "wrong", "error")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "the table by class")
    parser.add_argument("--data", default="auto", help="other data than the run's own")
    parser.add_argument("--dataset", default="auto", help="which one, if --data holds several")


def run(args: argparse.Namespace) -> int:
    trained, batch_size = open_run(args)
    named = {key: parse_value(key, getattr(args, key), f"--{key}") for key in ("data", "dataset")}
    folder = RunFolder(trained.folder.path)
    if any(named.values()):
        what, examples = trained.held_out(Config(**named), None)
    else:
        config = Config(**read_config(folder.config))
        what, examples = trained.held_out(config, folder.data_fingerprint)
    scores = trained.evaluate(examples, batch_size)
    rows = [
        (name, count, wrong, wrong / count if count else None)
        for name, (count, wrong) in zip(trained.spec.classes, scores.by_class())
    ]
    if args.csv:
        write_csv(args.csv, to_csv(_HEADER, rows))
    if args.csv != "-":
        print(f"data         {printable(what)}")
        print(f"images       {scores.count}")
        print(f"loss         {scores.loss:.4f}")
        print(f"error        {scores.error:.2%}")
        print(f"top-5 error  {scores.top5_error:.2%}\n")
        cells = (
            (name, str(count), str(wrong), "-" if error is None else f"{error:.2%}")
            for name, count, wrong, error in rows
        )
        print(table(_HEADER, cells, "<>>>"))
    return 0
