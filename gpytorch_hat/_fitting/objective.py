"""The log marginal likelihood as a function of a model's coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor

from .._exact_gp import BAD_HYPERPARAMETERS, likelihood_terms, prior, spread
from .coordinates import Coordinates


class Evaluation(NamedTuple):
    """The objective at a point, with a row for each independent series."""

    point: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    # Slopes of the data-fit term alone, if they were asked for.
    pull: np.ndarray | None = None


class Objective:
    """The log likelihood plus any log priors. It remembers the best point that it has seen."""

    def __init__(self, model: ExactGP, on_evaluation: Callable[[], object] = lambda: None) -> None:
        with torch.no_grad():
            output = prior(model)
        targets = model.train_targets.detach()
        self._batch = torch.broadcast_shapes(
            output.batch_shape, targets.shape[: -len(output.event_shape)]
        )
        self._model, self._on_evaluation = model, on_evaluation
        self.coordinates = Coordinates(model, self._batch)
        rows = self.coordinates.rows
        self.targets = targets.expand(self._batch + output.event_shape).reshape(rows, -1).double()
        self.level = self.targets.nanmean(-1, keepdim=True).numpy(force=True)
        self.spread = spread(self.targets).numpy(force=True)
        self.best_point = self.coordinates.clip(self.coordinates.read())
        self.best_value = np.full(rows, -np.inf)

    def __call__(self, point: np.ndarray, with_pull: bool = False) -> Evaluation:
        """Evaluate at the nearest feasible point. Where that fails, the value is ``-inf``."""
        point = self.coordinates.clip(point)
        self.coordinates.write(point)
        self._on_evaluation()
        try:
            with torch.enable_grad():
                total, data_fit = self._total()
                slopes = self.coordinates.gradients(total, *([data_fit] if with_pull else []))
        except BAD_HYPERPARAMETERS:
            zeros = np.zeros_like(point)
            return Evaluation(point, np.full(len(point), -np.inf), zeros, zeros)
        value = np.nan_to_num(total.numpy(force=True), nan=-np.inf, neginf=-np.inf)
        better = value > self.best_value
        self.best_point = np.where(better[:, None], point, self.best_point)
        self.best_value = np.where(better, value, self.best_value)
        return Evaluation(point, value, *slopes)

    def values(self, point: np.ndarray) -> np.ndarray:
        """Evaluate at a feasible point, without gradients and without remembering it."""
        self.coordinates.write(point)
        try:
            with torch.no_grad():
                return self._total()[0].numpy(force=True)
        except BAD_HYPERPARAMETERS:
            return np.full(len(point), -np.inf)

    def _total(self) -> tuple[Tensor, Tensor]:
        complexity, data_fit, constant = likelihood_terms(self._model)
        return self._by_row(complexity + data_fit + constant) + self._other_terms(), data_fit

    def _other_terms(self) -> Tensor | float:
        """Sum the terms that ``ExactMarginalLogLikelihood`` adds, for each row."""
        model = self._model
        terms = [term.loss(*model.train_inputs) for term in model.added_loss_terms()]
        terms += [p.log_prob(closure(module)) for _, module, p, closure, _ in model.named_priors()]
        return sum((self._by_row(term) for term in terms), 0.0)

    def _by_row(self, term: Tensor) -> Tensor:
        rows = self.coordinates.rows
        if term.shape[: len(self._batch)] != self._batch:
            return term.sum().expand(rows)
        return term.reshape(rows, -1).sum(-1)
