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

from .tiles import consecutive

_SMALLEST, _SMALLEST_IN_SEQUENCE = 16, 128
_COUNT_BITS = 6  # Of the number of even blocks; the later bits are zero, so that it halves evenly.

Pool = tuple[int, int]  # The padded rows and columns of its links, or rows and 0 for blocks.


class Slots(NamedTuple):
    """Some entries of a pool. Evenly spaced ones are a slice, and are worked on in place."""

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

    Args:
        reach: The matrix's envelope.
        widest: The most rows in a support, if that is to size every block. A device then needs no
            array from the host. Otherwise only the blocks of a burst are large.
        in_sequence: Whether to eliminate one block at a time, or by cyclic reduction.

    Attributes:
        padded: Each block's padded size.
        block_slots: Each block's place in its pool.
        link_slots: The place of the link between blocks ``k`` and ``k + 1``.
        counts: The entries of each pool. The matrix's own links come before those that fill in.
    """

    def __init__(self, reach: Tensor, widest: int | None, in_sequence: bool) -> None:
        self.device, self._in_sequence, n = reach.device, in_sequence, len(reach)
        self._is_even = widest is not None and not in_sequence
        if in_sequence:
            self.stops = _greedy_stops(reach.numpy(), _SMALLEST_IN_SEQUENCE)
            self.padded = np.diff(self.stops, prepend=0)
        elif widest is not None:
            count = _even_count(n // max(widest - 1, _SMALLEST))
            self.stops = np.arange(1, count + 1) * n // count
            self.padded = np.full(count, -(-n // count))
        else:
            self.stops = _greedy_stops(reach.numpy(force=True), _SMALLEST)
            sizes = np.diff(self.stops, prepend=0)
            usual = int(np.quantile(sizes, 0.9))
            doublings = np.ceil(np.log2(np.maximum(sizes / usual, 1))).astype(int)
            self.padded = np.minimum(usual << doublings, sizes.max())
        self.counts: Counter[Pool] = Counter()
        self.block_slots = self._allocate(self.padded, 0 * self.padded)
        self.link_slots = self._allocate(self.padded[1:], self.padded[:-1])
        self.steps = list(self._order())

    def rows(self) -> dict[Pool, Tensor]:
        """Return the rows of each pool's blocks. Padding repeats a block's last row."""
        if self._is_even:
            count, size = len(self.stops), int(self.padded[0])
            ends = torch.arange(count + 1, device=self.device) * int(self.stops[-1]) // count
            return {(size, 0): consecutive(ends[:-1], ends[1:] - 1, size, self.device)}
        starts = np.append(0, self.stops[:-1])
        return {
            pool: consecutive(starts[chosen], self.stops[chosen] - 1, pool[0], self.device)
            for pool, chosen in alike(self.padded, 0 * self.padded)
        }

    def slots(self, pool: Pool, index: np.ndarray) -> Slots:
        """Return some entries of a pool, for use on the device."""
        pool, steps = (int(pool[0]), int(pool[1])), np.diff(index)
        step = int(steps[0]) if len(steps) else 1
        if step > 0 and (steps == step).all():
            return Slots(pool, slice(int(index[0]), int(index[-1]) + 1, step))
        return Slots(pool, torch.from_numpy(index).to(self.device))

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
        """Eliminate the last block, or, if their number is odd, every other block."""
        sizes, blocks, links = self.padded, self.block_slots, self.link_slots

        def block(at: np.ndarray) -> Slots:
            return self.slots((sizes[at[0]], 0), blocks[at])

        def neighbour(at: np.ndarray, is_later: bool) -> Neighbour:
            between = at if is_later else at - 1
            link = self.slots((sizes[between[0] + 1], sizes[between[0]]), links[between])
            return Neighbour(block(at + 1 if is_later else at - 1), link, is_later)

        while len(sizes):
            if self._in_sequence or len(sizes) % 2 == 0 or len(sizes) == 1:
                last = np.array([len(links)])
                yield Elimination(block(last), [neighbour(last, False)] if len(links) else [], None)
                sizes, blocks, links = sizes[:-1], blocks[:-1], links[:-1]
                continue
            fills = self._allocate(sizes[2::2], sizes[:-1:2])
            for (before, _, after), chosen in alike(sizes[:-1:2], sizes[1::2], sizes[2::2]):
                at = 2 * chosen + 1
                sides = [neighbour(at, False), neighbour(at, True)]
                yield Elimination(block(at), sides, self.slots((after, before), fills[chosen]))
            sizes, blocks, links = sizes[::2], blocks[::2], fills


def alike(*columns: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield each distinct row of a table of integers, and where it occurs."""
    remaining = np.arange(len(columns[0]))
    while len(remaining):
        row = tuple(int(column[remaining[0]]) for column in columns)
        is_same = np.all([c[remaining] == value for c, value in zip(columns, row, strict=True)], 0)
        yield row, remaining[is_same]
        remaining = remaining[~is_same]


def _even_count(most: int) -> int:
    """Return a number of blocks, at least one, that stays odd through many halvings."""
    links = max(most - 1, 0)
    zeros = max(links.bit_length() - _COUNT_BITS, 0)
    return 1 + (links >> zeros << zeros)


def _greedy_stops(reach: np.ndarray, smallest: int) -> np.ndarray:
    """End each block where the envelope of the one before it ends."""
    n = len(reach)
    stops = [min(max(int(reach[0]), smallest), n)]
    while stops[-1] < n:
        stops.append(min(max(int(reach[stops[-1] - 1]), stops[-1] + smallest), n))
    return np.array(stops)
