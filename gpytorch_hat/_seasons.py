"""How finely a season can be resolved on given times."""

import math

from torch import Tensor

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
