"""Cheaper copies of a model, on which a search finds where to look in the model itself.

A *view* of a long series has a few thousand of its rows. Windows spread over the series show short
lengthscales, and longer windows that are thinned show longer ones. Each view is the exact marginal
of the model on those rows.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor

from .._kernels.periodic import PeriodicHatKernel
from .._model_copy import private_copy
from .._tensors import sorting
from .._training_data import keep_rows
from .newton import NewtonSearch, new_search
from .objective import Objective
from .progress import Progress
from .search import Search
from .trials import Request, Trial, best_of_each

_FINE_KNOTS, _COARSE_KNOTS = 200, 168
_VIEW_ROWS = 4096
_LEAST_SAVING = 4  # A view has at most one in so many of the rows.
_THINNING = 32  # At most, from one view to the next.
_GROWTH = 5  # Of the rows, from one round of a contest to the next.
_MARGIN = 25.0  # The nats by which a peak may trail in a view, and yet win on all rows.
_SAME_PEAK = 4.0  # The standard errors within which a thinned view only confirms a nominee.
_CLEAR_LEAD = 3.0  # The nats by which a thinned view must prefer its own peak.


def cheaper_copy(model: ExactGP) -> ExactGP:
    """Return a copy whose bounds and transforms stay as they are, whatever its rows."""
    private = private_copy(model)
    for child in private.children():
        child.eval()
    return private


def with_coarse_knots(model: ExactGP) -> ExactGP:
    """Return a copy with fewer knots if, at a cubic cost, they are too many to search with."""

    def fine_seasons(owner: ExactGP) -> list[PeriodicHatKernel]:
        seasons = (each for each in owner.modules() if isinstance(each, PeriodicHatKernel))
        return [season for season in seasons if (season.knots or 0) > _FINE_KNOTS]

    if fine_seasons(model):
        model = cheaper_copy(model)
        for season in fine_seasons(model):
            season.knots = _COARSE_KNOTS
    return model


class Views:
    """Nominates peaks for a search whose lengthscales belong to one kernel, of inputs ``x``."""

    def __init__(self, whole: Search, x: Tensor, progress: Progress) -> None:
        self._whole, self._progress = whole, progress
        self._order, (self._count, self._columns) = _curve_order(x), x.shape[-2:]
        self._brownian: list[Request] = []

    @staticmethod
    def of(whole: Search, progress: Progress) -> "Views | None":
        """Return None if there are too few rows, or the model cannot do with some of them."""
        x, model = whole.lengthscales[0].inputs, whole.objective.model
        is_long = x.size(-2) == model.train_targets.size(-1) >= whole.long_series
        if not is_long or any(length.inputs is not x for length in whole.lengthscales):
            return None
        if not isinstance(whole, NewtonSearch):
            # If all the rows are too many for the memory, this says so before any view is scanned.
            whole.objective(whole.objective.best_point)
        views = Views(whole, x, progress)
        try:
            views._search(_VIEW_ROWS, 1).objective.values(whole.objective.best_point)
        except (RuntimeError, IndexError, ValueError):  # It may hold something for each row.
            return None
        return views

    def nominate(self) -> list[Request]:
        """Scan each view, and let its peaks compete on more and more rows."""
        steps = math.ceil(math.log(self._count / _VIEW_ROWS, _THINNING))
        thinnings = np.geomspace(1, self._count / _VIEW_ROWS, steps + 1)
        nominees: list[Request] = []
        shortest = 0.0
        for k, thinning in enumerate(thinnings):
            self._progress.begin("scanning some of the rows", 0.1, 60)
            window = _window(_VIEW_ROWS) * thinning / self._count if k < steps else np.inf
            longest = window ** (1 / self._columns) / 3
            search = self._search(_VIEW_ROWS, thinning)
            if k:
                peaks = self._new_peaks(search, (shortest, longest), nominees)
            else:
                peaks = self._first_peaks(search, (shortest, longest))
                nominees += self._brownian
            nominees += self._contest(search, peaks, thinning)
            shortest = longest / 3
            if not self._is_worth_thinning(nominees, shortest):
                break
        return nominees

    def _first_peaks(self, search: Search, shares: tuple[float, float]) -> list[Trial]:
        """Scan the view that is not thinned."""
        peaks = search.scan(shares)
        self._whole.widths = search.widths
        self._whole.objective.best_point = search.objective.best_point
        self._whole.objective.best_value = np.full_like(search.objective.best_value, -np.inf)
        if any(length.is_costly for length in search.lengthscales):
            return peaks
        # The gaps between windows count against Brownian motion, so it is always nominated.
        self._brownian = _requests(_settled(search, _requests(search.longest)))
        return [peak for peak in peaks if not any(peak is each for each in search.longest)]

    def _new_peaks(
        self, search: Search, shares: tuple[float, float], nominees: list[Request]
    ) -> list[Trial]:
        """Scan a thinned view. Where it sees only noise, all its peaks are about as good."""
        rivals = _settled(search, nominees)
        best, brownian = (
            _best_scores(search, each) for each in (rivals, rivals[: len(self._brownian)])
        )
        least = np.clip(brownian + 3 * _CLEAR_LEAD, best - _CLEAR_LEAD, best + _CLEAR_LEAD)
        length = search.lengthscales[-1]
        start = np.log(shares[0] * length.span) + 1e-9

        def is_new(peak: Trial) -> bool:
            place = peak.point[length.column]
            if place <= start[peak.row] and len(search.lengthscales) == 1:
                return False  # It is the slope of a peak that a denser view has seen.
            return not any(
                0 < peak.curvature * (each.point[length.column] - place) ** 2 < _SAME_PEAK**2
                for each in rivals
                if each.row == peak.row and each.score > peak.score - 1
            )

        peaks = search.scan(shares, least)
        return [peak for peak in peaks if peak.optimistic_score > least[peak.row] and is_new(peak)]

    def _contest(self, search: Search, peaks: list[Trial], thinning: float) -> list[Request]:
        """Keep the peaks that stay close to the best, as the view grows."""
        rows = _VIEW_ROWS
        while True:
            peaks = search.polish(peaks, _MARGIN)
            best = search.objective.best_value
            points = _requests(peak for peak in peaks if peak.score >= best[peak.row] - _MARGIN)
            rows, thinning = rows * _GROWTH, max(1, thinning / _GROWTH)
            if not points or _LEAST_SAVING * rows > self._count:
                return points
            search = self._search(rows, thinning)
            search.widths = self._whole.widths
            search.evaluate(self._brownian)
            peaks = search.evaluate(points)

    def _is_worth_thinning(self, nominees: Sequence[Request], share: float) -> bool:
        """A lengthscale whose cost grows with its square goes further only if it has got so far."""
        costly = [length for length in self._whole.lengthscales if length.is_costly]
        return not costly or any(
            point[length.column] > np.log(share * length.span[row])
            for (row, point), length in itertools.product(nominees, costly)
        )

    def _search(self, rows: int, thinning: float) -> Search:
        model, whole = cheaper_copy(self._whole.objective.model), self._whole
        places = _places(self._count, rows, thinning)
        keep_rows(model, self._order[..., torch.as_tensor(places, device=self._order.device)])
        objective = Objective(model, self._progress.count)
        objective.best_point = whole.objective.best_point
        return new_search(objective, whole.lengthscales)


def _window(rows: int) -> int:
    return 6 * math.isqrt(rows)


def _places(count: int, rows: int, thinning: float) -> np.ndarray:
    """Choose about so many rows from evenly spread windows; at random, so that nothing aliases."""
    windows = rows // _window(rows)
    width = min(round(_window(rows) * thinning), count // windows)
    starts = (np.arange(windows) + 0.5) * count / windows - width / 2
    places = (starts.astype(int)[:, None] + np.arange(width)).ravel()
    chosen = np.random.default_rng(0).choice(len(places), min(rows, len(places)), replace=False)
    return places[np.sort(chosen)]


def _curve_order(x: Tensor) -> Tensor:
    """Order rows along Morton's curve through their ranks, so that a window is a compact region."""
    count, columns = x.shape[-2:]
    keys = x[..., 0]
    if columns > 1:
        ranks, keys = x.argsort(dim=-2).argsort(dim=-2), torch.zeros_like(x[..., 0]).double()
        for digit in range(count.bit_length()):
            level, column = divmod(digit, columns)
            keys = 2 * keys + (ranks[..., column] << level + 1) // count % 2
    order = sorting(keys)
    return torch.arange(count, device=x.device) if order is None else order


def _settled(search: Search, points: Sequence[Request]) -> list[Trial]:
    """Evaluate points with their variances optimised for a view."""
    for _ in range(3):
        trials = search.evaluate(points)
        points = _requests(trials)
    return trials


def _requests(trials: Iterable[Trial]) -> list[Request]:
    return [Request(trial.row, trial.point) for trial in trials]


def _best_scores(search: Search, trials: Sequence[Trial]) -> np.ndarray:
    scores = np.full(search.objective.coordinates.rows, -np.inf)
    for row, trial in best_of_each(trials).items():
        scores[row] = trial.score
    return scores
