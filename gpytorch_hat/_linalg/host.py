"""Where the CPU gets code of its own. Everything else runs on the device of its tensors."""

from torch import Tensor


def holds(tensor: Tensor) -> bool:
    """Whether NumPy and Numba can work on a tensor in place."""
    return tensor.is_cpu


def chunk(rows: Tensor) -> int:
    """Return how many entries of all rows to take at a time; the CPU's should stay in its cache."""
    return max(1, (2**17 if holds(rows) else 2**26) // rows.shape[:-1].numel())
