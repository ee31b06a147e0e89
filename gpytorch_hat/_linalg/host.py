"""Where the CPU gets code of its own. Everything else runs on the device of its tensors."""

import numpy as np
import torch
from torch import Tensor


def holds(tensor: Tensor) -> bool:
    """Whether NumPy and Numba can work on a tensor in place."""
    return tensor.is_cpu


def ascending(values: Tensor) -> Tensor:
    """Sort along the last dimension. NumPy does that ten times as fast as torch."""
    values = values.detach()
    return torch.from_numpy(np.sort(values.numpy())) if holds(values) else values.sort().values


def sorting(values: Tensor) -> Tensor | None:
    """Return the order that sorts the last dimension, or None if it is sorted already."""
    values = values.detach()
    if (values[..., 1:] >= values[..., :-1]).all():
        return None
    return torch.from_numpy(np.argsort(values.numpy())) if holds(values) else values.argsort()
