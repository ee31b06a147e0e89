"""How not to pay for batch dimensions that repeat one matrix, or for many vectors at once."""

from collections.abc import Callable

import torch
from torch import Tensor

_BLOCK = 2**22  # Entries of a dense block that is worked on at one time.


def block_size(length: int) -> int:
    """Return how many vectors of ``length`` entries to take at a time."""
    return max(1, _BLOCK // length)


def broadcast(*shapes: torch.Size) -> torch.Size:
    """Broadcast shapes; much quicker than torch's function when they are equal or empty."""
    longest = max(shapes, key=len)
    return longest if set(shapes) <= {longest, ()} else torch.broadcast_shapes(*shapes)


def whole_rows(index: Tensor, values: Tensor) -> Tensor:
    """Widen ``(members, n)`` indices to gather or scatter rows of ``(members, n[, c])`` values."""
    return index if values.dim() == 2 else index.unsqueeze(-1).expand_as(values)


def collapse(tensor: Tensor, batch_dims: int) -> Tensor:
    """Undo ``expand``: shrink each repeated batch dimension to size one."""
    for dim in range(batch_dims):
        if tensor.stride(dim) == 0 and tensor.size(dim) > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def fold(tensor: Tensor, batch: torch.Size) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Turn ``(*b, n, c)`` into ``(*batch, n, c')``: dimensions beyond ``batch`` join the columns.

    Also returns the function that undoes this, for a result with any number of rows.
    """
    if tensor.shape[:-2] == batch:
        return tensor, lambda result: result
    full = broadcast(tensor.shape[:-2], batch)
    own = (1,) * (len(full) - len(batch)) + tuple(batch)
    extra = tuple(dim for dim, size in enumerate(own) if size == 1)
    ends = tuple(range(-len(extra), 0))
    moved = tensor.expand(*full, -1, -1).movedim(extra, ends)
    rows = len(full) - len(extra)

    def unfold(result: Tensor) -> Tensor:
        shape = (*moved.shape[:rows], result.size(-2), *moved.shape[rows + 1 :])
        return result.reshape(shape).movedim(ends, extra)

    return moved.reshape(*batch, tensor.size(-2), moved.shape[rows + 1 :].numel()), unfold


def first_members(batch: torch.Size, target: torch.Size) -> tuple[int | slice, ...]:
    """Return the index that undoes broadcasting ``target`` to ``batch``, even after a copy."""
    sizes = ((0,) * len(batch) + tuple(target))[len(target) :]
    return tuple(slice(size) if size else 0 for size in sizes)
