"""Candidates of a search, and how many searches share each call of a solver.

A search is a generator. It yields a list of points, and is sent a ``Trial`` of each.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .objective import Objective
from .optimizers import mackay_update


class Request(NamedTuple):
    """A point for one series, which is a row of the coordinates."""

    row: int
    point: np.ndarray


class Trial(NamedTuple):
    """A ``Step`` of one series: lengthscales as they were asked for, and better variances.

    ``curvature`` is that of the score in the one lengthscale of a plain series, and otherwise zero.
    """

    row: int
    point: np.ndarray
    restart: np.ndarray
    score: float
    optimistic_score: float
    gradient: np.ndarray
    curvature: float = 0.0


Evaluate = Callable[[Sequence[Request]], list[Trial]]
type Searcher[Result] = Generator[list[np.ndarray], list[Trial], Result]


def run_together[Result](
    evaluate: Evaluate, searches: Sequence[tuple[int, Searcher[Result]]]
) -> list[Result]:
    """Run searches, each on its row, with one call for each round; return their results."""
    results: dict[int, Result] = {}
    answers: dict[int, list[Trial] | None] = dict.fromkeys(range(len(searches)))
    while answers:
        asked = {}
        for k, trials in answers.items():
            row, search = searches[k]
            try:
                points = next(search) if trials is None else search.send(trials)
                asked[k] = [Request(row, point) for point in points]
            except StopIteration as stop:
                results[k] = stop.value
        found = iter(evaluate([each for requests in asked.values() for each in requests]))
        answers = {k: [next(found) for _ in requests] for k, requests in asked.items()}
    return [results[k] for k in range(len(searches))]


def best_of_each(trials: Iterable[Trial]) -> dict[int, Trial]:
    """Return the best trial in each row."""
    return {trial.row: trial for trial in sorted(trials, key=lambda trial: trial.score)}


def layers(
    objective: Objective, requests: Sequence[Request | Trial]
) -> Iterator[tuple[np.ndarray, dict[int, int]]]:
    """Yield points of the whole batch that hold the requests, with the request in each row."""
    waiting = list(range(len(requests)))
    while waiting:
        chosen = {requests[k].row: k for k in reversed(waiting)}
        point = objective.best_point.copy()
        for row, k in chosen.items():
            point[row] = requests[k].point
        yield point, chosen
        waiting = [k for k in waiting if chosen[requests[k].row] != k]


def mackay_trials(objective: Objective, requests: Sequence[Request]) -> list[Trial]:
    """Evaluate any model, at one point for each of its series at a time."""
    trials: dict[int, Trial] = {}
    for point, chosen in layers(objective, requests):
        step = mackay_update(objective, point)
        fields = step.point, step.restart, step.score, step.optimistic_score, step.gradient
        trials |= {k: Trial(row, *(field[row] for field in fields)) for row, k in chosen.items()}
    return [trials[k] for k in range(len(requests))]
