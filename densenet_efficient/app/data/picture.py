"""The interface to an image file of any format, and the size limits on decoding."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

from ..._text import gib
from ...errors import InputError

MAX_PIXELS = 150_000_000
BUDGET_BYTES = 2**30  # for the images that are being decoded at one time
# Contrast thresholds, as fractions of the range from black to white.
FAINT = 1 / 12  # catches a 12-bit image, which spans 1/16 of the 16-bit range
BLANK = 1 / 255  # one 8-bit grey level


class Picture:
    """An opened image file. Only its header is read until `load` is called."""

    deep = True  # high bit depth: over 8 bits, or physical units, so it needs a window
    floating = False  # the file holds floats
    bits: int | None = None  # the bit depth, if the header states it
    stack = False  # it has several pages or frames, of which `load` gives the first
    scalable = False  # a JPEG at its full size, which could be decoded smaller
    hidden = False  # after `load`: its transparency has left it blank

    def __init__(self, width: int, height: int, bytes_per_pixel: int) -> None:
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if (stored := width * height * bytes_per_pixel) > BUDGET_BYTES:
            raise InputError(
                f"decoding its {width}x{height} pixels takes {gib(stored)}, and the limit is "
                f"{gib(BUDGET_BYTES)}; scale it down"
            )
        self.width, self.height = width, height
        self.cost = stored + 12 * width * height  # with the copies that are made to resize it

    def load(self) -> np.ndarray:
        """Decodes to upright H x W x (1 or 3): uint8, or if `deep`, float32 in the file's units."""
        raise NotImplementedError


class Budget:
    """Blocks a thread until decoding its image would keep the total within BUDGET_BYTES."""

    def __init__(self) -> None:
        self.used, self.changed = 0, threading.Condition()

    @contextmanager
    def hold(self, cost: int) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: not self.used or self.used + cost <= BUDGET_BYTES)
            self.used += cost
        try:
            yield
        finally:
            with self.changed:
                self.used -= cost
                self.changed.notify_all()
