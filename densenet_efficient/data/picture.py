"""What an image file of any format offers, and the limits on decoding one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

from .._text import gib
from ..errors import InputError

MAX_PIXELS = 150_000_000
WHOLE_PIXELS = 2**24  # up to here an image may be copied whole
BUDGET_BYTES = 2**30  # for the images that are being decoded at one time
_STRIP_PIXELS = 2**20


class Picture:
    """Made from the file's header. After `load`, only a strip at a time is ever converted."""

    deep = True  # its values are measurements or have more than 8 bits
    floating = False  # the file holds floats
    stack = False  # a TIFF of several pages, of which the first is read

    def __init__(self, width: int, height: int, bytes_a_pixel: int) -> None:
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if (cost := width * height * bytes_a_pixel) > BUDGET_BYTES:
            raise InputError(
                f"decoding its {width}x{height} pixels takes {gib(cost)}, and the limit is "
                f"{gib(BUDGET_BYTES)}; scale it down"
            )
        self.width, self.height = width, height
        self.cost = cost + 7 * min(width * height, WHOLE_PIXELS)  # bytes held while it is decoded

    def load(self) -> None:
        """Decode it and turn it upright, which may swap `width` and `height`."""
        self.stored = self.decode()
        self.height, self.width = self.stored.shape[:2]

    def decode(self) -> np.ndarray:
        raise NotImplementedError

    def rows(self, top: int, bottom: int) -> np.ndarray:
        """Rows x width x (1 or 3): uint8 or, if it is deep, float32 in the file's own units."""
        return self.stored[top:bottom].astype(np.float32)

    def strips(self) -> Iterator[np.ndarray]:
        step = max(1, _STRIP_PIXELS // self.width)
        return (self.rows(top, min(top + step, self.height)) for top in range(0, self.height, step))

    def extremes(self) -> tuple[float, float]:
        """The lowest and highest finite value. Without any, the first is above the second."""
        low, high = np.inf, -np.inf
        for strip in self.strips():
            if (finite := strip[np.isfinite(strip)]).size:
                low, high = min(low, float(finite.min())), max(high, float(finite.max()))
        return low, high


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
