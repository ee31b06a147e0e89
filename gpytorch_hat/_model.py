"""A ready-made model for one series."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self, TypeGuard

import pandas as pd
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from gpytorch.models import ExactGP
from torch import Tensor

from ._errors import require_finite
from ._exact_gp import RowNoiseLikelihood, exact_posterior, exact_prior, predicts_exactly
from ._fitting.robust import reweight
from ._kernels.base import NeedsFloat64, write_structure
from ._kernels.spread import measure_spread
from ._numbers import Column, Series, as_index, as_numbers
from ._series.covariates import find_covariates
from ._series.parameters import keep_parameters, move_bounds
from ._series.reading import read_points, read_series
from ._series.rows import Rows
from ._series.saving import (
    Scales,
    measure_scales,
    pickled_design,
    saved_design,
    saved_structure,
    structure,
    structure_difference,
    unit_change,
)
from ._series.seasons import find_seasons, usual_step
from ._series.terms import Design, build_terms
from ._transforms import Transform, band_limits, restored, restored_bands, transformed


class HatGP(NeedsFloat64, ExactGP):
    """An ``ExactGP`` of one series: a scaled :class:`HatKernel`, or with ``periods`` seasons.

    It works in float64 and in the units of ``x`` and ``y``; its raw parameters carry no unit.
    Rows whose ``y`` is NaN are left out, and so are copies of a record. Its terms are chosen
    here, once: :func:`fit` prints them, and its ``state_dict`` restores them.

    Args:
        x: Inputs of shape ``(n,)`` or ``(n, d)``, in any order: a tensor, array or list, or a
            column or table of pandas, Polars or Arrow. Datetimes count seconds since 1970.
            Queries must be of the same kind, or numbers, and their columns are matched by name.
        y: Targets of shape ``(n,)``. pandas objects are paired with ``x`` by their index.
        periods: The lengths of seasons, in the unit of ``x``; timedeltas if it holds times.
            Seasons follow the wall clock of zoned times.
        covariates: Columns with a linear effect: numbers in any unit, Booleans or categories.
            They are paired with ``x`` like ``y``, and later matched by name.
        transform: ``"sqrt"`` or ``"log"``. Calling the model then gives the transformed function,
            and :meth:`predict` and :meth:`sample` the units of ``y``.
        noise: The known noise variance, one for all rows or one for each; or ``"robust"`` for
            learned noise under which a wild reading loses its weight. By default it is learned.
        knots: The number of knots for all seasons, or for each. By default there is one at each
            phase of the times, or 168 if those are more than 366.
        drift: Whether a model with seasons ends with levels that outlast the shortest season.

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
        covariates: Any = None,
        transform: Transform | None = None,
        noise: Series | float | Literal["robust"] | None = None,
        knots: int | Sequence[int | None] | None = None,
        drift: bool = True,
    ) -> None:
        is_robust = isinstance(noise, str)
        if is_robust and noise != "robust":
            raise ValueError(f"noise must be variances, 'robust' or None, but got {noise!r}.")
        if transform and noise is not None and not is_robust:
            raise ValueError(
                "A known noise with a transform could be in either's units. Transform y yourself, "
                "and give the noise of the result."
            )
        design = Design(covariates=find_covariates(covariates), transform=transform)
        rows = read_series(design, x, y, None if is_robust else noise, covariates)
        if seasons := find_seasons(rows, periods, knots):
            step, centre = usual_step(rows.inputs), rows.inputs.median().item()
            design = design._replace(seasons=seasons, drift=drift, step=step, centre=centre)
        self._build(design._replace(is_robust=is_robust), rows)

    def _build(self, design: Design, rows: Rows) -> None:
        mean, kernel, likelihood = build_terms(design, rows)
        super().__init__(rows.train_inputs, rows.targets, likelihood)
        self._design, self._columns = design, rows.columns
        self.mean_module, self.covar_module = mean, kernel
        self.to(rows.inputs.device, torch.float64)
        self.register_load_state_dict_post_hook(HatGP._follow_rows)

    def __call__(self, x: Series, covariates: Any = None, **kwargs: Any) -> MultivariateNormal:
        """Return the latent function's prior in training mode, and its posterior in eval mode."""
        inputs = self._inputs(x, covariates)
        if predicts_exactly(self):
            return exact_posterior(self, *inputs)
        return super().__call__(*inputs, **kwargs)

    def forward(self, x: Tensor, covariates: Tensor | None = None) -> MultivariateNormal:
        if covariates is not None:
            x = torch.cat([x, covariates.expand(*x.shape[:-1], -1)], -1)
        return exact_prior(self, x)

    def predict(
        self,
        x: Series,
        covariates: Any = None,
        level: float = 0.95,
        *,
        noise: Series | float | None = None,
    ) -> pd.DataFrame:
        """Predict a new reading at each point, in the units of ``y``.

        Args:
            x: Points of the kind that the model was built with.
            covariates: Their covariates, if the model has any.
            level: The probability that a reading lies between the limits.
            noise: The readings' noise variance, for a model that has one for each row.

        Returns:
            A table indexed by ``x``, with the columns ``mean``, ``lower`` and ``upper``.
        """
        limits = band_limits(level)
        with self._readings(x, covariates, noise) as readings:
            centre, deviation = readings.mean, readings.stddev
        columns = restored_bands(centre, deviation, self._design.transform, limits)
        return pd.DataFrame(columns, as_index(x, self._columns))

    def sample(
        self,
        x: Series,
        covariates: Any = None,
        paths: int = 1000,
        *,
        noise: Series | float | None = None,
    ) -> pd.DataFrame:
        """Draw ``paths`` of new readings in the units of ``y``, from torch's random generator.

        The other arguments are those of :meth:`predict`.

        Returns:
            A table indexed by ``x``, with a column for each path.
        """
        if paths < 1:
            raise ValueError(f"paths must be at least 1, but got {paths}.")
        with self._readings(x, covariates, noise) as readings:
            draws = restored(readings.sample(torch.Size([paths])), self._design.transform)
        return pd.DataFrame(draws.T.numpy(force=True), as_index(x, self._columns))

    def update(
        self, x: Series, y: Series, covariates: Any = None, *, noise: Series | float | None = None
    ) -> Self:
        """Add rows, given as to the constructor, and keep the hyperparameters.

        Copies of records that the model has already are left out. Returns the model.
        """
        if not as_numbers(y, "y").isnan().all():
            self._take_rows(self._own_rows().joined(self._rows(x, y, noise, covariates)))
        return self

    def set_train_data(
        self,
        inputs: Series | None = None,
        targets: Series | None = None,
        strict: bool = False,
        noise: Series | float | None = None,
        covariates: Any = None,
    ) -> None:
        """Replace the rows, given as to the constructor, and take new bounds from them.

        The terms stay, and so does each hyperparameter that the new bounds admit. Data in other
        units start afresh, as a new model would.

        Args:
            inputs: The new ``x``; by default the present inputs.
            targets: The new ``y``; likewise.
            strict: Whether to refuse another number of rows.
            noise: The known noise of the new rows, for a model that has one for each row.
            covariates: Those of the new rows, for a model that has any.
        """
        own = self._own_rows()
        if inputs is None:
            noise = own.noise if noise is None and self._has_row_noise else noise
            inputs, covariates = own.inputs, own.covariates if covariates is None else covariates
        elif self._is_gpytorch_inputs(inputs):
            inputs, covariates = inputs[0], covariates if len(inputs) == 1 else inputs[1]
        targets = restored(own.targets, self._design.transform) if targets is None else targets
        rows = self._rows(inputs, targets, noise, covariates)
        if strict and rows.targets.shape != self.train_targets.shape:
            raise RuntimeError(
                f"The model has {self.train_targets.size(-1)} rows, but got {len(rows.targets)}."
            )
        fresh = self._for_rows(rows)
        keep = unit_change(self._scales(), fresh._scales()) is None

        move_bounds(self, fresh, keep)
        if rows.covariates is not None and not keep:
            self.covar_module.kernels[-1] = fresh.covar_module.kernels[-1].train(self.training)
        self._take_rows(rows)

    def get_fantasy_model(
        self,
        inputs: Series,
        targets: Series,
        noise: Series | float | None = None,
        covariates: Any = None,
    ) -> Self:
        """Return a copy that is also conditioned on these rows, given as to the constructor.

        Tensors may have batch dimensions, as in GPyTorch. Unlike :meth:`update`, this leaves the
        kernel exactly as it is, and gives each new row its full weight.
        """
        if self._is_gpytorch_inputs(inputs):
            inputs, covariates = inputs[0], covariates if len(inputs) == 1 else inputs[1]
        if _is_batch_or_differentiable(inputs, targets):
            points, known = self._inputs(inputs, covariates), noise
            y = transformed(torch.as_tensor(targets), self._design.transform)
        else:
            rows = self._rows(inputs, targets, noise, covariates)
            points, y, known = rows.train_inputs, rows.targets, rows.noise
        if self.prediction_strategy is None and predicts_exactly(self):
            self(*(each[..., :1, :] for each in points))
        options = {} if known is None else {"noise": known}
        fantasy = super().get_fantasy_model(list(points), y, **options)
        if self._design.is_robust:
            excess = fantasy.likelihood.excess
            excess.noise = torch.nn.functional.pad(excess.noise, (0, y.size(-1)))
        return fantasy

    @contextlib.contextmanager
    def _readings(
        self, x: Series, covariates: Any, noise: Series | float | None
    ) -> Iterator[MultivariateNormal]:
        """Give the posterior of new readings in either mode, and without gradients."""
        inputs, was_training = self._inputs(x, covariates), self.training
        require_finite(inputs[0].squeeze(-1), "x")
        if inputs[0].dim() > 2 or self.train_targets.dim() > 1:
            raise ValueError("A table holds one series. For a batch, call the model itself.")
        if noise is not None and not self._has_row_noise:
            raise ValueError("`noise=` is for a model that has a known noise for each row.")
        try:
            with torch.no_grad():
                latent = self.eval()(*inputs)
                yield self.likelihood(latent, **({} if noise is None else {"noise": noise}))
        finally:
            if was_training:
                self.train()

    def _inputs(self, x: Series, covariates: Any) -> tuple[Tensor, ...]:
        """Convert queries to the arguments of ``forward``."""
        found = read_points(self._design, self._columns, x, covariates)
        return tuple(each.to(self.train_targets.device) for each in found)

    def _rows(self, x: Series, y: Series, noise: Series | float | None, covariates: Any) -> Rows:
        """Read further rows for this model."""
        if (noise is not None) != self._has_row_noise:
            raise ValueError(
                "`noise=` must come with new rows if the model has a known noise for each row, "
                "and otherwise must not."
            )
        rows = read_series(self._design, x, y, noise, covariates, self._columns)
        inputs, *others = self._inputs(rows.inputs, rows.covariates)
        known = None if rows.noise is None else rows.noise.expand_as(rows.targets).to(inputs)
        return Rows(inputs, rows.targets.to(inputs), known, self._columns, *others)

    def _own_rows(self) -> Rows:
        inputs, *others = self.train_inputs
        noise = self.likelihood.noise_covar.noise if self._has_row_noise else None
        return Rows(inputs, self.train_targets, noise, self._columns, *others)

    def _for_rows(self, rows: Rows) -> "HatGP":
        """Return a new model of this design, and with any noise that is known for all rows."""
        is_plain = type(self.likelihood) is GaussianLikelihood
        is_known = is_plain and not self.likelihood.raw_noise.requires_grad
        model = HatGP.__new__(HatGP)
        noise = self.likelihood.noise[0].double() if is_known else rows.noise
        model._build(self._design, rows._replace(noise=noise))
        return model

    def _take_rows(self, rows: Rows) -> None:
        if rows.noise is not None:
            self.likelihood.noise_covar.noise = rows.noise
        super().set_train_data(rows.train_inputs, rows.targets, strict=False)
        self._follow_rows()

    def _follow_rows(self, *_: Any) -> None:
        """Renew what the rows and the hyperparameters imply: the spells, and robust weights."""
        measure_spread(self, keep_profiles=True)
        reweight(self)

    def _is_gpytorch_inputs(self, inputs: Any) -> TypeGuard[Sequence[Tensor]]:
        """Whether these are the arguments of ``forward``, as GPyTorch holds them."""
        if not isinstance(inputs, tuple | list) or len(inputs) not in (1, len(self.train_inputs)):
            return False
        return all(map(torch.is_tensor, inputs))

    @property
    def _has_row_noise(self) -> bool:
        return isinstance(self.likelihood, FixedNoiseGaussianLikelihood)

    def _scales(self) -> Scales:
        return measure_scales(self.train_inputs[0], self.train_targets)

    def _structure(self) -> dict[str, Any]:
        return structure(self._design, self._columns, self._scales())

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(state, prefix, *args)
        write_structure(state, prefix, self._structure())

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Refuse the state of another model before anything changes, and take on its terms."""
        if saved := saved_structure(state, prefix, self.train_inputs[0][..., 0].flatten().double()):
            if difference := structure_difference(saved, self._structure()):
                raise RuntimeError(
                    f"The state was saved by another kind of model: {difference}. Build this one "
                    "with the same columns, units, periods, covariates and transform."
                )
            design = saved_design(saved, self._design, self._columns[0].zone)
            if design != self._design:
                self._redesign(design)
        super()._load_from_state_dict(state, prefix, *args)

    def _redesign(self, design: Design) -> None:
        """Take on other terms. Parameters that an optimiser may hold stay, wherever they fit."""
        self._design, like = design, self.mean_module.raw_constant
        fresh = self._for_rows(self._own_rows()).to(like).train(self.training)
        keep_parameters(self, fresh)
        self.covar_module = fresh.covar_module
        if type(self.likelihood) is not type(fresh.likelihood):
            self.likelihood = fresh.likelihood
        elif hasattr(self.likelihood, "spread"):
            self.likelihood.spread = fresh.likelihood.spread

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_clock" in state:  # Format 1 knew only whether its inputs were datetimes.
            clock = self.__dict__.pop("_clock")
            column = Column(None, "datetimes", clock.zone) if clock else Column(kind=None)
            self._columns = (column,) * self.train_inputs[0].size(-1)
            if self._has_row_noise and self.likelihood.second_noise_covar is None:
                known = self.likelihood.noise_covar.noise
                self.likelihood = RowNoiseLikelihood(known).train(self.training)
        if "_design" not in state:  # Formats 1 and 2.
            self._design = pickled_design(self.covar_module)
            self.register_load_state_dict_post_hook(HatGP._follow_rows)


def _is_batch_or_differentiable(x: Series, y: Series) -> bool:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return False
    is_column = y.shape == (len(x), 1) and x.dim() <= 2
    return x.requires_grad or y.requires_grad or x.dim() > 2 or (y.dim() > 1 and not is_column)
