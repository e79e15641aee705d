"""Checkpointing that runs modules again exactly as they first ran, and leaves them untouched."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# Given the modules to use, whether this is the run in backward, and the inputs.
Body = Callable[[Sequence[nn.Module], bool, Sequence[Tensor]], Tensor]


def replayed(
    body: Body,
    modules: Sequence[nn.Module],
    inputs: Sequence[Tensor],
    watch: Sequence[Tensor | None] = (),
) -> Tensor:
    """Run `body`, keep only its inputs, and run it again in backward.

    The second run uses stand-ins for the modules, with the modes, parameters and buffers that
    they had before the first. So running statistics move once, and a module that reads its own
    buffers, such as `spectral_norm`, gives the same answer twice. `watch` lists any other tensors
    that `body` reads. A stateless callable may take a module's place.
    """
    if not torch.is_grad_enabled():
        return body(modules, False, inputs)
    if torch.compiler.is_compiling():
        # The compiler turns buffer updates into outputs, and never repeats them.
        return checkpoint(lambda *xs: body(modules, False, xs), *inputs, use_reentrant=False)

    before, count, runs = _stand_ins(modules), len(inputs), 0

    def run(*tensors: Tensor) -> Tensor:
        nonlocal runs
        runs += 1
        return body(modules if runs == 1 else _stand_ins(before), runs > 1, tensors[:count])

    # These are passed only so that autograd notices if one is changed before backward.
    parameters = [p for m in modules if isinstance(m, nn.Module) for p in m.parameters()]
    return checkpoint(run, *inputs, *parameters, *watch, use_reentrant=False)


def _stand_ins(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Copies that share the parameters and own their buffers, with sharing among them kept."""
    buffers: dict[int, Tensor] = {}
    copies: dict[int, nn.Module] = {}

    def copy_buffer(buffer: Tensor) -> Tensor:
        if id(buffer) not in buffers:
            buffers[id(buffer)] = buffer.clone()
        return buffers[id(buffer)]

    def copy(module: nn.Module) -> nn.Module:
        if id(module) not in copies:
            # Not copy.copy, which parametrized modules refuse.
            twin = copies[id(module)] = object.__new__(type(module))
            twin.__dict__.update(module.__dict__)
            twin.__dict__.update(
                _parameters=dict(module._parameters),
                _buffers={
                    k: b if b is None else copy_buffer(b) for k, b in module._buffers.items()
                },
                _modules={k: m if m is None else copy(m) for k, m in module._modules.items()},
                _compiled_call_impl=None,
                **{name: {} for name in _HOOKS},
            )
        return copies[id(module)]

    return [copy(module) if isinstance(module, nn.Module) else module for module in modules]


# A hook added between forward and backward must not fire in the second run.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
