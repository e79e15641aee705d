"""Joins consecutive packed blocks, and the modules between them, into one row of stages."""

from collections.abc import Sequence

from torch import nn

from .modules import PackedRun
from .stages import Reading, read_neighbours


def read_row(blocks: Sequence[PackedRun], modules: Sequence[nn.Module]) -> Reading | str:
    """Pack all of `modules` as one row, or say why not. Pickled models name this function."""
    row = longest_row(blocks, modules)
    return row if row is not None and row.modules == len(modules) else "a module has changed"


def longest_row(blocks: Sequence[PackedRun], modules: Sequence[nn.Module]) -> Reading | None:
    """Pack the longest possible prefix of `modules`, reusing the packed weights of `blocks`."""
    row, rest = None, list(modules)
    while rest and not (row and row.order):
        given = row.gives if row else None
        block = next((b for b in blocks if b.modules == rest[: len(b.modules)]), None)
        reading = read_neighbours(rest, given) if block is None else block.reading()
        if not isinstance(reading, Reading) or given not in (None, reading.takes):
            break
        row, rest = reading if row is None else _joined(row, reading), rest[reading.modules :]
    return row


def _joined(first: Reading, second: Reading) -> Reading:
    return second._replace(
        stages=first.stages + second.stages,
        modules=first.modules + second.modules,
        takes=first.takes,
        blocks=first.blocks + second.blocks,
    )
