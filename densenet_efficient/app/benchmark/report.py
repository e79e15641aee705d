"""The benchmark's results as tables, as CSV, and as the JSON file that holds them all."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ...errors import InputError, reading
from .. import text as _text
from ..text import Cell
from .runtimes import INT8
from .workload import MIB, Json

FORMAT_VERSION = 2
# The format of each column in a printed table. A CSV file has the unrounded values.
_FORMATS = {
    "depth": "d",
    "MiB": ".0f",
    "operator calls": ",d",
    "launches": ",d",
    "MiB moved": ",.0f",
    "with two-pass norms": ",.0f",
    "tensor MiB": ".0f",
    "process MiB": ".0f",
    "host ms": ".1f",
    "ms": ".1f",
    "min ms": ".1f",
    "max ms": ".1f",
    "speed-up": ".2f",
    "of peak": ".0%",
}


def heading(machine: Json) -> str:
    hardware = machine["hardware"]
    threads = "1 thread" if hardware["threads"] == 1 else f"{hardware['threads']} threads"
    device = hardware["gpu"] or f"{hardware['processor']}, {threads}"
    if hardware["fma_peak_flops"]:
        device += f", FMA peak {hardware['fma_peak_flops'] / 1e9:.0f} GFLOP/s"
    if limit := machine.get("settings", {}).get("memory_limit"):
        device += f"; memory limit {limit / 2**30:.4g} GiB"
    return f"{device}; torch {machine['versions']['torch']}; backend {machine['backend']}"


def case_of(result: Json) -> dict[str, Cell]:
    """The workload of a result. It is empty unless the result compares networks."""
    if (workload := result.get("workload")) is None:
        return {}
    return {
        "depth": workload["depth"],
        "growth_rate": workload["architecture"].get("growth_rate"),
        **{key: workload[key] for key in ("batch_size", "image_size", "precision")},
        "weights": workload.get("weights") or ("own" if workload.get("model") else "random"),
        "images": workload.get("data") or "random",
    }


def _cells(row: Json, result: Json, machine: Json) -> dict[str, Cell]:
    """A row's cells.

    `speed-up` is relative to the fastest peer, and `of peak` uses the plain network's FLOPs.
    """
    cells = {"contender": row["name"], "depth": row.get("depth")}
    sizes = {"MiB": "bytes", "tensor MiB": "tensor_bytes", "process MiB": "process_bytes"}
    sizes |= {"MiB moved": "moved_bytes", "with two-pass norms": "two_pass_bytes"}
    cells |= {"operator calls": row.get("calls"), "launches": row.get("launches")}
    cells["host ms"] = row.get("host_seconds") and row["host_seconds"] * 1e3
    cells |= {title: row[key] / MIB for title, key in sizes.items() if row.get(key) is not None}
    if seconds := row.get("median_seconds"):
        cells |= {"ms": seconds * 1e3, "min ms": min(row["seconds"]) * 1e3}
        cells |= {"max ms": max(row["seconds"]) * 1e3, "speed-up": row.get("speed_up")}
        peak, flops = machine["hardware"]["fma_peak_flops"], result.get("flops")
        if peak and flops and result["workload"]["precision"] == "float32" and row["name"] != INT8:
            cells["of peak"] = flops / seconds / peak
        cells["format"] = row["memory_format"]
    cells["note"] = row.get("failure") or row.get("note") or None
    return {title: value for title, value in cells.items() if value is not None}


def _header(rows: Sequence[dict[str, Cell]]) -> list[str]:
    """The columns that are not empty."""
    return [x for x in ("contender", *_FORMATS, "format", "note") if any(x in row for row in rows)]


def table(result: Json, machine: Json) -> str:
    rows = [_cells(row, result, machine) for row in result["rows"]]
    header = _header(rows)
    body = [
        [format(row[x], _FORMATS.get(x, "")) if x in row else "" for x in header] for row in rows
    ]
    align = "".join(">" if title in _FORMATS else "<" for title in header)
    return f"{_text.printable(result['title'])}\n{_text.table(header, body, align)}"


def flat(saved: Json) -> tuple[list[str], list[list[Cell]]]:
    """The header and rows of one table for all the results."""
    results = saved["results"]
    rows = [
        {"case": result["title"], **case_of(result), **_cells(row, result, saved)}
        for result in results
        for row in result["rows"]
    ]
    header = list(dict.fromkeys(["case", *case_of(results[0]), *_header(rows)]))
    return header, [[row.get(title) for title in header] for row in rows]


def blaming(path: Path) -> AbstractContextManager[None]:
    """Reports any failure to show the results in `path` as damage to that file."""
    return reading(f"--from_json {path}", "is not a file that benchmark --json wrote: {!r}")


def read(path: Path) -> Json:
    """Read a file that `--json` wrote, in format 1 or 2."""
    if not path.exists():
        raise InputError(f"--from_json {path} does not exist")
    with blaming(path):
        saved = json.loads(path.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise InputError(f"--from_json {path} is from a later release; upgrade to read it")
        if saved["format_version"] == 1:  # its process memory includes each contender's imports
            for row in (row for result in saved["results"] for row in result["rows"]):
                row.pop("process_bytes", None)
        heading(saved), flat(saved), [table(x, saved) for x in saved["results"]]  # finds damage
    return saved
