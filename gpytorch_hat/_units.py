"""Telling whether two sets of rows are in the same units, which numbers do not say."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._exact_gp import spread
from ._kernels.bounds import column_bounds

_ROUNDING = 1e-4
_OTHER_UNIT = 20.0  # A factor that other data in the same unit would hardly differ by.


class Scales(NamedTuple):
    """Each input column's largest regular gap and span, and the targets' mean and spread.

    The ``fingerprint`` holds moments that are the same in any unit, if they are known.
    """

    gaps: list[float]
    spans: list[float]
    mean: float
    spread: float
    fingerprint: list[float]


def measure_scales(inputs: Tensor, targets: Tensor) -> Scales:
    """Measure inputs ``(..., n, d)`` and targets ``(..., n)``; a batch counts as one set."""
    x, y = inputs.detach().flatten(0, -2).double(), targets.detach().flatten().double()
    gaps = column_bounds(x.T.unsqueeze(-1), "connected", True).flatten()
    deviation = spread(y)
    standard = (y - y.mean()) / deviation
    moments = torch.stack([standard.abs().mean(), standard.pow(4).mean()])
    spans = x.amax(0) - x.amin(0)
    return Scales(
        gaps.tolist(), spans.tolist(), y.mean().item(), deviation.item(), moments.tolist()
    )


def unit_change(old: Scales, new: Scales) -> str | None:
    """Describe what shows that the units differ, or return None.

    Rows with the same fingerprint are the same data, so any difference in scale shows it. For
    other data only a large one does.
    """
    is_same_data = bool(old.fingerprint) and np.allclose(old.fingerprint, new.fingerprint, 1e-6)
    limit = np.log1p(_ROUNDING) if is_same_data else np.log(_OTHER_UNIT)
    for k, sizes in enumerate(zip(old.gaps, old.spans, new.gaps, new.spans, strict=True)):
        if all(sizes):
            changes = np.log(sizes[2:]) - np.log(sizes[:2])
            if (changes > limit).all() or (changes < -limit).all():
                return f"input column {k} spanned {sizes[1]:.4g}, and now spans {sizes[3]:.4g}"

    growth = np.log(new.spread / old.spread)
    shift = abs(new.mean - old.mean) / max(old.spread, new.spread)
    if is_same_data:
        differs = abs(growth) > limit or shift > _ROUNDING
    else:  # A quiet stretch has a small spread too, but hardly small values as well.
        size = np.log(np.hypot(new.mean, new.spread) / np.hypot(old.mean, old.spread))
        differs = growth > limit or max(growth, size) < -limit or shift > _OTHER_UNIT
    if differs:
        return (
            f"the targets had a mean of {old.mean:.4g} and a spread of {old.spread:.4g}, and now "
            f"have {new.mean:.4g} and {new.spread:.4g}"
        )
    return None
