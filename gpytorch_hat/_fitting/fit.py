"""``fit``: bounds from the data, a search, and a verdict."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from gpytorch.models import ExactGP
from tqdm.auto import tqdm

from .._diagnostics.deformation import deformation
from .._diagnostics.report import DeformationReport
from .._exact_gp import exact_settings, likelihood_terms, observed_rows, require_exact_gp
from .lengthscales import Lengthscale, bind_kernels, free_lengthscales
from .local import adam, lbfgs, step_sizes
from .objective import Objective
from .scan import Scan
from .variances import Step, balance, settle

Method = Literal["scan", "lbfgs", "adam"]

_CELLS, _FEWEST_CELLS = 64, 12
_POLISHED = 3
_FEW_VARIANCES = 2  # More compete for the same observations, and need L-BFGS to sort them out.
_ADAM_STEPS = 200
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
                lines.append(f"  {name}: {', '.join(f'{v:.4g}' for v in value.flatten().tolist())}")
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
            the best peaks, for about 250 training steps. ``"lbfgs"`` and ``"adam"`` climb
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
        total = {"scan": 300, "lbfgs": 100, "adam": _ADAM_STEPS + 10}[method]
        bar = tqdm(total=total, desc="fit", delay=2, leave=False, disable=not progress)
        objective = Objective(model, stack.enter_context(bar).update)
        lengthscales = free_lengthscales(kernels, objective)
        try:
            _search(objective, lengthscales, method, on_step)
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


def _search(
    objective: Objective,
    lengthscales: list[Lengthscale],
    method: Method,
    on_step: Callable[[], None],
) -> None:
    step = settle(objective, objective.best_point)
    if method == "adam":
        return adam(objective, step.point, _ADAM_STEPS, on_step)

    columns = [length.column for length in lengthscales]
    widths = np.full((objective.coordinates.rows, len(columns)), 0.1)
    if method == "scan" and objective.coordinates.is_variance.sum() > _FEW_VARIANCES:
        step = _climb(objective, step, columns, 0, 30)
    leaders, hats = [step], sum(bool(length.lags) for length in lengthscales)
    for k, (column, low, high, lags) in enumerate(lengthscales if method == "scan" else ()):
        scan = Scan(objective, column, lags)
        scan.run(
            leaders[0],
            low,
            high,
            max(_FEWEST_CELLS, _CELLS // (hats if lags else len(columns) ** 2)),
        )
        leaders, widths[:, k] = scan.leaders(_POLISHED), scan.width

    for leader in leaders if len(leaders) > 1 else ():
        step = _climb(objective, leader, columns, widths, 15, on_step)
    step = _climb(objective, step, columns, widths, 50 * len(columns) or 100, on_step)
    if columns:  # A peak may be a kink, where a joint run stalls before the variances are done.
        _climb(objective, step, columns, 0, 20, on_step)


def _climb(
    objective: Objective,
    origin: Step,
    columns: list[int],
    widths: np.ndarray | float,
    evaluations: int,
    on_step: Callable[[], None] = lambda: None,
) -> Step:
    """Run L-BFGS with these step sizes for the lengthscales, and return the best state so far."""
    sizes = step_sizes(objective, origin)
    sizes[:, columns] = widths
    start = np.where(objective.coordinates.is_noise, origin.point, origin.restart)
    lbfgs(objective, start, sizes, evaluations, on_step)
    return balance(objective, objective.best_point)
