"""The scan of one lengthscale of one series, whose likelihood has many peaks."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from .lengthscales import Lengthscale
from .trials import Searcher, Trial

_MOST_RANGES = 3  # How many times the usual range a sweep may cover.
_LOOK_AHEAD = 0.7  # How far past its best candidate a costly sweep goes, in log lengthscale.
_NARROWEST = 5.0  # A range of log lengthscales below which a sweep has fewer cells.
_TOGETHER = 2  # The cells that share a solve, if their variances are quick to follow.
_LATE_ROUNDS = 3  # Of refining the candidates that a cheaper objective found.
_HIDDEN_PEAK = 15.0  # The nats by which a peak between two candidates may exceed both.
_FROM_LAG_TO_LAG = 400.0  # Divided by the samples in a hat, this many more nats.
_WORTHWHILE = 0.3  # The least gain, in nats, for which a scan evaluates a point.


class Effort(NamedTuple):
    """The cells of a sweep, and the most candidates in each later round."""

    cells: int
    breadth: int


class Stretch(NamedTuple):
    """The log lengthscales to sweep. Past ``affordable``, a sweep goes on only while it gains.

    Peaks are looked for only if a candidate of the sweep scores more than ``least``.
    """

    start: float
    stop: float
    affordable: float
    least: float


class Scan:
    """An even sweep of the range, then rounds of candidates between the best.

    ``scale`` is the column of the kernel's outputscale, if that is known.
    """

    def __init__(self, length: Lengthscale, row: int, effort: Effort, scale: int | None) -> None:
        self._length, self._row, self._scale = length, row, scale
        self._cells, self._breadth = effort
        self._trials: list[Trial] = []
        # From the span of its inputs on, a hat is Brownian motion, with one peak at most.
        span = max(length.high[row] - math.log(2), math.log(length.span[row]))
        self._brownian = span if length.lags else math.inf

    def run(self, point: np.ndarray, stretch: Stretch) -> Searcher[list[Trial]]:
        """Return the peaks, best first. Each candidate has its variances roughly optimised."""
        yield from self._sweep(point, stretch)
        yield from self._settle()
        if max(each.score for each in self._trials) < stretch.least:
            return self._peaks()
        # A season has needles all over, however poor their neighbours are.
        return (yield from self._refine(stretch.stop, [self._breadth // 2, 2, 2, 1, 0, 0]))

    def resume(self, trials: list[Trial]) -> Searcher[list[Trial]]:
        """Do likewise for given candidates, in place of a sweep."""
        self._trials = sorted(trials, key=self._place)
        yield from self._settle()
        if points := self._past_the_best():
            self._trials = sorted(self._trials + (yield points), key=self._place)
        return (yield from self._refine(math.inf, [0] * _LATE_ROUNDS))

    def _refine(self, stop: float, least: list[int]) -> Searcher[list[Trial]]:
        """Add candidates between the best; in each round, at ``least`` so many."""
        points = self._near_span() if stop >= self._length.high[self._row] else []
        for count in least:
            points = points or self._between(stop, count)
            if not points:
                break
            self._trials, points = sorted(self._trials + (yield points), key=self._place), []
            yield from self._settle()
        return self._peaks()

    @property
    def longest(self) -> Trial:
        """The candidate with the longest lengthscale."""
        return self._trials[-1]

    def resolution(self, trial: Trial) -> float:
        """Return the distance from a candidate to the next, in log lengthscale."""
        apart = (abs(self._place(each) - self._place(trial)) for each in self._trials)
        return min([each for each in apart if each] + [0.1])

    def _sweep(self, point: np.ndarray, stretch: Stretch) -> Searcher[None]:
        start, stop, affordable, _ = stretch
        high, usual_high = self._length.high[self._row], self._length.usual_high[self._row]
        stop = min(stop, self._brownian)
        extent = min(usual_high, stop, affordable) - start
        width = max(extent, _NARROWEST) / self._cells
        point = point.copy()
        point[self._length.column] = start
        self._trials = trials = yield [self._moved(point, start)]
        cells = np.arange(start, stop - width / 10, width)[: _MOST_RANGES * self._cells]
        step = 1 if self._scale is None else _TOGETHER
        for lefts in np.split(cells, range(step, len(cells), step)) if len(cells) else ():
            best = max(each.score for each in trials)
            first = next(each for each in trials if each.score >= best - 1)
            if lefts[0] > max(affordable, self._place(first) + _LOOK_AHEAD):
                return
            places = (self._promising(a, min(a + width, stop)) for a in lefts)
            trials += yield [self._moved(trials[-1].restart, place) for place in places]
        if affordable >= high:
            trials += yield [self._moved(trials[-1].restart, high)]

    def _near_span(self) -> list[np.ndarray]:
        """If Brownian motion is about the best, a hat just short of the span may be better."""
        length, row, longest = self._length, self._row, self.longest
        is_good = longest.score > max(each.score for each in self._trials) - 2 * _HIDDEN_PEAK
        if not (is_good and self._place(longest) > self._brownian):
            return []
        places = length.lags[row].near_span(self._cells)
        return [self._moved(longest.restart, place) for place in places]

    def _past_the_best(self) -> list[np.ndarray]:
        """If the best ends a row of nearly equal candidates, the row may rise further."""
        best = max(self._trials, key=lambda each: each.score)
        rivals = [each for each in self._trials if each.score > best.score - _HIDDEN_PEAK]
        steps = [self._place(best) - self._place(each) for each in rivals if each is not best]
        if not steps or min(steps) * max(steps) <= 0 or max(map(abs, steps)) > _LOOK_AHEAD:
            return []
        return [self._moved(best.restart, self._place(best) + max(steps, key=abs))]

    def _settle(self) -> Searcher[None]:
        """Update the variances of the candidates that might yet overtake the best."""
        trials = self._trials
        for _ in range(3):
            best = max(each.score for each in trials)
            due = [
                k
                for k, each in enumerate(trials)
                if each.score < best < each.optimistic_score - _WORTHWHILE
            ]
            due = sorted(due, key=lambda k: -trials[k].optimistic_score)[: self._breadth // 2]
            if not due:
                return
            for k, trial in zip(due, (yield [trials[k].point for k in due]), strict=True):
                trials[k] = trial

    def _between(self, stop: float, least: int) -> list[np.ndarray]:
        """Return a point in each gap that may hide the best peak, and in at least so many."""
        gaps, column, lags = [], self._length.column, self._length.lags
        spacing = lags[self._row].spacing if lags else 0
        best = max(each.score for each in self._trials)
        for left, right in itertools.pairwise(self._trials):
            low, high = self._place(left), self._place(right)
            rise = (high - low) * max(abs(left.gradient[column]), abs(right.gradient[column])) / 2
            rise = max(rise, (high - low) * math.sqrt(max(left.curvature, right.curvature)) / 2)
            better = max(left, right, key=lambda each: each.score)
            if high <= min(stop, self._brownian) and rise > _WORTHWHILE:
                bonus = min(rise, _HIDDEN_PEAK + _FROM_LAG_TO_LAG * spacing / math.exp(high))
                is_likely = (left.score + right.score) / 2 + bonus > best
                gaps.append((better.score + bonus, is_likely, low, high, better))
        gaps.sort(key=lambda gap: -gap[0])
        return [
            self._moved(better.restart, self._promising(*np.linspace(low, high, 9)[[1, -2]]))
            for rank, (_, is_likely, low, high, better) in enumerate(gaps)
            if is_likely or rank < least
        ][: self._breadth]

    def _peaks(self) -> list[Trial]:
        """Return the candidates that do not lie on the slope of a better neighbour."""
        column, beaten = self._length.column, set()
        for k, (left, right) in enumerate(itertools.pairwise(self._trials)):
            if left.score < right.score and left.gradient[column] >= 0:
                beaten.add(k)
            elif right.score <= left.score and right.gradient[column] <= 0:
                beaten.add(k + 1)
        peaks = [each for k, each in enumerate(self._trials) if k not in beaten]
        return sorted(peaks, key=lambda each: -each.score)

    def _promising(self, low: float, high: float) -> float:
        lags = self._length.lags
        return lags[self._row].best(low, high) if lags else (low + high) / 2

    def _moved(self, point: np.ndarray, place: float) -> np.ndarray:
        point = point.copy()
        if self._scale is not None:
            # For a long hat, only the ratio of its scale to its length is well determined.
            point[self._scale] += place - point[self._length.column]
        point[self._length.column] = place
        for column, distance in self._length.followers.items():
            point[column] = place + distance
        return point

    def _place(self, trial: Trial) -> float:
        return trial.point[self._length.column]
