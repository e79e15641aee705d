"""Config keys as flags."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..keys import boolean
from ..training.config import KEYS, Settings, parse_value


def spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def add_flag(parser: ArgumentParser, name: str, text: str, **options: Any) -> None:
    """Add a flag that is not a config key."""
    default = "" if options.get("default") is None else " (default: %(default)s)"
    parser.add_argument(*spellings(name), help=text + default, **options)


def add_keys(
    add_argument: Callable[..., object], names: Iterable[str], texts: Mapping[str, str] = {}
) -> None:
    """Add a flag for each key with a parser's or group's method. `texts` overrides the help."""
    for name in names:
        key = KEYS[name]
        default = "" if key.default is None else f" (default: {key.default})"
        text = texts.get(name) or key.metadata["doc"].replace("%", "%%") + default
        options: dict[str, Any] = {"metavar": "X"}
        if key.metadata["parse"] is boolean:
            options = {"metavar": "BOOL", "nargs": "?", "const": "true"}
        elif name == "exclude":
            options["action"] = "append"
        for index, flag in enumerate(spellings(name)):
            add_argument(flag, dest=name, help=SUPPRESS if index else text, **options)
        if key.metadata["parse"] is boolean:
            off = dict.fromkeys([*spellings(f"no_{name}")[::-1], f"--no-{name}"])
            add_argument(*off, dest=name, action="store_const", const="false", help=SUPPRESS)


def given_keys(args: Namespace, names: Iterable[str] = KEYS) -> Settings:
    texts = {name: text for name in names if (text := getattr(args, name)) is not None}
    texts = {name: ",".join(x) if isinstance(x, list) else x for name, x in texts.items()}
    return {name: parse_value(name, text, f"--{name}") for name, text in texts.items()}
