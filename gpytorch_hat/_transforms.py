"""The transforms of ``y``, and the way back from a normal distribution to its units."""

import math
from statistics import NormalDist
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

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


def band_limits(level: float) -> dict[Any, float]:
    """Return the probabilities below a central band's two limits."""
    if not 0 < level < 1:
        raise ValueError(f"level is a probability between 0 and 1, but got {level}.")
    return {"lower": (1 - level) / 2, "upper": (1 + level) / 2}


def restored_bands(
    mean: Tensor, deviation: Tensor, transform: Transform | None, shares: dict[Any, float]
) -> dict[Any, np.ndarray]:
    """Return the mean, and a quantile for each of some named shares, in the units of ``y``."""
    columns = {"mean": _restored_mean(mean, deviation, transform)}
    for name, share in shares.items():
        columns[name] = restored(mean + NormalDist().inv_cdf(share) * deviation, transform)
    return {name: values.numpy(force=True) for name, values in columns.items()}


def _restored_mean(mean: Tensor, deviation: Tensor, transform: Transform | None) -> Tensor:
    """Return the mean of ``restored`` values of a normal distribution."""
    if transform is None:
        return mean
    if transform == "log":
        return torch.exp(mean + deviation.square() / 2)
    z = mean / deviation.clamp_min(1e-150)
    density = torch.exp(-z.square() / 2) / math.sqrt(2 * math.pi)
    positive = (mean.square() + deviation.square()) * torch.special.ndtr(z)
    return (positive + mean * deviation * density).relu()
