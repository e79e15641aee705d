"""Reading data sets and feeding them to the network."""

from .examples import Examples
from .prepare import Data, load_data

__all__ = ["Data", "Examples", "load_data"]
