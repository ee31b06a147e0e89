"""The transforms of ``y``, and the way back from a normal distribution to its units."""

from typing import Literal, get_args

import torch
from torch import Tensor
from torch.distributions import Normal

Transform = Literal["sqrt", "log"]


def transformed(y: Tensor, transform: Transform | None) -> Tensor:
    """Apply a transform, and raise if a value is outside its domain."""
    if transform is None:
        return y
    if transform not in get_args(Transform):
        raise ValueError(f"transform must be 'sqrt', 'log' or None, but got {transform!r}.")
    if (y < 0).any():
        raise ValueError(
            f"transform={transform!r} needs y without negative values, but it holds "
            f"{y[y < 0].min():g}. If that marks a missing reading, set it to NaN."
        )
    if transform == "log" and (y == 0).any():
        raise ValueError("transform='log' needs positive y, but it holds zeros; use 'sqrt'.")
    return y.sqrt() if transform == "sqrt" else y.log()


def restored(values: Tensor, transform: Transform | None) -> Tensor:
    """Return values in the units of ``y``. Quantiles stay quantiles."""
    if transform is None:
        return values
    return values.relu().square() if transform == "sqrt" else values.exp()


def restored_mean(mean: Tensor, deviation: Tensor, transform: Transform | None) -> Tensor:
    """Return the mean of ``restored`` values of a normal distribution."""
    if transform is None:
        return mean
    if transform == "log":
        return torch.exp(mean + deviation.square() / 2)
    z = mean / deviation.clamp_min(1e-150)
    density = Normal(0.0, 1.0).log_prob(z).exp()
    positive = (mean.square() + deviation.square()) * torch.special.ndtr(z)
    return (positive + mean * deviation * density).relu()
