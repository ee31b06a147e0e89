"""Finds a season that a model has left in its residuals.

A periodogram nominates frequencies. Each is then tested exactly: with ``a = C^-1 r`` and a sine and
cosine ``F``, the score ``a^T F (F^T C^-1 F)^-1 F^T a`` is chi-squared if the model is right. A
hat's own spectrum has sharp dips, which the periodogram alone would take for seasons.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from .wording import NAMED_PERIODS

_NOMINEES = 10
_LEAST_CYCLES = 4
_PADDING = 2  # Of the periodogram.
_NEIGHBOURS = 24  # The independent frequencies whose median a peak is compared with.
_CHANCE = 1e-3  # That some frequency passes under the right model.
_LEAST_SHARE = 0.01  # Of the residuals' variance, for a season to matter.
_LEAST_WEEKLY = 0.2
_MOST_HARMONIC = 28


def nominate(times: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the frequencies at which the periodogram of sorted rows stands out."""
    strays = len(times) // 200
    times, weights = (each[strays : len(each) - strays] for each in (times, weights))
    span, gaps = times[-1] - times[0], np.diff(times)
    if len(times) < 4 * _LEAST_CYCLES or not span:
        return np.empty(0)
    gaps = gaps[gaps > 0]
    step = max(float(np.median(gaps[:: 1 + len(gaps) // 5000])), span / (4 * len(times)))
    series = np.bincount(np.rint((times - times[0]) / step).astype(int), weights)
    size = fft.next_fast_len(_PADDING * len(series), real=True)
    power = np.abs(fft.rfft(series, size)) ** 2

    width = min(_PADDING * _NEIGHBOURS, len(power))
    blocks = power[: len(power) // width * width].reshape(-1, width)[:, ::_PADDING]
    usual = np.interp(np.arange(len(power)) / width - 0.5, range(len(blocks)), np.median(blocks, 1))
    ratios = power * math.log(2) / np.maximum(usual, 1e-300)
    peaks = np.flatnonzero(ratios[:-1] > math.log(len(series)) + 2)
    peaks = peaks[peaks >= _LEAST_CYCLES * size * step / span]
    peaks = peaks[(power[peaks] > power[peaks - 1]) & (power[peaks] >= power[peaks + 1])]
    peaks = peaks[np.argsort(-ratios[peaks])[:_NOMINEES]]
    # A nominee must also be large enough to matter, which saves most long series the exact test.
    peaks = peaks[ratios[peaks].sum() >= np.full(len(peaks), _LEAST_SHARE * len(times) / 8)]
    before, at, after = (np.sqrt(power[peaks + k]) for k in (-1, 0, 1))
    return (peaks + (after - before) / (2 * (2 * at - before - after))) / (size * step)


def scores(
    times: Tensor, weights: Tensor, frequencies: Tensor, solve: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the scores of ``(*batch, k)`` frequencies, for ``(*batch, n)`` rows."""
    turns = (times - times[..., :1]).unsqueeze(-1) * frequencies.unsqueeze(-2)
    waves = torch.cat([(2 * torch.pi * turns).cos(), (2 * torch.pi * turns).sin()], -1)
    loads, gram = (weights.unsqueeze(-2) @ waves).squeeze(-2), waves.mT @ solve(waves)
    (u, v), (uu, vv) = (each.chunk(2, -1) for each in (loads, gram.diagonal(0, -2, -1)))
    uv = gram.diagonal(frequencies.size(-1), -2, -1)
    determinant = (uu * vv - uv.square()).maximum(1e-6 * (uu + vv).square())
    return (u.square() * vv - 2 * u * v * uv + v.square() * uu) / determinant


def strongest_period(
    frequencies: np.ndarray, scores: np.ndarray, rows: int, span: float, is_time: bool
) -> tuple[float, float] | None:
    """Return the period whose harmonics pass the test, and their share of the residuals."""
    passes = scores > 2 * math.log(rows / _CHANCE)
    frequencies, scores = frequencies[passes], scores[passes]
    if not passes.any():
        return None
    strongest = frequencies[scores.argmax()]
    counts = np.arange(1, max(min(_MOST_HARMONIC, int(strongest * span / 3)), 1) + 1)
    bases = (strongest / counts)[:, None]
    harmonics = np.rint(frequencies / bases)
    tolerance = 0.25 / span * np.hypot(1, frequencies / strongest)
    covered = (np.abs(frequencies - harmonics * bases) < tolerance) @ scores
    count = counts[np.argmax(covered >= 0.9 * covered.max())]
    if covered[count - 1] < _LEAST_SHARE * rows:
        return None
    period = count / strongest
    slack = period * 0.3 / (span * strongest)
    rounded = next(each for each in _round_periods(period, is_time) if abs(each - period) <= slack)
    return rounded, min(covered[count - 1] / rows, 1.0)


def weekly_share(times: np.ndarray, anomalies: np.ndarray, day: float) -> float | None:
    """Return the share of the anomalies that recurs after seven days, if it surely does.

    A seasonal model takes weekends for unruly spells, and follows them so well that its residuals
    may show no period. Anomalies that merely fade are more alike after four days than after seven.
    """
    (week, pairs), (between, _) = (_correlation(times, anomalies, k * day) for k in (7, 4))
    days = len(np.unique(times[pairs] // day))
    return week if week > _LEAST_WEEKLY and (week - between) * math.sqrt(days) > 4.5 else None


def _correlation(times: np.ndarray, values: np.ndarray, lag: float) -> tuple[float, np.ndarray]:
    """Return the correlation of rows that are about a lag apart, and the earlier of each pair."""
    tolerance = lag / 400
    later = times.searchsorted(times + lag - 1e-6 * tolerance).clip(max=len(times) - 1)
    earlier = np.flatnonzero(np.abs(times[later] - times - lag) <= tolerance)
    if len(earlier) < 2:
        return 0.0, earlier
    (first, both), (_, second) = np.cov(values[earlier], values[later[earlier]])
    return both / max(math.sqrt(first * second), 1e-300), earlier


def _round_periods(period: float, is_time: bool) -> Iterable[float]:
    """Yield ever less round periods near one, and then itself."""
    unit = 1.0
    if is_time:
        yield from NAMED_PERIODS.values()
        unit = next((each for each in (86_400.0, 3600.0, 60.0) if period >= each), 1.0)
    yield from (unit * float(f"{period / unit:.{digits}g}") for digits in range(2, 9))
    yield period
