"""What `convert` turns torchvision's block into. Pickled models name this class."""

from torchvision.models import densenet

from ..models.blocks import RoutedBlock


class DenseBlock(RoutedBlock, densenet._DenseBlock):
    pass
