"""How a matrix is cut into blocks to make it block tridiagonal, and the order to eliminate them.

Blocks are padded to a few sizes. All of one shape share a *pool*, a tensor of shape
``(members, count, rows, columns)``, so that a step can work on many at once. The block that couples
two neighbours is a *link*; its rows are those of the later one.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 16
_SMALLEST_IN_SEQUENCE = 128  # From here on, the CPU is quickest with one block at a time.
_EVEN = 2.5  # Up to this many times the typical width, the widest may size every block.

Pool = tuple[int, int]  # The padded rows and columns of its links, or rows and 0 for blocks.


class Slots(NamedTuple):
    """Some entries of a pool. A single one is a slice, so that it can be worked on in place."""

    pool: Pool
    index: Any


class Neighbour(NamedTuple):
    """The blocks on one side of those that a step eliminates, and their links."""

    block: Slots
    link: Slots
    is_later: bool


class Elimination(NamedTuple):
    """Blocks that are eliminated together. If they have two neighbours, ``fill`` links those."""

    block: Slots
    neighbours: list[Neighbour]
    fill: Slots | None


class BlockPlan:
    """Blocks from ``starts`` to ``stops``, each of which is coupled only to the two beside it.

    Attributes:
        padded: Each block's padded size.
        block_slots: Each block's place in its pool.
        link_slots: The place of the link between blocks ``k`` and ``k + 1``.
        counts: The entries of each pool. The matrix's own links come before those that fill in.
    """

    def __init__(self, reach: Tensor, widest: int, typical: float) -> None:
        self.device = reach.device
        self._in_sequence = reach.is_cpu and typical >= _SMALLEST_IN_SEQUENCE
        n = len(reach)
        if self._in_sequence:
            self.stops = _greedy_stops(reach.numpy(), _SMALLEST_IN_SEQUENCE)
            self.padded = np.diff(self.stops, prepend=0)
        elif widest <= max(_EVEN * typical, 2 * _SMALLEST):
            size = min(max(widest - 1, _SMALLEST), n)
            self.stops = np.append(np.arange(size, n, size), n)
            self.padded = np.full(len(self.stops), size)
        else:  # Only the blocks of a burst are large.
            self.stops = _greedy_stops(reach.numpy(force=True), _SMALLEST)
            sizes = np.diff(self.stops, prepend=0)
            usual = int(np.quantile(sizes, 0.9))
            doublings = np.ceil(np.log2(np.maximum(sizes / usual, 1))).astype(int)
            self.padded = np.minimum(usual << doublings, sizes.max())
        self.starts = np.append(0, self.stops[:-1])
        self.counts: Counter[Pool] = Counter()
        self.block_slots = self._allocate(self.padded, 0 * self.padded)
        self.link_slots = self._allocate(self.padded[1:], self.padded[:-1])
        self._indices: list[np.ndarray] = []
        self.steps = self._upload(list(self._order()))

    @property
    def entries(self) -> int:
        """The numbers in all pools, for one member."""
        return sum(
            count * rows * (columns or rows) for (rows, columns), count in self.counts.items()
        )

    def _allocate(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        slots = np.empty(len(rows), np.int64)
        for pool, chosen in alike(rows, columns):
            slots[chosen] = self.counts[pool] + np.arange(len(chosen))
            self.counts[pool] += len(chosen)
        return slots

    def _order(self) -> Iterator[Elimination]:
        """Eliminate from one end, or by cyclic reduction: every other block, and so on."""
        sizes, blocks, links = self.padded, self.block_slots, self.link_slots
        while len(sizes):
            if self._in_sequence or len(sizes) <= 2:
                neighbours = []
                if len(links):
                    later = self._slots((sizes[1], 0), blocks[1:2])
                    neighbours = [
                        Neighbour(later, self._slots((sizes[1], sizes[0]), links[:1]), True)
                    ]
                yield Elimination(self._slots((sizes[0], 0), blocks[:1]), neighbours, None)
                sizes, blocks, links = sizes[1:], blocks[1:], links[1:]
                continue
            inner = np.arange(1, len(sizes) - 1, 2)
            fills = self._allocate(sizes[inner + 1], sizes[inner - 1])
            for (before, own, after), chosen in alike(*(sizes[inner + k] for k in (-1, 0, 1))):
                at = inner[chosen]
                earlier = (
                    self._slots((before, 0), blocks[at - 1]),
                    self._slots((own, before), links[at - 1]),
                )
                later_side = (
                    self._slots((after, 0), blocks[at + 1]),
                    self._slots((after, own), links[at]),
                )
                yield Elimination(
                    self._slots((own, 0), blocks[at]),
                    [Neighbour(*earlier, False), Neighbour(*later_side, True)],
                    self._slots((after, before), fills[chosen]),
                )
            links = np.append(fills, links[2 * len(inner) :])
            sizes, blocks = np.delete(sizes, inner), np.delete(blocks, inner)

    def _slots(self, pool: Pool, index: np.ndarray) -> Slots:
        """Return slots whose index, unless it is single, is for now a number in ``_indices``."""
        pool = int(pool[0]), int(pool[1])
        if len(index) == 1:
            return Slots(pool, slice(int(index[0]), int(index[0]) + 1))
        self._indices.append(index)
        return Slots(pool, len(self._indices) - 1)

    def _upload(self, steps: list[Elimination]) -> list[Elimination]:
        """Move all indices to the device in one transfer."""
        if not self._indices:
            return steps
        whole = torch.from_numpy(np.concatenate(self._indices)).to(self.device)
        pieces = whole.split([len(index) for index in self._indices])

        def moved(slots: Slots) -> Slots:
            return Slots(slots.pool, pieces[slots.index]) if isinstance(slots.index, int) else slots

        return [
            Elimination(
                moved(block),
                [Neighbour(moved(each.block), moved(each.link), each.is_later) for each in sides],
                fill and moved(fill),
            )
            for block, sides, fill in steps
        ]


def alike(*columns: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield each distinct row of a table of integers, and where it occurs."""
    remaining = np.arange(len(columns[0]))
    while len(remaining):
        row = tuple(int(column[remaining[0]]) for column in columns)
        is_same = np.all([c[remaining] == value for c, value in zip(columns, row, strict=True)], 0)
        yield row, remaining[is_same]
        remaining = remaining[~is_same]


def _greedy_stops(reach: np.ndarray, smallest: int) -> np.ndarray:
    """End each block where the envelope of the one before it ends."""
    n = len(reach)
    stops = [min(max(int(reach[0]), smallest), n)]
    while stops[-1] < n:
        stops.append(min(max(int(reach[stops[-1] - 1]), stops[-1] + smallest), n))
    return np.array(stops)
