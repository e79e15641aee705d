"""The package's errors. The command line reports them as a message rather than a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch


class InputError(ValueError):
    """A flag, key or file is wrong. The message names it and says what would be valid."""


class MemoryFallbackWarning(UserWarning):
    """Warns that a dense block has lost its memory saving, and needs memory quadratic in depth.

    The results are still correct. The message names the block, gives the reason and says what to
    change. To make this an error, call `warnings.simplefilter("error", MemoryFallbackWarning)`.

    Example:
        >>> import warnings
        >>> import torch
        >>> from densenet_efficient import DenseNet, MemoryFallbackWarning
        >>> model = DenseNet(growth_rate=4, block_config=(2,))
        >>> x = torch.randn(2, 3, 8, 8, requires_grad=True)
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", MemoryFallbackWarning)
        ...     grads = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        >>> any(warning.category is MemoryFallbackWarning for warning in caught)
        True
    """


class RunError(RuntimeError):
    """A run had valid input, but could not continue."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Suggest the closest word in `known`, or list them all if none is close."""
    known = list(known)
    near = difflib.get_close_matches(word[:100].lower(), known, n=1)
    return f"did you mean {near[0]}?" if near else f"valid ones are {', '.join(known)}"


def require(purpose: str, *packages: str) -> None:
    if not all(map(find_spec, packages)):
        raise InputError(f"{purpose} needs more packages: pip install {' '.join(packages)}")


@contextmanager
def reading(
    path: object, fault: str = "is truncated or damaged; replace it with an intact copy"
) -> Iterator[None]:
    """Turn any error from reading a damaged file into an `InputError` that names `path`.

    A `{}` in `fault` is replaced by the original error's message.
    """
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
