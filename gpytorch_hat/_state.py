"""A module's structure as an entry of its ``state_dict``.

The entry is JSON in a tensor of bytes, since much code takes every entry for a tensor. Format 1
had no such entries.
"""

import json
from typing import Any

import torch
from torch import Tensor

_KEY = "structure"


def write_structure(state: dict[str, Tensor], prefix: str, structure: dict[str, Any]) -> None:
    """Add the entry of the module at ``prefix``."""
    text = json.dumps(structure).encode()
    state[prefix + _KEY] = torch.tensor(list(text), dtype=torch.uint8, device="cpu")


def pop_structure(state: dict[str, Tensor], prefix: str) -> dict[str, Any] | None:
    """Remove and return the entry of the module at ``prefix``, if there is one."""
    entry = state.pop(prefix + _KEY, None)
    return None if entry is None else json.loads(bytes(entry.to(torch.uint8).tolist()))
