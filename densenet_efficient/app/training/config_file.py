"""Finding, reading and writing YAML configs."""

from dataclasses import asdict
from pathlib import Path

import yaml

from ...errors import InputError, reading, suggest
from ..keys import as_text
from ..text import decode
from . import upgrade
from .config import KEYS, Config, Settings, parse_value

MAX_BYTES = 64 * 1024
_LISTS = ("mean", "std", "window", "block_config", "label_columns", "exclude")
# An empty value is a mistake here, and auto would train something else.
_NEVER_EMPTY = ("lr", "data")
_UNSAVED = ("save", "model")  # `model` has become depth, growth_rate and the rest


def shipped_configs() -> dict[str, Path]:
    """The shipped configs by name.

    They are inside the package in a wheel, and beside it in a checkout.
    """
    package = Path(__file__).resolve().parents[2]
    for folder in (package / "configs", package.parent / "configs"):
        if found := sorted(folder.glob("*.yaml")):
            return {path.stem: path for path in found}
    return {}


def find_config(name: str) -> Path:
    """Find a file, or else a shipped config named as `demo`, `demo.yaml` or `configs/demo.yaml`."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = shipped_configs()
    stem = path.name.removesuffix(".yaml")
    if stem in shipped and path.parent in (Path(), Path("configs")):
        return shipped[stem]
    raise InputError(f"--config {name} is not a file or a shipped config; {suggest(stem, shipped)}")


def read_config(path: Path) -> Settings:
    """The settings that a file gives to a new run."""
    return upgrade.config_for_new_run(read_keys(path), path)


def read_keys(path: Path) -> Settings:
    """The keys that a file sets, parsed and checked one by one."""
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is too large for a config; the limit is {MAX_BYTES // 1024} KiB")
    root = _compose(raw, path)
    if not isinstance(root, yaml.MappingNode):
        raise InputError(
            f"{path} sets no keys; write one 'key: value' per line, as in 'depth: 100'"
        )

    settings: Settings = {}
    lines: dict[str, int] = {}
    for key, value in root.value:
        line = key.start_mark.line + 1
        where = f"{path}, line {line}"
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{where}: a key must be a name, such as depth")
        name = key.value.strip().replace("-", "_")
        if name not in KEYS and name not in upgrade.RETIRED_KEYS:
            raise InputError(f"{where}: unknown key {key.value[:80]!r}; {suggest(name, KEYS)}")
        if name in lines:
            raise InputError(f"{where}: {name} is already set on line {lines[name]}; keep one")
        lines[name] = line
        text = _text(value, name, where)
        if name in upgrade.RETIRED_KEYS:
            with reading(where, f"has a wrong value for {name}"):
                settings[name] = upgrade.RETIRED_KEYS[name](text)
            continue
        if not text and KEYS[name].default is None and name not in _NEVER_EMPTY:
            text = "auto"
        settings[name] = parse_value(name, text, f"{where}: {name}")
    return settings


def dump_config(config: Config) -> str:
    """YAML that reproduces a run. It omits `save`, so the copy gets a folder of its own."""
    settings = {name: value for name, value in asdict(config).items() if name not in _UNSAVED}
    # Escaping protects unusual spaces in a path from the clean-up in `_compose`.
    readable = all(str(value).isprintable() for value in settings.values())
    return yaml.safe_dump(
        settings, sort_keys=False, allow_unicode=readable, default_flow_style=None, width=2**20
    )


def _compose(raw: bytes, path: Path) -> yaml.Node | None:
    """Parse YAML into nodes, which keep line numbers and repeated keys. Scalars stay strings."""
    # PyYAML refuses a tab after a colon, and would keep pasted invisible characters in a value.
    text = decode(raw).translate({0xFEFF: "", 0x200B: "", 0xA0: " ", 0x09: " "})
    try:
        return yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        reason = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(
            f"{path}{line}: not valid YAML ({reason}); write one 'key: value' per line"
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML ({str(error).splitlines()[0]})") from None


def _text(node: yaml.Node, name: str, where: str) -> str:
    is_list = isinstance(node, yaml.SequenceNode) and name in _LISTS
    items = node.value if is_list else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise InputError(f"{where}: {name} must be a plain value, not a nested list or mapping")
    if is_list and sum(len(item.value) for item in items) > MAX_BYTES:  # YAML aliases can expand
        raise InputError(f"{where}: {name} is too long")
    text = as_text([item.value for item in items]) if is_list else node.value
    if "\ufffd" in text:
        raise InputError(f"{where}: {name} is in an unknown encoding; save the file as UTF-8")
    if len(text) > 1 and text[0] in "\u2018\u201c" and text[-1] in "\u2019\u201d":
        return text[1:-1]  # to YAML, a word processor's curly quotes are part of the value
    return text
