"""The lengthscales of smooth kernels that a compact one multiplies, which have no bounds."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import (
    AdditiveKernel,
    Kernel,
    MaternKernel,
    ProductKernel,
    RBFKernel,
    RQKernel,
    ScaleKernel,
)
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models import ExactGP
from torch import Tensor

from .._kernels.compact import CompactKernel
from .._kernels.gap_bounds import column_bounds
from .._operators.dense import active_columns
from .._training_data import prior
from .coordinates import Coordinates

_SMOOTH = MaternKernel, RBFKernel, RQKernel
_SHARE_OF_TAPER = 0.5  # While a taper is scanned, the smooth lengthscale is this share of it.


class Tapered(NamedTuple):
    """One lengthscale of a smooth kernel: its column of the coordinates, and its inputs."""

    column: int
    inputs: Tensor
    tapers: list[Kernel]


def tapered_lengthscales(model: ExactGP, coordinates: Coordinates) -> list[Tapered]:
    """List the free lengthscales of the smooth kernels in a model's products."""
    with torch.no_grad():
        lazy = prior(model).lazy_covariance_matrix
    if not isinstance(lazy, LazyEvaluatedKernelTensor):
        return []
    found: list[Tapered] = []
    for kernel, x, tapers in _smooth_kernels(lazy.kernel, lazy.x1, []):
        columns = coordinates.columns(kernel.raw_lengthscale)
        if len(columns) in (1, x.size(-1)):
            found += map(Tapered, columns, x.chunk(len(columns), -1), [tapers] * len(columns))
    return found


def _smooth_kernels(
    kernel: Kernel, x: Tensor, tapers: list[Kernel]
) -> Iterator[tuple[Kernel, Tensor, list[Kernel]]]:
    if isinstance(kernel, ScaleKernel):
        yield from _smooth_kernels(kernel.base_kernel, x, tapers)
    elif isinstance(kernel, AdditiveKernel | ProductKernel):
        if isinstance(kernel, ProductKernel):
            tapers = [each for each in kernel.modules() if isinstance(each, CompactKernel)]
        for part in kernel.kernels:
            yield from _smooth_kernels(part, active_columns(part, [x])[0], tapers)
    elif isinstance(kernel, _SMOOTH) and tapers:
        yield kernel, x, tapers


def start_in_range(tapered: list[Tapered], point: np.ndarray) -> np.ndarray:
    """Move each lengthscale between its inputs' gaps and their span, where it has a gradient."""
    point = point.copy()
    for column, x, _ in tapered:
        x = x.detach().double()
        low = column_bounds(x.mT.unsqueeze(-1), "connected", True).max().item()
        if low > 0:
            span = (x.amax(-2) - x.amin(-2)).max().item()
            point[:, column] = np.clip(point[:, column], np.log(low), np.log(span))
    return point


def followers(tapered: Sequence[Tapered], taper: Kernel, x: Tensor) -> dict[int, float]:
    """Return the columns that move with a taper's lengthscale on ``x``, and their log ratios."""
    return {
        each.column: math.log(_SHARE_OF_TAPER)
        for each in tapered
        if taper in each.tapers and torch.equal(each.inputs, x)
    }
