"""The training loop."""

import math
import signal
import threading
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._files import NotPermittedError, write_atomically
from ..._torch import is_compiler_failure
from ..._trees import tensors_in
from ...errors import RunError
from ..data import manifest
from ..data.augment import Augmentation
from ..data.config import DATASETS
from ..data.examples import UNKNOWN, Examples
from ..data.feed import Feed
from ..data.prepare import Data
from ..data.seeds import generator
from ..data.seen import Seen
from ..data.workers import STOP_SIGNALS, is_worker_death, worker_count
from ..device import peak_memory, tuned_convolutions
from ..files import serialize
from ..text import say, warn
from . import report
from .checkpoint import Checkpoint, Progress, Row
from .learner import Learner, weights_of
from .metrics import Scores, score
from .run_folder import RunFolder
from .schedule import epoch_batches, learning_rate
from .spec import ModelSpec

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

# The loss is read every this many steps. On an accelerator each read synchronizes the host.
READ_EVERY = {"cpu": 1, "accelerator": 50}


class _Stopped(Exception):
    """All processes have agreed to stop, between two steps."""


class Trainer:
    def __init__(self, learner: Learner, spec: ModelSpec, data: Data, folder: RunFolder) -> None:
        self.learner, self.spec, self.data, self.folder = learner, spec, data, folder
        self.config, self.group, self.device = learner.config, learner.group, learner.device
        workers = worker_count(self.config.workers, data.decoding_cost)
        self.feed = Feed(data.reader, spec.mean, spec.std, self.device, workers)
        self.manifest = manifest.to_bytes(data) if data.has_files else b""
        self.progress = Progress()
        self.best_model: dict[str, Tensor] = {}
        self.unread: list[Tensor] = []  # totals of the latest steps, still on the device
        self.unwritten: set[Path] = set()  # files that another program holds open
        self.tensorboard: SummaryWriter | None = None
        self.signal = 0  # the number of the signal that asked for a stop, if any

    def fit(self, checkpoint: Checkpoint | None) -> bool:
        """Train to the last epoch.

        If a signal stops it sooner, save a checkpoint and return False.
        """
        if checkpoint:
            self.learner.restore(checkpoint)
            self.progress, self.best_model = checkpoint.progress, checkpoint.best_model
        config = self.config
        with ExitStack() as stack, closing(self.feed), tuned_convolutions(config.deterministic):
            if threading.current_thread() is threading.main_thread():
                for number in STOP_SIGNALS:
                    stack.callback(signal.signal, number, signal.signal(number, self._stop_soon))
            stack.callback(self.learner.end_epoch)
            self.group.on_main(lambda: self._begin(checkpoint, stack))
            while self.progress.epoch < config.n_epochs:
                try:
                    self._finish_epoch(self._train_epoch())
                except _Stopped:
                    self._read_totals()
                    self._note_peak_memory()
                    self.group.on_main(self._save_checkpoint)
                    return False
                except RuntimeError as error:
                    if is_compiler_failure(error):
                        reason = str(error).strip().partition("\n\n")[0]
                        raise RunError(
                            f"--compile failed ({reason}); continue with --resume --no-compile"
                        ) from None
                    raise
                self.group.on_main(self._save_checkpoint)
                self.group.on_main(self._save_outputs)
                if self.group.is_main:
                    say(report.epoch_line(self.progress.rows[-1], config.n_epochs))
        return True

    def _stop_soon(self, number: int, _frame: object) -> None:
        self.signal = number

    def _begin(self, checkpoint: Checkpoint | None, stack: ExitStack) -> None:
        # Save a checkpoint first, so that a killed run can resume and keeps any changed settings.
        if checkpoint is None or checkpoint.origin or checkpoint.config != asdict(self.config):
            self._save_checkpoint(rotate=False)
        if not (self.progress.epoch or self.progress.step):
            self.folder.clear_all_but_checkpoint()  # what --overwrite replaces
        if self.config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # purge_step hides whatever a stopped run logged after its last checkpoint.
            writer = SummaryWriter(self.folder.tensorboard, purge_step=max(self.progress.epoch, 1))
            self.tensorboard = stack.enter_context(writer)
        if self.folder.read_manifest() != self.manifest:  # the data may have moved
            self.folder.write_manifest(self.manifest)
        self._save_outputs()

    def _save_checkpoint(self, rotate: bool = True) -> None:
        learnt = self.learner.state_dict()
        if not all(tensor.isfinite().all() for tensor in tensors_in(learnt)):
            raise self._diverged("non-finite weights")
        checkpoint = Checkpoint(
            config=asdict(self.config),
            spec=asdict(self.spec),
            data_fingerprint=self.data.fingerprint,
            progress=self.progress,
            best_model=self.best_model,
            manifest=self.manifest,
            trained_on=Seen.in_training(self.data),
            inherited=self.data.inherited,
            **learnt,
        )
        keep_as = self.folder.previous if rotate else None
        write_atomically(self.folder.checkpoint, checkpoint.to_bytes(), keep_as)

    def _save_outputs(self) -> None:
        """Write the files that derive from the checkpoint. A resumed run can write them again."""
        self.folder.describe(self.config, self.spec)
        if not self.folder.manifest.exists():
            self.folder.write_manifest(self.manifest)
        if not (rows := self.progress.rows):
            return
        write_atomically(self.folder.model, serialize(self.best_model))
        title = f"{self.config.model_name} on {DATASETS[self.config.dataset or '']}"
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
                    warn(f"{path} is open in another program; it is updated once it is closed")
                self.unwritten.add(path)
        if self.tensorboard:
            for name, value in rows[-1].items():
                if name != "epoch" and value is not None:
                    self.tensorboard.add_scalar(name, value, self.progress.epoch)
            self.tensorboard.flush()

    def _train_epoch(self) -> float:
        """Run the epoch's remaining steps, and return the learning rate of the last one."""
        config, group, progress, train = self.config, self.group, self.progress, self.data.train
        epoch = progress.epoch
        batches = epoch_batches(config, len(train), epoch, group.size)
        steps, remaining = len(batches), batches[progress.step :]
        micro_batches = [
            x for batch in remaining for x in group.share(batch).tensor_split(config.micro_batches)
        ]
        augment = None
        if config.augment:
            source = generator(config.seed, "augment", epoch)
            gentle = config.augmentation == "gentle"
            augment = Augmentation(len(train), source, config.mirrors, gentle, config.flip_vertical)

        self.learner.begin_epoch(epoch)
        meter = report.epoch_meter(progress, config.n_epochs, steps, group.is_main)
        read_every = READ_EVERY["cpu" if self.device.type == "cpu" else "accelerator"]
        with meter as show_progress, closing(self._batches(train, micro_batches, augment)) as feed:
            clock = time.perf_counter()
            for batch in remaining:
                inputs = list(islice(feed, config.micro_batches))
                known = int((train.labels[batch] != UNKNOWN).sum())
                rate = learning_rate(config, epoch, progress.step, steps)
                position, updates = (epoch, progress.step), epoch * steps + progress.step
                self.unread.append(self.learner.step(inputs, known, rate, position, updates))
                progress.step += 1
                progress.seen += len(batch)
                stopping = group.sum(torch.tensor([self.signal])).item()
                if stopping or progress.step == steps or len(self.unread) >= read_every:
                    self._read_totals()
                before, clock = clock, time.perf_counter()
                progress.train_seconds += clock - before
                show_progress()
                if stopping:
                    raise _Stopped
        return learning_rate(config, epoch, steps - 1, steps)

    def _batches(
        self, examples: Examples, micro_batches: list[Tensor], augment: Augmentation | None = None
    ) -> Generator[tuple[Tensor, Tensor], None, None]:
        try:
            yield from self.feed.batches(examples, micro_batches, augment)
        except (RuntimeError, OSError) as error:
            # A signal may also kill the data loader's workers, as on Windows while they start.
            lost = is_worker_death(error) or isinstance(error, OSError)
            if self.signal and lost and self.group.size == 1:
                raise _Stopped from None
            raise

    def _read_totals(self) -> None:
        """Read the totals of the latest steps from the device, and add them to the progress."""
        progress, unread = self.progress, self.unread
        totals = self.group.sum(torch.stack(unread).cpu().double()).tolist() if unread else []
        for step, (loss, wrong, known) in enumerate(totals, progress.step - len(totals) + 1):
            if not math.isfinite(loss):
                where = f"epoch {progress.epoch + 1}, step {step}"
                raise self._diverged(f"non-finite loss ({loss}) at {where}")
            progress.loss_sum += loss
            progress.wrong += int(wrong)
            progress.known += int(known)
        unread.clear()

    def _finish_epoch(self, rate: float) -> None:
        start, done = time.perf_counter(), self.progress
        self.learner.end_epoch()
        # Every process must evaluate with the running statistics that get saved.
        self.group.copy_from_main(self.learner.result.buffers())
        valid, test = self._score(self.data.valid), self._score(self.data.test)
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
        splits = {"valid": valid, "test": test}
        if self.spec.multi_label:
            row |= report.auroc_columns(self.spec.classes, splits)
        by = self.config.best_by or ("auroc" if self.spec.multi_label else "error")
        if f"valid_{by}" not in row:
            row |= {f"{split}_{by}": getattr(x, by) if x else None for split, x in splits.items()}
        best_epoch = done.best_epoch
        if not best_epoch or _selection_score(row, by) <= _selection_score(
            done.rows[best_epoch - 1], by
        ):
            best_epoch, self.best_model = done.epoch + 1, weights_of(self.learner.result)
            self.spec = replace(self.spec, thresholds=valid.thresholds() if valid else None)
        self.progress = Progress(done.epoch + 1, rows=[*done.rows, row], best_epoch=best_epoch)

    def _score(self, examples: Examples | None) -> Scores | None:
        """Score `examples` in float32, as `evaluate` does, whatever the training precision."""
        if examples is None:
            return None
        config, group = self.config, self.group
        size = math.ceil(config.batch_size / (group.size * config.micro_batches))
        micro_batches = [p for p in group.share(torch.arange(len(examples))).split(size) if len(p)]
        with closing(self._batches(examples, micro_batches)) as batches:
            local = score(self.learner.result, takewhile(lambda _: not self.signal, batches))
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


def _selection_score(row: Row, by: str) -> float:
    """The validation metric `by`, signed so that lower is better.

    The validation loss stands in if the metric is undefined. Without validation images all epochs
    tie, and the last one wins.
    """
    if (value := row[f"valid_{by}"]) is None:
        return row["valid_loss"] or 0
    return value if by in ("error", "loss") else -value
