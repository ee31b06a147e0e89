"""The bounded lengthscales of a model: the range to search for each, and where in it to look."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor

from .._kernels.compact import CompactKernel, Extent, InputHistory
from .._kernels.hat import HatKernel
from .._kernels.sum import evaluate
from .._training_data import prior
from .lags import Lags
from .objective import Objective
from .tapers import Tapered, followers


class MeasuredKernel(NamedTuple):
    """A kernel, the training inputs in its own coordinates, and what they say."""

    kernel: CompactKernel
    x: Tensor
    extent: Extent


class Lengthscale(NamedTuple):
    """A column of the coordinates, with each series' range in logarithms.

    The range ends at ``high``, and would end at ``usual_high`` but for stray inputs, which
    ``span`` leaves out. ``is_costly`` says whether the cost grows with the lengthscale's square.
    The ``followers`` are columns that a scan moves along, each with its distance.
    """

    column: int
    inputs: Tensor  # The kernel's, in all its columns.
    span: np.ndarray
    low: np.ndarray
    high: np.ndarray
    usual_high: np.ndarray
    is_costly: bool
    followers: dict[int, float]
    lags: list[Lags]
    is_untrained: bool

    @property
    def size(self) -> int:
        """The number of inputs."""
        return self.inputs.size(-2)


def measure_kernels(model: ExactGP) -> list[MeasuredKernel]:
    """Measure the training inputs as each bounded kernel sees them, changing nothing."""
    kernels = [module for module in model.modules() if isinstance(module, CompactKernel)]
    seen: dict[CompactKernel, list[Tensor]] = {kernel: [] for kernel in kernels}
    try:
        for kernel in kernels:
            kernel._recorded = seen[kernel]
        with torch.no_grad():
            evaluate(prior(model).lazy_covariance_matrix)
    finally:
        for kernel in kernels:
            kernel._recorded = None
    return [
        MeasuredKernel(kernel, xs[0], kernel._measure(xs[0])) for kernel, xs in seen.items() if xs
    ]


def bind_kernels(model: ExactGP) -> list[MeasuredKernel]:
    """Set the bounds from the training inputs: for all kernels or, on bad data, for none."""
    bounds = measure_kernels(model)
    for kernel, x, extent in bounds:
        kernel._place(extent, keep_if_below=not kernel.raw_lengthscale.requires_grad)
        kernel._history = InputHistory(x)
    return bounds


def free_lengthscales(
    bounds: list[MeasuredKernel], objective: Objective, tapered: Sequence[Tapered] = ()
) -> list[Lengthscale]:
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
            rows = x.reshape(-1, x.size(-2)).detach().double().expand_as(targets)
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
            ranges = length, low, high, usual_high
            tied = followers(tapered, kernel, x[..., k : k + 1])
            is_costly, is_untrained = objective.has_compact_terms, not kernel.raw_lengthscale.any()
            found.append(Lengthscale(column, x, *ranges, is_costly, tied, lags, is_untrained))
    return found
