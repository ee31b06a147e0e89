"""Numbers, lengths, places and terms, as a user would say them."""

import math
from collections.abc import Sequence

from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP

from .._kernels.hat import HatKernel
from .._kernels.periodic import PeriodicHatKernel
from .._kernels.seasonal import CovariateKernel, FadingKernel
from .._numbers import Clock, Column
from .._training_data import columns

HOUR, DAY = 3600.0, 86_400.0
NAMED_PERIODS = {"hourly": HOUR, "daily": DAY, "weekly": 7 * DAY, "yearly": 365.25 * DAY}
_UNITS = ("years", 365.25 * DAY), ("days", DAY), ("h", HOUR), ("min", 60.0)


def is_hat_gp(model: ExactGP) -> bool:
    """Whether a model is a ``HatGP``, whose terms have roles and whose arguments we can name."""
    return hasattr(model, "_design")


def is_time(column: Column) -> bool:
    """Whether a column counts seconds."""
    return column.kind in ("datetimes", "timedeltas")


def number(value: float, digits: int = 3) -> str:
    """Write a value to some digits, without an exponent unless it is extreme."""
    return f"{value:,.0f}" if 10**digits <= abs(value) + 0.5 < 1e12 else f"{value:.{digits}g}"


def length(value: float, column: Column) -> str:
    """Write a distance along a column."""
    if not is_time(column):
        return number(value, 4)
    unit, size = next((each for each in _UNITS if value >= 2 * each[1]), ("s", 1.0))
    return f"{number(value / size, 2 if value < 10 * size else 3)} {unit}"


def place(point: Sequence[float], column: Column) -> str:
    """Write an input."""
    if len(point) > 1:
        return "x = (" + ", ".join(f"{value:.4g}" for value in point) + ")"
    if column.kind == "datetimes":
        return str(Clock(column.zone).time(point[0]))
    return f"x = {point[0]:.10g}" + " s" * is_time(column)


def season_name(period: float, column: Column) -> str:
    """Name the season of a period."""
    for name, seconds in NAMED_PERIODS.items():
        if is_time(column) and math.isclose(period, seconds, rel_tol=1e-3):
            return f"{name} season"
    return f"season of {length(period, column)}"


def periods_argument(periods: Sequence[float], column: Column) -> str:
    """Write the argument that gives a ``HatGP`` these periods."""

    def literal(period: float) -> str:
        if not is_time(column):
            return f"{period:.8g}"
        units = ("days", DAY), ("hours", HOUR), ("minutes", 60.0)
        unit, size = next((each for each in units if period >= each[1]), ("seconds", 1.0))
        return f"pd.Timedelta({unit}={period / size:.8g})"

    return "periods=[" + ", ".join(map(literal, sorted(periods))) + "]"


def term_names(model: ExactGP, kernels: Sequence[Kernel]) -> list[str]:
    """Name the terms of a model's sum, given their unscaled kernels."""
    names = []
    for k, kernel in enumerate(kernels):
        if isinstance(kernel, FadingKernel) and kernel.season:
            names.append(season_name(kernel.season.period, columns(model)[0]))
        elif isinstance(kernel, PeriodicHatKernel):
            names.append(season_name(kernel.period, columns(model)[0]))
        elif isinstance(kernel, FadingKernel | HatKernel) and is_hat_gp(model):
            names.append("drift" if k else "short term")
        elif isinstance(kernel, CovariateKernel):
            names.append("covariates")
        else:
            names.append(type(kernel).__name__.lstrip("_"))
    return names
