"""The benchmark's plots. Each fits one column of a paper, and is readable in greyscale."""

import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from ..._text import printable
from ...errors import InputError
from ..files import figure_bytes
from .report import case_of, heading
from .workload import MIB, Json, sources

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

AXES = ("depth", "growth_rate", "batch_size", "image_size")
MEMORY, SPEED = "peak tensor memory (MiB)", "speed (images/s)"
_COLOURS = ("#0072b2", "#009e73", "#d55e00", "#000000", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "os^DvPX<>ph*d8H"
_SETTINGS: dict[str, object] = {
    "figure.dpi": 250,
    "font.size": 8,
    "legend.fontsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "lines.linewidth": 1.1,
    "text.parse_math": False,  # a $ in a user's name stays a $
}
Series = Mapping[str, list[Json]]  # each contender's points


def axis_of(varies: Callable[[str], bool]) -> str | None:
    axes = list(filter(varies, AXES))
    if len(axes) > 1:
        raise InputError(f"a plot has one axis, but --{' and --'.join(axes)} take several values")
    return axes[0] if axes else None


def plot(saved: Json, file_format: str) -> bytes:
    """Plot a sweep as a line per contender, and one result as memory against speed, or as bars."""
    import matplotlib.style
    from matplotlib.figure import Figure  # without pyplot: no window and no global state

    results = saved["results"]
    if not all(map(case_of, results)):
        raise InputError(
            "--plot draws comparisons of networks, and these results are of another kind"
        )
    axis = axis_of(lambda key: len({case_of(result)[key] for result in results}) > 1)
    series = _series(results, axis)
    points = [point for points in series.values() for point in points]
    if not points:
        raise InputError("--plot has nothing to draw, since no contender could run")
    panels = [key for key in (MEMORY, SPEED) if any(x[key] for x in points)] or [MEMORY]
    with matplotlib.style.context(["default", _SETTINGS]):
        figure = Figure((3.4, 3.5), layout="constrained")
        if axis:
            _lines(figure, series, panels, axis)
        elif len(panels) == 2 and all(x["failed"] or (x[MEMORY] and x[SPEED]) for x in points):
            _trade_off(figure.subplots(), series)
        else:
            _bars(figure, series, panels)
        if handles := dict(zip(*figure.axes[0].get_legend_handles_labels()[::-1])):
            columns = 2 if max(map(len, handles)) < 25 else 1
            figure.legend(
                handles.values(), handles, loc="outside lower center", ncols=columns, frameon=False
            )
        figure.suptitle(_caption(saved, axis), fontsize=7)
        return figure_bytes(figure, file_format)


def _series(results: Sequence[Json], axis: str | None) -> Series:
    series: dict[str, list[Json]] = {}
    for result in results:
        for row in result["rows"]:
            if (failure := row.get("failure", "")) and not failure.startswith("out of memory"):
                continue
            size, seconds = row.get("tensor_bytes"), row.get("median_seconds")
            point = {
                "x": axis and case_of(result)[axis],
                MEMORY: size and size / MIB,
                SPEED: seconds and result["workload"]["batch_size"] / seconds,
                "failed": bool(failure) and size is None,  # older files also mark untimed rows
            }
            series.setdefault(row["name"], []).append(point)
    return {name: sorted(points, key=lambda x: x["x"]) for name, points in series.items()}


def _style(series: Series, name: str) -> Json:
    """Markers tell contenders apart without colour. Ours are filled, and have solid lines."""
    index, ours = list(series).index(name), name.startswith("efficient")
    colour = _COLOURS[index % len(_COLOURS)]
    style = {"label": name, "color": colour, "marker": _MARKERS[index], "zorder": 3 - index / 100}
    if ours:  # with a white edge, so that one marker shows on top of another
        return style | {"markersize": 5.5, "markeredgecolor": "white", "markeredgewidth": 0.5}
    return style | {"markersize": 4.5, "markerfacecolor": "none", "linestyle": "--"}


def _lines(figure: "Figure", series: Series, panels: Sequence[str], axis: str) -> None:
    from matplotlib.ticker import LogLocator

    figure.set_figheight(1.7 + 1.8 * len(panels))
    ticks = sorted({point["x"] for points in series.values() for point in points})
    for axes, key in zip(figure.subplots(len(panels), sharex=True, squeeze=False).flat, panels):
        height = 1.0
        for name, points in series.items():
            style = _style(series, name)
            axes.plot([x["x"] for x in points], [x[key] or float("nan") for x in points], **style)
            if failed := [x["x"] for x in points if x["failed"]]:
                height += 0.06  # each contender's failures are a row of markers above the plot
                style |= {"linestyle": "", "label": None, "clip_on": False}
                axes.plot(
                    failed, [height] * len(failed), transform=axes.get_xaxis_transform(), **style
                )
        if height > 1:
            axes.text(
                1, height + 0.04, "out of memory", size=7, ha="right", transform=axes.transAxes
            )
        values = [x[key] for points in series.values() for x in points if x[key]] or [1]
        axes.set(ylabel=key)
        if ticks[-1] >= 8 * ticks[0]:  # make both axes logarithmic, so linear growth stays straight
            axes.set(xscale="log", yscale="log", ylim=(min(values) / 1.5, max(values) * 1.7))
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        else:
            axes.set_ylim(0, 1.08 * max(values))
        axes.update_datalim([(x, values[0]) for x in ticks])  # even if nothing ran there
        axes.autoscale(axis="x")
        axes.set_xticks(ticks, map(str, ticks))
        axes.grid()
    axes.set_xlabel(axis.replace("_", " "))


def _trade_off(axes: "Axes", series: Series) -> None:
    for name, (point, *_) in series.items():
        label = f"{name} (out of memory)" if point["failed"] else name
        style = _style(series, name)
        style |= {"linestyle": "", "markersize": 1.6 * style["markersize"], "label": label}
        axes.plot(*[[], []] if point["failed"] else [point[SPEED], point[MEMORY]], **style)
    axes.update_datalim([(0, 0)])
    axes.margins(0.08)
    axes.set(xlabel=SPEED, ylabel=MEMORY, xlim=(0, None), ylim=(0, None))
    axes.grid()


def _bars(figure: "Figure", series: Series, panels: Sequence[str]) -> None:
    figure.set_figheight(0.7 + len(panels) * (0.5 + 0.2 * len(series)))
    for axes, key in zip(figure.subplots(len(panels), squeeze=False).flat, panels):
        points = [point for point, *_ in series.values()]
        colours = [_COLOURS[0] if name.startswith("efficient") else "0.75" for name in series]
        bars = axes.barh(list(series), [x[key] or 0 for x in points], color=colours)
        labels = [_bar_label(x[key], x["failed"]) for x in points]
        axes.bar_label(bars, labels, padding=2, size=7)
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.set_xlabel(key)


def _bar_label(value: float | None, failed: bool) -> str:
    if value is None:
        return "out of memory" if failed else "not measured"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _caption(saved: Json, axis: str | None) -> str:
    """A caption with the settings that all the results share."""
    first = saved["results"][0]
    title, dims = (
        first["title"].partition("; ")[0],
        first["workload"]["architecture"]["spatial_dims"],
    )
    title = title.replace("forward and backward", "training step")  # which fits on the line
    pattern, blank = {
        "depth": (r"-\d+ ", " "),
        "growth_rate": (r" \(k=\d+\)", ""),
        "batch_size": (r", input \d+", ", input N"),
        "image_size": (r"(, input \d+x\d+)[x\d]+", r"\1" + "xN" * dims),
    }.get(axis or "", ("$", ""))
    lines = [re.sub(pattern, blank, title, count=1), sources(first["workload"])]
    lines.append(re.sub(r", FMA peak .*?/s|; backend .*", "", heading(saved)))
    return "\n".join(textwrap.fill(printable(line), 62) for line in lines)
