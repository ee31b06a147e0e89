"""The bounded lengthscales of a model, and the range to search for each."""

from typing import NamedTuple

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor

from .._exact_gp import prior
from .._kernels.bounded import BoundedKernel, Extent
from .._kernels.hat import HatKernel
from .lags import Lags
from .objective import Objective

# A solve costs about n times the square of the samples that the second-longest hat spans.
_SHORT_SERIES = 2000
_SHORT_HAT = 32


class Bound(NamedTuple):
    """A kernel, the training inputs in its own coordinates, and what they say."""

    kernel: BoundedKernel
    x: Tensor
    extent: Extent


class Lengthscale(NamedTuple):
    """A column of the coordinates, with each series' range in logarithms."""

    column: int
    low: np.ndarray
    high: np.ndarray
    lags: list[Lags]


def measure_kernels(model: ExactGP) -> list[Bound]:
    """Measure the training inputs as each bounded kernel sees them, changing nothing."""
    kernels = [module for module in model.modules() if isinstance(module, BoundedKernel)]
    seen: dict[BoundedKernel, list[Tensor]] = {kernel: [] for kernel in kernels}
    try:
        for kernel in kernels:
            kernel._recorded = seen[kernel]
        with torch.no_grad():
            prior(model).lazy_covariance_matrix.evaluate_kernel()
    finally:
        for kernel in kernels:
            kernel._recorded = None
    return [Bound(kernel, xs[0], kernel._measure(xs[0])) for kernel, xs in seen.items() if xs]


def bind_kernels(model: ExactGP) -> list[Bound]:
    """Set the bounds from the training inputs: for all kernels or, on bad data, for none."""
    bounds = measure_kernels(model)
    for kernel, _, extent in bounds:
        kernel._place(extent, honour=not kernel.raw_lengthscale.requires_grad)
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
            high = np.minimum(
                np.maximum(np.log(span[:, k] * (2 if x.size(-1) == 1 else 20)), low + 1), upper
            )
            found.append(Lengthscale(column, low, high, lags))
    return _keep_sparse(found, objective)


def _keep_sparse(found: list[Lengthscale], objective: Objective) -> list[Lengthscale]:
    """Scan all hats of a long series but the longest over short lengthscales only, and first."""
    hats = sorted((f for f in found if f.lags), key=lambda f: objective.best_point[0, f.column])
    others = [length for length in found if not length.lags]
    if objective.targets.shape[-1] <= _SHORT_SERIES:
        return hats + others
    short = []
    for hat in hats[:-1]:
        limit = np.log([_SHORT_HAT * lags.spacing for lags in hat.lags])
        short.append(hat._replace(high=np.minimum(hat.high, np.maximum(limit, hat.low + 1))))
    return short + others + hats[-1:]
