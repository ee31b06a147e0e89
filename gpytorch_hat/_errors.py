"""The package's warnings, and the checks on input that several layers share."""

import psutil
import torch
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


def require_memory(shape: torch.Size, like: Tensor, copies: int, advice: str) -> None:
    """Raise a ``MemoryError`` unless ``copies`` tensors of this shape fit in the host's memory."""
    size = shape.numel() * like.element_size()
    if size * copies < _ALWAYS_FITS or like.device.type != "cpu":
        return  # An accelerator's allocator refuses by itself; the host's would swap or be killed.
    available = psutil.virtual_memory().available
    if size * copies > available:
        raise MemoryError(
            f"A dense {' x '.join(f'{side:,}' for side in shape)} matrix takes {size / 1e9:,.1f} GB "
            f"and working with it about {size * copies / 1e9:,.1f} GB, but "
            f"{available / 1e9:,.1f} GB are available. {advice}"
        )
