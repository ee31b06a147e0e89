"""The terms that ``HatGP`` adds for seasons."""

import math

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ._kernels.bounds import lengthscale_bound
from ._kernels.constraints import LogInterval
from ._kernels.hat import HatKernel
from ._kernels.periodic import PeriodicHatKernel
from ._linalg.circle import distinct_phases, interpolate

_FEWEST_KNOTS = 8
_OFF_GRID_KNOTS = 256
_GRID_KNOTS = 2500  # A week of five-minute samples has 2,016 phases.
# A second hat costs the square of the samples that the first spans, so fine sampling rules it out.
_SHORT_SERIES, _DRIFT_SAMPLES = 10_000, 48
_CYCLES = 4  # Observations for each phase, below which a fine grid is not worth its cost.


def seasonal_kernels(times: Tensor, periods: list[float]) -> list[Kernel]:
    """Return a periodic hat for each period and, where it is affordable, a hat for drift."""
    kernels: list[Kernel] = [_season(times, period) for period in periods]
    if periods and (len(times) <= _SHORT_SERIES or _samples(times, min(periods)) <= _DRIFT_SAMPLES):
        kernels.append(_drift(times, periods))
    return kernels


def _season(times: Tensor, period: float) -> PeriodicHatKernel:
    """Return a periodic hat with a knot at each phase of a grid, or else of bounded rank."""
    if not 0 < period < math.inf:
        raise ValueError(f"periods must be positive and finite, but one is {period}.")
    origin = times.min().item()
    phases, _ = distinct_phases((times - origin).remainder(period) / period)
    if len(phases) < 2:
        raise ValueError(
            f"All inputs have the same phase of the period {period:g}; check its unit."
        )
    knots = round(1 / phases.diff().min().item())
    affordable = knots <= max(_OFF_GRID_KNOTS, min(_GRID_KNOTS, len(times) // _CYCLES))
    if not affordable or interpolate(phases.unsqueeze(-1), knots)[0].size(-1) > 1:
        knots = min(max(_samples(times, period), _FEWEST_KNOTS), _OFF_GRID_KNOTS)
    return PeriodicHatKernel(period, knots, origin).initialize_from_data(times)


def _samples(times: Tensor, period: float) -> int:
    return round(period / times.unique().diff().median().item())


def _drift(times: Tensor, periods: list[float]) -> HatKernel:
    """Return a hat that is slower than every season, and spans the shortest at least twice.

    Left free, the likelihood spends it on short fluctuations, and it bridges no missing day.
    """
    floor = max(*periods, 2 * min(periods), lengthscale_bound(times).item())
    lower = torch.full((1, 1), floor, dtype=torch.float64)
    upper = 1e3 * lower.clamp_min((times.max() - times.min()).item())
    return HatKernel(lengthscale_constraint=LogInterval(lower, upper, start=1.5 * lower))
