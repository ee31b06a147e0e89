"""The block solver: Cholesky factorisation of a block-tridiagonal matrix, in plain torch."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._errors import require_memory
from .._tensors import block_size, solve_lower, solve_upper
from .block_plan import BlockPlan, Elimination, Pool, Slots, alike
from .covariance import Covariance
from .envelope import Terms, Windows
from .factor import log_determinant
from .tiled_factor import MEMORY_ADVICE, TiledFactor
from .tiles import TiledMatrix, Tiles, consecutive, is_first, runs


class _Pools(dict[Pool, Tensor]):
    """Blocks and links, or the pieces of vectors that belong to the blocks."""

    def read(self, slots: Slots) -> Tensor:
        return self[slots.pool][:, slots.index]

    def write(self, slots: Slots, values: Tensor) -> None:
        self[slots.pool][:, slots.index] = values

    def keep(self, slots: Slots, values: Tensor) -> Tensor:
        """Return values that take the place of spent entries; in their memory, if that is quick."""
        return self.read(slots).copy_(values) if isinstance(slots.index, slice) else values

    def subtract(self, slots: Slots, a: Tensor, b: Tensor) -> None:
        """Subtract the product ``a b``."""
        if isinstance(slots.index, slice):
            _subtract_product(self.read(slots), a, b)
        else:
            self[slots.pool].index_add_(1, slots.index, a @ b, alpha=-1)


class _Pivot(NamedTuple):
    """For blocks ``L L^T``: ``L``, and ``L^-1`` times their links to each neighbour."""

    lower: Tensor
    couplings: list[Tensor]


class BlockFactor(TiledFactor):
    """Costs ``n B^2`` for blocks of ``B`` rows, which are about as many as a support holds."""

    name = "block"

    def __init__(self, covariance: Covariance, plan: BlockPlan) -> None:
        super().__init__(covariance)
        self._plan, self.solves_per_inversion = plan, int(np.median(plan.padded))
        self._require_memory(2)
        self._rows = plan.rows()
        self._is_real = {pool: is_first(rows) for pool, rows in self._rows.items()}
        self._tiles = self._lay_out()

        matrix = self._assemble()
        self._pivots = [self._eliminate(step, matrix) for step in plan.steps]
        roots = _Pools(
            {pool: torch.empty_like(each) for pool, each in self._scatter(self._noise).items()}
        )
        for step, (lower, _) in zip(plan.steps, self._pivots, strict=True):
            roots.write(step.block, lower.diagonal(0, -2, -1))
        self.pivots = self._gather(roots).square()
        self.logdet = log_determinant(self.pivots, self.diagonal + self._noise)

    def _require_memory(self, copies: float) -> None:
        largest = int(self._plan.padded.max())
        what = f"The factor of {self.size:,} observations, in blocks of up to {largest:,},"
        size = 8 * len(self._noise) * (copies * self._plan.entries + 4 * largest**2)
        require_memory(size, self._plan.device, what, MEMORY_ADVICE)

    def _lay_out(self) -> dict[Pool, tuple[Slots, Slots]]:
        """Return the blocks of the rows and the columns of each pool's entries, less any fill."""
        plan = self._plan
        tiles = {pool: (Slots(pool, slice(None)),) * 2 for pool in self._rows}
        for pool, chosen in alike(plan.padded[1:], plan.padded[:-1]):
            later, earlier = (
                plan.slots((size, 0), plan.block_slots[blocks])
                for size, blocks in zip(pool, (chosen + 1, chosen), strict=True)
            )
            tiles[pool] = later, earlier
        return tiles

    def _own_tiles(self, pools: _Pools) -> Iterator[tuple[Tiles, Tensor, Slots, Slots]]:
        """Yield the entries of each pool that are not fill, and their rows' and columns' blocks."""
        for pool, (later, earlier) in self._tiles.items():
            tiles = Tiles(*(self._rows[each.pool][each.index] for each in (later, earlier)))
            yield tiles, pools[pool][:, : len(tiles.rows)], later, earlier

    def _clear_padding(self, values: Tensor, rows: Slots, columns: Slots) -> None:
        is_row, is_column = (self._is_real[each.pool][each.index] for each in (rows, columns))
        values.mul_(is_row.unsqueeze(-1) & is_column.unsqueeze(-2))

    def _new_pools(self) -> _Pools:
        members, pools = len(self._noise), _Pools()
        for (rows, columns), count in self._plan.counts.items():
            pools[rows, columns] = self._noise.new_zeros(members, count, rows, columns or rows)
        return pools

    def _assemble(self) -> _Pools:
        """Evaluate the matrix. Padding gets a one on the diagonal, and is coupled to nothing."""
        matrix, kernel = self._new_pools(), TiledMatrix(self._terms, self._terms)
        for tiles, values, rows, columns in self._own_tiles(matrix):
            self._clear_padding(kernel.values(tiles, values), rows, columns)
        diagonals = _Pools({pool: matrix[pool].diagonal(0, -2, -1) for pool in self._rows})
        self.diagonal = self._gather(diagonals)
        for pool, noise in self._scatter(self._noise).items():
            diagonals[pool].add_(noise + ~self._is_real[pool])
        return matrix

    @staticmethod
    def _eliminate(step: Elimination, matrix: _Pools) -> _Pivot:
        lower, failed = torch.linalg.cholesky_ex(matrix.read(step.block))
        lower.diagonal(0, -2, -1).masked_fill_(failed.bool().unsqueeze(-1), torch.nan)
        couplings = []
        for block, link, is_later in step.neighbours:
            coupling = solve_lower(lower, _transposed(matrix.read(link), is_later))
            matrix.subtract(block, coupling.mT, coupling)
            couplings.append(
                _transposed(matrix.keep(link, _transposed(coupling, is_later)), is_later)
            )
        if step.fill:
            matrix.subtract(step.fill, couplings[1].mT, couplings[0])
        return _Pivot(matrix.keep(step.block, lower), couplings)

    def _scatter(self, values: Tensor) -> _Pools:
        """Cut ``(members, n, ...)`` values into blocks, with zeros for padding."""
        pools = _Pools()
        for pool, rows in self._rows.items():
            is_real = self._is_real[pool].view(*rows.shape, *[1] * (values.dim() - 2))
            pools[pool] = values[:, rows] * is_real
        return pools

    def _gather(self, pools: _Pools) -> Tensor:
        """Undo ``_scatter``."""
        first = next(iter(pools.values()))
        out = first.new_empty(len(first), self.size + 1, *first.shape[3:])
        for pool, rows in self._rows.items():
            out[:, rows.where(self._is_real[pool], self.size)] = pools[pool]
        return out[:, :-1]

    def solve(self, rhs: Tensor) -> Tensor:
        vectors, halves = self._scatter(rhs), []
        for step, (lower, couplings) in zip(self._plan.steps, self._pivots, strict=True):
            halves.append(solve_lower(lower, vectors.read(step.block)))
            for neighbour, coupling in zip(step.neighbours, couplings, strict=True):
                vectors.subtract(neighbour.block, coupling.mT, halves[-1])
        for step, (lower, couplings) in zip(
            self._plan.steps[::-1], self._pivots[::-1], strict=True
        ):
            half = halves.pop()
            for neighbour, coupling in zip(step.neighbours, couplings, strict=True):
                _subtract_product(half, coupling, vectors.read(neighbour.block))
            vectors.write(step.block, solve_upper(lower, half))
        return self._gather(vectors)

    def draw(self, count: int) -> Tensor:
        vectors = self._scatter(self._noise.new_zeros(*self._noise.shape, count))
        for step, (lower, couplings) in zip(self._plan.steps, self._pivots, strict=True):
            white = lower.new_empty(*lower.shape[:-1], count).normal_()
            vectors.subtract(step.block, lower, white)
            for neighbour, coupling in zip(step.neighbours, couplings, strict=True):
                vectors.subtract(neighbour.block, coupling.mT, white)
        return self._gather(vectors)

    def _selected_inverse(self) -> _Pools:
        """Return the blocks and links of ``C^-1``, by Takahashi's recurrence."""
        self._require_memory(1.5)
        inverse = self._new_pools()
        for step, (lower, couplings) in zip(
            self._plan.steps[::-1], self._pivots[::-1], strict=True
        ):
            own, weights = _invert_pivot(lower, couplings)
            links = [_transposed(inverse.read(n.link), n.is_later) for n in step.neighbours]
            for link, weight, neighbour in zip(links, weights, step.neighbours, strict=True):
                _subtract_product(link, weight, inverse.read(neighbour.block))
            if step.fill:
                across = inverse.read(step.fill)
                _subtract_product(links[0], weights[1], across)
                _subtract_product(links[1], weights[0], across.mT)
            for link, weight, neighbour in zip(links, weights, step.neighbours, strict=True):
                _subtract_product(own, link, weight.mT)
                if not isinstance(neighbour.link.index, slice):
                    inverse.write(neighbour.link, _transposed(link, neighbour.is_later))
            inverse.write(step.block, own)
        return inverse

    def _slopes(
        self, weight: Tensor | None, left: Tensor, right: Tensor
    ) -> tuple[Tensor, Iterable[tuple[Tiles, Tensor]]]:
        slopes = self._new_pools() if weight is None else self._selected_inverse()
        u, v, found = self._scatter(left), self._scatter(right), []
        for tiles, values, rows, columns in self._own_tiles(slopes):
            is_link = rows is not columns  # It stands for its transpose too.
            if weight is not None:
                # Padding is coupled to nothing, so only the blocks have any to clear, on one side.
                is_real = self._is_real[rows.pool][rows.index].unsqueeze(-1)
                values.mul_(weight[:, None, None, None] * (1 + is_link) * is_real)
            by_row = torch.cat([u.read(rows), v.read(rows)][: 1 + is_link], -1)
            by_column = torch.cat([v.read(columns), u.read(columns)][: 1 + is_link], -1)
            for member, a, b in zip(values, by_row, by_column, strict=True):
                member.baddbmm_(a, b.mT)
            found.append((tiles, values))
        diagonals = _Pools({pool: slopes[pool].diagonal(0, -2, -1) for pool in self._rows})
        return self._gather(diagonals), found

    @cached_property
    def _chain(self) -> _Pools:
        """The blocks ``Z[k, k]`` of ``Z = C^-1``, and for links ``Z[k, k]^-1 Z[k, k - 1]``.

        As a covariance, ``Z`` is that of a Markov chain of blocks, so these give all of it.
        """
        chain = self._selected_inverse()
        for _, values, rows, columns in self._own_tiles(chain):
            if rows is not columns:
                values.copy_(torch.linalg.solve_ex(chain.read(rows), values)[0])
        return chain

    def _explained(self, points: Terms, rows: Terms, found: Windows) -> Tensor:
        plan, kernel = self._plan, TiledMatrix(points, rows)
        ends = found.start.amin(0), found.stop.amax(0) - 1
        first, last = (
            plan.stops.searchsorted(end.numpy(force=True).clip(0, self.size - 1), "right")
            for end in ends
        )
        top, bottom, height = runs(first)
        first, counts = first[top], np.maximum(np.maximum.reduceat(last, top) - first[top], 0) + 1
        sizes = [
            np.where(k < counts, plan.padded.take(first + k, mode="clip"), 0)
            for k in range(counts.max())
        ]
        out = self._noise.new_empty(found.start.shape)
        for shape, similar in alike(*sizes):
            step = block_size(len(out) * max(shape) * max(*shape, height))
            for chosen in np.split(similar, range(step, len(similar), step)):
                asked = consecutive(top[chosen], bottom[chosen] - 1, height, plan.device)
                blocks = [first[chosen] + k for k in range(np.count_nonzero(shape))]
                out[:, asked] = self._quadratic_forms(kernel, asked, blocks)
        return out

    def _quadratic_forms(
        self, kernel: TiledMatrix, asked: Tensor, blocks: list[np.ndarray]
    ) -> Tensor:
        """Return ``k^T Z k`` for strips of points, whose windows lie in consecutive ``blocks``."""
        plan, total, carried = self._plan, self._noise.new_zeros(()), None
        for block in blocks:
            size = int(plan.padded[block[0]])
            own = plan.slots((size, 0), plan.block_slots[block])
            values = kernel.values(Tiles(asked, self._rows[own.pool][own.index]))
            values *= self._is_real[own.pool][own.index].unsqueeze(-2)
            earlier: Any = 0
            if carried is not None:
                link = plan.slots((size, carried.size(-1)), plan.link_slots[block - 1])
                earlier = carried @ self._chain.read(link).mT
            carried = values + earlier
            total = total + ((values @ self._chain.read(own)) * (carried + earlier)).sum(-1)
        return total


def _subtract_product(out: Tensor, a: Tensor, b: Tensor) -> None:
    if len(out) == 1 and (out.size(1) == 1 or not out.is_cpu):
        out[0].baddbmm_(a[0], b[0], alpha=-1)
    else:  # The CPU would loop over blocks that are spaced apart.
        out -= a @ b


def _transposed(matrix: Tensor, is_transposed: bool) -> Tensor:
    return matrix.mT if is_transposed else matrix


def _invert_pivot(lower: Tensor, couplings: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return ``(L L^T)^-1``, and ``L^-T`` times each coupling."""
    if lower.is_cpu:
        return torch.cholesky_inverse(lower), [solve_upper(lower, each) for each in couplings]
    # On a GPU that function waits for the device, and products are quicker than solves.
    root = solve_lower(lower, torch.eye(lower.size(-1), dtype=lower.dtype, device=lower.device))
    return root.mT @ root, [root.mT @ each for each in couplings]
