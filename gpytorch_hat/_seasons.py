"""The terms that ``HatGP`` adds for seasons."""

import math

import torch
from torch import Tensor

from ._kernels.constraints import LogInterval
from ._kernels.gaps import lengthscale_bound
from ._kernels.hat import HatKernel
from ._kernels.periodic import PeriodicHatKernel
from ._linalg.circle import distinct_phases, interpolate

_FEWEST_KNOTS = 8
_OFF_GRID_KNOTS = 256
_GRID_KNOTS = 2500  # A week of five-minute samples has 2,016 phases.
_CYCLES = 4  # Observations for each phase, below which a fine grid is not worth its cost.


def seasonal_kernel(times: Tensor, period: float) -> PeriodicHatKernel:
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
        samples = round(period / times.unique().diff().median().item())
        knots = min(max(samples, _FEWEST_KNOTS), _OFF_GRID_KNOTS)
    return PeriodicHatKernel(period, knots, origin).initialize_from_data(times)


def drift_kernel(times: Tensor, periods: list[float]) -> HatKernel:
    """Return a hat that is slower than every season, and spans the shortest at least twice.

    Left free, the likelihood spends it on short fluctuations, and it bridges no missing day.
    """
    floor = max(*periods, 2 * min(periods), lengthscale_bound(times).item())
    lower = torch.full((1, 1), floor, dtype=torch.float64)
    upper = 1e3 * lower.clamp_min((times.max() - times.min()).item())
    return HatKernel(lengthscale_constraint=LogInterval(lower, upper, start=1.5 * lower))
