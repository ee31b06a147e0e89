"""Searches for the largest ratio of posterior to prior variance.

A search is a generator: it yields points of shape ``(m, d)`` and is sent their ratios. That
lets the members of a batch share each prediction. The first ``SAMPLE`` points that a search
yields are spread evenly over its region.
"""

from collections.abc import Generator, Sequence

import numpy as np
from scipy.stats import qmc

from .._kernels.gaps import Gaps

SAMPLE = 256

Search = Generator[np.ndarray, np.ndarray, None]


def search_line(gaps: Gaps, lengthscales: Sequence[float], thorough: bool) -> Search:
    """Search the gaps that are not outages: their midpoints, then the worst of them in full.

    Under hats the variance is a quadratic between the points ``x_k`` and ``x_k +- l``, so
    three values on each such piece give its exact peak.
    """
    inside = np.flatnonzero(~gaps.is_outage)
    starts, widths = gaps.points[inside], gaps.widths[inside]
    if not len(inside):
        starts, widths = gaps.points[:1], np.zeros(1)
    # Golden-ratio steps cannot fall in step with a regular grid.
    along = (np.arange(1, SAMPLE + 1) * (5**0.5 - 1) / 2) % 1 * widths.sum()
    owner = np.searchsorted(widths.cumsum()[:-1], along)
    sample = starts[owner] + along - (widths.cumsum() - widths)[owner]

    outages = np.flatnonzero(gaps.is_outage)
    shores = gaps.points[np.concatenate([[0, -1], outages, outages + 1])]
    if not thorough:
        widest = np.union1d(_largest(widths, SAMPLE), owner)
        starts, widths, shores = starts[widest], widths[widest], shores[:SAMPLE]
    ratios = yield np.concatenate([sample, starts + widths / 2, shores])[:, None]

    worst = np.sort(_largest(ratios[SAMPLE:][: len(starts)], 300 if thorough else 32))
    starts, stops = starts[worst], starts[worst] + widths[worst]
    if lengthscales:
        kinks = np.concatenate([gaps.points + sign * l for l in lengthscales for sign in (-1, 1)])  # noqa: E741
        kinks = kinks[_within(kinks, starts, stops)]
        kinks = kinks if thorough else kinks[:: 1 + len(kinks) // (4 * SAMPLE)]
    else:
        kinks = np.linspace(starts, stops, 5).ravel()
    edges = np.unique(np.concatenate([starts, stops, kinks]))
    middles = (edges[:-1] + edges[1:]) / 2
    pieces = np.flatnonzero(_within(middles, starts, stops))
    ratios = yield np.concatenate([edges, middles[pieces]])[:, None]

    left, right, centre = ratios[pieces], ratios[pieces + 1], ratios[len(edges) :]
    slope, bend = (right - left) / 2, np.maximum(2 * centre - left - right, 1e-300)
    shift = np.clip(slope, -bend, bend) / bend  # The parabola's peak, from -1 to 1.
    best = _largest(centre + slope * shift - bend * shift**2 / 2, 2)
    peaks = middles[pieces] + shift * np.diff(edges)[pieces] / 2
    yield np.append(peaks[best], edges[0])[:, None]


def search_box(lower: np.ndarray, upper: np.ndarray) -> Search:
    """Search a box: an even sample and some corners, then ever closer around the worst points."""
    random = np.random.default_rng(0)
    even = qmc.Sobol(len(lower), seed=random).random(SAMPLE)
    points = np.concatenate([even, np.unique(even[:64].round(), axis=0)])
    ratios = yield lower + points * (upper - lower)
    for radius in (0.2, 0.06, 0.02, 0.005):
        centres = points[_largest(ratios, 8)]
        steps = radius * random.normal(size=(16, *centres.shape))
        points = np.concatenate([centres, *np.clip(centres + steps, 0, 1)])
        ratios = yield lower + points * (upper - lower)


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    if len(values) <= count:
        return np.arange(len(values))
    return np.argpartition(values, -count)[-count:]


def _within(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    before = np.searchsorted(starts, values) - 1
    return (before >= 0) & (values < stops[before])
