"""The package's errors. The command line reports them as a message rather than a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch


class InputError(ValueError):
    """A flag, key or file is wrong. The message names it and says what would be valid."""


class MemoryFallbackWarning(UserWarning):
    """An efficient model needs memory quadratic in its depth. The message says why."""


class RunError(RuntimeError):
    """A run with valid input could not go on."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The nearest known word as a question, or all of them if none is near."""
    known = list(known)
    near = difflib.get_close_matches(word[:100].lower(), known, n=1)
    return f"did you mean {near[0]}?" if near else f"valid ones are {', '.join(known)}"


def require(purpose: str, *packages: str) -> None:
    if not all(map(find_spec, packages)):
        raise InputError(f"{purpose} needs more packages: pip install {' '.join(packages)}")


@contextmanager
def reading(
    path: object, fault: str = "is truncated or damaged; replace it with a whole copy"
) -> Iterator[None]:
    """A damaged file can fail its reader in any way. A {} in `fault` shows that failure."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path} {fault.format(error)}") from None


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    phrases = ("can't allocate memory", "not enough memory", "out of memory", "std::bad_alloc")
    return isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )
