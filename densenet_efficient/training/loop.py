"""The training loop."""

import math
import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass
from itertools import islice, takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._device import autocast, peak_memory
from .._files import serialize, write_atomically
from .._text import say
from .._torch import is_compiler_failure
from ..data.examples import Examples
from ..data.feed import draw_augmentation
from ..data.prepare import Data
from ..data.seeds import derive_seed, generator
from ..errors import RunError
from ..inference.metrics import Scores, score
from ..inference.spec import ModelSpec
from . import report
from .checkpoint import Checkpoint, Progress, Row
from .config import Config
from .distributed import Group
from .run_folder import RunFolder
from .schedule import epoch_batches, learning_rate
from .signals import StopRequest


class _Stopped(Exception):
    """All processes have agreed to stop, between two steps."""


@dataclass
class Trainer:
    config: Config
    spec: ModelSpec
    model: nn.Module
    data: Data
    folder: RunFolder
    group: Group

    def __post_init__(self) -> None:
        config, spec, model, group = self.config, self.spec, self.model, self.group
        self.device = next(model.parameters()).device
        self.feed = spec.feed(self.device, config.workers)
        self.optimizer = torch.optim.SGD(
            model.parameters(),
            lr=config.lr,
            momentum=config.momentum,
            weight_decay=config.weight_decay,
            nesterov=config.momentum > 0,
        )
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=config.precision == "float16")
        self.progress = Progress()
        self.best_model: dict[str, Tensor] = {}
        self.parallel: Any = group.wrap(model, self.device)
        self.forward = torch.compile(self.parallel) if config.compile else self.parallel

    def restore(self, checkpoint: Checkpoint) -> None:
        self.model.load_state_dict(checkpoint.model)
        for name, parameter in self.model.named_parameters():
            if name in checkpoint.momentum:
                momentum = torch.empty_like(parameter).copy_(checkpoint.momentum[name])
                self.optimizer.state[parameter]["momentum_buffer"] = momentum
        if checkpoint.scaler:
            self.scaler.load_state_dict(checkpoint.scaler)
        self.progress, self.best_model = checkpoint.progress, checkpoint.best_model

    def fit(self, stop: StopRequest) -> bool:
        """Train to the last epoch. False if a signal ended it sooner, with a checkpoint."""
        config, group = self.config, self.group
        with ExitStack() as stack:
            writer = None
            if config.tensorboard and group.is_main:
                log = report.tensorboard_log(self.folder.tensorboard, self.progress.rows)
                writer = stack.enter_context(log)
            while self.progress.epoch < config.n_epochs:
                try:
                    rate = self._train_epoch(stop)
                    row = self._finish_epoch(rate, stop)
                except _Stopped:
                    group.on_main(self.save_checkpoint)
                    return False
                group.on_main(self.save_checkpoint)
                group.on_main(self.save_outputs)
                if group.is_main:
                    say(report.epoch_line(row, config.n_epochs))
                if writer is not None:
                    writer(row)
        return True

    def save_checkpoint(self, rotate: bool = True) -> None:
        model = self._weights()
        momentum = {
            name: buffer.cpu()
            for name, parameter in self.model.named_parameters()
            if (buffer := self.optimizer.state.get(parameter, {}).get("momentum_buffer"))
            is not None
        }
        if not all(tensor.isfinite().all() for tensor in (*model.values(), *momentum.values())):
            raise self._diverged("non-finite weights")
        checkpoint = Checkpoint(
            config=asdict(self.config),
            spec=asdict(self.spec),
            data_fingerprint=self.data.fingerprint,
            progress=self.progress,
            model=model,
            best_model=self.best_model,
            momentum=momentum,
            scaler=self.scaler.state_dict(),
        )
        self.folder.write_checkpoint(checkpoint, rotate)

    def save_outputs(self) -> None:
        """Everything here follows from the checkpoint, so a resume can write it again."""
        if rows := self.progress.rows:
            title = f"{self.config.model_name} on {self.data.name}"
            write_atomically(self.folder.model, serialize(self.best_model))
            write_atomically(self.folder.results, report.results_csv(rows))
            write_atomically(self.folder.curves, report.curves_png(rows, title))

    def _train_epoch(self, stop: StopRequest) -> float:
        """Run the epoch's remaining steps, and return the learning rate of its last."""
        config, group, progress = self.config, self.group, self.progress
        count, epoch = len(self.data.train), progress.epoch
        batches = epoch_batches(config, count, epoch, group.size)
        steps, remaining = len(batches), batches[progress.step :]
        pieces = [
            piece
            for batch in remaining
            for piece in group.share(batch).tensor_split(config.accumulation_steps)
        ]
        draws = None
        if config.augment:
            source = generator(config.seed, "augment", epoch)
            draws = draw_augmentation(count, source, self.data.flip)

        self.parallel.train()
        meter = report.EpochMeter(progress, config.n_epochs, steps, group.is_main)
        with meter.bar, closing(self.feed.batches(self.data.train, pieces, draws)) as feed:
            clock = time.perf_counter()
            for batch in remaining:
                inputs = list(islice(feed, config.accumulation_steps))
                rate = learning_rate(config, epoch, progress.step, steps)
                try:
                    local = self._step(inputs, len(batch), rate)
                except RuntimeError as error:
                    if not is_compiler_failure(error):
                        raise
                    reason = str(error).strip().partition("\n\n")[0]
                    raise RunError(
                        f"--compile failed ({reason}); go on with --resume --no-compile"
                    ) from None
                totals = torch.tensor([*local, bool(stop)], dtype=torch.float64)
                loss_sum, wrong, stopping = group.sum(totals).tolist()
                if not math.isfinite(loss_sum):
                    where = f"epoch {epoch + 1}, step {progress.step + 1}"
                    raise self._diverged(f"non-finite loss ({loss_sum}) at {where}")
                before, clock = clock, time.perf_counter()
                progress.step += 1
                progress.loss_sum += loss_sum
                progress.wrong += int(wrong)
                progress.seen += len(batch)
                progress.train_seconds += clock - before
                meter.update()
                if stopping:
                    self._note_peak_memory()
                    raise _Stopped
        return learning_rate(config, epoch, steps - 1, steps)

    def _step(self, pieces: list[tuple[Tensor, Tensor]], count: int, rate: float) -> list[float]:
        """One update from a global batch of `count`. Returns this process's loss sum and misses."""
        config, group, progress = self.config, self.group, self.progress
        if config.drop_rate:
            where = (progress.epoch, progress.step, group.rank)
            torch.manual_seed(derive_seed(config.seed, "dropout", *where))
        totals = torch.zeros(2, device=self.device)
        for index, (images, labels) in enumerate(pieces, 1):
            hold_back = group.size > 1 and index < len(pieces)
            with self.parallel.no_sync() if hold_back else nullcontext():
                with autocast(self.device, config.precision):
                    logits = self.forward(images).float()
                loss = F.cross_entropy(
                    logits, labels, reduction="sum", label_smoothing=config.label_smoothing
                )
                # DDP averages over processes. This weighs all images alike in uneven pieces.
                self.scaler.scale(loss * (group.size / count)).backward()
            totals += torch.stack([loss.detach(), (logits.argmax(1) != labels).sum()])
        self.optimizer.param_groups[0]["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return totals.tolist()

    def _finish_epoch(self, rate: float, stop: StopRequest) -> Row:
        start, done = time.perf_counter(), self.progress
        self.group.copy_buffers_from_main(self.model)
        valid, test = self._score(self.data.valid, stop), self._score(self.data.test, stop)
        for name, scores in (("validation", valid), ("test", test)):
            if scores and not math.isfinite(scores.loss):
                raise self._diverged(f"non-finite {name} loss after epoch {done.epoch + 1}")
        self._note_peak_memory()
        row: Row = {
            "epoch": done.epoch + 1,
            "train_loss": done.loss_sum / done.seen,
            "train_error": done.wrong / done.seen,
            "valid_loss": valid.loss if valid else None,
            "valid_error": valid.error if valid else None,
            "test_error": test.error if test else None,
            "lr": rate,
            "seconds": round(done.train_seconds + time.perf_counter() - start, 3),
            "images_per_second": round(done.seen / done.train_seconds, 1),
            "peak_memory_mib": round(done.peak_memory_mib, 1) or None,
        }
        best_epoch = done.best_epoch
        best_error = done.rows[best_epoch - 1]["valid_error"] if best_epoch else None
        if valid is None or best_error is None or valid.error <= best_error:
            best_epoch, self.best_model = done.epoch + 1, self._weights()
        self.progress = Progress(done.epoch + 1, rows=[*done.rows, row], best_epoch=best_epoch)
        return row

    def _score(self, examples: Examples | None, stop: StopRequest) -> Scores | None:
        """In float32 whatever the training precision, as `evaluate` does."""
        if examples is None:
            return None
        config, group = self.config, self.group
        size = math.ceil(config.batch_size / (group.size * config.accumulation_steps))
        pieces = [p for p in group.share(torch.arange(len(examples))).split(size) if len(p)]
        with closing(self.feed.batches(examples, pieces)) as feed:
            local = score(self.model, takewhile(lambda _: not stop, feed), len(self.spec.classes))
        scores = Scores(group.sum(local.sums))
        if scores.count < len(examples):
            raise _Stopped
        return scores

    def _weights(self) -> dict[str, Tensor]:
        return {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self.model.state_dict().items()
        }

    def _note_peak_memory(self) -> None:
        peak = peak_memory(self.device) / 2**20
        self.progress.peak_memory_mib = max(self.progress.peak_memory_mib, peak)

    def _diverged(self, symptom: str) -> RunError:
        return RunError(
            f"training diverged: {symptom}. The last good checkpoint is kept in "
            f"{self.folder.path}; --resume it with a lower --lr, some --warmup_epochs or "
            "--precision float32"
        )
