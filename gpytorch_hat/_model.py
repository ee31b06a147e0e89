"""A ready-made model for one series."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from gpytorch.means import ConstantMean
from gpytorch.models import ExactGP
from torch import Tensor

from ._exact_gp import RowNoiseLikelihood, exact_posterior, exact_prior, predicts_exactly
from ._kernels.base import NeedsFloat64, pop_structure, write_structure
from ._kernels.constraints import AffineInterval, LogInterval
from ._kernels.hat import HatKernel
from ._kernels.periodic import PeriodicHatKernel
from ._kernels.sum import SumKernel
from ._numbers import Column, Series, read_table
from ._rows import Rows, read_rows
from ._saving import (
    Scales,
    format1_season,
    format1_structure,
    measure_scales,
    structure_difference,
    unit_change,
)
from ._seasons import drift_hat, read_periods, season
from ._training_data import spread

_LEAST_NOISE = 1e-10  # As a share of the targets' variance.
_MOST_VARIANCE = 1e12


class HatGP(NeedsFloat64, ExactGP):
    """An ``ExactGP`` with a constant mean, a scaled :class:`HatKernel` and Gaussian noise.

    It works in float64 and in the units of ``x`` and ``y``; its raw parameters carry no unit.
    Rows whose ``y`` is NaN are left out, and so are copies of a record. Its terms are chosen
    here, once: :func:`fit` prints them, and its ``state_dict`` restores them.

    Args:
        x: Inputs of shape ``(n,)`` or ``(n, d)``, in any order: a tensor, array or list, or a
            column or table of pandas, Polars or Arrow. Datetimes count seconds since 1970.
            Queries must be of the same kind, or numbers, and their columns are matched by name.
        y: Targets of shape ``(n,)``. pandas objects are paired with ``x`` by their index.
        periods: The lengths of seasons, in the unit of ``x``; timedeltas if it holds times. Each
            adds a scaled :class:`PeriodicHatKernel`, which follows the wall clock of zoned times.
        noise: The known noise variance, one for all rows or one for each. By default it is learned.
        knots: The number of knots for all seasons, or for each. By default there is one at each
            phase of the times' grid, or 256 if they lie on none.
        drift: Whether a model with seasons ends with a second hat, longer than every season.

    Raises:
        TypeError: If ``x`` holds text, or ``periods`` are not of its kind.
        ValueError: If ``x`` is not finite, the shapes or indexes do not agree, or fewer than two
            distinct inputs have a target.

    Example:
        >>> from gpytorch_hat import fit
        >>> x = torch.linspace(0, 20, 100)
        >>> model = HatGP(x, x.sin())
        >>> fit(model).deformation.status
        'ok'
        >>> round(model([1.5]).mean.item(), 1)
        1.0
    """

    likelihood: Likelihood

    def __init__(
        self,
        x: Series,
        y: Series,
        periods: Series | None = None,
        *,
        noise: Series | float | None = None,
        knots: int | Sequence[int | None] | None = None,
        drift: bool = True,
    ) -> None:
        rows = read_rows(x, y, noise)
        lengths = read_periods(periods, rows.columns)
        counts = np.array(knots, object).reshape(-1)
        if len(counts) not in (1, len(lengths)):
            raise ValueError(
                f"There are {len(lengths)} periods, but {len(counts)} counts of knots."
            )
        seasons = [
            season(rows.inputs[:, 0], length, count, rows.columns[0].zone)
            for length, count in zip(lengths, np.resize(counts, len(lengths)), strict=True)
        ]
        self._build(rows, seasons, drift)

    def _build(self, rows: Rows, seasons: list[PeriodicHatKernel], drift: bool) -> None:
        inputs, targets, noise, columns = rows
        deviation = spread(targets)[0]
        super().__init__(inputs, targets, _likelihood(noise, deviation.square()))
        self._columns = columns
        self.mean_module = ConstantMean(
            constant_constraint=AffineInterval(targets.mean(), deviation)
        )
        hat = HatKernel(ard_num_dims=inputs.size(-1)).initialize_from_data(inputs)
        kernels: list[Kernel] = [hat, *seasons]
        if seasons and drift:
            kernels.append(drift_hat(inputs[:, 0], [each.period for each in seasons]))
        terms = [_scaled(kernel, deviation.square(), 1 / len(kernels)) for kernel in kernels]
        self.covar_module = SumKernel(*terms) if seasons else terms[0]
        self.to(inputs.device, torch.float64)

    def __call__(self, x: Series, **kwargs: Any) -> MultivariateNormal:
        """Return the latent function's prior in training mode, and its posterior in eval mode."""
        points = self._points(x)
        if predicts_exactly(self):
            return exact_posterior(self, points)
        return super().__call__(points, **kwargs)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return exact_prior(self, x)

    def set_train_data(
        self,
        inputs: Series | None = None,
        targets: Series | None = None,
        strict: bool = False,
        noise: Series | float | None = None,
    ) -> None:
        """Replace the rows, given as to the constructor, and take new bounds from them.

        The terms stay, and so does each hyperparameter that the new bounds admit. Data in other
        units start afresh, as a new model would.

        Args:
            inputs: The new ``x``; by default the present inputs.
            targets: The new ``y``; likewise.
            strict: Whether to refuse another number of rows.
            noise: The known noise of the new rows, for a model that has one for each row.
        """
        if isinstance(inputs, tuple | list) and len(inputs) == 1 and torch.is_tensor(inputs[0]):
            (inputs,) = inputs  # As GPyTorch holds them.
        if inputs is None and noise is None and self._has_row_noise:
            noise = self.likelihood.noise_covar.noise
        rows = self._rows(
            self.train_inputs[0] if inputs is None else inputs,
            self.train_targets if targets is None else targets,
            noise,
        )
        if strict and rows.targets.shape != self.train_targets.shape:
            raise RuntimeError(
                f"The model has {self.train_targets.size(-1)} rows, but got {len(rows.targets)}."
            )
        fresh = HatGP.__new__(HatGP)
        seasons = [each.for_inputs(rows.inputs) for each in self._seasons]
        fresh._build(rows, seasons, self._has_drift)
        keep = unit_change(self._scales(), fresh._scales()) is None

        others = {name: each for name, _, each in fresh.named_parameters_and_constraints()}
        for name, raw, constraint in self.named_parameters_and_constraints():
            if raw.requires_grad and constraint and type(constraint) is type(others.get(name)):
                _move_bounds(raw, constraint, others[name], keep)
        if rows.noise is not None:
            self.likelihood.noise_covar.noise = rows.noise
        super().set_train_data(rows.inputs, rows.targets, strict=False)

    def get_fantasy_model(
        self, inputs: Series, targets: Series, noise: Series | float | None = None
    ) -> Self:
        """Return a copy that also has these rows, given as to the constructor.

        Tensors may have batch dimensions, as in GPyTorch.
        """
        if isinstance(inputs, list) and len(inputs) == 1 and torch.is_tensor(inputs[0]):
            (inputs,) = inputs
        if _is_batch_or_differentiable(inputs, targets):
            x, y, known = self._points(inputs), targets, noise
        else:
            x, y, known, _ = self._rows(inputs, targets, noise)
        if self.prediction_strategy is None and predicts_exactly(self):
            self(x[..., :1, :])
        return super().get_fantasy_model(x, y, **({} if known is None else {"noise": known}))

    def _points(self, x: Series) -> Tensor:
        points, count = read_table(x, "x", self._columns).values, len(self._columns)
        if (points.size(-1) if points.dim() > 1 else 1) != count:
            raise ValueError(
                f"x must have shape (..., m, {count}) like the training inputs, but has "
                f"{tuple(points.shape)}."
            )
        points = points.unsqueeze(-1) if points.dim() == 1 else points
        return points.to(self.train_targets.device)

    def _rows(self, x: Series, y: Series, noise: Series | float | None) -> Rows:
        """Read further rows for this model."""
        if (noise is not None) != self._has_row_noise:
            raise ValueError(
                "`noise=` must come with new rows if the model has a known noise for each row, "
                "and otherwise must not."
            )
        rows = read_rows(x, y, noise, self._columns)
        inputs = self._points(rows.inputs)
        known = None if rows.noise is None else rows.noise.expand_as(rows.targets).to(inputs)
        return Rows(inputs, rows.targets.to(inputs), known, self._columns)

    @property
    def _has_row_noise(self) -> bool:
        return isinstance(self.likelihood, FixedNoiseGaussianLikelihood)

    @property
    def _seasons(self) -> list[PeriodicHatKernel]:
        return [each for each in self.modules() if isinstance(each, PeriodicHatKernel)]

    @property
    def _has_drift(self) -> bool:
        seasons = len(self._seasons)
        return seasons > 0 and len(getattr(self.covar_module, "kernels", ())) > 1 + seasons

    def _scales(self) -> Scales:
        return measure_scales(self.train_inputs[0], self.train_targets)

    def _structure(self) -> dict[str, Any]:
        """Describe the model; its seasons save their own knots."""
        return {
            "columns": [[each.name, each.kind] for each in self._columns],
            "zone": str(self._columns[0].zone),
            "periods": [each.period for each in self._seasons],
            "drift": self._has_drift,
            "scales": self._scales(),
        }

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(state, prefix, *args)
        write_structure(state, prefix, self._structure())

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Refuse the state of another model before anything changes, and take on its terms."""
        saved = pop_structure(state, prefix)
        is_format1 = saved is None
        saved = format1_structure(state, prefix) if saved is None else saved
        if saved:
            if difference := structure_difference(saved, self._structure()):
                raise RuntimeError(
                    f"The state was saved by another kind of model: {difference}. Build this one "
                    "with the same columns, units and periods."
                )
            times = self.train_inputs[0][..., 0].flatten().double()
            if is_format1:
                for each in self._seasons:
                    each.restore(format1_season(times, each.period))
            if saved["drift"] and not self._has_drift:
                term = _scaled(drift_hat(times, saved["periods"]), times.new_ones(()), 1)
                like = self.covar_module.kernels[0].raw_outputscale
                self.covar_module.kernels.append(term.to(like).train(self.training))
            elif self._has_drift and not saved["drift"]:
                del self.covar_module.kernels[-1]
        super()._load_from_state_dict(state, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_clock" in state:  # Format 1 knew only whether its inputs were datetimes.
            clock = self.__dict__.pop("_clock")
            column = Column(None, "datetimes", clock.zone) if clock else Column(kind=None)
            self._columns = (column,) * self.train_inputs[0].size(-1)
            if self._has_row_noise and self.likelihood.second_noise_covar is None:
                known = self.likelihood.noise_covar.noise
                self.likelihood = RowNoiseLikelihood(known).train(self.training)


def _is_batch_or_differentiable(x: Series, y: Series) -> bool:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return False
    is_column = y.shape == (len(x), 1) and x.dim() <= 2
    return x.requires_grad or y.requires_grad or x.dim() > 2 or (y.dim() > 1 and not is_column)


@torch.no_grad()
def _move_bounds(raw: Tensor, constraint: Interval, new: Interval, keep: bool) -> None:
    """Give a constraint new bounds, and its parameter its old value or else the new start."""
    value = constraint.transform(raw.double())
    constraint.load_state_dict(new.state_dict())
    moved = constraint.inverse_transform(value)
    raw.copy_(moved.where(moved.isfinite() & keep, 0))


def _scaled(kernel: Kernel, variance: Tensor, start: float) -> ScaleKernel:
    return ScaleKernel(kernel, outputscale_constraint=_variance_interval(variance, 0, start))


def _variance_interval(variance: Tensor, least: float, start: float) -> LogInterval:
    return LogInterval(least * variance, _MOST_VARIANCE * variance, start * variance)


def _likelihood(known: Tensor | None, variance: Tensor) -> Likelihood:
    if known is None:
        return GaussianLikelihood(noise_constraint=_variance_interval(variance, _LEAST_NOISE, 0.1))
    if known.dim() == 0:  # Unlike a fixed vector, this also serves new points.
        likelihood = GaussianLikelihood(noise_constraint=_variance_interval(known, 0, 1))
        return likelihood.requires_grad_(False)
    return RowNoiseLikelihood(known)
