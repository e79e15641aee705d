"""Whether a module is exactly what its class says, so that it need not be called."""

from collections.abc import Iterable, Sequence

from torch import nn

from .. import _torch

CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def qualified_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def has_hooks(module: nn.Module, methods: Sequence[str] = _torch.CONV_METHODS) -> bool:
    """Whether it has a hook, or one of these methods set on the instance."""
    own = module.__dict__
    return _torch.has_own_hooks(module) or any(name in own for name in methods)


def has_hooks_within(roots: Iterable[nn.Module]) -> bool:
    return _torch.has_global_hooks() or any(has_hooks(m) for r in roots for m in r.modules())


def home_of(function: object) -> str:
    """The Python module in which it was written. `functools.wraps` cannot disguise this."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_unchanged(module: nn.Module, methods: Sequence[str] = ("forward",)) -> bool:
    """Whether it has no hook, and these methods are still those that its classes were given."""
    if has_hooks(module, methods):
        return False
    homes = [kind.__module__ for kind in type(module).__mro__]
    return all(home_of(getattr(type(module), name)) in homes for name in methods)


def is_stock(module: nn.Module, types: tuple[type, ...]) -> bool:
    """Whether it is exactly one of these torch classes, unpatched and with no hook of its own."""
    methods = _torch.CONV_METHODS if type(module) in CONVS else ("forward",)
    return type(module) in types and is_unchanged(module, methods)


def runs_only_known_code(roots: Iterable[nn.Module]) -> bool:
    """Whether these run only torch.nn's code and ours, which keeps no input and hides no state."""
    homes = (home_of(type(module).forward) for root in roots for module in root.modules())
    return all(home.startswith(("torch.nn.", "densenet_efficient.")) for home in homes)
