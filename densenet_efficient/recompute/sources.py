"""Protects the tensors that backward rebuilds from against writes that the plain network allows.

A source is copied before any write that the dispatch mode sees, and at the end of forward if other
code still refers to it. A tensor that torch itself saves is not copied. Backward raises if such a
tensor has changed, or if a source was modified through a pointer before it was copied.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from .. import _torch
from .versions import Checksum, Version, changed_in_place, check_checksums, checksum


class Source:
    """A tensor that backward starts from, with the values that it had when forward read it.

    Args:
        checksums: False if nothing can modify the tensor without incrementing its version.
    """

    def __init__(self, x: Tensor, checksums: bool = True) -> None:
        self.values = x.detach()
        self.original: Tensor | None = x  # None once copied or released
        self.version, self._size = _torch.version(x), tuple(x.shape)
        self._guard: Version | None = None
        self._first = checksum(x) if checksums else None
        self._last: Checksum | None = None  # taken when the values were copied or packed
        self._storage = weakref.ref(x.untyped_storage())
        self._packed: tuple[Callable[..., Tensor], object] | None = None
        self._read_in = -1

    def copy(self, made_earlier: Tensor | None = None) -> None:
        """Keep a private copy before a write. If it was already modified, backward will raise."""
        if self.original is not None and _torch.version(self.original) == self.version:
            self.original = None
            self._replace(self.values.clone() if made_earlier is None else made_earlier)

    def release(self) -> None:
        """After forward, drop the reference to the original but keep its version counter."""
        if self.original is not None:
            self._guard, self.original = Version(self.original, self.version), None

    def finalize(self, copy: bool, outer: _torch.Hooks | None) -> None:
        """After `release`: copy the values if asked to, and apply outer saved-tensor hooks."""
        if copy and self._guard is not None and self._guard.holds():
            self._guard = None
            self._replace(self.values.clone())
        if outer is not None:
            if self._first is not None and self._last is None:
                self._last = checksum(self.values)
            self._packed, self.values = (outer[1], outer[0](self.values)), torch.empty(0)

    def read(self) -> Tensor:
        if self._guard is not None:
            self._guard.check()
        # A checkpoint lets each tensor be unpacked only once in a backward pass.
        if not self._read_in == _torch.graph_task() >= 0:
            if self._packed is not None:
                self.values = self._packed[0](self._packed[1])
            self._check()
            self._read_in = _torch.graph_task()
        return self.values

    def _replace(self, values: Tensor) -> None:
        self.values = values
        self._last = None if self._first is None else checksum(values)

    def _check(self) -> None:
        if self._first is not None and self._last is not None:
            check_checksums(self._first, self._last, self._size)
        # Check only the original storage: nothing can modify a copy, and a hook may be lossy.
        if self._first is not None and self.values.untyped_storage() is self._storage():
            # An optimizer step between two backward passes is likely, so sync for a clear error.
            check_checksums(self._first, checksum(self.values), self._size, self._read_in >= 0)


@dataclass(slots=True)
class _Entry:
    """What is known of one storage."""

    is_own: bool = False  # whether forward computed it, and not only from weights
    is_weight: bool = False  # whether forward computed it only from weights, as autocast does
    saved_at: int | None = None  # the version at which the plain network saves it
    saved_as: list[weakref.ref[Tensor]] = field(default_factory=list)
    sources: dict[object, weakref.ref[Source]] = field(default_factory=dict)

    def living_sources(self) -> list[Source]:
        return [source for one in self.sources.values() if (source := one()) is not None]


class Ledger:
    """The sources of one forward pass, and the tensors that autograd has saved in it."""

    def __init__(self) -> None:
        self.outer = _torch.saved_tensor_hooks()
        self._entries: WeakKeyDictionary[UntypedStorage, _Entry] = WeakKeyDictionary()
        # Detached since the last operator, perhaps for NumPy, with copies of their sources.
        self._detached: list[tuple[Tensor, dict[Source, Tensor]]] = []

    def _entry(self, x: Tensor) -> _Entry:
        entry = self._entries.get(storage := x.untyped_storage())
        if entry is None:
            entry = self._entries[storage] = _Entry()
        return entry

    def note_made(self, x: Tensor, from_weights: bool) -> None:
        if (storage := x.untyped_storage()) not in self._entries:
            self._entries[storage] = _Entry(not from_weights, from_weights)

    def is_weight(self, x: Tensor) -> bool:
        return is_parameter(x) or self._entry(x).is_weight

    def is_kept(self, x: Tensor) -> bool:
        """Whether `x` stays in memory for backward even if no recipe reads it."""
        return self.is_weight(x) or self._entry(x).saved_at == _torch.version(x)

    def source(self, x: Tensor) -> Source:
        known = self._entry(x).sources
        key = x.shape, x.stride(), x.storage_offset(), x.dtype, _torch.version(x)
        source = known[key]() if key in known else None
        exposed = is_exposed(x) and not is_parameter(x)
        if source is None or (exposed and not torch.equal(source.values, x)):
            known[key] = weakref.ref(source := Source(x, checksums=not exposed))
            if exposed:
                source.copy()
        return source

    def note_saved(self, x: Tensor) -> None:
        self._entry(x).saved_at = _torch.version(x)

    def save(self, x: Tensor) -> Callable[[], Tensor]:
        """Save `x` itself, as torch would."""
        entry = self._entry(x)
        entry.saved_at, kept = _torch.version(x), saved_with_its_version(x)
        entry.saved_as.append(weakref.ref(kept.args[0]))
        return kept

    def before_write(self, x: Tensor) -> None:
        entry = self._entry(x)
        for source in entry.living_sources():
            source.copy()
        entry.sources.clear()

    def note_detached(self, x: Tensor, has_recipe: bool) -> None:
        """Copy the sources of `x` in case this detach is part of `numpy()`, which shows later."""
        if x.is_cpu and not is_exposed(x):
            sources = [s for s in self._entry(x).living_sources() if s.original is not None]
            if sources or has_recipe:
                self._detached.append((x.detach(), {s: s.values.clone() for s in sources}))

    def newly_exposed(self) -> list[Tensor]:
        """Return the tensors shared with NumPy since the last call, and copy their sources."""
        if not self._detached:
            return []
        exposed, self._detached = [one for one in self._detached if is_exposed(one[0])], []
        for _, copies in exposed:
            for source, values in copies.items():
                source.copy(values)
        return [x for x, _ in exposed]

    def finalize(self, sources: Sequence[Source]) -> None:
        """Copy the sources that the caller or a hook still holds: later writes are not seen."""
        for source in sources:
            source.release()
        # Decide for all sources first, because copying one changes its storage's use count.
        for source, copy in [(source, self._needs_a_copy(source)) for source in sources]:
            source.finalize(copy, self.outer)

    def _needs_a_copy(self, source: Source) -> bool:
        entry, storage = self._entry(source.values), source.values.untyped_storage()
        # An input or a weight that torch saves always has other holders, and is too large to copy.
        if entry.saved_at == source.version and (not entry.is_own or self.outer is not None):
            return False
        ours = sum(one() is not None for one in entry.saved_as)
        ours += sum(one.values.untyped_storage() is storage for one in entry.living_sources())
        return storage.nbytes() > 0 and _torch.tensors_on(storage) > ours  # FSDP frees weights


def saved_with_its_version(x: Tensor) -> functools.partial[Tensor]:
    """Return a function that returns `x` after the version check, which torch skips under hooks."""
    # Detach, because an output that its own graph refers to would never be freed.
    return functools.partial(_checked, x if is_parameter(x) else x.detach(), _torch.version(x))


def _checked(x: Tensor, version: int) -> Tensor:
    with _torch.without_subclasses():
        if (now := _torch.version(x)) != version:
            raise changed_in_place(tuple(x.shape), version, now)
    return x


def storage_of(x: object) -> UntypedStorage | None:
    """The storage of an ordinary dense tensor that holds its values as they are, or else None."""
    if not isinstance(x, Tensor) or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if x.layout != torch.strided or x.is_nested or x.is_quantized or x.is_neg() or x.is_conj():
        return None
    if x.is_inference() or _torch.is_symbolic_zero(x) or not _torch.has_storage(x):
        return None
    return x.untyped_storage()


def is_exposed(x: Tensor) -> bool:
    """Whether `x` shares its memory with something outside torch, such as a NumPy array."""
    return x.is_cpu and not x.untyped_storage().resizable()


def is_parameter(x: Tensor) -> bool:
    base = _torch.base_of(x)  # Parameter's own isinstance check is slow
    return type(base) is not Tensor and isinstance(base, nn.Parameter)
