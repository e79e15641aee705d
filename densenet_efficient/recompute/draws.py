"""Random operators that can be run again without rewinding a generator that other threads share."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _torch
from .._trees import tensors_in
from ..guards.context import Args, Kwargs, Output, OwnMode, written_by

Accessors = tuple[Callable[[], Any], Callable[..., object]]  # a generator's get_state and set_state
Drawn = tuple[Output, Tensor]  # a random operator's result, and a state of its generator

_BERNOULLI = torch.ops.aten.bernoulli_.float
_SMALL_MASK = 40_000  # elements. Packed as bits, such a mask is smaller than a generator's state.


@functools.cache
def is_random(func: _torch.Operator) -> bool:
    # The CPU's fused attention has the tag, but does not support dropout.
    return torch.Tag.nondeterministic_seeded in func.tags and "for_cpu" not in func.name()


def device_of(args: Args, kwargs: Kwargs) -> torch.device:
    """The device on which a random operator draws its numbers."""
    return kwargs.get("device") or next((x.device for x in tensors_in(args)), torch.device("cpu"))


def with_named_generator(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Move a generator that was passed by position into the keyword arguments."""
    if args and isinstance(args[-1], torch.Generator):
        return args[:-1], {**kwargs, "generator": args[-1]}
    return args, kwargs


def uses_the_cpus_generator(args: Args, kwargs: Kwargs) -> bool:
    own = kwargs.get("generator")
    return own in (None, torch.default_generator) and device_of(args, kwargs).type == "cpu"


def random_state_of(device: torch.device) -> Accessors:
    """The functions that read and write the state of a device's default generator."""
    if device.type == "cpu":
        return torch.get_rng_state, torch.set_rng_state
    kind = torch.get_device_module(device)
    return lambda: kind.get_rng_state(device), lambda state: kind.set_rng_state(state, device)


def draw(func: _torch.Operator, args: Args, kwargs: Kwargs) -> tuple[Output, Callable[..., Output]]:
    """Run a random operator. Returns its result, and a function that repeats the operator."""
    if func is _BERNOULLI and args[0].is_cpu and args[0].numel() <= _SMALL_MASK:
        mask = func(*args, **kwargs)
        bits = torch.tensor(np.packbits(mask.bool().flatten().numpy()), device="cpu")
        return mask, functools.partial(_unpack, bits)
    outer = _innermost_draws() if uses_the_cpus_generator(args, kwargs) else None
    result, state = (_draw if outer is None else outer.draw)(func, args, kwargs)
    return result, lambda *args, **kwargs: redraw(func, state, args, kwargs)[0]


def _unpack(bits: Tensor, mask: Tensor, *_: object, **__: object) -> Tensor:
    values = np.unpackbits(bits.numpy(), count=mask.numel())
    return mask.copy_(torch.from_numpy(values).view(mask.shape))


def _draw(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Drawn:
    read, write = _accessors(args, kwargs)
    state = read()
    if _private_overload(func, args, kwargs) is None:
        return func(*args, **kwargs), state
    # With a private generator, no other thread can draw between reading the state and our draw.
    reads_what_it_writes = "rrelu" in func.name()
    before = [(x, x.clone()) for x in written_by(func, args, kwargs) if reads_what_it_writes]
    result, after = redraw(func, state, args, kwargs)
    if torch.equal(read(), state):
        write(after)
        return result, state
    # Another thread has drawn the same numbers meanwhile, and setting the state would rewind
    # the generator. Draw again from a new seed.
    for x, values in before:
        x.copy_(values)
    with _torch.without_dispatch_modes():
        seed = int(torch.randint(2**62, (), generator=kwargs.get("generator"), device="cpu"))
    state = torch.Generator().manual_seed(seed).get_state()
    return redraw(func, state, args, kwargs)[0], state


def redraw(func: _torch.Operator, state: Tensor, args: Args, kwargs: Kwargs) -> Drawn:
    """Run a random operator from `state`. Returns its result, and the state that follows."""
    if (overload := _private_overload(func, args, kwargs)) is not None:
        generator = torch.Generator().set_state(state)
        return overload(*args, **{**kwargs, "generator": generator}), generator.get_state()
    read, write = _accessors(args, kwargs)
    now = read()
    write(state)
    try:
        return func(*args, **kwargs), read()
    finally:
        write(now)


def _accessors(args: Args, kwargs: Kwargs) -> Accessors:
    if (own := kwargs.get("generator")) is not None:
        return own.get_state, own.set_state
    return random_state_of(device_of(args, kwargs))


def _private_overload(func: _torch.Operator, args: Args, kwargs: Kwargs) -> _torch.Operator | None:
    return _taking_a_generator(func) if device_of(args, kwargs).type == "cpu" else None


@functools.cache
def _taking_a_generator(func: _torch.Operator) -> _torch.Operator | None:
    def signature(one: _torch.Operator) -> set[tuple[str, str]]:
        return {(argument.name, str(argument.type)) for argument in _torch.schema(one).arguments}

    wanted, packet = signature(func) | {("generator", "Optional[Generator]")}, func.overloadpacket
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((one for one in overloads if signature(one) == wanted), None)


class Draws(OwnMode):
    """Records the CPU generator's state before each draw, or repeats the draws from `states`.

    Once the states are used up, each draw continues from where the last one ended.
    """

    def __init__(self, states: list[Tensor] | None = None) -> None:
        super().__init__()
        self.states = [] if states is None else states
        self._pending = None if states is None else iter(states)
        self._last, self._outer = self.states[0] if states else None, _innermost_draws()

    def run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> object:
        if is_random(func):
            args, kwargs = with_named_generator(args, kwargs)
            if uses_the_cpus_generator(args, kwargs):
                return self.draw(func, args, kwargs)[0]
        return func(*args, **kwargs)

    def draw(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Drawn:
        if self._pending is None or self._last is None:
            result, state = (_draw if self._outer is None else self._outer.draw)(func, args, kwargs)
            self.states.append(state)
        else:
            state = next(self._pending, self._last)
            result, self._last = redraw(func, state, args, kwargs)
        return result, state


def _innermost_draws() -> Draws | None:
    return next((m for m in reversed(_torch.dispatch_modes()) if isinstance(m, Draws)), None)
