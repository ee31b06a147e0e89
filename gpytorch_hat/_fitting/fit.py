"""``fit``: bounds from the data, a search, and a verdict."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch
from gpytorch.models import ExactGP
from tqdm.auto import tqdm

from .._diagnostics.deformation import deformation
from .._diagnostics.report import DeformationReport
from .._exact_gp import exact_settings, likelihood_terms, observed_rows, require_exact_gp
from .lengthscales import bind_kernels, free_lengthscales
from .objective import Objective
from .search import Method, Search, coarse_seasons

_BINDS = 0.01  # The distance from a bound, in log lengthscale, that counts as being on it.


@dataclass(frozen=True)
class FitResult:
    """What :func:`fit` found. Printing it gives a summary.

    Attributes:
        log_likelihood: The log marginal likelihood in nats, summed over any batch, without priors.
        deformation: The report on the fitted model.
        bound_binds: Whether a lengthscale ended on one of its bounds.
        stopped: Whether the callback ended the search.
    """

    log_likelihood: float
    deformation: DeformationReport
    bound_binds: bool
    stopped: bool

    def __str__(self) -> str:
        lines = [f"log likelihood: {self.log_likelihood:,.2f} nats"]
        for name, value in self.deformation.hyperparameters.items():
            if value.numel() <= 10:
                unit = " s" if self.deformation._clock and name.endswith("lengthscale") else ""
                numbers = ", ".join(f"{v:.4g}{unit}" for v in value.flatten().tolist())
                lines.append(f"  {name}: {numbers}")
        if self.bound_binds:
            lines.append("  A lengthscale is on its bound: the likelihood alone would go past it.")
        if self.stopped:
            lines.append("  The callback stopped the search early.")
        return "\n".join([*lines, str(self.deformation)])


class _Stopped(Exception):
    """The callback asked to stop."""


def fit(
    model: ExactGP,
    method: Method = "scan",
    callback: Callable[[ExactGP], object] | None = None,
    progress: bool = True,
) -> FitResult:
    """Maximise the marginal likelihood of an ``ExactGP``, and leave it in eval mode.

    Each hat's bounds are first set afresh from the training data. Priors count, frozen
    parameters stay, and rows whose target is NaN are left out. However the search ends, by
    an error or an interrupt too, the model holds the best state that was found.

    Args:
        model: Any ``ExactGP``.
        method: ``"scan"`` searches each bounded lengthscale over its whole range and polishes
            the best peaks, in 150 to 350 evaluations. ``"lbfgs"`` and ``"adam"`` climb
            from the present lengthscale to the nearest peak.
        callback: Called with the model after each step of L-BFGS or Adam, which ``"scan"``
            uses to polish. If it returns ``True`` the search stops.
        progress: Whether a run that lasts more than two seconds shows a progress bar.

    Raises:
        ValueError: If the data are not finite, their shapes do not agree, or they hold fewer
            than two distinct inputs. The model is then as it was.
        NotPSDError: If the covariance was singular wherever it was tried.
    """
    require_exact_gp(model)
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {get_args(Method)}, but got {method!r}.")

    def on_step() -> None:
        if callback is not None and callback(model) is True:
            raise _Stopped

    stopped, was_training = False, model.training
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: model.train(was_training))
        model.train()
        stack.enter_context(exact_settings())
        stack.enter_context(observed_rows(model))
        kernels = bind_kernels(model)
        bar = stack.enter_context(tqdm(desc="fit", delay=2, leave=False, disable=not progress))
        objective = Objective(model, bar.update)
        lengthscales = free_lengthscales(kernels, objective)
        search = Search(objective, lengthscales, on_step)
        bar.total = search.expected_evaluations(method)
        try:
            with coarse_seasons(model) as coarsened:
                search.run(method)
            if coarsened:
                search.refine()
        except _Stopped:
            stopped = True
        finally:
            objective.coordinates.write(objective.best_point)
        with torch.no_grad():
            log_likelihood = float(sum(term.sum() for term in likelihood_terms(model)))
        was_training = False

    coordinates, columns = objective.coordinates, [length.column for length in lengthscales]
    room = np.minimum(
        objective.best_point - coordinates.lower, coordinates.upper - objective.best_point
    )
    binds = bool((room[:, columns] < _BINDS).any())
    return FitResult(log_likelihood, deformation(model), binds, stopped)
