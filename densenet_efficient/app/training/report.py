"""A run's progress bar, results.csv and learning curves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ..files import figure_bytes
from ..text import csv_bytes, progress_bar, to_csv
from .checkpoint import Progress, Row
from .metrics import Scores


@contextmanager
def epoch_meter(
    now: Progress, n_epochs: int, steps: int, visible: bool
) -> Iterator[Callable[[], None]]:
    """Show an epoch's progress bar. Yields the function to call after each step."""

    def show() -> None:
        bar.set_postfix_str(_status(now, n_epochs, steps), refresh=False)
        bar.update()

    title, layout = f"epoch {now.epoch + 1}/{n_epochs}", "{l_bar}{bar}| step {n}/{total}{postfix}"
    with progress_bar(
        None, title, total=steps, initial=now.step, bar_format=layout, disable=not visible
    ) as bar:
        yield show


def _status(now: Progress, n_epochs: int, steps: int) -> str:
    step_seconds = now.train_seconds / now.step
    epoch_seconds = (now.rows and now.rows[-1]["seconds"]) or step_seconds * steps
    left = step_seconds * (steps - now.step) + epoch_seconds * (n_epochs - now.epoch - 1)
    loss = f"loss {now.loss_sum / now.known:.3f}, " if now.known else ""
    return f"{loss}{now.seen / now.train_seconds:.0f} images/s, {tqdm.format_interval(left)} left"


def auroc_columns(findings: list[str], splits: dict[str, Scores | None]) -> Row:
    row: Row = {f"{split}_auroc": x.auroc if x else None for split, x in splits.items()}
    for split, scores in splits.items():
        aurocs = scores.aurocs if scores else [None] * len(findings)
        row |= {f"{split}_auroc_{name}": auroc for name, auroc in zip(findings, aurocs)}
    return row


def headline(row: Row) -> str:
    """An epoch's error rates or, for a multi-label run, its mean AUROCs."""
    title, key, style = "error", "error", ".2%"
    if row.get("valid_auroc") is not None or row.get("test_auroc") is not None:
        title, key, style = "mean AUROC", "auroc", ".4f"
    values = ((split, row.get(f"{split}_{key}")) for split in ("train", "valid", "test"))
    return f"{title}: " + "  ".join(f"{split} {x:{style}}" for split, x in values if x is not None)


def epoch_line(row: Row, n_epochs: int) -> str:
    left = tqdm.format_interval((row["seconds"] or 0) * (n_epochs - (row["epoch"] or 0)))
    return (
        f"epoch {row['epoch']}/{n_epochs}  loss {row['train_loss']:.4f}  {headline(row)}  "
        f"{row['images_per_second']:.0f} images/s  {left} left"
    )


def results_csv(rows: list[Row]) -> bytes:
    def cell(value: float | None) -> float | None:
        return float(f"{value:.8g}") if isinstance(value, float) else value

    columns = list(dict.fromkeys(name for row in rows for name in row))
    return csv_bytes(to_csv(columns, ([cell(row.get(name)) for name in columns] for row in rows)))


def curves_png(rows: list[Row], title: str) -> bytes:
    from matplotlib.figure import Figure  # without pyplot: no window and no global state
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(10, 4))
    figure.suptitle(title)
    panels = figure.subplots(1, 2, gridspec_kw={"left": 0.07, "right": 0.98, "bottom": 0.13})
    scored = any(rows[-1].get(f"{split}_auroc") is not None for split in ("valid", "test"))
    for axes, metric in zip(panels, ("loss", "auroc" if scored else "error")):
        for index, split in enumerate(("train", "valid", "test")):
            points = [(row["epoch"], row.get(f"{split}_{metric}")) for row in rows]
            if points[-1][1] is not None:
                marker = "o" if len(rows) < 30 else ""
                axes.plot(*zip(*points), color=f"C{index}", label=split, marker=marker)
        axes.set(xlabel="epoch", ylabel=metric.replace("auroc", "mean AUROC"), ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right" if metric == "auroc" else "upper right")
    if not scored:
        panels[1].yaxis.set_major_formatter(PercentFormatter(1.0))
    return figure_bytes(figure, "png")
