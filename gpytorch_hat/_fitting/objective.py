"""The log marginal likelihood as a function of a model's coordinates."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor

from .._errors import BAD_HYPERPARAMETERS
from .._kernels.sum import evaluate
from .._operators.exact import ExactLinearOperator
from .._solvers.covariance import CompactTerm
from .._training_data import likelihood_terms, prior, spread
from .coordinates import Coordinates


class Evaluation(NamedTuple):
    """The objective at a point, with a row for each independent series."""

    point: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    # Slopes of the data-fit term alone, if they were asked for.
    data_fit_gradient: np.ndarray | None = None


class Objective:
    """The log likelihood plus any log priors. It remembers the best point that it has seen."""

    def __init__(self, model: ExactGP, on_evaluation: Callable[[], object] = lambda: None) -> None:
        with torch.no_grad():
            output = prior(model)
        targets = model.train_targets.detach()
        self._batch = torch.broadcast_shapes(
            output.batch_shape, targets.shape[: -len(output.event_shape)]
        )
        self.model, self._on_evaluation = model, on_evaluation
        self.coordinates = Coordinates(model, self._batch)
        rows = self.coordinates.rows
        self.targets = targets.expand(self._batch + output.event_shape).reshape(rows, -1).double()
        self.level = self.targets.nanmean(-1, keepdim=True).numpy(force=True)
        self.spread = spread(self.targets).numpy(force=True)
        self.best_point = self.coordinates.clip(self.coordinates.read())
        self.best_value = np.full(rows, -np.inf)

    @cached_property
    def has_compact_terms(self) -> bool:
        """Whether the covariance has compact terms other than hats of one column."""
        with torch.no_grad():
            covariance = evaluate(prior(self.model).lazy_covariance_matrix)
            described = (
                covariance.describe() if isinstance(covariance, ExactLinearOperator) else None
            )
        return any(isinstance(term, CompactTerm) for term in (described.terms if described else ()))

    def __call__(self, point: np.ndarray, with_data_fit: bool = False) -> Evaluation:
        """Evaluate at the nearest feasible point. Where that fails, the value is ``-inf``."""
        point = self.coordinates.clip(point)
        self.coordinates.write(point)
        try:
            with torch.enable_grad():
                total, data_fit = self._total()
                slopes = self.coordinates.gradients(total, *([data_fit] if with_data_fit else []))
        except BAD_HYPERPARAMETERS:
            zeros = np.zeros_like(point)
            return Evaluation(point, np.full(len(point), -np.inf), zeros, zeros)
        value = np.nan_to_num(total.numpy(force=True), nan=-np.inf, neginf=-np.inf)
        self.record(range(len(point)), point, value)
        return Evaluation(point, value, *slopes)

    def record(self, rows: Iterable[int], points: np.ndarray, values: Iterable[float]) -> None:
        """Take note of exact values, each at a feasible point of one series."""
        self.best_point, self.best_value = self.best_point.copy(), self.best_value.copy()
        for row, point, value in zip(rows, points, values, strict=True):
            if value > self.best_value[row]:
                self.best_point[row], self.best_value[row] = point, value
        self._on_evaluation()

    def fresh_variances(self, point: np.ndarray) -> np.ndarray:
        """Take the mean and the variances from the targets."""
        coordinates = self.coordinates
        terms = int(coordinates.is_variance.sum()) - 1
        shares = np.where(coordinates.is_noise, 0.1, 1 / max(1, terms))
        fresh = np.where(coordinates.is_variance, np.log(self.spread**2 * shares), point)
        return np.where(coordinates.is_mean, self.level, fresh)

    def values(self, point: np.ndarray) -> np.ndarray:
        """Evaluate at a feasible point, without gradients and without remembering it."""
        self.coordinates.write(point)
        try:
            with torch.no_grad():
                return self._total()[0].numpy(force=True)
        except BAD_HYPERPARAMETERS:
            return np.full(len(point), -np.inf)

    def _total(self) -> tuple[Tensor, Tensor]:
        complexity, data_fit, constant = self._likelihood_terms()
        return self._by_row(complexity + data_fit + constant) + self._other_terms(), data_fit

    def _likelihood_terms(self) -> tuple[Tensor, Tensor, Tensor]:
        return likelihood_terms(self.model)

    def _other_terms(self) -> Tensor | float:
        """Sum the terms that ``ExactMarginalLogLikelihood`` adds, for each row."""
        model = self.model
        terms = [term.loss(*model.train_inputs) for term in model.added_loss_terms()]
        terms += [p.log_prob(closure(module)) for _, module, p, closure, _ in model.named_priors()]
        return sum((self._by_row(term) for term in terms), 0.0)

    def _by_row(self, term: Tensor) -> Tensor:
        rows = self.coordinates.rows
        if term.shape[: len(self._batch)] != self._batch:
            return term.sum().expand(rows)
        return term.reshape(rows, -1).sum(-1)
