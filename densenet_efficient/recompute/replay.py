"""Checkpointing that runs modules again exactly as they first ran, and leaves them untouched."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ..exact.context import autocast_dtype, is_capturing, may_use_tf32
from ..exact.modules import runs_only_known_code
from ..kernels.interface import sum_dtype
from .snapshot import Modules, Snapshot, stand_ins
from .versions import unchecked_versions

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
        if updates_a_weight(roots):
            return body(modules, False, inputs)
        return checkpoint(lambda *xs: body(modules, False, xs), *inputs, use_reentrant=False)

    before, count = stand_ins(modules), len(inputs)
    # Other people's code may have generators of its own, or reach the real modules' buffers
    # through a closure. So those are rewound too, and the result is checked.
    outside = None if runs_only_known_code(roots) else Snapshot(roots, attributes=False)
    first: list[Tensor | None] = []
    versions = unchecked_versions(inputs)

    def run(*tensors: Tensor) -> Tensor:
        if not first:
            out = body(modules, False, tensors[:count])
            first.append(None if outside is None else _sample(out))
            return out
        for version in versions:
            version.check()
        with nullcontext() if outside is None else Snapshot(roots, attributes=False):
            if outside is not None:
                outside.restore()
            out = body(stand_ins(before), True, tensors[:count])
        if first[0] is not None:
            _check_same(first[0], out, autocast_dtype(out) or out.dtype)
        return out

    # These are passed only so that autograd notices if one is changed before backward.
    parameters = [parameter for root in roots for parameter in root.parameters()]
    with set_checkpoint_early_stop(outside is None):
        return checkpoint(run, *inputs, *parameters, *watch, use_reentrant=False)


def updates_a_weight(roots: Sequence[nn.Module]) -> bool:
    """Whether they hold a parametrization with state, as `spectral_norm` is."""
    lists = (
        m for r in roots for m in r.modules() if isinstance(m, parametrize.ParametrizationList)
    )
    return any(len(list(module.buffers())) > 0 for module in lists)


def _sample(out: object) -> Tensor | None:
    if not (isinstance(out, Tensor) and out.is_floating_point() and out.numel()):
        return None
    places = torch.arange(_SAMPLES, device=out.device) * out.numel() // _SAMPLES
    return out.detach().reshape(-1)[places]


def _check_same(first: Tensor, out: Tensor, precision: torch.dtype) -> None:
    """Raise if the runs differ. The host waits: an assertion on CUDA would end its context."""
    second = _sample(out)
    assert second is not None
    if is_capturing(first.device):
        return
    tolerance = _tolerance(precision, first.device)
    if second.shape != first.shape or (second - first).abs().max() > tolerance * first.abs().max():
        raise RuntimeError(_DIFFERENT)


def _tolerance(precision: torch.dtype, device: torch.device) -> float:
    """The error of summing in another order. Half types are summed in float32 and rounded once."""
    if precision == torch.float32 and may_use_tf32(device):
        return 2**-7
    return max(torch.finfo(precision).eps, 64 * torch.finfo(sum_dtype(precision)).eps)
