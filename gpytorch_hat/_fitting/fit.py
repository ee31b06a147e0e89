"""``fit``: bounds from the data, a search, and a verdict."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NanError, NotPSDError

from .._diagnostics.deformation import diagnose
from .._diagnostics.report import DeformationReport
from .._kernels.compact import CompactKernel
from .._kernels.constraints import LogInterval
from .._model_copy import predicting_copy
from .._training_data import observed_rows, require_exact_gp
from .lengthscales import Lengthscale, bind_kernels, free_lengthscales
from .newton import new_search
from .objective import Objective
from .progress import Progress
from .robust import reweight
from .search import ADAM_STEPS, Method, Search
from .tapers import start_in_range, tapered_lengthscales
from .views import Views, with_coarse_knots

_BINDS = 0.01  # The distance from a bound, in log lengthscale, that counts as being on it.
_NEAR_FLOOR = 0.05  # The same for the noise.
_NEGLIGIBLE_NOISE = 1e-7  # As a share of the targets' variance.
_DIVERGED, _DIVERGED_LOG = 1e30, 1e3  # Raw values: any, and those that are logarithms.
_CANNOT_COMPUTE = MemoryError, torch.cuda.OutOfMemoryError, NanError, NotPSDError


@dataclass(frozen=True)
class FitResult:
    """What :func:`fit` found. Printing it gives a summary.

    Attributes:
        log_likelihood: The log marginal likelihood in nats, summed over any batch, without priors.
        deformation: The report on the fitted model.
        bound_binds: Whether a lengthscale ended on one of its bounds.
        stopped: Whether the callback ended the search.
        terms: The model's kernels, each with the choices that define it, such as its knots.
        noise_floor: The lower bound of the noise's constraint, if that held the noise up.
    """

    log_likelihood: float
    deformation: DeformationReport
    bound_binds: bool
    stopped: bool
    terms: tuple[str, ...] = ()
    noise_floor: float | None = None

    def __str__(self) -> str:
        lines = [f"log likelihood: {self.log_likelihood:,.2f} nats"]
        lines += [f"  term: {term}" for term in self.terms]
        for name, value in self.deformation.hyperparameters.items():
            if value.numel() <= 10:
                unit = " s" if self.deformation._clock and name.endswith("lengthscale") else ""
                numbers = ", ".join(f"{v:.4g}{unit}" for v in value.flatten().tolist())
                lines.append(f"  {name}: {numbers}")
        if self.bound_binds:
            lines.append("  A lengthscale is on its bound: the likelihood alone would go past it.")
        if self.noise_floor is not None:
            lines.append(
                f"  The noise is held up by its constraint's floor of {self.noise_floor:.3g}, so "
                "the bands may be too wide. Standardise the targets, or give the likelihood a "
                "lower floor: `noise_constraint=GreaterThan(1e-8 * y.var())`."
            )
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
    parameters stay, and rows whose target is NaN are left out. After an interrupt, or an error
    in the model's own code, the model holds the best state that was found.

    Args:
        model: Any ``ExactGP``.
        method: ``"scan"`` searches each bounded lengthscale over its whole range and climbs
            the best peaks; a long series is scanned on some of its rows. ``"lbfgs"`` and
            ``"adam"`` climb from the present lengthscale to the nearest peak.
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

    with _training(model), _undone_on_failure(model):
        _reset_diverged(model)
        with Progress(progress) as bar:
            reweight(model)
            with observed_rows(model):
                objective, lengthscales, stopped = _climb(model, method, callback, bar)
            bar.begin("checking", 1, 1)
            with predicting_copy(model.eval()) as private:
                log_likelihood, report = private.log_likelihood(), diagnose(private)

    coordinates, columns = objective.coordinates, [length.column for length in lengthscales]
    room = np.minimum(
        objective.best_point - coordinates.lower, coordinates.upper - objective.best_point
    )
    binds = bool((room[:, columns] < _BINDS).any())
    return FitResult(log_likelihood, report, binds, stopped, _terms(model), _noise_floor(objective))


def _climb(model, method, callback, bar):
    from .scoring import is_mixture, ScoringObjective, climb_by_scoring, start_on_view
    from .._kernels.spread import measure_spread
    if is_mixture(model):
        o = ScoringObjective(model, bar.count)
        climb_by_scoring(o, start_on_view(o, bar.count), lambda p: None)
        o.coordinates.write(o.best_point)
        return o, [], False
    objective, lengthscales = _prepare(model, bar)
    return objective, lengthscales, _search(objective, lengthscales, method, callback, bar)


def _prepare(model: ExactGP, bar: Progress) -> tuple[Objective, list[Lengthscale]]:
    """Set the bounds, and return the objective with the lengthscales to search."""
    kernels = bind_kernels(model)
    objective = Objective(model, bar.count)
    tapered = tapered_lengthscales(model, objective.coordinates)
    objective.best_point = objective.coordinates.clip(start_in_range(tapered, objective.best_point))
    return objective, free_lengthscales(kernels, objective, tapered)


def _search(
    objective: Objective,
    lengthscales: list[Lengthscale],
    method: Method,
    callback: Callable[[ExactGP], object] | None,
    bar: Progress,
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
    return [*model.named_parameters(), *model.named_buffers()]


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
