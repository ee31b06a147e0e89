"""What a ``HatGP`` of format 1 was, where its ``state_dict`` does not say."""

from typing import Any

from torch import Tensor

from ._kernels.constraints import HEADROOM
from ._linalg.circle import distinct_phases, interpolate
from ._units import Scales


def describe(state: dict[str, Tensor], prefix: str) -> dict[str, Any]:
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


def season_structure(times: Tensor, period: float) -> dict[str, Any]:
    """Return the season that format 1 chose for these times. It counted elapsed time."""
    origin = times.min().item()
    phases, _ = distinct_phases((times - origin).remainder(period) / period)
    knots = round(1 / phases.diff().min().item())
    was_affordable = knots <= max(256, min(2500, len(times) // 4))
    if not was_affordable or interpolate(phases.unsqueeze(-1), knots)[0].size(-1) > 1:
        samples = round(period / times.unique().diff().median().item())
        knots = min(max(samples, 8), 256)
    return {"period": period, "knots": knots, "origin": origin, "zone": None}
