"""Checks of one series' leave-one-out predictions. Each gives its cause, place and remedy."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import special

from .._kernels.spread import Season, period_of
from .._kernels.wall_clock import wall_clock
from .._numbers import Column
from .._transforms import Transform, restored
from . import wording
from .leave_one_out import FAR_OUT, typical_size

_BAND = 1.96
_LEAST_GAIN = 6.5  # The nats by which the predictions must beat a constant.
_CHANCE = 1e-4  # That a check fails a right model.
_POOR_COVERAGE = 0.85
_MOST_PHASES = 24
_FIFTHS = "lowest", "second-lowest", "middle", "second-highest", "highest"
_SHORTEST_STUCK, _RECURRING = 6, 4
_NEGATIVE_SHARE = 0.02
_GROWTH = 1.3
_SAME_PERIOD = 0.005
_KNOTS_PER_WAVE = 8  # That follow a harmonic well.


@dataclass
class Residuals:
    """A series in the order of its first column, with what leaving each row out predicts.

    ``advises`` says whether the model is a ``HatGP``, so that a remedy can name its arguments.
    """

    x: np.ndarray
    others: np.ndarray  # Further inputs, such as covariates.
    y: np.ndarray
    errors: np.ndarray
    deviations: np.ndarray
    column: Column
    advises: bool = False
    seasons: tuple[Season, ...] = ()
    transform: Transform | None = None
    is_robust: bool = False

    @cached_property
    def scores(self) -> np.ndarray:
        """The errors, in deviations."""
        return self.errors / self.deviations

    @cached_property
    def is_far_out(self) -> np.ndarray:
        """For each row, whether it is an outlier."""
        limit = max(FAR_OUT, -special.ndtri(10 * _CHANCE / len(self.y)))
        is_far = np.abs(self.scores) > limit
        if is_far.any():
            is_far = np.abs(self.scores) > limit * max(
                1, typical_size(torch.from_numpy(self.scores))
            )
        return is_far

    def place(self, row: int) -> str:
        """Say where a row is."""
        return wording.place(self.x[row], self.column)

    def reading(self, row: int) -> str:
        """Give a row's reading in the units of ``y``."""
        value = restored(torch.from_numpy(self.y[[row]]), self.transform)
        return wording.number(value.item(), 5)


def no_signal(rows: Residuals) -> str | None:
    """Check that the predictions beat a constant by more than chance would."""
    if np.ptp(rows.y) <= 1e-13 * np.abs(rows.y).max():
        return (
            f"no signal: every reading is {rows.reading(0)}. Check the column, and the sensor; "
            "a constant needs no model."
        )
    weights = ~rows.is_far_out / np.square(rows.deviations / rows.deviations.max())
    total = weights @ np.square(rows.y - np.average(rows.y, weights=weights))
    left = weights @ np.square(rows.errors)
    if left < total * math.exp(-2 * _LEAST_GAIN / len(rows.y)):
        return None
    return no_signal_remark(rows)


def no_signal_remark(rows: Residuals) -> str:
    """Say that a series has nothing to predict."""
    return (
        f"no signal: from {rows.place(0)} to {rows.place(-1)}, the other readings predict each one "
        "hardly better than their mean does. Use `y.mean()`, or give the model more rows"
        + (", `periods=` or `covariates=`." if rows.advises else " or another kernel.")
    )


def outliers(rows: Residuals) -> str | None:
    """Check for readings that the others contradict, unless the model discounts them."""
    if rows.is_robust or not rows.is_far_out.any():
        return None
    sizes = np.abs(rows.scores)
    around = np.pad(sizes, 1)
    # A wild reading makes its neighbours look wrong as well.
    found = np.flatnonzero(rows.is_far_out & (sizes >= around[:-2]) & (sizes > around[2:]))
    worst = found[np.argsort(-sizes[found])[:3]]
    places = "; ".join(f"{rows.reading(k)} at {rows.place(k)}" for k in worst)
    remedy = 'Pass `noise="robust"`, or set' if rows.advises else "Set"
    return (
        f"outliers: {len(found):,} of {len(sizes):,} readings lie over {FAR_OUT:g} deviations from "
        f"what the others predict, up to {sizes.max():.0f}: {places}. {remedy} them to NaN; "
        "`leave_one_out(model)` finds them all."
    )


def stuck_sensor(rows: Residuals) -> str | None:
    """Check for a run of equal readings that neither rounding nor a recurring lull explains."""
    count, is_same = len(rows.y), rows.y[1:] == rows.y[:-1]
    if rows.x.shape[1] > 1 or is_same.sum() < _SHORTEST_STUCK - 1:
        return None
    starts = np.flatnonzero(np.append(True, ~is_same))
    lengths = np.diff(starts, append=count)
    longest = np.argsort(-lengths, kind="stable")[: _RECURRING + 1]
    if len(longest) <= _RECURRING:  # A few steps are a signal.
        return None
    stuck = longest[lengths[longest] >= max(_SHORTEST_STUCK, 3 * lengths[longest[-1]])]
    repeats = (1 + is_same.sum() - (lengths[stuck] - 1).sum()) / (2 + count - lengths[stuck].sum())
    stuck = stuck[count * repeats ** (lengths[stuck] - 1.0) < _CHANCE]
    if not len(stuck):
        return None
    runs = (
        f"{rows.reading(first)} for {size:,} rows, from {rows.place(first)} to "
        f"{rows.place(first + size - 1)}"
        for first, size in zip(starts[stuck], lengths[stuck], strict=True)
    )
    return f"stuck sensor: it reads {'; and '.join(runs)}. Set those readings to NaN."


def season_left(rows: Residuals, period: float, share: float) -> str:
    """Say that the residuals have a period."""
    every = wording.length(period, rows.column)
    return (
        f"season left in the residuals: they repeat every {every}, which is {share:.0%} of them. "
        + _season_remedy(rows, period)
    )


def _season_remedy(rows: Residuals, period: float) -> str:
    if not rows.advises:
        return f"Add `ScaleKernel(PeriodicHatKernel({period:.8g}))` in a `SumKernel`."
    step = np.median(np.diff(np.unique(rows.x)))
    for season in sorted(rows.seasons, key=period_of):
        harmonic = round(season.period / period)
        if abs(harmonic * period / season.period - 1) > _SAME_PERIOD:
            continue
        if season.knots < min(_KNOTS_PER_WAVE * harmonic, 0.9 * season.period / step):
            knots = [each.knots * (1 + (each is season)) for each in rows.seasons]
            return f"The season is too coarse for it; pass `knots={knots}`."
        return (
            f"The {wording.season_name(season.period, rows.column)} shifts over time. Check its "
            "period, and if the clocks change for summer, give the times their zone."
        )
    periods = [each.period for each in rows.seasons if abs(math.log(each.period / period)) > 0.1]
    is_week = wording.is_time(rows.column) and period == 7 * wording.DAY
    if is_week and not periods and step < wording.DAY / 2:  # The spread follows the shortest.
        periods.append(wording.DAY)
    argument = wording.periods_argument([*periods, period], rows.column)
    return f"For a {wording.season_name(period, rows.column)}, pass `{argument}`."


def failing_bands(rows: Residuals) -> str | None:
    """Check the coverage in each hour of the shortest season, and at each level."""
    is_missed = (np.abs(rows.scores) > _BAND) & ~rows.is_far_out
    found = _failing_phase(rows, is_missed) or _failing_level(rows, is_missed)
    if not found:
        return None
    return f"bands fail: {found[0]}, the 95% band covers {found[1]:.0%}. {_spread_remedy(rows)}"


def _failing_phase(rows: Residuals, is_missed: np.ndarray) -> tuple[str, float] | None:
    is_dated = rows.column.kind == "datetimes"
    day = [Season(wording.DAY, _MOST_PHASES, 0.0)] * is_dated
    if not (season := min(rows.seasons or day, key=period_of, default=None)):
        return None
    count, times = min(season.knots, _MOST_PHASES), torch.tensor(rows.x[:, 0], device="cpu")
    phases = wall_clock(times, rows.column.zone).numpy() / season.period
    if not (found := _worst_group(is_missed, np.floor(phases * count + 1e-6).astype(int) % count)):
        return None
    start = found[0] / count * season.period
    if is_dated and season.period == wording.DAY:
        return f"daily from {start // 3600:02.0f}:{start % 3600 // 60:02.0f}", found[1]
    offset, period = (wording.length(each, rows.column) for each in (start, season.period))
    return f"from {offset} into each period of {period}", found[1]


def _failing_level(rows: Residuals, is_missed: np.ndarray) -> tuple[str, float] | None:
    levels, count = rows.y - rows.errors, len(_FIFTHS)
    edges = np.quantile(levels[:: 1 + len(levels) // 10_000], np.arange(1, count) / count)
    found = _worst_group(is_missed, edges.searchsorted(levels))
    return found and (f"in the {_FIFTHS[found[0]]} fifth of the predictions", found[1])


def _worst_group(is_missed: np.ndarray, groups: np.ndarray) -> tuple[int, float] | None:
    """Return the group whose coverage is worst, and that coverage, if it is surely poor."""
    counts, misses = np.bincount(groups), np.bincount(groups, is_missed).astype(int)
    coverage = 1 - misses / np.maximum(counts, 1)
    is_sure = special.bdtrc(misses - 1, counts, 0.05) < _CHANCE / len(counts)
    worst = int(np.where(is_sure, coverage, 1).argmin())
    return (worst, coverage[worst]) if is_sure[worst] and coverage[worst] < _POOR_COVERAGE else None


def _spread_remedy(rows: Residuals) -> str:
    options = []
    if rows.advises and not rows.seasons and rows.x.shape[1] == 1:
        daily = wording.periods_argument([wording.DAY], rows.column)
        periods = daily if wording.is_time(rows.column) else "periods="
        options.append(f"`{periods}`, whose spread follows the season")
    if rows.advises and rows.transform != "log" and rows.y.min() >= 0:
        if rows.y.min() > 0:
            options.append('`transform="log"`')
        elif not rows.transform:
            options.append('`transform="sqrt"`')
    if options:
        return f"Pass {', or '.join(options)}."
    return "Give the noisier rows a noise of their own, or transform the targets."


def growing_spread(rows: Residuals) -> str | None:
    """Check a growing series for errors that grow too. Its forecasts' bands would lag behind."""
    third = len(rows.y) // 3
    if rows.transform or not rows.seasons or rows.y.min() <= 0 or not third:
        return None
    sizes = np.abs(rows.errors) + 1e-12 * rows.y
    level, spread = (np.mean(each[-third:]) / np.mean(each[:third]) for each in (rows.y, sizes))
    if min(level, spread) < _GROWTH or math.log(spread) * math.sqrt(third) < 3:
        return None
    return (
        f"growing spread: from {rows.place(-third)} on, the level is {level:.2g} times that of the "
        f"first third, and the errors {spread:.2g} times. Bands ahead will be too narrow; pass "
        '`transform="log"`.'
    )


def negative_limits(rows: Residuals) -> str | None:
    """Check that a model of counts does not expect negative ones."""
    if rows.transform or rows.y.min() < 0 or (rows.y != np.rint(rows.y)).any():
        return None
    margins = (rows.y - rows.errors) / rows.deviations
    share = np.mean(margins < _BAND)
    # If the model were right, that none is negative would be as unlikely as this.
    if share < _NEGATIVE_SHARE or special.log_ndtr(margins).sum() > math.log(100 * _CHANCE):
        return None
    remedy = 'Pass `transform="sqrt"`.' if rows.advises else "Model their square roots."
    return (
        f"negative limits: the readings are whole and never negative, but {share:.0%} of their "
        f"95% bands reach below zero, furthest at {rows.place(int(margins.argmin()))}. {remedy}"
    )
