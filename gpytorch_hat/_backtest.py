"""Forecasts from rolling origins, scored beside two one-line baselines."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from ._fitting.fit import fit
from ._fitting.progress import Progress
from ._kernels.spread import Season, period_of
from ._model import HatGP
from ._numbers import Series
from ._series.rows import Rows
from ._series.seasons import read_lengths
from ._transforms import Transform, band_limits, restored, restored_bands

_DECILES = np.arange(1, 10) / 10
_MOST_PHASES = 24  # At which a baseline has a spread of its own.
_MOST_BINS = 20_000


def backtest(
    model: HatGP,
    horizon: Series,
    origins: int = 8,
    *,
    refit: bool = False,
    level: float = 0.95,
    progress: bool = True,
) -> pd.DataFrame:
    """Score forecasts of the end of a series, each made from the rows before it alone.

    A new model of the same design is fitted before the first origin and updated at the others, so
    no forecast has seen its answer. Covariates count as known ahead. ``model`` is left as it was.

    Args:
        model: A :class:`HatGP` of one column, fitted or not.
        horizon: How far ahead to forecast, in the unit of ``x``; a timedelta if it holds times.
        origins: How many horizons to go back from the end, but never past half of the rows.
        refit: Whether to fit again at each origin.
        level: That of the band whose coverage is measured.
        progress: Whether a run that lasts more than two seconds shows a progress bar.

    Returns:
        The ``rmse``, the mean ``pinball`` loss of the deciles, and the ``coverage``, in the units
        of ``y``, for the ``model``, the ``seasonal mean`` and the ``last season``. Without
        periods, those two are the mean and the last reading.

    Raises:
        ValueError: If the horizon holds more than half of the rows.
    """
    table = rolling_forecasts(model, horizon, origins, refit, level, progress)
    misses = table["y"].to_numpy()[:, None] - table[list(_DECILES)].to_numpy()
    losses = {
        "rmse": (table["y"] - table["mean"]) ** 2,
        "pinball": np.maximum(_DECILES * misses, (_DECILES - 1) * misses).mean(1),
        "coverage": table["y"].between(table["lower"], table["upper"]),
    }
    means = pd.DataFrame(losses).groupby(table["method"].to_numpy(), sort=False).mean()
    return means.assign(rmse=np.sqrt(means["rmse"]))


def rolling_forecasts(
    model: HatGP, horizon: Series, origins: int, refit: bool, level: float, progress: bool
) -> pd.DataFrame:
    """Return each method's forecast of each row, with ``origin``, ``x``, ``y`` and quantiles."""
    if not isinstance(model, HatGP):
        raise TypeError(f"backtest takes a HatGP, but got {type(model).__name__}.")
    shares = band_limits(level) | {share: share for share in _DECILES}
    rows, design, tables = model._own_rows(), model._design, []
    times, trial = rows.inputs[:, 0], None
    with Progress(progress, "backtest") as bar:
        windows = list(_windows(rows, horizon, origins))
        for k, (origin, is_ahead) in enumerate(windows):
            bar.begin(f"origin {k + 1} of {len(windows)}", 1 / (len(windows) - k), 1)
            past, ahead = rows.take(times <= origin), rows.take(is_ahead)
            if trial is None or refit:
                trial = model._for_rows(past)
                fit(trial, progress=False)
            else:
                trial._take_rows(past)
            with trial._readings(ahead.inputs, ahead.covariates, ahead.noise) as readings:
                bands = restored_bands(readings.mean, readings.stddev, design.transform, shares)
            (x, y), history = (_readings(each, design.transform) for each in (ahead, past))
            forecasts = {"model": bands}
            for method, centre, deviation in _baselines(*history, x, design.seasons):
                forecasts[method] = restored_bands(centre, deviation, None, shares)
            for method, columns in forecasts.items():
                table = pd.DataFrame(columns).assign(x=x.numpy(), y=y.numpy())
                tables.append(table.sort_values("x").assign(method=method, origin=origin))
    return pd.concat(tables, ignore_index=True)


def _readings(rows: Rows, transform: Transform | None) -> tuple[torch.Tensor, torch.Tensor]:
    return rows.inputs[:, 0].cpu(), restored(rows.targets, transform).cpu()


def _windows(rows: Rows, horizon: Series, origins: int) -> Iterator[tuple[float, torch.Tensor]]:
    """Yield each origin that has rows within a horizon after it, and which those are."""
    lengths, times = read_lengths(horizon, "horizon", rows.columns), rows.inputs[:, 0]
    if len(lengths) != 1 or origins < 1:
        raise ValueError("backtest takes one horizon, and at least one origin.")
    # The margin keeps a row that lies on an origin on one side of it, whatever the rounding.
    last, middle = times.max().item() + 1e-6 * lengths[0], times.median().item()
    count = min(origins, int((last - middle) // lengths[0]))
    if not count:
        raise ValueError("The horizon holds more than half of the rows; choose a shorter one.")
    for back in range(count, 0, -1):
        origin = last - back * lengths[0]
        if (is_ahead := (times > origin) & (times <= last - (back - 1) * lengths[0])).any():
            yield origin, is_ahead


def _baselines(
    times: torch.Tensor, y: torch.Tensor, ahead: torch.Tensor, seasons: tuple[Season, ...]
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Yield the mean and the last value at each phase of the longest season that was seen twice.

    Each has the spread of its own past errors, by phase of the shortest season.
    """
    order = times.argsort()
    times, values = times[order], pd.Series(y[order].numpy())
    seen = [each for each in seasons if 2 * each.period <= times[-1] - times[0]]
    longest, shortest = (pick(seen, key=period_of, default=None) for pick in (max, min))
    step = times.unique().diff().median().item()
    count = min(max(round(longest.period / step), 1), _MOST_BINS) if longest else 1
    past, future = (_bins(each, longest, count) for each in (times, ahead))
    hours = min(shortest.knots, _MOST_PHASES) if shortest else 1
    by_phase = values.groupby(past)
    for name, usual, errors in (
        ("seasonal mean", by_phase.mean(), values - by_phase.transform("mean")),
        ("last season", by_phase.last(), by_phase.diff()),
    ):
        centre = np.interp(future, usual.index, usual, period=count)
        squares = (errors**2).groupby(_bins(times, shortest, hours)).mean()
        squares = squares.reindex(_bins(ahead, shortest, hours)).fillna(squares.mean())
        yield name, torch.from_numpy(centre), torch.from_numpy(np.sqrt(squares.to_numpy()))


def _bins(times: torch.Tensor, season: Season | None, count: int) -> np.ndarray:
    return season.cycle(times).bins(count) if season else np.zeros(len(times), int)
