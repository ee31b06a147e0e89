"""A ready-made model for one series."""

from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from gpytorch.means import ConstantMean
from gpytorch.models import ExactGP
from torch import Tensor

from ._exact_gp import ExactNormal, spread
from ._kernels.constraints import AffineInterval, LogInterval
from ._kernels.hat import HatKernel
from ._kernels.sum import SumKernel
from ._numbers import Series, as_numbers, as_periods, find_clock
from ._seasons import seasonal_kernels
from ._series import clean_series

_LEAST_NOISE = 1e-10  # As a share of the targets' variance.
_MOST_VARIANCE = 1e12


class HatGP(ExactGP):
    """An ``ExactGP`` with a constant mean, a scaled :class:`HatKernel` and Gaussian noise.

    It works in float64 and in the units of ``x`` and ``y``; its raw parameters carry no unit.
    Rows whose ``y`` is NaN are left out. If all rows that share an input are identical, they
    count as copies of one record, since they would otherwise prove that there is no noise.

    Args:
        x: Inputs of shape ``(n,)`` or ``(n, d)``, in any order: a tensor, array, list or Series.
            Datetimes are counted in seconds since 1970, in UTC if they have a time zone.
            Queries must then have one too, and otherwise not.
        y: Targets of shape ``(n,)``.
        periods: The lengths of seasons, in the unit of ``x``; timedeltas if it holds datetimes.
            Each adds a scaled :class:`PeriodicHatKernel`, with a knot at every phase if the times
            lie on a grid of up to 2,500 phases, and otherwise with up to 256 knots. The sum
            then ends with a second hat for drift, longer than every season, unless the series
            has over 10,000 points and over 48 samples in its shortest period.
        noise: The known noise variance, one for all rows or one for each. By default it is learned.

    Raises:
        ValueError: If ``x`` is not finite, the shapes do not agree, or fewer than two distinct
            inputs have a target.

    Example:
        >>> from gpytorch_hat import fit
        >>> x = torch.linspace(0, 20, 100)
        >>> model = HatGP(x, x.sin())
        >>> fit(model).deformation.status
        'ok'
        >>> round(model([1.5]).mean.item(), 1)
        1.0
    """

    def __init__(
        self, x: Series, y: Series, periods: Series = (), *, noise: Series | float | None = None
    ) -> None:
        inputs, targets, known = clean_series(x, y, noise)
        lengths = as_periods(periods, x)
        if lengths and inputs.size(-1) > 1:
            raise ValueError(f"periods need one input column, but x has {inputs.size(-1)}.")
        deviation = spread(targets)[0]
        variance = deviation.square()
        super().__init__(inputs, targets, _likelihood(known, variance))
        self._clock = find_clock(x)
        self.mean_module = ConstantMean(
            constant_constraint=AffineInterval(targets.mean(), deviation)
        )
        hat = HatKernel(ard_num_dims=inputs.size(-1)).initialize_from_data(inputs)
        kernels = [hat, *seasonal_kernels(inputs[:, 0], lengths)]
        start = 1 / len(kernels)
        terms = [
            ScaleKernel(kernel, outputscale_constraint=_variance_interval(variance, 0, start))
            for kernel in kernels
        ]
        self.covar_module = SumKernel(*terms) if lengths else terms[0]
        self.to(inputs.device, torch.float64)

    def __call__(self, x: Series, **kwargs: Any) -> MultivariateNormal:
        """Return the latent function's prior in training mode, and its posterior in eval mode."""
        points, columns = as_numbers(x, "x", self._clock), self.train_inputs[0].size(-1)
        if (points.size(-1) if points.dim() > 1 else 1) != columns:
            raise ValueError(
                f"x must have shape (..., m, {columns}) like the training inputs, but has "
                f"{tuple(points.shape)}."
            )
        return super().__call__(points.to(self.train_targets.device), **kwargs)

    def forward(self, x: Tensor) -> MultivariateNormal:
        x = x.unsqueeze(-1) if x.dim() == 1 else x
        return ExactNormal(self.mean_module(x), self.covar_module(x))


def _variance_interval(variance: Tensor, least: float, start: float) -> LogInterval:
    return LogInterval(least * variance, _MOST_VARIANCE * variance, start * variance)


def _likelihood(known: Tensor | None, variance: Tensor) -> Likelihood:
    if known is None:
        return GaussianLikelihood(noise_constraint=_variance_interval(variance, _LEAST_NOISE, 0.1))
    if known.dim() == 0:  # Unlike a fixed vector, this also serves new points.
        likelihood = GaussianLikelihood(noise_constraint=_variance_interval(known, 0, 1))
        return likelihood.requires_grad_(False)
    likelihood = FixedNoiseGaussianLikelihood(torch.ones_like(known))
    likelihood.noise_covar.noise = known  # The constructor would round it up to 1e-6.
    return likelihood
