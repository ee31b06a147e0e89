"""``fit``: bounds from the data, a search, and a verdict."""

import contextlib
from collections.abc import Callable, Iterator
from typing import get_args

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NanError, NotPSDError

from .._diagnostics.deformation import diagnose
from .._diagnostics.problems import find_problems
from .._diagnostics.summary import covariate_effects, summarise
from .._exact_gp import is_robust
from .._kernels.compact import CompactKernel
from .._kernels.constraints import LogInterval
from .._kernels.spread import measure_spread
from .._model_copy import predicting_copy
from .._training_data import observed_rows, require_exact_gp
from .lengthscales import Lengthscale, bind_kernels, free_lengthscales
from .newton import new_search
from .objective import Objective
from .progress import Progress
from .result import FitResult
from .robust import reweight
from .scoring import ScoringObjective, climb_by_scoring, fresh_start, is_mixture
from .search import ADAM_STEPS, Method, Search
from .tapers import start_in_range, tapered_lengthscales
from .views import Views, with_coarse_knots

_BINDS = 0.01  # The distance from a bound, in log lengthscale, that counts as being on it.
_NEAR_FLOOR = 0.05  # The same for the noise.
_NEGLIGIBLE_NOISE = 1e-7  # As a share of the targets' variance.
_DIVERGED, _DIVERGED_LOG = 1e30, 1e3  # Raw values: any, and those that are logarithms.
_CANNOT_COMPUTE = MemoryError, torch.cuda.OutOfMemoryError, NanError, NotPSDError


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
    parameters stay, and rows whose target is NaN are left out. After an interrupt, or an error
    in the model's own code, the model holds the best state that was found.

    Args:
        model: Any ``ExactGP``.
        method: ``"scan"`` searches each bounded lengthscale over its whole range and climbs
            the best peaks; a long series is scanned on some of its rows. ``"lbfgs"`` and
            ``"adam"`` climb from the present lengthscale to the nearest peak. A seasonal
            ``HatGP`` has only variances, and takes Newton steps: ``"scan"`` from a fresh start,
            and ``"lbfgs"`` from the present one.
        callback: Called with the model after each step of a climb on all the rows. If it
            returns ``True`` the search stops.
        progress: Whether a run that lasts more than two seconds shows a progress bar.

    Raises:
        ValueError: If the data are not finite, their shapes do not agree, or they hold fewer
            than two distinct inputs. After this and the following, the model is as it was.
        NotPSDError: If the covariance was singular wherever it was tried.
        MemoryError: If an evaluation would not fit in memory; on a GPU, torch's own error.
    """
    require_exact_gp(model)
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {get_args(Method)}, but got {method!r}.")

    with _training(model), _undone_on_failure(model), Progress(progress) as bar:
        objective, lengthscales, stopped = _maximise(model, method, callback, bar)
        bar.begin("checking", 1, 1)
        floor = _noise_floor(objective)
        with predicting_copy(model.eval()) as private:
            log_likelihood, report = private.log_likelihood(), diagnose(private)
            problems = find_problems(private, report, floor)
            effects = covariate_effects(private)
            summary = summarise(private, effects)

    coordinates, columns = objective.coordinates, [length.column for length in lengthscales]
    room = np.minimum(
        objective.best_point - coordinates.lower, coordinates.upper - objective.best_point
    )
    binds = bool((room[:, columns] < _BINDS).any())
    return FitResult(
        log_likelihood, report, binds, stopped, _terms(model), floor, problems, effects, summary
    )


def scan_without_verdict(model: ExactGP, callback: Callable[[ExactGP], object] | None) -> None:
    """Run the default search of ``fit`` alone, for a caller that would discard the result."""
    require_exact_gp(model)
    with _training(model), _undone_on_failure(model), Progress(False) as bar:
        _maximise(model, "scan", callback, bar)


def _maximise(
    model: ExactGP, method: Method, callback: Callable[[ExactGP], object] | None, bar: Progress
) -> tuple[Objective, list[Lengthscale], bool]:
    """Search; under robust noise twice, with the rows weighted anew before and after each."""
    _reset_diverged(model)
    measure_spread(model)
    reweight(model)
    for is_first in (True, False)[: 1 + is_robust(model)]:
        with observed_rows(model):
            objective, lengthscales = _prepare(model, bar)
            stopped = _search(objective, lengthscales, method, callback, bar, is_first)
        reweight(model)
        if stopped:
            break
    return objective, lengthscales, stopped


def _prepare(model: ExactGP, bar: Progress) -> tuple[Objective, list[Lengthscale]]:
    """Set the bounds, and return the objective with the lengthscales to search."""
    kernels = bind_kernels(model)
    objective = (ScoringObjective if is_mixture(model) else Objective)(model, bar.count)
    tapered = tapered_lengthscales(model, objective.coordinates)
    objective.best_point = objective.coordinates.clip(start_in_range(tapered, objective.best_point))
    return objective, free_lengthscales(kernels, objective, tapered)


def _search(
    objective: Objective,
    lengthscales: list[Lengthscale],
    method: Method,
    callback: Callable[[ExactGP], object] | None,
    bar: Progress,
    is_first: bool,
) -> bool:
    """Move the model to the best point that is found; return whether the callback stopped that."""
    model, rough = objective.model, objective
    if (coarse := with_coarse_knots(model)) is not model:
        rough = Objective(coarse, bar.count)
        rough.best_point = objective.best_point

    def on_step(point: np.ndarray) -> None:
        if callback is not None:
            objective.coordinates.write(point)
            if callback(model) is True:
                raise _Stopped

    try:
        if isinstance(objective, ScoringObjective) and method != "adam":
            bar.begin("climbing", 0.8, 6)
            is_afresh = method == "scan" and is_first
            start = fresh_start(objective, bar.count) if is_afresh else objective.best_point
            climb_by_scoring(objective, start, on_step)
        else:
            _run(new_search(rough, lengthscales, on_step), method, bar)
        if rough is not objective:
            bar.begin("refining on all knots", 0.8, 20)
            Search(objective, lengthscales, on_step).refine(rough.best_point)
    except _Stopped:
        return True
    finally:
        is_known = np.isfinite(objective.best_value)[:, None]
        objective.best_point = np.where(is_known, objective.best_point, rough.best_point)
        objective.coordinates.write(objective.best_point)
    return False


def _run(search: Search, method: Method, bar: Progress) -> None:
    if method != "scan" or not search.lengthscales:
        bar.begin("climbing", 0.8, ADAM_STEPS if method == "adam" else 50)
        return search.climb_locally(method)
    if views := Views.of(search, bar):
        nominees = views.nominate()
        bar.begin("climbing", 0.8, 10)
        peaks = search.resume(nominees)
    else:
        bar.begin("scanning", 0.6, 50 * len(search.lengthscales))
        peaks = search.scan()
        bar.begin("climbing", 0.7, 40)
    search.finish(peaks)


@contextlib.contextmanager
def _training(model: ExactGP) -> Iterator[None]:
    """Enter training mode, and go back to the former mode after an error."""
    was_training = model.training
    model.train()
    try:
        yield
    except BaseException:
        model.train(was_training)
        raise


@contextlib.contextmanager
def _undone_on_failure(model: ExactGP) -> Iterator[None]:
    """Put back the parameters and their bounds if the fit cannot be computed."""
    state = {name: tensor.detach().clone() for name, tensor in _tensors(model)}
    try:
        yield
    except _CANNOT_COMPUTE:
        with torch.no_grad():
            for name, tensor in _tensors(model):
                if name in state and state[name].shape == tensor.shape:
                    tensor.copy_(state[name])
        for module in model.modules():
            if isinstance(module, CompactKernel):
                module._history = None
        raise


@torch.no_grad()
def _reset_diverged(model: ExactGP) -> None:
    """Start afresh each parameter that an earlier optimiser has sent out of all range."""
    for _, raw, constraint in model.named_parameters_and_constraints():
        limit = _DIVERGED_LOG if isinstance(constraint, LogInterval) else _DIVERGED
        if raw.requires_grad:
            raw.masked_fill_(~(raw.abs() < limit), 0)


def _tensors(model: ExactGP) -> list[tuple[str, torch.Tensor]]:
    excess = [("excess", model.likelihood.excess.noise)] if is_robust(model) else []
    return [*model.named_parameters(), *model.named_buffers(), *excess]


def _terms(model: ExactGP) -> tuple[str, ...]:
    kernels = (module for module in model.modules() if isinstance(module, Kernel))
    leaves = (kernel for kernel in kernels if not any(kernel.sub_kernels()))
    return tuple(f"{type(leaf).__name__.lstrip('_')}({leaf.extra_repr()})" for leaf in leaves)


def _noise_floor(objective: Objective) -> float | None:
    """Return the lower bound that a noise variance ended on, unless it is negligible."""
    coordinates, floors = objective.coordinates, np.exp(objective.coordinates.lower)
    binds = coordinates.is_noise & (objective.best_point - coordinates.lower < _NEAR_FLOOR)
    binds &= floors > _NEGLIGIBLE_NOISE * objective.spread**2
    return float(floors[binds].max()) if binds.any() else None
