"""The classes that `convert` gives other libraries' blocks."""

import functools
import pkgutil
from collections.abc import Callable

from torch import Tensor

from ..exact.modules import LIBRARIES
from ..routes.choose import RoutedBlock

ADAPTERS: dict[str, Callable[[], type]] = {}  # by the name of the library's own class


def block_adapter(home: str, block: str, plain: Callable[..., Tensor]) -> Callable[[str], type]:
    """Register a library's block, and return a `__getattr__` for the Python module `home`.

    Pickled models name the class as `home.DenseBlock`. It subclasses the library's, so it is made
    only when asked for: importing this package imports no other library.
    """

    @functools.cache
    def adapter() -> type:
        base = pkgutil.resolve_name(block)
        members = {"__module__": home, "_forward_plain": plain, "_library_class": lambda _: base}
        return type("DenseBlock", (RoutedBlock, base), members)

    def attribute(name: str) -> type:
        if name != "DenseBlock":
            raise AttributeError(f"module {home!r} has no attribute {name!r}")
        return adapter()

    ADAPTERS[block] = adapter
    LIBRARIES.append(block.partition(".")[0] + ".")
    return attribute
