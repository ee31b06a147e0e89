"""Compact terms evaluated on rectangular tiles, with their gradients, in linear memory."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._tensors import block_size, chunk_size, sorting, to_order
from .covariance import CompactTerm
from .envelope import Terms, Windows, windows

ALIGNMENT = 8  # Strips start at a multiple of this column, and their widths are multiples too.
_TALLEST_STRIP = 256


class Tiles(NamedTuple):
    """Rows ``(c, p)`` and columns ``(c, q)`` of ``c`` tiles, with values ``(members, c, p, q)``."""

    rows: Tensor
    columns: Tensor


class TiledMatrix:
    """The covariance between two sets of points under the same terms.

    Nothing is kept for autograd: ``differentiate`` evaluates each piece again.
    """

    def __init__(self, rows: Terms, columns: Terms) -> None:
        self._pairs = list(zip(rows, columns, strict=True))
        self._like = rows[0].scale
        self.gradients: dict[tuple[int, str], Tensor] = {}

    def values(self, tiles: Tiles, out: Tensor | None = None) -> Tensor:
        """Evaluate tiles."""
        if out is None:
            out = self._like.new_empty(len(self._like), *tiles.rows.shape, tiles.columns.size(1))
        for place, piece in self._pieces(tiles):
            for k, (rows, columns) in enumerate(self._pairs):
                unscaled = rows.values(*_inputs(rows, columns, piece), rows.parameter)
                if k == 0:
                    torch.mul(unscaled, rows.scale.unsqueeze(-1), out=out[place])
                else:
                    out[place].addcmul_(unscaled, rows.scale.unsqueeze(-1))
        return out

    def differentiate(
        self, tiles: Tiles, slopes: Tensor, needed: Collection[tuple[int, str]]
    ) -> None:
        """Add the gradients of ``sum(slopes * values)`` to ``gradients``.

        Each key is a term's number and ``"rows"``, ``"columns"``, ``"parameter"`` or ``"scale"``.
        """
        for place, piece in self._pieces(tiles):
            for k, (rows, columns) in enumerate(self._pairs):
                fields = {field for term, field in needed if term == k}
                if fields:
                    self._differentiate_term(k, rows, columns, piece, slopes[place], fields)

    def _differentiate_term(
        self,
        k: int,
        rows: CompactTerm,
        columns: CompactTerm,
        tiles: Tiles,
        slopes: Tensor,
        fields: set[str],
    ) -> None:
        arguments = *_inputs(rows, columns, tiles), rows.parameter
        leaves = {
            field: tensor.detach().requires_grad_(field in fields)
            for field, tensor in zip(("rows", "columns", "parameter"), arguments, strict=True)
        }
        with torch.enable_grad():
            unscaled = rows.values(*leaves.values())
        if "scale" in fields:
            self._total(k, "scale", rows.scale).add_(
                torch.linalg.vecdot(slopes.flatten(1), unscaled.detach().flatten(1))[:, None, None]
            )
        wanted = {field: leaf for field, leaf in leaves.items() if leaf.requires_grad}
        if not (wanted and unscaled.requires_grad):
            return
        # A lone member's scale can be applied afterwards, which saves a pass over the entries.
        is_alone = len(slopes) == 1
        found = torch.autograd.grad(
            unscaled,
            list(wanted.values()),
            slopes if is_alone else slopes * rows.scale.unsqueeze(-1),
            materialize_grads=True,
        )
        for field, slope in zip(wanted, found, strict=True):
            slope = slope * rows.scale if is_alone else slope
            if field == "parameter":
                self._total(k, field, rows.parameter).add_(slope)
            else:
                term, index = (rows, tiles.rows) if field == "rows" else (columns, tiles.columns)
                self._total(k, field, term.inputs).index_add_(
                    1, index.flatten(), slope.flatten(1, 2)
                )

    def _total(self, k: int, field: str, like: Tensor) -> Tensor:
        if (k, field) not in self.gradients:
            self.gradients[k, field] = like.new_zeros(like.shape)
        return self.gradients[k, field]

    def _pieces(self, tiles: Tiles) -> Iterator[tuple[tuple[slice, ...], Tiles]]:
        """Split tiles into pieces of bounded size, each with its place among the values."""
        (count, height), width = tiles.rows.shape, tiles.columns.size(1)
        entries = chunk_size(self._like)
        step, rows_step = max(1, entries // (height * width)), max(1, entries // width)
        for first in range(0, count, step):
            chosen = slice(first, first + step)
            for top in range(0, height, rows_step):
                rows = slice(top, top + rows_step)
                piece = Tiles(tiles.rows[chosen, rows], tiles.columns[chosen])
                yield (slice(None), chosen, rows), piece


def _inputs(rows: CompactTerm, columns: CompactTerm, tiles: Tiles) -> tuple[Tensor, Tensor]:
    return pick_rows(rows.inputs, tiles.rows), pick_rows(columns.inputs, tiles.columns)


def pick_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return ``values[:, index]`` for ``(members, n, c)`` values."""
    if values.numel() == values.size(1):  # Several times as quick.
        return values.flatten().index_select(0, index.flatten()).view(1, *index.shape, 1)
    return values.index_select(1, index.flatten()).unflatten(1, index.shape)


def consecutive(starts: Any, lasts: Any, count: int, device: torch.device) -> Tensor:
    """Return ``count`` indices from each start; those past ``lasts`` repeat it."""
    first, last = (torch.as_tensor(each, device=device).view(-1, 1) for each in (starts, lasts))
    return torch.minimum(first + torch.arange(count, device=device), last)


def runs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Cut sorted keys into short runs of one key; return their starts, stops and longest length."""
    opens = np.flatnonzero(np.diff(keys, prepend=-1))
    height = min(math.ceil(len(keys) / len(opens)), _TALLEST_STRIP)
    place = np.arange(len(keys)) - opens.repeat(np.diff(opens, append=len(keys)))
    starts = np.flatnonzero(place % height == 0)
    return starts, np.append(starts[1:], len(keys)), height


class Strips:
    """Runs of rows with the columns that they need, grouped by width and laid end to end.

    Attributes:
        base: Entry ``(i, j)`` is at ``base[i] + j`` of a flat array of values.
        size: The array's length.
    """

    def __init__(
        self,
        rows: tuple[np.ndarray, np.ndarray, int],
        columns: tuple[np.ndarray, np.ndarray, int],
        device: torch.device,
    ) -> None:
        """Take the runs' starts, stops and height, and their columns' starts, stops and count."""
        (top, bottom, height), (left, right, total) = rows, columns
        left = np.minimum(left, total - 1) & -ALIGNMENT
        # Wide strips are rounded up by as much as an eighth, so that there are few widths.
        needed = np.maximum(right - left, ALIGNMENT)
        unit = np.maximum(ALIGNMENT, 2 ** (np.log2(needed).astype(int) - 3))
        widths = -(-needed // unit) * unit
        self._layout = top, bottom, height, left, total, device
        self._chosen = {int(width): np.flatnonzero(widths == width) for width in np.unique(widths)}
        self.size, offsets = 0, np.empty(len(top), np.int64)
        for width, chosen in self._chosen.items():
            offsets[chosen] = self.size + height * width * np.arange(len(chosen))
            self.size += height * width * len(chosen)
        counts = bottom - top
        place = np.arange(counts.sum()) - top.repeat(counts)
        self.base = (offsets - left).repeat(counts) + place * widths.repeat(counts)

    @staticmethod
    def covering(found: Windows, total: int) -> "Strips":
        """Return strips for windows that are sorted by their start, among ``total`` columns."""
        start, stop = found.start.amin(0).numpy(force=True), found.stop.amax(0).numpy(force=True)
        top, bottom, height = runs(start // max(ALIGNMENT, int(np.median(stop - start)) // 4))
        columns = start[top], np.maximum.reduceat(stop, top), total
        return Strips((top, bottom, height), columns, found.start.device)

    def __iter__(self) -> Iterator[tuple[Tiles, slice]]:
        """Yield tiles of one width and their range. Indices past an end repeat the last."""
        top, bottom, height, left, total, device = self._layout
        offset = 0
        for width, alike in self._chosen.items():
            step = block_size(height * width)
            for chosen in np.split(alike, range(step, len(alike), step)):
                rows = consecutive(top[chosen], bottom[chosen] - 1, height, device)
                tiles = Tiles(rows, consecutive(left[chosen], total - 1, width, device))
                size = len(chosen) * height * width
                yield tiles, slice(offset, offset + size)
                offset += size


def view_tiles(flat: Tensor, tiles: Tiles) -> Tensor:
    """Give ``(members, entries)`` values the shape of tiles."""
    return flat.unflatten(1, (*tiles.rows.shape, tiles.columns.size(1)))


def is_first(index: Tensor) -> Tensor:
    """Mark the indices of tiles that are not repeats of the last."""
    return index.diff(prepend=index[:, :1] - 1) > 0


def sort_points(points: Terms, rows: Terms) -> tuple[Terms, Windows, Tensor | None]:
    """Sort points by where their windows start; return them, the windows and the order."""
    found = windows(points, rows)
    order = sorting(found.start)
    points = [replace(term, inputs=to_order(term.inputs, order)) for term in points]
    return points, Windows(*(to_order(each, order) for each in found)), order
