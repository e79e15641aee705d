"""`densenet-efficient train`: one flag for each key of the config."""

import argparse

from ..training.config import KEYS, overlay
from ..training.config_file import find_config, read_config, shipped_configs
from ..training.launch import dry_run, train
from .keys import add_keys, given_keys, spellings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--config FILE] [--resume | --overwrite | --dry_run] [--KEY VALUE ...]"
    parser.add_argument(
        "--config", metavar="FILE", help=f"a YAML file, or one of {', '.join(shipped_configs())}"
    )
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run in --save")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in --save")
    existing.add_argument(
        *spellings("dry_run"), action="store_true", help="check the data and write its manifest"
    )

    keys = parser.add_argument_group(
        "config keys",
        "Flags override the YAML file, which overrides the defaults. Hyphens may replace "
        "underscores. Turn a boolean key on with --KEY, and off with --KEY false or --no-KEY.",
    )
    add_keys(keys.add_argument, KEYS)


def run(args: argparse.Namespace) -> int:
    path = find_config(args.config) if args.config is not None else None
    settings = overlay(overlay({}, read_config(path)) if path else {}, given_keys(args))
    name = path.stem if path else "run"
    if not args.dry_run:
        return train(settings, name, args.resume, args.overwrite)
    dry_run(settings, name)
    return 0
