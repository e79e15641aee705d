"""Checkpointing that runs modules again exactly as they first ran, and leaves them untouched."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from .modules import runs_only_known_code
from .snapshot import Modules, OutsideState, stand_ins

# Given the modules to use, whether this is the run in backward, and the inputs.
Body = Callable[[Modules, bool, Sequence[Tensor]], Tensor]

_SAMPLES = 256
_DIFFERENT = (
    "a module in a dense block gave another result when run again for backward, so its gradients "
    "would be wrong. Keep its state in buffers, or register any hook on it to have it run only once"
)


def replayed(
    body: Body,
    modules: Modules,
    inputs: Sequence[Tensor],
    watch: Sequence[Tensor | None] = (),
) -> Tensor:
    """Run `body`, keep only its inputs, and run it again in backward.

    The second run uses stand-ins for the modules, with the modes, parameters and buffers that
    they had before the first. So running statistics move once, and a module that reads its own
    buffers, such as `spectral_norm`, gives the same answer twice. `watch` lists any other tensors
    that `body` reads.
    """
    roots = [module for module in modules if isinstance(module, nn.Module)]
    if not torch.is_grad_enabled():
        return body(modules, False, inputs)
    if torch.compiler.is_compiling():
        # The compiler moves a norm's statistics once, but refuses other updates in a checkpoint.
        if any(_updates_its_weight(module) for root in roots for module in root.modules()):
            return body(modules, False, inputs)
        return checkpoint(lambda *xs: body(modules, False, xs), *inputs, use_reentrant=False)

    before, count = stand_ins(modules), len(inputs)
    # Other people's code may have state anywhere, so more is rewound and the result is checked.
    outside = None if runs_only_known_code(roots) else OutsideState(roots)
    first: list[Tensor | None] = []

    def run(*tensors: Tensor) -> Tensor:
        if not first:
            out = body(modules, False, tensors[:count])
            first.append(None if outside is None else _sample(out))
            return out
        with nullcontext() if outside is None else outside.rewound():
            out = body(stand_ins(before), True, tensors[:count])
        if first[0] is not None:
            _check_same(first[0], out)
        return out

    # These are passed only so that autograd notices if one is changed before backward.
    parameters = [parameter for root in roots for parameter in root.parameters()]
    with set_checkpoint_early_stop(outside is None):
        return checkpoint(run, *inputs, *parameters, *watch, use_reentrant=False)


def _updates_its_weight(module: nn.Module) -> bool:
    return isinstance(module, parametrize.ParametrizationList) and len(list(module.buffers())) > 0


def _sample(out: object) -> Tensor | None:
    if not (isinstance(out, Tensor) and out.is_floating_point() and out.numel()):
        return None
    places = torch.arange(_SAMPLES, device=out.device) * out.numel() // _SAMPLES
    return out.detach().reshape(-1)[places]


def _check_same(first: Tensor, out: Tensor) -> None:
    second = _sample(out)
    assert second is not None
    # Not bit for bit, since some kernels are not deterministic. The host does not wait for it.
    differs = (second - first).abs().max() > torch.finfo(first.dtype).eps ** 0.5 * first.abs().max()
    torch._assert_async(~differs, _DIFFERENT)
