"""A network together with its optimizer, gradient scaler and moving average."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ...models.densenet import DenseNet
from ..data.seeds import derive_seed
from ..device import autocast
from .checkpoint import Checkpoint
from .config import Config
from .distributed import Group
from .graph import Graphed
from .objective import Objective

# On these devices the optimizer is fused: one kernel updates all parameters, and reads the loss
# scale without a host synchronization.
FUSED_ON = ("cuda",)
# On these devices `compile` replays an efficient network as a CUDA graph, because torch.compile
# cannot trace into its dense blocks.
GRAPHED_ON = ("cuda",)


class LearnerState(TypedDict):
    model: dict[str, Tensor]
    ema: dict[str, Tensor]
    momentum: dict[str, Tensor]
    adam: dict[str, dict[str, Tensor]]
    scaler: dict[str, float]


class Learner:
    def __init__(self, config: Config, model: DenseNet, objective: Objective, group: Group) -> None:
        self.config, self.model, self.objective, self.group = config, model, objective, group
        self.device = next(model.parameters()).device
        self.optimizer = _optimizer(config, model, self.device.type in FUSED_ON)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=config.precision == "float16")
        self.head_only: bool | None = None
        self.parallel: nn.Module = model
        self.forward: Callable[[Tensor], Tensor] = model
        self.graph: Graphed | None = None
        if config.compile and config.efficient and self.device.type in GRAPHED_ON:
            # A replay runs none of DDP's hooks, so the learner does DDP's work.
            self.graph = Graphed(self._passes, model, config.precision)
            group.copy_from_main(model.state_dict().values())
        self.begin_epoch(0)  # DDP broadcasts the weights of the first process
        # The network that is evaluated and saved.
        self.result = copy.deepcopy(model).requires_grad_(False) if config.ema else model

    def begin_epoch(self, epoch: int) -> None:
        if (head_only := epoch < self.config.freeze_epochs) != self.head_only:
            self.head_only = head_only
            self.model.features.requires_grad_(not head_only)
            if not self.graph:  # DDP chooses the parameters to synchronize when it is constructed
                self.parallel = wrapped = self.group.wrap(self.model, self.device)
                self.forward = torch.compile(wrapped) if self.config.compile else wrapped
        self.parallel.train()
        self.model.features.train(not head_only)

    def end_epoch(self) -> None:
        """Release the CUDA graph.

        Evaluation needs its memory, and the next epoch may train other parameters.
        """
        if self.graph:
            self.graph.release()

    def step(
        self,
        micro_batches: Sequence[tuple[Tensor, Tensor]],
        known: int,
        rate: float,
        position: tuple[int, int],
        updates: int,
    ) -> Tensor:
        """Make one optimizer step, after `updates` earlier ones, on a batch with `known` labels.

        `known` counts over all processes. Returns this process's loss sum, number of errors and
        number of known labels. Nothing is read back from the device, so the host can run ahead.
        """
        config, group = self.config, self.group
        if config.drop_rate:
            torch.manual_seed(derive_seed(config.seed, "dropout", *position, group.rank))
        # Gradients are averaged over processes. This factor gives every label the same weight, even
        # if the micro-batches differ in size.
        weight = torch.full((), group.size / max(known, 1), device=self.device)
        inputs = [self.scaler.scale(weight)]
        for index, micro_batch in enumerate(micro_batches, group.rank * len(micro_batches)):
            seed = derive_seed(config.seed, "mix", *position, index)
            inputs += self.objective.targets(*micro_batch, seed)
        totals = (self.graph or self._passes)(inputs)
        if self.graph:
            group.average_gradients(self.model)
        if config.clip_grad_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), config.clip_grad_norm)
        self.optimizer.param_groups[0]["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if config.ema:
            # The decay starts low, or the initial weights would linger for thousands of steps.
            _update_average(
                self.result, self.model, min(config.ema, (1 + updates) / (10 + updates))
            )
        return totals

    def _passes(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run forward and backward on `inputs`: the loss weight, then images and targets in turn.

        A CUDA graph would freeze any value that is not among these tensors. Autocast is entered and
        left in here, so that a graph records the casts and not their cached results.
        """
        weight, micro_batches = inputs[0], list(zip(inputs[1::2], inputs[2::2]))
        totals = torch.zeros(3, device=self.device)
        no_sync = getattr(self.parallel, "no_sync", nullcontext)
        for index, (images, targets) in enumerate(micro_batches):
            with no_sync() if index < len(micro_batches) - 1 else nullcontext():
                with autocast(self.device, self.config.precision):
                    logits = self.forward(images).float()
                loss, counts = self.objective(logits, targets)
                loss.backward(weight)
            totals += torch.cat([loss.detach()[None], counts])
        return totals

    def state_dict(self) -> LearnerState:
        """The learner's entries in a checkpoint. Optimizer state is keyed by parameter name."""
        state = {
            name: {key: value.cpu() for key, value in own.items()}
            for name, parameter in self.model.named_parameters()
            if (own := self.optimizer.state.get(parameter))
        }
        is_adam = self.config.optimizer == "adamw"
        return {
            "model": weights_of(self.model),
            "ema": weights_of(self.result) if self.config.ema else {},
            "momentum": {} if is_adam else {k: x["momentum_buffer"] for k, x in state.items()},
            "adam": state if is_adam else {},
            "scaler": self.scaler.state_dict(),
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        self.model.load_state_dict(checkpoint.model)
        if self.config.ema:
            self.result.load_state_dict(checkpoint.ema or checkpoint.model)
        saved = checkpoint.adam or {
            k: {"momentum_buffer": x} for k, x in checkpoint.momentum.items()
        }
        whole = self.optimizer.state_dict()
        for index, (name, parameter) in enumerate(self.model.named_parameters()):
            if name in saved:  # use the parameter's memory format; `step` is a scalar
                whole["state"][index] = {
                    key: torch.empty_like(parameter).copy_(value) if value.dim() else value
                    for key, value in saved[name].items()
                }
        self.optimizer.load_state_dict(whole)
        if checkpoint.scaler:
            self.scaler.load_state_dict(checkpoint.scaler)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in model.state_dict().items()
    }


def _optimizer(config: Config, model: nn.Module, fused: bool) -> torch.optim.Optimizer:
    assert config.lr
    rate, momentum, decay = config.lr, config.momentum, config.weight_decay
    if config.optimizer == "adamw":
        return torch.optim.AdamW(
            model.parameters(), rate, (momentum, 0.999), weight_decay=decay, fused=fused or None
        )
    optimizer = torch.optim.SGD(
        model.parameters(), rate, momentum, 0, decay, momentum > 0, fused=fused or None
    )
    # Fused SGD needs momentum buffers for all parameters or for none, and leaves them uninitialized
    # if the gradient scaler skips the first step. Starting from zeros gives the same result.
    for parameter in model.parameters() if fused and momentum else ():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _update_average(average: nn.Module, model: nn.Module, decay: float) -> None:
    """Update the moving average, including the running statistics.

    AveragedModel is not used because it reads its counter back from the device.
    """
    old, new = (
        [x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()]
        for module in (average, model)
    )
    get_ema_multi_avg_fn(decay)(old, new, None)
