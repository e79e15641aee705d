"""Maps the old module names in pickled models to the modules' new locations."""

import importlib
import sys
from types import ModuleType

from .conversion import library

MOVED = {
    "interop.builders": "models.builders",
    "ops.concat": "functional.concat",
    "ops.storage": "functional.storage",
    "recompute.concat": "functional.concat",
    "recompute.storage": "functional.storage",
}
# Each of these had one class, `DenseBlock`, which is now created on first access.
CONVERTED_BLOCKS = {f"interop.from_{name}": name for name in ("monai", "timm", "torchvision")}


def register() -> None:
    """Make the old names importable, and their packages too, which pickle imports first."""
    modules = {old: importlib.import_module(f".{new}", __package__) for old, new in MOVED.items()}
    modules |= {old: _ConvertedBlock(name) for old, name in CONVERTED_BLOCKS.items()}
    modules |= {old: ModuleType(old) for old in ("interop", "ops")}
    sys.modules.update({f"{__package__}.{old}": module for old, module in modules.items()})


class _ConvertedBlock(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name != "DenseBlock":
            raise AttributeError(name)
        return getattr(library, f"{self.__name__}_block")
