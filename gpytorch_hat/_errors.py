"""The package's warnings, and the checks on input that several layers share."""

import psutil
from torch import Tensor

_ALWAYS_FITS = 2**27  # Bytes below which the system is not asked.


class DeformationWarning(UserWarning):
    """The posterior returns to the prior between observations, or is about to."""


def require_finite(values: Tensor, name: str, advice: str = "") -> None:
    """Raise a ``ValueError`` that names the first entry of ``values`` that is NaN or infinite."""
    values = values.detach()
    if values.sum().isfinite():
        return
    bad = (~values.isfinite()).nonzero()
    if len(bad):
        first = tuple(bad[0].tolist())
        raise ValueError(
            f"{name} must be finite, but {len(bad)} of {values.numel()} entries are not; "
            f"the first is {values[first].item()} at index {first}. {advice}".rstrip()
        )


def require_memory(size: int, what: str, advice: str) -> None:
    """Raise a ``MemoryError`` unless ``size`` bytes are free, before the host swaps or kills."""
    if size > _ALWAYS_FITS and size > (available := psutil.virtual_memory().available):
        raise MemoryError(
            f"{what} needs about {size / 1e9:,.1f} GB, but {available / 1e9:,.1f} GB are "
            f"available. {advice}"
        )
