"""Whether a saved ``HatGP`` is the same model as another, in the same units.

The last functions recover what a ``state_dict`` of format 1 or 2 does not say.
"""

import itertools
import math
from datetime import tzinfo
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._kernels.base import pop_structure
from .._kernels.constraints import HEADROOM
from .._kernels.gap_bounds import column_bounds
from .._kernels.periodic import PeriodicHatKernel
from .._kernels.spread import Season
from .._numbers import Column
from .._operators.circle import distinct_phases, interpolate
from .._training_data import spread
from .terms import Design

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


def structure_difference(saved: dict[str, Any], own: dict[str, Any]) -> str | None:
    """Describe how two structures differ in what the user chose, or return None."""
    old, new = Scales(*saved["scales"]), own["scales"]
    if len(old.spans) != len(new.spans):
        return f"it had {len(old.spans)} input columns, and this has {len(new.spans)}"
    for before, now in zip(saved.get("columns", ()), own["columns"], strict=False):
        if before[0] and now[0] and before[0] != now[0]:
            return f"it had the column {before[0]!r} where this has {now[0]!r}"
    periods = saved["periods"], own["periods"]
    if len(periods[0]) != len(periods[1]) or not all(map(math.isclose, *periods)):
        return "it had the periods {}, and this has {}".format(*periods)
    if periods[0] and saved.get("zone", own["zone"]) != own["zone"]:
        return f"its time zone was {saved['zone']}, and this one's is {own['zone']}"
    for key, none in (("covariates", []), ("transform", None)):
        if saved.get(key, none) != own[key]:
            return f"it had the {key} {saved.get(key, none)}, and this has {own[key]}"
    return unit_change(old, new)


def structure(design: Design, columns: tuple[Column, ...], scales: Scales) -> dict[str, Any]:
    """Describe a model, as its ``state_dict`` does."""
    return {
        "columns": [[each.name, each.kind] for each in columns],
        "zone": str(columns[0].zone),
        "periods": [each.period for each in design.seasons],
        "knots": [[each.knots, each.origin] for each in design.seasons],
        "has_wall_clock": all(each.zone for each in design.seasons),
        "drift": design.drift,
        "step": design.step,
        "centre": design.centre,
        "covariates": design.effects,
        "transform": design.transform,
        "scales": scales,
    }


def saved_structure(state: dict[str, Tensor], prefix: str, times: Tensor) -> dict[str, Any]:
    """Remove a model's structure from a state, and fill in what its format left unsaid."""
    saved = pop_structure(state, prefix)
    if saved is None and (saved := _format1_structure(state, prefix)):
        saved["knots"] = [_format1_knots(times, period) for period in saved["periods"]]
        saved["has_wall_clock"] = False
    elif saved and "knots" not in saved:
        names = (f"{prefix}covar_module.kernels.{k + 1}.base_kernel." for k in itertools.count())
        seasons = (pop_structure(dict(state), next(names)) for _ in saved["periods"])
        found = [each for each in seasons if each]
        saved["knots"] = [[each["knots"], each["origin"]] for each in found]
        saved["has_wall_clock"] = all(each["zone"] for each in found)
    return saved or {}


def saved_design(saved: dict[str, Any], own: Design, zone: tzinfo | None) -> Design:
    """Return a model's design with the terms of a saved structure."""
    pairs = zip(saved["periods"], saved["knots"], strict=True)
    zone = zone if saved["has_wall_clock"] else None
    seasons = tuple(Season(period, knots, origin, zone) for period, (knots, origin) in pairs)
    step, centre = saved.get("step"), saved.get("centre", 0.0)
    return own._replace(seasons=seasons, drift=saved["drift"], step=step, centre=centre)


def _format1_structure(state: dict[str, Tensor], prefix: str) -> dict[str, Any]:
    """Recover what can be known of the structure from the saved bounds."""
    hats = [
        key.removesuffix("upper_bound")
        for key in state
        if key.startswith(prefix) and key.endswith("raw_lengthscale_constraint.upper_bound")
    ]
    level = f"{prefix}mean_module.raw_constant_constraint."
    bounded = sorted(hat for hat in hats if f"{hat}data_bound" in state)
    if not bounded or f"{level}unit" not in state:
        return {}
    # An upper bound is a multiple of the span, and a season's span is its period.
    spans = [(state[f"{hat}upper_bound"] / HEADROOM).flatten().tolist() for hat in bounded]
    gaps = state[f"{bounded[0]}data_bound"].flatten().tolist()
    mean, spread = (state[level + name].item() for name in ("centre", "unit"))
    return {
        "periods": [span for (span,) in spans[1:]],
        "drift": len(hats) > len(bounded),
        "scales": Scales(gaps, spans[0], mean, spread, []),
    }


def _format1_knots(times: Tensor, period: float) -> tuple[int, float]:
    """Return the knots and the origin that format 1 chose. It counted elapsed time."""
    origin = times.min().item()
    phases, _ = distinct_phases((times - origin).remainder(period) / period)
    knots = round(1 / phases.diff().min().item())
    was_affordable = knots <= max(256, min(2500, len(times) // 4))
    if not was_affordable or interpolate(phases.unsqueeze(-1), knots)[0].size(-1) > 1:
        samples = round(period / times.unique().diff().median().item())
        knots = min(max(samples, 8), 256)
    return knots, origin


def pickled_design(kernel: Kernel) -> Design:
    """Return the design of a model that format 1 or 2 pickled, given its kernel."""
    hats = (each for each in kernel.modules() if isinstance(each, PeriodicHatKernel))
    seasons = tuple(Season(hat.period, hat.knots or 2, hat.origin, hat.zone) for hat in hats)
    return Design(seasons, bool(seasons) and len(kernel.kernels) > 1 + len(seasons))
