"""The bounded lengthscales of a model, and the range to search for each."""

from typing import NamedTuple

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor

from .._exact_gp import prior
from .._kernels.bounded import BoundedKernel, Extent
from .._kernels.evaluate import evaluate
from .._kernels.hat import HatKernel
from .._kernels.history import InputHistory
from .lags import Lags
from .objective import Objective


class Bound(NamedTuple):
    """A kernel, the training inputs in its own coordinates, and what they say."""

    kernel: BoundedKernel
    x: Tensor
    extent: Extent


class Lengthscale(NamedTuple):
    """A column of the coordinates, with each series' range in logarithms.

    The range ends at ``high``, and would end at ``usual_high`` but for stray inputs.
    """

    column: int
    low: np.ndarray
    high: np.ndarray
    usual_high: np.ndarray
    lags: list[Lags]


def measure_kernels(model: ExactGP) -> list[Bound]:
    """Measure the training inputs as each bounded kernel sees them, changing nothing."""
    kernels = [module for module in model.modules() if isinstance(module, BoundedKernel)]
    seen: dict[BoundedKernel, list[Tensor]] = {kernel: [] for kernel in kernels}
    try:
        for kernel in kernels:
            kernel._recorded = seen[kernel]
        with torch.no_grad():
            evaluate(prior(model).lazy_covariance_matrix)
    finally:
        for kernel in kernels:
            kernel._recorded = None
    return [Bound(kernel, xs[0], kernel._measure(xs[0])) for kernel, xs in seen.items() if xs]


def bind_kernels(model: ExactGP) -> list[Bound]:
    """Set the bounds from the training inputs: for all kernels or, on bad data, for none."""
    bounds = measure_kernels(model)
    for kernel, x, extent in bounds:
        kernel._place(extent, honour=not kernel.raw_lengthscale.requires_grad)
        kernel._history = InputHistory(x)
    return bounds


def free_lengthscales(bounds: list[Bound], objective: Objective) -> list[Lengthscale]:
    """List the lengthscales to search, from the bound to a little past the span of the inputs."""
    coordinates, targets = objective.coordinates, objective.targets
    found = []
    for kernel, x, extent in bounds:
        bound, span = (t.reshape(coordinates.rows, -1).numpy(force=True) for t in extent[:2])
        lags = []
        if (
            isinstance(kernel, HatKernel)
            and x.size(-1) == 1
            and x.numel() in (targets.shape[-1], targets.numel())
            and x.size(-2) == targets.shape[-1]
        ):
            rows = x.reshape(-1, x.size(-2)).double().expand_as(targets)
            lags = [Lags(*pair) for pair in zip(rows, targets, strict=True)]
        for k, column in enumerate(coordinates.columns(kernel.raw_lengthscale)):
            if not (bound[:, k] > 0).all():
                continue  # A constant column has no lengthscale to find.
            # A user's own constraint may reach below the gaps, or lie wholly apart from them.
            lower, upper = coordinates.lower[:, column], coordinates.upper[:, column]
            low = np.clip(np.log(bound[:, k] / 4), lower, np.maximum(lower, upper - 1))
            length = span[:, k]
            if lags:
                length = np.array([each.length for each in lags])
            high, usual_high = (
                np.clip(np.log(end * (2 if x.size(-1) == 1 else 20)), low + 1, upper)
                for end in (span[:, k], length)
            )
            found.append(Lengthscale(column, low, high, usual_high, lags))
    return found
