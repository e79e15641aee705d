"""What `convert` turns timm's block into. Pickled models name this class."""

from timm.models import densenet

from ..models.blocks import RoutedBlock


class DenseBlock(RoutedBlock, densenet.DenseBlock):
    pass
