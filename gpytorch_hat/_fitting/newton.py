"""The search of a plain series, which climbs by Newton's steps in place of L-BFGS."""

from collections.abc import Sequence

import numpy as np

from .lengthscales import Lengthscale
from .objective import Objective
from .optimizers import OnStep
from .plain import PlainSeries
from .search import Search
from .trials import Request, Searcher, Trial, best_of_each, run_together

_MOST_STEPS = 14
_LONGEST_MOVE = 0.5  # In log lengthscale.
_DOUBT = 40.0  # The nats by which a thorough search allows a peak to be better than it looks.
_SETTLED = 20  # Up to so many tolerances, the gain of a step in the variances needs no check.
_SHARP = 0.3  # The curvature, in nats for a sample squared, from which whole lags matter.
_BLURRED = 2.0  # The noise, over what Brownian motion gains in a sample, that hides the rest.


def new_search(
    objective: Objective, lengthscales: Sequence[Lengthscale], on_step: OnStep | None = None
) -> Search:
    """Return the quickest search that suits an objective."""
    is_one_hat = len(lengthscales) == 1 and lengthscales[0].lags
    if is_one_hat and (series := PlainSeries.of(objective, lengthscales[0].column)):
        return NewtonSearch(series, objective, lengthscales, on_step)
    return Search(objective, lengthscales, on_step)


class NewtonSearch(Search):
    """All the peaks of all the series are climbed side by side."""

    long_series = 50_000

    def __init__(
        self,
        series: PlainSeries,
        objective: Objective,
        lengthscales: Sequence[Lengthscale],
        on_step: OnStep | None,
    ) -> None:
        super().__init__(objective, lengthscales, on_step)
        self._series, self._column = series, series.columns.length
        self._scale_column = series.columns.scale
        self._tolerance = float(np.clip(1e-6 * objective.targets.size(-1), 0.002, 0.05))

    def evaluate(self, requests: Sequence[Request]) -> list[Trial]:
        return self._series.trials(requests) if requests else []

    def polish(self, peaks: Sequence[Trial], margin: float = 0.0) -> list[Trial]:
        def step(requests: Sequence[Request]) -> list[Trial]:
            if trials := self.evaluate(requests):
                self._on_step(self.objective.best_point)
            return trials

        return run_together(step, [(peak.row, self._climb(peak, margin)) for peak in peaks])

    def finish(self, peaks: Sequence[Trial]) -> None:
        peaks = self.polish(peaks)
        peaks += self.polish(self._neighbours(best_of_each(peaks)))
        for peak in best_of_each(peaks).values():
            if peak.optimistic_score - peak.score < _SETTLED * self._tolerance:
                self.objective.record([peak.row], peak.point[None], [peak.score])
        self._on_step(self.objective.best_point)

    def _first_point(self) -> np.ndarray:
        return self.objective.fresh_variances(self.objective.best_point)

    def _neighbours(self, best: dict[int, Trial]) -> list[Trial]:
        """Find other peaks beside the best, since a grid has a kink at each whole lag."""
        (scale, noise, column, _), requests = self._series.columns, []
        for row, peak in best.items():
            lags = self.lengthscales[0].lags[row]
            sample = lags.spacing / np.exp(peak.point[column])
            places = lags.around(peak.point[column]) if peak.curvature * sample**2 > _SHARP else []
            is_blurred = np.exp(peak.point[noise] - peak.point[scale]) > _BLURRED * sample
            for place in places[:1] if is_blurred else places:
                requests.append(Request(row, self._moved(peak, place - peak.point[column])))

        def is_apart(trial: Trial) -> bool:
            away = trial.point[column] - best[trial.row].point[column]
            return away * trial.gradient[column] > 0 or trial.score > best[trial.row].score

        return list(filter(is_apart, self.evaluate(requests)))

    def _climb(self, best: Trial, margin: float) -> Searcher[Trial]:
        """Climb until little is left to gain, or too little to come within ``margin`` of the best.

        Steps are Newton's, made bolder if they fall short. Once a trial lies ``beyond`` the peak,
        they come from the cubic through the two.
        """
        column, tolerance = self._column, self._tolerance + margin / 100
        beyond, boldness, stride = None, 1.0, 0.0
        for step in range(_MOST_STEPS):
            slope, unsettled = best.gradient[column], best.optimistic_score - best.score
            move, gain = self._cubic(best, beyond) if beyond else self._newton(best, boldness)
            hope = best.optimistic_score + 4 * gain + _DOUBT * (self._is_thorough and step < 2)
            is_done = gain < tolerance and unsettled < _SETTLED * tolerance
            if hope < self.objective.best_value[best.row] - margin - 1 or (is_done and not stride):
                break
            if is_done:  # The slope was longer than it looked, so this may be a ripple on it.
                move = stride
            elif unsettled > _SETTLED * max(gain / 2, tolerance):
                move = 0.0
            (trial,) = yield [self._moved(best, move)]
            turn = trial.gradient[column] / slope if slope else 0
            if not move:
                best, beyond = trial, beyond if turn > 0 else None
            elif trial.score <= best.score:
                beyond, stride = trial if move * slope > 0 else beyond, 0.0
            else:
                stride = move if boldness > 2 else 0.0
                boldness /= max(1 - turn, 0.25) if turn >= 0 else 1
                best, beyond = trial, best if turn < 0 else beyond
        return best

    def _newton(self, trial: Trial, boldness: float) -> tuple[float, float]:
        """Return a move within the bounds, and what it should gain."""
        coordinates, at = self.objective.coordinates, (trial.row, self._column)
        place, slope = trial.point[self._column], trial.gradient[self._column]
        low = max(coordinates.lower[at] - place, -_LONGEST_MOVE)
        high = min(coordinates.upper[at] - place, _LONGEST_MOVE)
        move = min(max(boldness * slope / trial.curvature, low), high)
        return move, slope * move / 2

    def _cubic(self, near: Trial, far: Trial) -> tuple[float, float]:
        """Return the move to the peak of the cubic through two trials, and the gain there."""
        width = far.point[self._column] - near.point[self._column]
        start, end = (width * each.gradient[self._column] for each in (near, far))
        rise, shares = max(far.score - near.score, -1e30), np.linspace(0.04, 0.9, 44)
        gains = np.polyval([start + end - 2 * rise, 3 * rise - 2 * start - end, start, 0], shares)
        return width * shares[gains.argmax()], max(gains.max(), 0.02 * start)

    def _moved(self, trial: Trial, move: float) -> np.ndarray:
        point = trial.point.copy()
        point[self._column] += move
        return point
