"""The training loop."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice, takewhile
from pathlib import Path

import torch
from torch import Tensor, nn

from .._device import peak_memory, tuned_convolutions
from .._files import NotPermittedError, serialize, write_atomically
from .._text import say, warn
from .._torch import is_compiler_failure
from ..data.augment import Augmentation
from ..data.examples import UNKNOWN, Examples
from ..data.feed import Feed
from ..data.prepare import Data
from ..data.seeds import generator
from ..data.workers import is_worker_death, worker_count
from ..errors import RunError
from ..inference.metrics import Scores, score
from ..inference.spec import ModelSpec
from . import report
from .checkpoint import Checkpoint, Progress, Row
from .config import Config
from .distributed import Group
from .learner import Learner
from .run_folder import RunFolder
from .schedule import epoch_batches, learning_rate
from .signals import StopRequest

# Steps between two readings of the loss. On an accelerator each makes the host wait.
READ_EVERY = {"cpu": 1, "accelerator": 50}


class _Stopped(Exception):
    """All processes have agreed to stop, between two steps."""


@dataclass
class Trainer:
    config: Config
    spec: ModelSpec
    learner: Learner
    data: Data
    folder: RunFolder
    group: Group
    progress: Progress = field(default_factory=Progress)
    best_model: dict[str, Tensor] = field(default_factory=dict)
    unwritten: set[Path] = field(default_factory=set)  # held open by another program

    def __post_init__(self) -> None:
        self.device = self.learner.device
        workers = worker_count(self.config.workers, self.data.decoding_cost)
        self.feed = Feed(self.data.reader, self.spec.mean, self.spec.std, self.device, workers)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.learner.restore(checkpoint)
        self.progress, self.best_model = checkpoint.progress, checkpoint.best_model
        self.spec = replace(self.spec, thresholds=checkpoint.spec.get("thresholds"))

    def fit(self, stop: StopRequest) -> bool:
        """Train to the last epoch. False if a signal ended it sooner, with a checkpoint."""
        config, group = self.config, self.group
        with closing(self.feed), tuned_convolutions(config.deterministic), ExitStack() as stack:
            writer = None
            if config.tensorboard and group.is_main:
                log = report.tensorboard_log(self.folder.tensorboard, self.progress.rows)
                writer = stack.enter_context(log)
            while self.progress.epoch < config.n_epochs:
                try:
                    row = self._finish_epoch(self._train_epoch(stop), stop)
                except _Stopped:
                    group.on_main(self.save_checkpoint)
                    return False
                except RuntimeError as error:
                    if is_compiler_failure(error):
                        reason = str(error).strip().partition("\n\n")[0]
                        raise RunError(
                            f"--compile failed ({reason}); go on with --resume --no-compile"
                        ) from None
                    raise
                group.on_main(self.save_checkpoint)
                group.on_main(self.save_outputs)
                if group.is_main:
                    say(report.epoch_line(row, config.n_epochs))
                if writer is not None:
                    writer(row)
        return True

    def save_checkpoint(self, rotate: bool = True) -> None:
        learner = self.learner
        model, (momentum, adam) = _weights(learner.model), learner.optimizer_state()
        for tensors in (model, momentum, *adam.values()):
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise self._diverged("non-finite weights")
        checkpoint = Checkpoint(
            config=asdict(self.config),
            spec=asdict(self.spec),
            data_fingerprint=self.data.fingerprint,
            progress=self.progress,
            model=model,
            best_model=self.best_model,
            momentum=momentum,
            scaler=learner.scaler.state_dict(),
            adam=adam,
            ema={} if learner.average is None else _weights(learner.average),
            trained_on=self.data.trained_on,
        )
        self.folder.write_checkpoint(checkpoint, rotate)

    def save_outputs(self) -> None:
        """Everything here follows from the checkpoint, so a resume can write it again."""
        self.folder.describe(self.config, self.spec)
        if not (rows := self.progress.rows):
            return
        write_atomically(self.folder.model, serialize(self.best_model))
        title = f"{self.config.model_name} on {self.data.name}"
        reports = {
            self.folder.results: report.results_csv(rows),
            self.folder.curves: report.curves_png(rows, title),
        }
        for path, content in reports.items():
            try:
                write_atomically(path, content)
                self.unwritten.discard(path)
            except NotPermittedError:
                if path not in self.unwritten:
                    warn(f"{path} is open in another program; it will catch up once it is closed")
                self.unwritten.add(path)

    def _train_epoch(self, stop: StopRequest) -> float:
        """Run the epoch's remaining steps, and return the learning rate of its last."""
        config, group, progress, train = self.config, self.group, self.progress, self.data.train
        epoch = progress.epoch
        batches = epoch_batches(config, len(train), epoch, group.size)
        steps, remaining = len(batches), batches[progress.step :]
        pieces = [x for batch in remaining for x in group.share(batch).tensor_split(config.pieces)]
        augment = None
        if config.augment:
            source, gentle = (
                generator(config.seed, "augment", epoch),
                config.augmentation == "gentle",
            )
            augment = Augmentation.draw(
                len(train), source, self.data.flip, gentle, config.flip_vertical
            )

        self.learner.begin_epoch(epoch)
        meter = report.EpochMeter(progress, config.n_epochs, steps, group.is_main)
        read_every = READ_EVERY["cpu" if self.device.type == "cpu" else "accelerator"]
        unread: list[Tensor] = []
        with meter.bar, closing(self.feed.batches(train, pieces, augment)) as feed:
            clock = time.perf_counter()
            for batch in remaining:
                if not (inputs := self._fetch(feed, config.pieces, stop)):
                    self._read_totals(unread)
                    raise _Stopped
                known = int((train.labels[batch] != UNKNOWN).sum())
                rate = learning_rate(config, epoch, progress.step, steps)
                position, updates = (epoch, progress.step), epoch * steps + progress.step
                unread.append(self.learner.step(inputs, known, rate, position, updates))
                progress.step += 1
                progress.seen += len(batch)
                stopping = group.sum(torch.tensor([float(bool(stop))], dtype=torch.float64)).item()
                if stopping or progress.step == steps or len(unread) >= read_every:
                    self._read_totals(unread)
                before, clock = clock, time.perf_counter()
                progress.train_seconds += clock - before
                meter.update()
                if stopping:
                    self._note_peak_memory()
                    raise _Stopped
        return learning_rate(config, epoch, steps - 1, steps)

    def _fetch(
        self, feed: Iterator[tuple[Tensor, Tensor]], count: int, stop: StopRequest
    ) -> list[tuple[Tensor, Tensor]]:
        """Nothing if a stop took the workers with it, as on Windows while they start."""
        try:
            return list(islice(feed, count))
        except (RuntimeError, OSError) as error:
            lost = is_worker_death(error) or isinstance(error, OSError)
            if stop and lost and self.group.size == 1:
                return []
            raise

    def _read_totals(self, unread: list[Tensor]) -> None:
        """Move the latest steps' totals into the progress."""
        progress = self.progress
        totals = self.group.sum(torch.stack(unread).cpu().double()).tolist() if unread else []
        for step, (loss, wrong, known) in enumerate(totals, progress.step - len(totals) + 1):
            if not math.isfinite(loss):
                where = f"epoch {progress.epoch + 1}, step {step}"
                raise self._diverged(f"non-finite loss ({loss}) at {where}")
            progress.loss_sum += loss
            progress.wrong += int(wrong)
            progress.known += int(known)
        unread.clear()

    def _finish_epoch(self, rate: float, stop: StopRequest) -> Row:
        start, done = time.perf_counter(), self.progress
        self.group.copy_buffers_from_main(self.learner.result)
        valid, test = self._score(self.data.valid, stop), self._score(self.data.test, stop)
        for name, scores in (("validation", valid), ("test", test)):
            if scores and not math.isfinite(scores.loss):
                raise self._diverged(f"non-finite {name} loss after epoch {done.epoch + 1}")
        self._note_peak_memory()
        row: Row = {
            "epoch": done.epoch + 1,
            "train_loss": done.loss_sum / max(done.known, 1),
            "train_error": done.wrong / max(done.known, 1),
            "valid_loss": valid.loss if valid else None,
            "valid_error": valid.error if valid else None,
            "test_error": test.error if test else None,
            "lr": rate,
            "seconds": round(done.train_seconds + time.perf_counter() - start, 3),
            "images_per_second": round(done.seen / done.train_seconds, 1),
            "peak_memory_mib": round(done.peak_memory_mib, 1) or None,
        }
        if self.spec.multi_label:
            row |= report.auroc_columns(self.spec.classes, {"valid": valid, "test": test})
        by = self.config.best_by or ("auroc" if self.spec.multi_label else "error")
        if f"valid_{by}" not in row:
            figure = by if by == "balanced_accuracy" else f"mean_{by}"
            for split, scores in (("valid", valid), ("test", test)):
                row[f"{split}_{by}"] = getattr(scores, figure) if scores else None
        best_epoch = done.best_epoch
        if not best_epoch or _badness(row, by) <= _badness(done.rows[best_epoch - 1], by):
            best_epoch, self.best_model = done.epoch + 1, _weights(self.learner.result)
            self.spec = replace(self.spec, thresholds=valid.thresholds() if valid else None)
        self.progress = Progress(done.epoch + 1, rows=[*done.rows, row], best_epoch=best_epoch)
        return row

    def _score(self, examples: Examples | None, stop: StopRequest) -> Scores | None:
        """In float32 whatever the training precision, as `evaluate` does."""
        if examples is None:
            return None
        config, group = self.config, self.group
        size = math.ceil(config.batch_size / (group.size * config.pieces))
        pieces = [p for p in group.share(torch.arange(len(examples))).split(size) if len(p)]
        with closing(self.feed.batches(examples, pieces)) as feed:
            batches = chain.from_iterable(iter(lambda: self._fetch(feed, 1, stop), []))
            local = score(self.learner.result, takewhile(lambda _: not stop, batches))
        parts = [part for parts in group.gather(lambda: local) for part in parts]
        if sum(part.count for part in parts) < len(examples):
            raise _Stopped
        return Scores.join(parts)

    def _note_peak_memory(self) -> None:
        peak = peak_memory(self.device) / 2**20
        self.progress.peak_memory_mib = max(self.progress.peak_memory_mib, peak)

    def _diverged(self, symptom: str) -> RunError:
        return RunError(
            f"training diverged: {symptom}. The last good checkpoint is kept in "
            f"{self.folder.path}; --resume it with a lower --lr, some --warmup_epochs, "
            "--clip_grad_norm or --precision float32"
        )


def _badness(row: Row, by: str) -> float:
    """On validation, by the loss if that has no such figure. Without any, the last epoch wins."""
    if (value := row[f"valid_{by}"]) is None:
        return row["valid_loss"] or 0
    return value if by in ("error", "loss") else -value


def _weights(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in model.state_dict().items()
    }
