"""The training inputs that a kernel has seen, so that later ones can correct its bound."""

from typing import Any

import torch
from torch import Tensor

_LARGEST_POOL = 2**21  # Rows; more are thinned.


class InputHistory:
    """Pools inputs that keep changing, as minibatches do, and says when to measure them again.

    That is whenever the new rows outnumber the pool, which keeps the cost linear, and when the
    same new inputs come twice. Inputs that are learned, or of another batch shape, count only if
    they have more rows.
    """

    def __init__(self, x: Tensor) -> None:
        self._are_learned = x.requires_grad
        self._last = self._pool = x.detach().clone()
        self._new: list[Tensor] = []

    def update(self, x: Tensor) -> Tensor | None:
        """Take note of ``(*batch, n, d)`` inputs; return the pool if it is due to be measured."""
        self._are_learned |= x.requires_grad
        is_poolable = not self._are_learned and x.mT.shape[:-1] == self._pool.mT.shape[:-1]
        if not is_poolable and x.size(-2) <= self._pool.size(-2):
            return None
        x, self._last = x.detach(), self._last.to(x.device)
        is_repeat = torch.equal(self._last, x.to(self._last.dtype))
        if (is_repeat and not self._new) or not x.isfinite().all():
            return None

        self._last = x.clone()
        if not is_poolable:
            self._pool, self._new = self._last, []
            return self._pool
        self._new = [*self._new, self._last]
        if not is_repeat and sum(each.size(-2) for each in self._new) < self._pool.size(-2):
            return None
        rows = torch.cat([each.to(x) for each in (self._pool, *self._new)], -2)
        if rows.numel() == rows.size(-2):
            rows = rows.unique().view(*rows.shape[:-2], -1, 1)  # Far quicker than by rows.
        else:
            rows = rows.unique(dim=-2)
        self._pool, self._new = rows[..., :: 1 + rows.size(-2) // _LARGEST_POOL, :], []
        return self._pool

    def __deepcopy__(self, memo: dict[int, Any]) -> "InputHistory":
        copy = InputHistory.__new__(InputHistory)
        vars(copy).update(vars(self))  # Nothing is changed in place.
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A pickled bound, like a loaded one, stays as it is.
