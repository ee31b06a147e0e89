"""The order in which ``fit`` scans and climbs one objective."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

import numpy as np

from .lengthscales import Lengthscale
from .objective import Objective
from .optimizers import OnStep, Step, adam, initial_variances, lbfgs, mackay_update, step_sizes
from .plain import PlainSeries
from .scan import Scan, Stretch, climb
from .trials import Request, Searcher, Trial, layers, mackay_trials, run_together

Method = Literal["scan", "lbfgs", "adam"]

ADAM_STEPS = 200
_MIDDLING, LONG_SERIES = 2500, 16_384
_SHORT_SERIES = 1000  # Up to here, many peaks are within a few nats, and are cheap to try.
# The cells of a sweep and the breadth of each later round, for a lengthscale that is alone.
_THOROUGH_SCAN, _SHORT_SCAN, _LONG_SCAN, _LEAST_SCAN = (32, 12), (20, 20), (14, 6), (10, 4)
_POLISHED = 4
_BLURRED = 2.0  # The noise, over what the Brownian motion gains in a sample.
_SHARP = 0.3  # The curvature of a peak, in nats for each sample squared.
_HOPELESS = 20.0  # Nats behind the best from which a peak is not worth polishing.
_FEW_VARIANCES = 2  # More compete for the same observations, and need L-BFGS to sort them out.
_MOST_GROWTH = 0.7  # Of the logarithm of a costly lengthscale, in one climb.
# A solve costs about n times the square of the samples that a product, or the second-longest hat,
# spans. These allow any length at 2,000 observations, and fall smoothly to 32 samples at 22,000.
_SHORT_HAT, _SECOND_HAT_BUDGET = 32, 1.6e10


class Search:
    """Searches an objective, which keeps the best point; ``on_step`` follows each local step."""

    def __init__(
        self,
        objective: Objective,
        lengthscales: Sequence[Lengthscale],
        on_step: OnStep = lambda point: None,
    ) -> None:
        # Hats are scanned from the shortest, and the longest after all other lengthscales.
        hats = [length for length in lengthscales if length.lags]
        hats.sort(key=lambda length: objective.best_point[0, length.column])
        others = [length for length in lengthscales if not length.lags]
        self.objective, self.lengthscales = objective, hats[:-1] + others + hats[-1:]
        self._columns = [length.column for length in self.lengthscales]
        self._on_step, self._plain = on_step, None
        if len(hats) == len(lengthscales) == 1 and not objective.targets.isnan().any():
            self._plain = PlainSeries.of(objective, hats[0].column)
        self.evaluate = self._plain or partial(mackay_trials, objective)
        self.longest: list[Trial] = []  # Each series' last candidate in the latest scan.
        # The step of each lengthscale that L-BFGS starts with, in its logarithm.
        self.widths = np.full((objective.coordinates.rows, len(lengthscales)), 0.1)

    def climb_locally(self, method: Method) -> None:
        """Go from the objective's best point to the nearest peak."""
        step = initial_variances(self.objective, self.objective.best_point)
        if method == "adam":
            return adam(self.objective, step.point, ADAM_STEPS, self._on_step)
        self._converge(step)

    def refine(self, point: np.ndarray) -> None:
        """Climb briefly from the optimum of a cheaper copy of the objective."""
        self._lbfgs(mackay_update(self.objective, point), 20)

    def scan(
        self, shares: tuple[float, float] = (0, np.inf), least: np.ndarray | float = -np.inf
    ) -> list[Trial]:
        """Return each series' best peaks, with lengthscales between ``shares`` of their spans."""
        point, peaks = self._first_point(), []
        for k, length in enumerate(self.lengthscales):
            with np.errstate(divide="ignore"):
                ends = np.log(np.outer(shares, length.span)).clip(length.low, length.high)
            stretches = map(Stretch, *ends, self._affordable(length, point), least + 0 * ends[0])
            scans = [self._new_scan(length, row) for row in range(len(point))]
            searches = list(enumerate(map(Scan.run, scans, point, stretches)))
            peaks = run_together(self.evaluate, searches)
            point = np.stack([each[0].restart for each in peaks])
            self.widths[:, k] = [
                scan.resolution(p[0]) for scan, p in zip(scans, peaks, strict=True)
            ]
            self.longest = [scan.longest for scan in scans]
        return [peak for each in peaks for peak in each[:_POLISHED]]

    def resume(self, points: Sequence[Request]) -> list[Trial]:
        """Return the best peaks among and between the points that a cheaper objective found."""
        trials, (length, *others) = self.evaluate(points), self.lengthscales
        if others:
            return trials
        searches = [
            (row, self._new_scan(length, row).resume([each for each in trials if each.row == row]))
            for row in range(self.objective.coordinates.rows)
        ]
        return [peak for each in run_together(self.evaluate, searches) for peak in each[:_POLISHED]]

    def polish(self, peaks: Sequence[Trial], margin: float = 0.0) -> list[Trial]:
        """Climb the peaks that may end within ``margin`` of the best; return them, best first."""
        objective = self.objective
        if self._plain:
            climbs = [(peak.row, self._newton(peak, margin)) for peak in peaks]
            peaks = run_together(self._evaluate_and_report, climbs)
        else:
            ends = []
            for point, chosen in layers(objective, sorted(peaks, key=lambda peak: -peak.score)):
                step = mackay_update(objective, point)
                if not ends or np.any(step.optimistic_score > objective.best_value - _HOPELESS):
                    point = self._lbfgs(step, 15)
                    ends += [Request(row, point[row]) for row in chosen]
            peaks = self.evaluate(ends)
        return sorted(peaks, key=lambda peak: -peak.score)

    def finish(self, peaks: Sequence[Trial]) -> None:
        """Leave the top of the best peak as the objective's best point."""
        peaks = self.polish(peaks)
        if not self._plain:
            return self._converge(self._best())
        peaks += self.polish(self._grid_neighbours(peaks))
        # A last, small step of Newton's needs no check.
        for peak in peaks:
            if peak.optimistic_score - peak.score < 20 * self._tolerance:
                self.objective.record([peak.row], peak.point[None], [peak.score])
        self._on_step(self.objective.best_point)

    def _grid_neighbours(self, peaks: Sequence[Trial]) -> list[Trial]:
        """Look for other peaks beside each series' best, since a grid has a kink at each whole lag."""
        assert self._plain
        (scale, noise, column, _), requests = self._plain.columns, []
        best = {peak.row: peak.point for peak in reversed(peaks)}
        for peak in (each for each in peaks if each.point is best[each.row]):
            lags, point = self.lengthscales[0].lags[peak.row], peak.point
            sample = lags.spacing / np.exp(point[column])
            places = lags.around(point[column]) if peak.curvature * sample**2 > _SHARP else []
            # Noise blurs all that lies between two whole lags.
            is_blurred = np.exp(point[noise] - point[scale]) > _BLURRED * sample
            for place in places[:1] if is_blurred else places:
                requests.append(
                    Request(peak.row, np.where(np.arange(len(point)) == column, place, point))
                )
        return [
            each
            for each in self.evaluate(requests)
            if each.gradient[column] * (each.point[column] - best[each.row][column]) > 0
            or each.score > self.objective.best_value[each.row] - self._tolerance
        ]

    @property
    def _is_thorough(self) -> bool:
        """Whether all the rows are so few that a wider search is cheap, yet no view has been."""
        count = self.objective.targets.size(-1)
        return count == self.lengthscales[0].size and _MIDDLING < count < LONG_SERIES

    @property
    def _tolerance(self) -> float:
        return float(np.clip(1e-6 * self.objective.targets.size(-1), 0.002, 0.05))

    def _newton(self, peak: Trial, margin: float) -> Searcher[Trial]:
        objective, (column,) = self.objective, self._columns
        limits = (bound[peak.row, column] for bound in objective.coordinates.bounds)

        doubt = 2 * _HOPELESS if self._is_thorough else 0

        def rival() -> float:
            return objective.best_value[peak.row] - margin - 1

        return climb(peak, column, (*limits,), self._tolerance + margin / 100, rival, doubt)

    def _evaluate_and_report(self, requests: Sequence[Request]) -> list[Trial]:
        trials = self.evaluate(requests)
        if trials:
            self._on_step(self.objective.best_point)
        return trials

    def _first_point(self) -> np.ndarray:
        objective, start = self.objective, self.objective.best_point.copy()
        if self._plain:
            return objective.fresh_variances(start)
        objective(start)
        # A series is scanned from its short end, and a long lengthscale would hide a bad mean.
        for length in self.lengthscales:
            if length.lags:
                start[:, length.column] = length.low + np.log(2)
        step = initial_variances(objective, start)
        if objective.coordinates.is_variance.sum() > _FEW_VARIANCES:
            self._lbfgs(step, 30, hold_lengthscales=True)
            step = self._best()
        return step.restart

    def _affordable(self, length: Lengthscale, point: np.ndarray) -> np.ndarray:
        """Return the log lengthscale up to which a scan tries every cell.

        That is all of its range for a plain hat, unless another is long already.
        """
        samples = max(_SHORT_HAT, _SECOND_HAT_BUDGET / length.size**2)
        others = [each.column for each in self.lengthscales if each.lags and each is not length]
        if length.is_costly and samples < length.size:
            limit = np.log(samples * length.span / length.size)
        elif length.lags and others:
            limit = np.log([samples * lags.spacing for lags in length.lags])
            limit = np.where(point[:, others].max(-1) > limit, limit, np.inf)
        else:
            return length.high
        return np.minimum(length.high, np.maximum(limit, length.low + 1))

    def _new_scan(self, length: Lengthscale, row: int) -> Scan:
        effort = _SHORT_SCAN if length.size <= _SHORT_SERIES else _LONG_SCAN
        effort = _THOROUGH_SCAN if self._is_thorough else effort
        effort = _LEAST_SCAN if self.objective.targets.size(-1) >= LONG_SERIES else effort
        if len(self._columns) > 1:
            effort = _LONG_SCAN if length.lags else _LEAST_SCAN
        return Scan(length, row, *effort, self._plain.columns.scale if self._plain else None)

    def _converge(self, step: Step) -> None:
        self._lbfgs(step, 50 * len(self._columns) or 100)
        if self._columns:  # A peak may be a kink, where a run stalls before the variances are done.
            self._lbfgs(self._best(), 20, hold_lengthscales=True)

    def _lbfgs(self, origin: Step, evaluations: int, hold_lengthscales: bool = False) -> np.ndarray:
        objective = self.objective
        sizes = step_sizes(objective, origin)
        sizes[:, self._columns] = 0 if hold_lengthscales else self.widths
        start = np.where(objective.coordinates.is_noise, origin.point, origin.restart)
        # One long step of a line search could make a sparse product dense.
        ceiling = np.full_like(start, np.inf)
        for length in self.lengthscales:
            if length.is_costly:
                limit = self._affordable(length, start)
                grown = np.maximum(limit, start[:, length.column] + _MOST_GROWTH)
                ceiling[:, length.column] = np.where(grown < length.high, grown, np.inf)
        return lbfgs(objective, start, sizes, evaluations, self._on_step, ceiling)

    def _best(self) -> Step:
        return mackay_update(self.objective, self.objective.best_point)
