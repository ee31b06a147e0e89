"""A global search over one lengthscale, whose likelihood has dozens of peaks."""

from collections.abc import Sequence

import numpy as np

from .lags import Lags
from .lengthscales import Lengthscale
from .objective import Objective
from .variances import Step, balance

_ZOOMS = (6, 4, 2)  # How many of the best candidates each round looks around.
_NEIGHBOURS = (-2, -1, 1, 2)
_MOST_RANGES = 3  # How many times the usual range a scan may cover.
_LOOK_AHEAD = 0.7  # How far past its best candidate a costly scan goes, in log lengthscale.


class Scan:
    """Candidates for one column of the coordinates, each with its variances roughly balanced.

    All series of a batch advance together, each with candidates of its own.
    """

    def __init__(self, objective: Objective, column: int, lags: Sequence[Lags] = ()) -> None:
        self._objective, self._column, self._lags = objective, column, lags
        self._rows = np.arange(objective.coordinates.rows)
        self._steps: list[Step] = []
        self.width = np.zeros(len(self._rows))  # The resolution reached, in log lengthscale.

    def run(self, start: Step, length: Lengthscale, cells: int, affordable: np.ndarray) -> None:
        """Cover the usual range with ``cells`` and any more as finely, then zoom in on the best.

        Beyond ``affordable``, the scan goes on only while its latest candidates are the best.
        """
        low, high = length.low, length.high
        self._steps, self.width = [start], (np.minimum(length.usual_high, affordable) - low) / cells
        step = self._try(start.restart, low, snap=False)
        for cell in range(_MOST_RANGES * cells):
            centre = low + (cell + 0.5) * self.width
            is_due = centre < high
            if np.any(centre > affordable):
                scanned = self._steps[1:]
                best = np.stack([each.score for each in scanned]).argmax(0)
                is_due &= centre < np.maximum(affordable, low + best * self.width + _LOOK_AHEAD)
            if not is_due.any():
                break
            step = self._try(step.restart, np.where(is_due, centre, step.point[:, self._column]))
        for count in _ZOOMS:
            self._race(cells // 5)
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
        for row, lags in enumerate(self._lags if snap else ()):
            half = self.width[row] / 2
            point[row, self._column] = lags.best(centre[row] - half, centre[row] + half)
        self._steps.append(balance(self._objective, point))
        return self._steps[-1]

    def _race(self, rounds: int) -> None:
        """Give further steps to the candidates that might yet overtake the best."""
        for _ in range(rounds):
            scores = np.stack([step.score for step in self._steps])
            hopes = np.stack([step.hope for step in self._steps])
            hopes[hopes <= scores + 0.3] = -np.inf
            if np.all(hopes.max(0) <= scores.max(0)):
                return
            chosen = [self._steps[k] for k in hopes.argmax(0)]
            result = balance(self._objective, np.stack([s.point[r] for r, s in enumerate(chosen)]))
            for row, step in enumerate(chosen):
                for field, new in zip(step, result, strict=True):
                    field[row] = new[row]
