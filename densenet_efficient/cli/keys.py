"""Config keys as flags."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from .._keys import boolean
from ..training.config import KEYS, Settings, parse_value


class _Flags(Protocol):
    """A parser, or a group of its flags."""

    @property
    def add_argument(self) -> Callable[..., argparse.Action]: ...


def spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def add_flag(parser: argparse.ArgumentParser, name: str, text: str, **options: Any) -> None:
    """One that is no config key."""
    default = "" if options.get("default") is None else " (default: %(default)s)"
    parser.add_argument(*spellings(name), help=text + default, **options)


def add_keys(flags: _Flags, names: Iterable[str], texts: Mapping[str, str] | None = None) -> None:
    """`texts` has help in place of the keys' own."""
    for name in names:
        key = KEYS[name]
        default = "" if key.default is None else f" (default: {key.default})"
        text = (texts or {}).get(name) or key.metadata["doc"].replace("%", "%%") + default
        is_switch = key.metadata["parse"] is boolean
        aliases = spellings("label_column") if name == "label_columns" else []
        for index, flag in enumerate(spellings(name) + aliases):
            flags.add_argument(
                flag,
                dest=name,
                metavar="BOOL" if is_switch else "X",
                nargs="?" if is_switch else None,
                const="true" if is_switch else None,
                help=argparse.SUPPRESS if index else text,
            )
        if is_switch:
            off = dict.fromkeys([*spellings(f"no_{name}")[::-1], f"--no-{name}"])
            flags.add_argument(
                *off, dest=name, action="store_const", const="false", help=argparse.SUPPRESS
            )


def given_keys(args: argparse.Namespace, names: Iterable[str] = KEYS) -> Settings:
    texts = {name: text for name in names if (text := getattr(args, name)) is not None}
    return {name: parse_value(name, text, f"--{name}") for name, text in texts.items()}
