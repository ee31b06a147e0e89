"""A cache that cannot go stale."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Memo[Value]:
    """Holds one value for as long as the tensors that it came from keep their contents."""

    def __init__(self) -> None:
        self._entry: tuple[list[Tensor], Value] | None = None

    def get(self, key: Sequence[Tensor], compute: Callable[[], Value]) -> Value:
        """Return the value held for ``key``, or compute and hold a new one."""
        if self._entry is None or not _same(self._entry[0], key):
            self._entry = None  # Frees the old value before the new one is built.
            self._entry = [tensor.detach().clone() for tensor in key], compute()
        return self._entry[1]

    def __getstate__(self) -> dict[str, Any]:
        return {"_entry": None}


def _same(held: Sequence[Tensor], key: Sequence[Tensor]) -> bool:
    return len(held) == len(key) and all(
        a.device == b.device and torch.equal(a, b) for a, b in zip(held, key, strict=True)
    )
