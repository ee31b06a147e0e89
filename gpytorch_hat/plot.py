"""Pictures of a model. Each function draws on the axes given, or on new ones, and returns them.

This module needs matplotlib (the ``plot`` extra). Its functions leave the model as it was, and
draw a bounded number of artists however long the series is.
"""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import FixedLocator
from numpy.typing import ArrayLike
from torch import Tensor

from ._backtest import rolling_forecasts
from ._diagnostics.components import components as _components
from ._diagnostics.leave_one_out import FAR_OUT, leave_one_out
from ._diagnostics.monitor import DeformationMonitor
from ._diagnostics.wording import length
from ._fitting.profile import lengthscale_kernel, lml_profile
from ._kernels.gaps import line_gaps
from ._kernels.sum import evaluate
from ._model import HatGP
from ._model_copy import predicting_copy, training_copy
from ._numbers import Series, as_numbers, read_table
from ._training_data import clock, columns, prior

__all__ = [
    "backtest",
    "components",
    "history",
    "kernel_matrix",
    "posterior",
    "profile",
    "residuals",
]

_COLUMNS = 1500  # More points across than a figure has pixels.
_DOTS = 20_000  # From here on, observations are drawn as a density.
_MATRIX = 500
_SCORE_TICKS = [sign * size for size in (0, 2, 5, 20, 100, 1000, 10_000) for sign in (-1, 1)]


def posterior(
    model: ExactGP,
    limits: Series | None = None,
    ax: Axes | None = None,
    threshold: float = 0.05,
    skip_outages: bool = True,
) -> Axes:
    """Draw a 1-D model's observations, mean and 95% band, with outages and deformation marked.

    Args:
        model: An ``ExactGP`` with one input column and no batch.
        limits: The first and last input to show; by default those of the data.
        ax: Where to draw.
        threshold: As for :func:`gpytorch_hat.deformation`.
        skip_outages: Likewise.
    """
    x, y = _observations(model)
    grid, day = _grid(model, x, limits), _unit(model)
    line = line_gaps(torch.from_numpy(x), skip_outages)
    shown = (x >= grid[0]) & (x <= grid[-1])
    if shown.sum() <= _COLUMNS:  # A narrow peak at an observation would fall between the points.
        grid = np.union1d(grid, x[shown])
    with predicting_copy(model) as private:
        mean = _array(private.means(grid).posterior)
        before, after = map(_array, private.variances(grid))

    ax = ax or _new_axes()
    _dots(ax, x[shown] / day, y[shown], "observation")
    _band(
        ax,
        grid / day,
        mean,
        after,
        "posterior mean",
        linewidth=1.3 if shown.sum() <= _DOTS else 0.6,
    )

    gap = np.searchsorted(line.points.numpy(), grid) - 1
    between = (gap >= 0) & (gap < len(line.points) - 1)
    in_outage = between & np.append(line.is_outage.numpy(), False)[gap]
    deformed = between & ~in_outage & (after >= (1 - threshold) * before) & (before > 0)
    for where, color, label in ((in_outage, "0.88", "outage"), (deformed, "mistyrose", "deformed")):
        if where.any():
            options: dict[str, Any] = {
                "transform": ax.get_xaxis_transform(),
                "linewidth": 0,
                "zorder": 0,
            }
            ax.fill_between(grid / day, 0, 1, where=where, color=color, label=label, **options)
    _set_range(ax, model, grid)
    return _legend(ax)


def components(
    model: ExactGP, limits: Series | None = None, axes: Sequence[Axes] | None = None
) -> Sequence[Axes]:
    """Draw each term of a 1-D model's sum with its 95% band, on axes of its own."""
    grid = _grid(model, _observations(model)[0], limits)
    terms = _components(model, grid).terms
    if axes is None:
        size = (8, 0.6 + 1.5 * len(terms))
        figure = plt.figure(figsize=size, layout="constrained")
        axes = list(figure.subplots(len(terms), sharex=True, squeeze=False)[:, 0])
    if len(axes) != len(terms):
        raise ValueError(f"The model has {len(terms)} terms, but got {len(axes)} axes.")
    for ax, term in zip(axes, terms, strict=True):
        _band(ax, grid / _unit(model), _array(term.mean), _array(term.variance), None, linewidth=1)
        name = term.name
        if term.kernel.has_lengthscale:
            name += (
                f", lengthscale {length(term.kernel.lengthscale.max().item(), columns(model)[0])}"
            )
        ax.set_title(name, loc="left", fontsize="medium")
        _set_range(ax, model, grid)
    return axes


def residuals(model: ExactGP, limits: Series | None = None, ax: Axes | None = None) -> Axes:
    """Draw a 1-D model's leave-one-out errors, in deviations, with any outliers marked.

    Beyond five deviations the scale is logarithmic. The arguments are those of :func:`posterior`.
    """
    x, y = _observations(model)
    grid, day, others = _grid(model, x, limits), _unit(model), leave_one_out(model)
    is_known = _array(model.train_targets.isfinite()).astype(bool)
    scores = (y - _array(others.mean)[is_known]) / _array(others.stddev)[is_known]
    shown, is_far = (x >= grid[0]) & (x <= grid[-1]), np.abs(scores) > FAR_OUT

    ax = ax or _new_axes()
    ax.axhspan(-1.96, 1.96, alpha=0.25, linewidth=0, zorder=0, label="95% band")
    _dots(ax, x[shown & ~is_far] / day, scores[shown & ~is_far], "reading")
    if (far := shown & is_far).any():
        ax.plot(x[far] / day, scores[far], ".", color="C3", label="outlier")
        ax.set_yscale("symlog", linthresh=FAR_OUT, linscale=2)
        ax.yaxis.set_major_locator(FixedLocator(_SCORE_TICKS))
        ax.yaxis.set_major_formatter("{x:g}")
    ax.set_ylabel("leave-one-out error, deviations")
    _set_range(ax, model, grid)
    return _legend(ax)


def backtest(
    model: HatGP, horizon: Series, origins: int = 8, ax: Axes | None = None, *, refit: bool = False
) -> Axes:
    """Draw the forecasts of :func:`gpytorch_hat.backtest`, whose arguments these are."""
    table, day = rolling_forecasts(model, horizon, origins, refit, 0.95, True), _unit(model)
    own, usual = (table[table["method"] == name] for name in ("model", "seasonal mean"))
    breaks = np.flatnonzero(np.diff(own["origin"])) + 1

    def broken(values: ArrayLike) -> np.ndarray:
        return np.insert(np.asarray(values, float), breaks, np.nan)

    ax, x = ax or _new_axes(), broken(own["x"] / day)
    _dots(ax, own["x"].to_numpy() / day, own["y"].to_numpy(), "reading")
    (line,) = ax.plot(x, broken(own["mean"]), linewidth=1.2, label="forecast")
    band: dict[str, Any] = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0}
    ax.fill_between(x, broken(own["lower"]), broken(own["upper"]), label="95% band", **band)
    ax.set_ylim(ax.get_ylim())  # A baseline may be far off.
    ax.plot(x, broken(usual["mean"]), "--", linewidth=0.8, label="seasonal mean")
    starts = own["origin"].unique() / day
    ax.vlines(starts, 0, 1, "0.8", transform=ax.get_xaxis_transform(), zorder=0, label="origin")
    _set_range(ax, model, np.array([own["origin"].min(), own["x"].max()]))
    return _legend(ax)


def profile(
    model: ExactGP,
    lengthscales: Tensor | ArrayLike | None = None,
    ax: Axes | None = None,
    optimize: bool = False,
    kernel: Kernel | None = None,
) -> Axes:
    """Draw the log likelihood against the lengthscale, with its bounds and its present value.

    The arguments are those of :func:`gpytorch_hat.lml_profile`. By default the lengthscales
    run from well below the gaps to past the span: 200 of them, or 30 for over 50,000 points.
    """
    name, _ = lengthscale_kernel(model, kernel)
    with training_copy(model) as private:
        chosen = private.get_submodule(name)
        present, constraint = chosen.lengthscale.max().item(), chosen.raw_lengthscale_constraint
        if lengthscales is None:
            lazy = prior(private).lazy_covariance_matrix
            column = getattr(lazy, "x1", private.train_inputs[0])[..., 0].flatten()
            widths = _array(line_gaps(column, True).gaps.widths)
            ends = min(np.median(widths) / 4, present), max(4 * widths.sum(), present)
            lengthscales = np.geomspace(*ends, 200 if len(widths) < 50_000 else 30)
    values = _array(as_numbers(lengthscales, "lengthscales"))
    total = lml_profile(model, values, optimize, kernel).total.reshape(len(values), -1).numpy()

    ax = ax or _new_axes()
    ax.semilogx(values, total)
    ax.axvline(present, color="C1", label=f"lengthscale {present:.3g}")
    lower = getattr(constraint, "data_bound", constraint.lower_bound).max().item()
    upper = constraint.upper_bound.min().item()
    if lower > values.min():
        ax.axvspan(
            values.min(), lower, color="0.88", zorder=0, label=f"below the bound {lower:.3g}"
        )
    if upper < values.max():
        ax.axvspan(upper, values.max(), color="0.8", zorder=0, label=f"above the bound {upper:.3g}")
    ax.set(xlim=(values.min(), values.max()), xlabel="lengthscale", ylabel="log likelihood, nats")
    return _legend(ax)


def history(monitor: DeformationMonitor, ax: Axes | None = None) -> Axes:
    """Draw a monitor's largest variance ratio and training error against the step."""
    if not monitor.history:
        raise ValueError("The monitor has no history yet; call it while training.")
    ax = ax or _new_axes()
    steps = np.array([report.step for report in monitor.history])
    style = ".-" if len(steps) <= 100 else "-"
    ax.plot(steps, [r.ratio for r in monitor.history], style, label="posterior / prior variance")
    ax.plot(steps, [r.training_error for r in monitor.history], style, label="training error")
    ax.axhspan(1 - monitor.threshold, 1, color="mistyrose", zorder=0, label="past the threshold")
    ax.set(xlabel="step", ylim=(0, 1.03))
    return _legend(ax)


def kernel_matrix(model: ExactGP, rows: slice = slice(_MATRIX), ax: Axes | None = None) -> Axes:
    """Draw the prior covariance of the training inputs, sorted by their first column.

    Args:
        model: An ``ExactGP`` without a batch.
        rows: Which sorted rows to show: the first 500, or an even selection of a longer slice.
        ax: Where to draw.
    """
    with predicting_copy(model) as private:
        if private.batch:
            raise ValueError("kernel_matrix draws a model without a batch.")
        x = private.inputs[0]
        ranks = range(len(x))[rows]
        ranks = ranks[:: -(-len(ranks) // _MATRIX)]
        latent = private.prior(x[x[:, 0].argsort()[list(ranks)]])
        matrix = evaluate(latent.lazy_covariance_matrix).to_dense()
    ax = ax or _new_axes((4.8, 4))
    first, last = ranks[0] - ranks.step / 2, ranks[-1] + ranks.step / 2
    image = ax.imshow(matrix.numpy(force=True), cmap="Blues", extent=(first, last, last, first))
    ax.figure.colorbar(image, ax=ax, label="prior covariance", shrink=0.8)
    ax.locator_params(nbins=4)
    ax.set(xlabel="observation, in order", ylabel="observation, in order")
    return ax


def _observations(model: ExactGP) -> tuple[np.ndarray, np.ndarray]:
    with training_copy(model) as private:
        x, y = private.train_inputs[0], private.train_targets
    if x.shape[1:] != (1,) or y.dim() != 1:
        raise ValueError(
            f"This draws one series, but the inputs have shape {tuple(x.shape)} and the "
            f"targets {tuple(y.shape)}."
        )
    return _array(x), _array(y)


def _grid(model: ExactGP, x: np.ndarray, limits: Series | None) -> np.ndarray:
    first, last = x.min(), x.max()
    if limits is not None:
        first, last = _array(read_table(limits, "limits", columns(model)).values)
    return np.linspace(first, last, _COLUMNS)


def _unit(model: ExactGP) -> float:
    """Matplotlib counts datetimes in days since 1970."""
    return 86_400 if clock(model) else 1


def _set_range(ax: Axes, model: ExactGP, grid: np.ndarray) -> None:
    ax.set_xlim(*grid[[0, -1]] / _unit(model))
    if times := clock(model):
        ax.xaxis_date(times.zone)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator(times.zone), times.zone))


def _dots(ax: Axes, x: np.ndarray, y: np.ndarray, label: str) -> None:
    if len(x) <= _DOTS:
        size = np.clip(60 / np.sqrt(1 + len(x)), 1, 5)
        ax.plot(x, y, ".", color="0.25", markersize=size, label=label)
    else:
        counts, across, up = np.histogram2d(x, y, (_COLUMNS // 3, 200))
        density = np.ma.masked_equal(np.log1p(counts.T), 0)
        ax.pcolormesh(across, up, density, cmap="Greys", vmin=-1, rasterized=True)


def _band(
    ax: Axes, x: np.ndarray, mean: np.ndarray, variance: np.ndarray, label: str | None, **style: Any
) -> None:
    reach = 1.96 * np.sqrt(variance.clip(0))
    (line,) = ax.plot(x, mean, label=label, **style)
    band = label and "95% band"
    ax.fill_between(
        x, mean - reach, mean + reach, color=line.get_color(), alpha=0.25, linewidth=0, label=band
    )


def _legend(ax: Axes) -> Axes:
    ax.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=5,
        frameon=False,
        fontsize="small",
        borderaxespad=0,
    )
    return ax


def _new_axes(size: tuple[float, float] = (8, 3.6)) -> Axes:
    return plt.figure(figsize=size, layout="constrained").subplots()


def _array(values: Tensor) -> np.ndarray:
    return values.double().numpy(force=True).ravel()
