"""Replays a training step's forward and backward passes as one CUDA graph.

The graph spans every micro-batch of the step, so gradients accumulate inside it. With a graph for
one micro-batch, each replay would overwrite the gradients so far (pytorch/pytorch#169545).
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..text import warn

# Runs forward and backward, starting with gradients of None, and returns the step's totals.
Passes = Callable[[Sequence[Tensor]], Tensor]


class Graphed:
    """Wraps `passes`, and captures it as a CUDA graph when two calls in a row have the same shapes.

    The graph has its own memory pool, as large as a step needs. The pool is freed when the shapes
    change, so that a short last batch can run eagerly in that memory.
    """

    def __init__(self, passes: Passes, model: nn.Module, precision: str) -> None:
        self.passes, self.model = passes, model
        self.device = next(model.parameters()).device
        # cuDNN's sums have no fixed order, and in float32 it may round its operands to TF32.
        self.tolerance = 0.1 if precision == "bfloat16" else 0.01
        self.stream = torch.cuda.Stream(self.device)
        self.shapes: list[torch.Size] = []
        self.replay: Passes | None = None
        self.failed = False

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        if (shapes := [x.shape for x in inputs]) != self.shapes:
            self.release()
            self.shapes = shapes
        elif not (self.replay or self.failed):
            torch.accelerator.synchronize(self.device)
            # This also restores the stream, which a failed capture does not before torch 2.16.
            with torch.cuda.stream(self.stream):
                self.replay = self._checked_capture(inputs)
            torch.accelerator.synchronize(self.device)
        return (self.replay or self.passes)(inputs)

    def release(self) -> None:
        if self.replay:
            # To unmap an expandable segment, torch waits only for the stream of the capture.
            torch.accelerator.synchronize(self.device)
            self.replay = None
            torch.accelerator.empty_cache()

    def _checked_capture(self, inputs: Sequence[Tensor]) -> Passes | None:
        try:
            expected = self._effects(self.passes, inputs)  # which also warms up the stream
            if not all(x.isfinite().all() for x in expected):
                return None  # the loss scale is still too high, so try again at a later step
            replay = self._capture(inputs)
            for found, x in zip(self._effects(replay, inputs), expected, strict=True):
                if not torch.dist(found, x) <= self.tolerance * x.norm():
                    raise RuntimeError("its first replay differed from an eager step")
        except RuntimeError as error:
            # An error inside a capture makes the end of the capture fail too.
            reason = str(error.__context__ or error).strip().partition("\n")[0]
            warn(f"--compile could not use a CUDA graph ({reason}); training continues eagerly")
            self.failed = True
            self.model.zero_grad()
            # In torch 2.11 the generator's old state is unusable after a failed capture.
            generator = torch.cuda.default_generators[self.device.index]
            generator.graphsafe_set_state(generator.clone_state())
            return None
        return replay

    def _capture(self, like: Sequence[Tensor]) -> Passes:
        # The inputs are zeros, so a kernel that runs instead of being captured fails the
        # comparison.
        graph, static = torch.cuda.CUDAGraph(), [torch.zeros_like(x) for x in like]
        # By default CUDA would forbid the calls of the data loader's and NCCL's threads.
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            totals = self.passes(static)
        gradients = [(parameter, parameter.grad) for parameter in self.model.parameters()]

        def replay(inputs: Sequence[Tensor]) -> Tensor:
            for target, x in zip(static, inputs):
                target.copy_(x)
            graph.replay()
            for parameter, gradient in gradients:
                parameter.grad = gradient
            return totals.clone()

        return replay

    def _effects(self, passes: Passes, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run `passes` and undo it. Return its totals, gradients and changes to the buffers."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        try:
            with torch.random.fork_rng([self.device], device_type=self.device.type):
                totals = passes(inputs)
            gradients = [x.grad.flatten() for x in self.model.parameters() if x.grad is not None]
            changes = [(buffer - before).flatten().float() for buffer, before in buffers]
        finally:
            self.model.zero_grad()
            for buffer, before in buffers:
                buffer.copy_(before)
        # Move them to the CPU, so that they take none of the memory that the capture needs.
        return [x.cpu() for x in (totals, torch.cat(gradients), torch.cat(changes))]
