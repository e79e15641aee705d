"""The benchmark's tables and plots."""

from collections.abc import Sequence

from .. import _text
from .._files import figure_bytes
from .contenders import NAMES
from .workload import MIB, Json


def heading(machine: Json) -> str:
    hardware = machine["hardware"]
    device = hardware["gpu"] or f"{hardware['processor']}, {hardware['threads']} threads"
    if hardware["fma_peak_flops"]:
        device += f", FMA peak {hardware['fma_peak_flops'] / 1e9:.0f} GFLOP/s"
    return f"{device}; torch {machine['versions']['torch']}; backend {machine['backend']}"


def table(result: Json, peak: float | None) -> str:
    """`speed-up` is over the fastest peer; `of peak` counts the plain network's arithmetic."""
    rated = peak and "flops" in result and result["workload"]["precision"] == "float32"

    def cells(row: Json) -> dict[str, str]:
        sizes = {f"{kind} MiB": _mib(row.get(f"{kind}_bytes")) for kind in ("tensor", "process")}
        if (seconds := row.get("median_seconds")) is None:
            return sizes
        return sizes | {
            "ms": f"{seconds * 1e3:.1f}",
            "range": f"{min(row['seconds']) * 1e3:.1f}-{max(row['seconds']) * 1e3:.1f}",
            "speed-up": f"{row['speed_up']:.2f}" if "speed_up" in row else "",
            "of peak": f"{result['flops'] / seconds / peak:.0%}" if rated else "",
            "format": row["memory_format"] or "",
        }

    return _table(result, list(map(cells, result["rows"])))


def deepest_table(result: Json) -> str:
    cells = [
        {"depth": str(row["depth"] or "none fits"), "MiB": _mib(row["bytes"]), "note": row["note"]}
        for row in result["rows"]
    ]
    return _table(result, cells)


def _mib(size: int | None) -> str:
    return "" if size is None else f"{size / MIB:.0f}"


def _table(result: Json, cells: list[dict[str, str]]) -> str:
    """Without the columns that are empty. A failure follows its row."""
    rows = result["rows"]
    header = [key for key in max(cells, key=len) if any(line.get(key) for line in cells)]
    body = [[row["name"], *(line.get(key, "") for key in header)] for row, line in zip(rows, cells)]
    top, *lines = _text.table(["contender", *header], body, "<" + ">" * len(header)).split("\n")
    lines = [f"{line}  {row.get('failure', '')}".rstrip() for row, line in zip(rows, lines)]
    return "\n".join([result["title"], top, *lines])


def plot(results: Sequence[Json], subtitle: str, file_format: str) -> bytes:
    """Memory against depth, and against time if that was measured."""
    from matplotlib.figure import Figure  # without pyplot: no window and no global state
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    figure = Figure(figsize=(10, 4.2), dpi=110, layout="constrained")
    by_depth, by_time = figure.subplots(1, 2, sharey=True)
    for colour, name in enumerate(NAMES):
        points = [
            (result["workload"]["depth"], row["tensor_bytes"] / MIB, row.get("median_seconds"))
            for result in results
            for row in result["rows"]
            if row["name"] == name and "tensor_bytes" in row
        ]
        if points:
            depths, sizes, seconds = zip(*points)
            by_depth.plot(depths, sizes, "o-", color=f"C{colour}", label=name)
            if all(seconds):
                by_time.plot(seconds, sizes, "o-", color=f"C{colour}")
    by_depth.set(xlabel="depth", ylabel="peak tensor memory (MiB)")
    by_time.set(xlabel="seconds a step")
    for axes in (by_depth, by_time):
        axes.grid(alpha=0.3)
        if len(results) > 1 and axes.lines:
            axes.set(xscale="log", yscale="log")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                axis.set_major_formatter(StrMethodFormatter("{x:g}"))
                axis.set_minor_formatter(NullFormatter())
    if by_depth.lines:
        by_depth.legend(fontsize="small")
    if not by_time.lines:
        by_time.remove()
        by_depth.set_subplotspec(figure.add_gridspec()[0])
    figure.suptitle(subtitle, fontsize="medium")
    return figure_bytes(figure, file_format)
