"""The package's warnings, and the checks on input that several layers share."""

from torch import Tensor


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


def require_target_vector(targets: Tensor, count: int) -> None:
    """Raise a ``ValueError`` for targets that GPyTorch would broadcast to ``count`` series."""
    if targets.size(-1) != count:
        raise ValueError(
            f"There are {count} inputs, but the targets have shape {tuple(targets.shape)}, not "
            f"(..., {count}). Squeeze a column: GPyTorch takes it for a batch of constant series."
        )
