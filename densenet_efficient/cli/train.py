"""`densenet-efficient train`: one flag for each key of the config."""

import argparse

from .._keys import boolean
from ..training.config import KEYS, parse_value
from ..training.config_file import find_config, read_config, shipped_configs
from ..training.launch import train


def spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--config FILE] [--resume | --overwrite] [--KEY VALUE ...]"
    parser.add_argument(
        "--config", metavar="FILE", help=f"a YAML file, or one of {', '.join(shipped_configs())}"
    )
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run in --save")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in --save")

    keys = parser.add_argument_group(
        "config keys",
        "Flags override the YAML file, which overrides the defaults. Hyphens may stand for "
        "underscores. A switch is on when bare, and off as --KEY false or --no-KEY.",
    )
    for name, key in KEYS.items():
        default = "" if key.default is None else f" (default: {key.default})"
        text = key.metadata["doc"].replace("%", "%%") + default
        is_switch = key.metadata["parse"] is boolean
        for index, flag in enumerate(spellings(name)):
            keys.add_argument(
                flag,
                dest=name,
                metavar="BOOL" if is_switch else "X",
                nargs="?" if is_switch else None,
                const="true" if is_switch else None,
                help=argparse.SUPPRESS if index else text,
            )
        if is_switch:
            off = dict.fromkeys([*spellings(f"no_{name}")[::-1], f"--no-{name}"])
            keys.add_argument(
                *off, dest=name, action="store_const", const="false", help=argparse.SUPPRESS
            )


def run(args: argparse.Namespace) -> int:
    path = find_config(args.config) if args.config is not None else None
    settings = read_config(path) if path else {}
    for name in KEYS:
        if (text := getattr(args, name)) is not None:
            settings[name] = parse_value(name, text, f"--{name}")
    return train(settings, path.stem if path else "run", args.resume, args.overwrite)
