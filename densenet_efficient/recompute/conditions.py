"""Records the state that a run of some modules depends on, so that the run can be repeated."""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .. import _torch
from ..guards.context import autocast_dtype
from ..guards.modules import CONVS, runs_only_known_code
from .draws import Draws, random_state_of
from .snapshot import HOST_GENERATORS, Modules, RandomState, Snapshot, stand_ins

_CASTERS = (*CONVS, nn.Linear)
# Modules whose last run drew no random numbers on the CPU, with their `training` flag then.
# Recording draws slows every operator, and matters only if another thread draws at the same time.
_quiet: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class Conditions:
    """The state of the modules, of autocast and of every generator before the first run."""

    def __init__(self, modules: Modules, inputs: Sequence[Tensor]) -> None:
        self._roots = [module for module in modules if isinstance(module, nn.Module)]
        self._before = stand_ins(modules)
        # A converted block has our forward, but that calls the user's.
        known = not any("_dense_options" in vars(m) for m in _torch.modules_within(self._roots))
        self.runs_only_known_code = known = known and runs_only_known_code(self._roots)
        # Unknown code may have generators of its own, or reach the real modules' buffers
        # through a closure. Those are restored too.
        self._real = None if known else self._snapshot()

        devices = {x.device for x in inputs if not (x.is_cpu or x.is_meta)}
        self._on_devices = RandomState(map(random_state_of, devices))
        self._on_host = RandomState(() if known else HOST_GENERATORS)
        self._before_stray_draws = RandomState(())
        self._draws: list[Tensor] = []
        self._needed_grad: list[tuple[Tensor, bool]] = []  # of the weights that are not copied

        kinds = {"cpu", *(device.type for device in devices)}
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in kinds
            if torch.amp.is_autocast_available(kind)
        ]
        self.precision = autocast_dtype(inputs[0])
        self._default_device = _torch.default_device()

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._roots, attributes=False, shared_generators=False)

    @contextmanager
    def first_run(self) -> Iterator[None]:
        start, root = torch.get_rng_state(), self._roots[0] if self._roots else None
        quiet = root is None or _quiet.get(root) == root.training
        with nullcontext() if quiet else (draws := Draws()):
            yield
        moved = not torch.equal(start, torch.get_rng_state())
        self._draws = [start] * moved if quiet else draws.states
        if root is not None and (moved or self._draws):  # draws in `fork_rng` leave no trace
            _quiet.pop(root, None)
        elif root is not None:
            _quiet[root] = root.training
        self._on_devices.forget_unmoved()
        self._on_host.forget_unmoved()
        # Whether it may have been another thread that advanced Python's or NumPy's generator.
        self.may_have_drawn_elsewhere = bool(self._on_host) and threading.active_count() > 1

    def keep_parameters(self, saved_weights: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        """Copy the parameters that autograd has not saved, as an optimizer may change them.

        1-D parameters are always copied. A weight that autocast has cast is copied in that dtype.
        """
        kept = {id(base): base for base in map(_torch.base_of, saved_weights) if base.dim() > 1}
        self._needed_grad = [(x, x.requires_grad) for x in kept.values()]
        casts = {x.numel() for x in saved if x.dtype == self.precision} if self.precision else ()

        def keep(x: Tensor, is_cast: bool) -> Tensor:
            if id(x) not in kept:
                cast = is_cast and x.dim() > 1 and x.numel() in casts
                copy = x.detach().to(self.precision if cast else x.dtype, copy=True)
                kept[id(x)] = copy.requires_grad_(x.requires_grad)
            return kept[id(x)]

        for module in self._copies():
            # Unknown code may read a weight's dtype, as peft's does.
            is_cast = type(module) in _CASTERS and self.runs_only_known_code
            _torch.replace_parameters(module, functools.partial(keep, is_cast=is_cast))

    def _copies(self) -> list[nn.Module]:
        return _torch.modules_within(m for m in self._before if isinstance(m, nn.Module))

    def second_run(self, contexts: ExitStack, rewind: bool) -> Modules:
        """Restore the first run's state until `contexts` exits, and return the modules to call.

        Python's and NumPy's global generators are restored only if `rewind` is set.
        """
        if self._real:  # false if there are no buffers or generators
            contexts.enter_context(self._snapshot())
            self._real.restore()
        for state in (self._on_devices, self._on_host) if rewind else (self._on_devices,):
            contexts.callback(state.now().restore)
            state.restore()
        if not rewind:
            self._before_stray_draws = self._on_host.now()
        if self._draws:
            contexts.enter_context(Draws(self._draws))
        if self._default_device is not None:
            contexts.enter_context(self._default_device)
        for kind, dtype, enabled in self._autocast:
            if enabled or torch.is_autocast_enabled(kind):
                contexts.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
        contexts.enter_context(torch.enable_grad())
        # What an operator saves depends on `requires_grad`, which a GAN toggles between passes.
        toggled = [(x, needed) for x, needed in self._needed_grad if x.requires_grad != needed]
        aliases = {id(x): x.detach().requires_grad_(needed) for x, needed in toggled}
        for module in self._copies() if aliases else ():
            _torch.replace_parameters(module, lambda x: aliases.get(id(x), x))
        return stand_ins(self._before, of_stand_ins=True)

    def undo_stray_draws(self) -> None:
        """Undo the draws that a second run without `rewind` made from Python and NumPy."""
        self._before_stray_draws.restore()
        self._before_stray_draws = RandomState(())
