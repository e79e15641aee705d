"""What a run shows: progress, results.csv, learning curves and TensorBoard events."""

import io
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from .._text import say, to_csv
from .checkpoint import Progress, Row

COLUMNS = (
    *("epoch", "train_loss", "train_error", "valid_loss", "valid_error", "test_error"),
    *("lr", "seconds", "images_per_second", "peak_memory_mib"),
)
LOG_EVERY_SECONDS = 30.0


class EpochMeter:
    """A bar on a terminal; in a log file, a plain line now and then."""

    def __init__(self, progress: Progress, n_epochs: int, steps: int, visible: bool) -> None:
        self.progress, self.n_epochs, self.steps, self.visible = progress, n_epochs, steps, visible
        self.title = f"epoch {progress.epoch + 1}/{n_epochs}"
        self.last_line = time.monotonic()
        self.bar = tqdm(
            desc=self.title,
            total=steps,
            initial=progress.step,
            file=sys.stdout,
            leave=False,
            dynamic_ncols=True,
            bar_format="{desc} |{bar}| {n}/{total}{postfix}",
            disable=not (visible and sys.stdout.isatty()),
        )

    def update(self) -> None:
        if not self.bar.disable:
            self.bar.set_postfix_str(self._status(), refresh=False)
            self.bar.update()
        elif self.visible and time.monotonic() - self.last_line >= LOG_EVERY_SECONDS:
            self.last_line = time.monotonic()
            say(f"{self.title}  step {self.progress.step}/{self.steps}, {self._status()}")

    def _status(self) -> str:
        now = self.progress
        step_seconds = now.train_seconds / now.step
        epoch_seconds = (now.rows and now.rows[-1]["seconds"]) or step_seconds * self.steps
        left = step_seconds * (self.steps - now.step)
        left += epoch_seconds * (self.n_epochs - now.epoch - 1)
        return (
            f"loss {now.loss_sum / now.seen:.3f}, {now.seen / now.train_seconds:.0f} images/s, "
            f"{tqdm.format_interval(left)} left"
        )


def errors_of(row: Row) -> str:
    errors = ((split, row[f"{split}_error"]) for split in ("train", "valid", "test"))
    return "  ".join(f"{split} {error:.2%}" for split, error in errors if error is not None)


def epoch_line(row: Row, n_epochs: int) -> str:
    left = tqdm.format_interval((row["seconds"] or 0) * (n_epochs - (row["epoch"] or 0)))
    return (
        f"epoch {row['epoch']}/{n_epochs}  loss {row['train_loss']:.4f}  error: {errors_of(row)}  "
        f"{row['images_per_second']:.0f} images/s  {left} left"
    )


def results_csv(rows: list[Row]) -> str:
    def cell(value: float | None) -> float | None:
        return float(f"{value:.8g}") if isinstance(value, float) else value

    return to_csv(COLUMNS, ([cell(row[name]) for name in COLUMNS] for row in rows))


def curves_png(rows: list[Row], title: str) -> bytes:
    from matplotlib.figure import Figure  # without pyplot: no window and no global state
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(10, 4))
    figure.suptitle(title)
    panels = figure.subplots(1, 2, gridspec_kw={"left": 0.07, "right": 0.98, "bottom": 0.13})
    for axes, metric in zip(panels, ("loss", "error")):
        for index, split in enumerate(("train", "valid", "test")):
            points = [(row["epoch"], row.get(f"{split}_{metric}")) for row in rows]
            if points[-1][1] is not None:
                marker = "o" if len(rows) < 30 else ""
                axes.plot(*zip(*points), color=f"C{index}", label=split, marker=marker)
        axes.set(xlabel="epoch", ylabel=metric, ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend(loc="upper right")
    panels[1].yaxis.set_major_formatter(PercentFormatter(1.0))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


@contextmanager
def tensorboard_log(folder: Path, rows: list[Row]) -> Iterator[Callable[[Row], None]]:
    """Logs rows. It starts from `rows`, hiding whatever a stopped run logged past them."""
    from torch.utils.tensorboard import SummaryWriter

    def log(row: Row) -> None:
        for name, value in row.items():
            if name != "epoch" and value is not None:
                writer.add_scalar(name, value, row["epoch"])
        writer.flush()

    with SummaryWriter(str(folder), purge_step=max(len(rows), 1)) as writer:
        if rows:  # the run may have died between the checkpoint and this row's events
            log(rows[-1])
        yield log
