"""The order in which ``fit`` scans and climbs, and the scan of one lengthscale with many peaks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
from gpytorch.models import ExactGP

from .._kernels.periodic import PeriodicHatKernel
from .lengthscales import Lengthscale
from .objective import Objective
from .optimizers import Step, adam, initial_variances, lbfgs, mackay_update, step_sizes

_ZOOMS = (6, 4, 2)  # How many of the best candidates each round looks around.
_NEIGHBOURS = (-2, -1, 1, 2)
_MOST_RANGES = 3  # How many times the usual range a scan may cover.
_LOOK_AHEAD = 0.7  # How far past its best candidate a costly scan goes, in log lengthscale.
_SHORT_SERIES = 1000  # Up to here, a finer scan still takes only a second or two.
_POLISHED = 3
_HOPELESS = 20.0  # Nats behind the best from which a peak is not worth polishing.
_FEW_VARIANCES = 2  # More compete for the same observations, and need L-BFGS to sort them out.
_MOST_GROWTH = 0.7  # Of the logarithm of a costly lengthscale, in one climb.
_ADAM_STEPS = 200


class Scan:
    """Candidates for one column of the coordinates, each with its variances roughly optimised.

    All series of a batch advance together, each with candidates of its own.
    """

    def __init__(self, objective: Objective, length: Lengthscale) -> None:
        self._objective, self._length, self._column = objective, length, length.column
        self._rows = np.arange(objective.coordinates.rows)
        self._steps: list[Step] = []
        self.width = np.zeros(len(self._rows))  # The resolution reached, in log lengthscale.

    def run(self, start: Step, cells: int, affordable: np.ndarray) -> None:
        """Cover the usual range with ``cells`` and any more as finely, then zoom in on the best.

        Beyond ``affordable``, the scan goes on only while its latest candidates are the best.
        """
        length = self._length
        low, high = length.low, length.high
        self._steps, self.width = [start], (np.minimum(length.usual_high, affordable) - low) / cells
        step = self._try(start.restart, low, snap=False)
        for cell in range(_MOST_RANGES * cells):
            centre = low + (cell + 0.5) * self.width
            is_due = centre < high
            if np.any(centre > affordable):
                scores = np.stack([each.score for each in self._steps[1:]])
                best = (scores >= scores.max(0) - 1).argmax(0)  # The first within a nat.
                is_due &= centre < np.maximum(affordable, low + best * self.width + _LOOK_AHEAD)
            if not is_due.any():
                break
            step = self._try(step.restart, np.where(is_due, centre, step.point[:, self._column]))
        for count in _ZOOMS:
            self._update_promising(cells // 5)
            leaders = self.leaders(max(1, count * cells // 64))
            self.width = self.width / 3
            for leader in leaders:
                for offset in _NEIGHBOURS:
                    self._try(leader.point, leader.point[:, self._column] + offset * self.width)

    def leaders(self, count: int) -> list[Step]:
        """Return the best candidates that lie at least one cell apart, best first."""
        table = Step(*map(np.stack, zip(*self._steps, strict=True)))
        scores, places = table.score.copy(), table.point[..., self._column]
        chosen = []
        for _ in range(count):
            best = scores.argmax(0)
            chosen.append(Step(*(field[best, self._rows] for field in table)))
            scores[np.abs(places - places[best, self._rows]) <= 0.7 * self.width] = -np.inf
        return chosen

    def _try(self, point: np.ndarray, centre: np.ndarray, snap: bool = True) -> Step:
        point = point.copy()
        point[:, self._column] = centre
        for row, lags in enumerate(self._length.lags if snap else ()):
            half = self.width[row] / 2
            point[row, self._column] = lags.best(centre[row] - half, centre[row] + half)
        for column, distance in self._length.followers.items():
            point[:, column] = point[:, self._column] + distance
        self._steps.append(mackay_update(self._objective, point))
        return self._steps[-1]

    def _update_promising(self, rounds: int) -> None:
        """Give further updates to the candidates that might yet overtake the best."""
        for _ in range(rounds):
            scores = np.stack([step.score for step in self._steps])
            optimistic = np.stack([step.optimistic_score for step in self._steps])
            optimistic[optimistic <= scores + 0.3] = -np.inf
            if np.all(optimistic.max(0) <= scores.max(0)):
                return
            chosen = [self._steps[k] for k in optimistic.argmax(0)]
            result = mackay_update(
                self._objective, np.stack([s.point[r] for r, s in enumerate(chosen)])
            )
            for row, step in enumerate(chosen):
                for field, new in zip(step, result, strict=True):
                    field[row] = new[row]


Method = Literal["scan", "lbfgs", "adam"]

_CELLS_SHORT, _CELLS_LONG = 128, 48  # For the only lengthscale of a short or a long series.
_CELLS_SHARED, _FEWEST_CELLS = 64, 12  # For several together, and at least for each.
_FINE_KNOTS, _COARSE_KNOTS = 200, 168
# A solve costs about n times the square of the samples that a product, or the second-longest hat,
# spans. These allow any length at 2,000 observations, and fall smoothly to 32 samples at 22,000.
_SHORT_HAT, _SECOND_HAT_BUDGET = 32, 1.6e10


class Search:
    """Searches an objective, which keeps the best point; ``on_step`` follows each local step."""

    def __init__(
        self, objective: Objective, lengthscales: list[Lengthscale], on_step: Callable[[], None]
    ) -> None:
        # Hats are scanned from the shortest, and the longest after all other lengthscales.
        hats = [length for length in lengthscales if length.lags]
        hats.sort(key=lambda length: objective.best_point[0, length.column])
        others = [length for length in lengthscales if not length.lags]
        lengthscales = hats[:-1] + others + hats[-1:]
        self._objective, self._lengthscales, self._on_step = objective, lengthscales, on_step
        self._columns = [length.column for length in lengthscales]
        # The step of each lengthscale that a climb starts with, in its logarithm.
        self._widths = np.full((objective.coordinates.rows, len(lengthscales)), 0.1)

    def expected_evaluations(self, method: Method) -> int:
        """Return a rough count, for a progress bar."""
        scanned = sum(2 * self._cells(length) for length in self._lengthscales)
        return {"scan": 130 + scanned, "lbfgs": 100, "adam": _ADAM_STEPS + 10}[method]

    def run(self, method: Method) -> None:
        """Search from the objective's best point."""
        objective = self._objective
        if method == "scan" and self._lengthscales:
            step = self._scan()
        else:
            step = initial_variances(objective, objective.best_point)
        if method == "adam":
            return adam(objective, step.point, _ADAM_STEPS, self._on_step)
        self._climb(step, 50 * len(self._columns) or 100)
        if self._columns:  # A peak may be a kink, where a run stalls before the variances are done.
            self._climb(self._best(), 20, hold_lengthscales=True)

    def refine(self) -> None:
        """Climb briefly from the best point, after the model has changed under the objective."""
        self._objective.best_value.fill(-np.inf)
        self._climb(self._best(), 20)

    def _scan(self) -> Step:
        objective, start = self._objective, self._objective.best_point.copy()
        objective(start)
        # A series is scanned from its short end, and a long lengthscale would hide a bad mean.
        for column, low, *_, lags in self._lengthscales:
            if lags:
                start[:, column] = low + np.log(2)
        leaders = [initial_variances(objective, start)]
        if objective.coordinates.is_variance.sum() > _FEW_VARIANCES:
            self._climb(leaders[0], 30, hold_lengthscales=True)
            leaders = [self._best()]
        for k, length in enumerate(self._lengthscales):
            scan = Scan(objective, length)
            affordable = self._affordable(length, leaders[0].point)
            scan.run(leaders[0], self._cells(length), affordable)
            leaders, self._widths[:, k] = scan.leaders(_POLISHED), scan.width
        for leader in leaders:
            if leader is leaders[0] or np.any(
                leader.optimistic_score > objective.best_value - _HOPELESS
            ):
                self._climb(leader, 15)
        return self._best()

    def _affordable(self, length: Lengthscale, point: np.ndarray) -> np.ndarray:
        """Return the log lengthscale up to which a scan tries every cell.

        That is all of its range for a plain hat, unless another is long already.
        """
        rows = self._objective.targets.size(-1)
        samples = max(_SHORT_HAT, _SECOND_HAT_BUDGET / rows**2)
        others = [each.column for each in self._lengthscales if each.lags and each is not length]
        if length.spacing is not None and samples < rows:
            limit = np.log(samples * length.spacing)
        elif length.lags and others:
            limit = np.log([samples * lags.spacing for lags in length.lags])
            limit = np.where(point[:, others].max(-1) > limit, limit, np.inf)
        else:
            return length.high
        return np.minimum(length.high, np.maximum(limit, length.low + 1))

    def _cells(self, length: Lengthscale) -> int:
        hats = sum(bool(other.lags) for other in self._lengthscales)
        if len(self._columns) == 1:
            return _CELLS_SHORT if self._objective.targets.numel() <= _SHORT_SERIES else _CELLS_LONG
        shares = hats if length.lags else len(self._columns) ** 2
        return max(_FEWEST_CELLS, _CELLS_SHARED // shares)

    def _climb(self, origin: Step, evaluations: int, hold_lengthscales: bool = False) -> None:
        objective = self._objective
        sizes = step_sizes(objective, origin)
        sizes[:, self._columns] = 0 if hold_lengthscales else self._widths
        start = np.where(objective.coordinates.is_noise, origin.point, origin.restart)
        # One long step of a line search could make a sparse product dense.
        ceiling = np.full_like(start, np.inf)
        for length in self._lengthscales:
            if length.spacing is not None:
                limit = self._affordable(length, start)
                grown = np.maximum(limit, start[:, length.column] + _MOST_GROWTH)
                ceiling[:, length.column] = np.where(grown < length.high, grown, np.inf)
        lbfgs(objective, start, sizes, evaluations, self._on_step, ceiling)

    def _best(self) -> Step:
        return mackay_update(self._objective, self._objective.best_point)


class FineSeasons:
    """The seasons of a model whose knots, at a cubic cost, are too many to search with."""

    def __init__(self, model: ExactGP) -> None:
        seasons = (module for module in model.modules() if isinstance(module, PeriodicHatKernel))
        self.knots = {
            season: season.knots for season in seasons if (season.knots or 0) > _FINE_KNOTS
        }

    @contextlib.contextmanager
    def thinned(self, is_thinned: bool = True) -> Iterator[None]:
        """Give them few knots for a while, or else their own."""
        before = {season: season.knots for season in self.knots}
        try:
            for season, knots in self.knots.items():
                season.knots = _COARSE_KNOTS if is_thinned else knots
            yield
        finally:
            for season, knots in before.items():
                season.knots = knots
