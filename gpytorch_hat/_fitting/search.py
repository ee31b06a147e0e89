"""The order in which ``fit`` scans and climbs one objective."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from .lengthscales import Lengthscale
from .objective import Objective
from .optimizers import OnStep, Step, adam, initial_variances, lbfgs, mackay_update, step_sizes
from .scan import Effort, Scan, Stretch
from .trials import Request, Trial, layers, mackay_trials, run_together

Method = Literal["scan", "lbfgs", "adam"]

ADAM_STEPS = 200
_SHORT_SERIES = 1000  # Up to here, many peaks are within a few nats, and are cheap to try.
_MIDDLING = 2500  # From here on, needles are many and narrow.
_THOROUGH, _WIDE, _USUAL, _LEAST = Effort(32, 12), Effort(20, 20), Effort(14, 6), Effort(10, 4)
_POLISHED = 4
_HOPELESS = 20.0  # Nats behind the best from which a peak is not worth polishing.
_FEW_VARIANCES = 2  # More compete for the same observations, and need L-BFGS to sort them out.
_MOST_GROWTH = 0.7  # Of the logarithm of a costly lengthscale, in one climb.
# A solve costs about n times the square of the samples that a product, or the second-longest hat,
# spans. These allow any length at 2,000 observations, and fall smoothly to 32 samples at 22,000.
_SHORT_HAT, _SECOND_HAT_BUDGET = 32, 1.6e10


class Search:
    """Searches an objective, which keeps the best point; ``on_step`` follows each local step."""

    long_series = 16_000  # Rows from which a series is scanned in views.
    _scale_column: int | None = None  # That of the outputscale, if a scan should move it along.

    def __init__(
        self,
        objective: Objective,
        lengthscales: Sequence[Lengthscale],
        on_step: OnStep | None = None,
    ) -> None:
        # Hats are scanned from the shortest, and the longest after all other lengthscales.
        hats = [length for length in lengthscales if length.lags]
        hats.sort(key=lambda length: objective.best_point[0, length.column])
        others = [length for length in lengthscales if not length.lags]
        self.objective, self.lengthscales = objective, hats[:-1] + others + hats[-1:]
        self._columns = [length.column for length in self.lengthscales]
        self._on_step = on_step or (lambda point: None)
        self.longest: list[Trial] = []  # Each series' last candidate in the latest scan.
        # The step of each lengthscale that L-BFGS starts with, in its logarithm.
        self.widths = np.full((objective.coordinates.rows, len(lengthscales)), 0.1)

    def evaluate(self, requests: Sequence[Request]) -> list[Trial]:
        """Return a trial of each point."""
        return mackay_trials(self.objective, requests)

    def climb_locally(self, method: Method) -> None:
        """Go from the objective's best point to the nearest peak."""
        step = initial_variances(self.objective, self.objective.best_point)
        if untrained := [each for each in self.lengthscales if each.lags and each.is_untrained]:
            # From the kernel's own start, a signal that changes every few rows passes for noise.
            initial_variances(self.objective, _shortened(step.point, untrained))
            step = self._best()
        if method == "adam":
            return adam(self.objective, step.point, ADAM_STEPS, self._on_step)
        self._converge(step)

    def refine(self, point: np.ndarray) -> None:
        """Climb briefly from the optimum of a cheaper copy of the objective."""
        self._lbfgs(mackay_update(self.objective, point), 20)

    def scan(
        self, shares: tuple[float, float] = (0, np.inf), least: np.ndarray | float = -np.inf
    ) -> list[Trial]:
        """Return each series' best peaks, with lengthscales between ``shares`` of their spans.

        A series whose sweep stays below its ``least`` score is searched no further.
        """
        point, peaks = self._first_point(), []
        for k, length in enumerate(self.lengthscales):
            with np.errstate(divide="ignore"):
                ends = np.log(np.outer(shares, length.span)).clip(length.low, length.high)
            limits = np.broadcast_arrays(*ends, self._affordable(length, point), least)
            stretches = map(Stretch, *limits)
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
        """Climb the peaks that may end within ``margin`` of the best, and return their tops."""
        objective, tops = self.objective, list[Request]()
        for point, chosen in layers(objective, sorted(peaks, key=lambda peak: -peak.score)):
            step = mackay_update(objective, point)
            if not tops or np.any(step.optimistic_score > objective.best_value - _HOPELESS):
                point = self._lbfgs(step, 15)
                tops += [Request(row, point[row]) for row in chosen]
        return self.evaluate(tops)

    def finish(self, peaks: Sequence[Trial]) -> None:
        """Leave the top of the best peak as the objective's best point."""
        self.polish(peaks)
        self._converge(self._best())

    @property
    def _is_thorough(self) -> bool:
        """Whether the objective has all of a series that is long, but too short for views."""
        count = self.objective.targets.size(-1)
        return count == self.lengthscales[0].size and _MIDDLING < count < self.long_series

    def _first_point(self) -> np.ndarray:
        objective, start = self.objective, self.objective.best_point
        objective(start)
        # A series is scanned from its short end, and a long lengthscale would hide a bad mean.
        hats = [length for length in self.lengthscales if length.lags]
        step = initial_variances(objective, _shortened(start, hats))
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
        if len(self._columns) > 1:
            effort = _USUAL if length.lags else _LEAST
        elif self.objective.targets.size(-1) >= self.long_series:
            effort = _LEAST
        elif self._is_thorough:
            effort = _THOROUGH
        else:
            effort = _WIDE if length.size <= _SHORT_SERIES else _USUAL
        return Scan(length, row, effort, self._scale_column)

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


def _shortened(point: np.ndarray, hats: Sequence[Lengthscale]) -> np.ndarray:
    """Return a copy with these hats at twice their bounds."""
    point = point.copy()
    for length in hats:
        point[:, length.column] = length.low + np.log(2)
    return point
