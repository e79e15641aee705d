"""What an image file of any format offers, and the limits on decoding one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

from ..._text import gib
from ...errors import InputError

MAX_PIXELS = 150_000_000
BUDGET_BYTES = 2**30  # for the images that are being decoded at one time
FAINT = 1 / 12  # of the range from black to white; a 12-bit image fills 1/16 of 16 bits
BLANK = 1 / 255  # likewise: less than one grey level


class Picture:
    """Made from the file's header, without decoding it."""

    deep = True  # its values are measurements or have more than 8 bits
    floating = False  # the file holds floats
    bits: int | None = None  # that its values use, if the header says so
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
        """Upright, height x width x (1 or 3): uint8 or, if deep, float32 in the file's units."""
        raise NotImplementedError


class Budget:
    """Makes threads wait until their image fits beside the others."""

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
