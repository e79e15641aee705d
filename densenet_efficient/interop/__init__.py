"""Other libraries' DenseNets and weight files."""

from . import from_monai, from_timm, from_torchvision  # noqa: F401 (each registers its classes)
