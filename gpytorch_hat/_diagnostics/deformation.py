"""Definitions 3 and 4 of the paper, for noisy data."""

from dataclasses import replace
from typing import Any

import torch
from gpytorch.models import ExactGP
from torch import Tensor

from .._exact_gp import is_robust
from .._kernels.gaps import line_gaps
from .._kernels.hat import HatLinearOperator
from .._model_copy import ModelCopy, predicting_copy
from .._numbers import Series, read_table
from .._operators.fading import FadingOperator
from .._training_data import clock, columns, hyperparameters
from .report import DeformationReport, Status
from .variance_peak import SAMPLE, PeakSearch, Ranking, search_box, search_line

_COMPLETE = 1e-12  # A margin that is zero, up to rounding.
_POOR_FIT = 0.75  # The training error from which a fit no longer follows the observations.
_NO_FIT = 0.95  # The unexplained share of the targets' variance from which it explains nothing.


def deformation(
    model: ExactGP, threshold: float = 0.05, skip_outages: bool = True, bounds: Series | None = None
) -> DeformationReport:
    """Report whether the posterior returns to the prior between the observations.

    A model is *deformed* if somewhere in the range of its inputs the posterior variance is at
    least ``1 - threshold`` of the prior's although it follows the observations, and
    *completely deformed* if the two are equal. If it does not follow them, it is *underfit*.
    The model, its mode and the random state are left as they were.

    For a 1-D hat the peak is exact within the 300 gaps that look worst. For other kernels,
    and in several dimensions, it is the worst point found.

    Args:
        model: Any ``ExactGP``, in either mode. Rows whose target is NaN are left out.
        threshold: The margin ``1 - posterior / prior`` at or below which a fit is deformed.
        skip_outages: In one dimension, whether unusually long gaps are listed, not searched.
        bounds: The lower and upper corner of the region to search, as ``(2, d)``. By default
            those of the inputs, or those that a BoTorch model's ``Normalize`` was given.

    Raises:
        ValueError: If the training data are not finite, their shapes do not agree, or
            ``bounds`` is not a box of their dimension.
    """
    check_threshold(threshold)
    with predicting_copy(model) as private:
        return diagnose(private, threshold, skip_outages, bounds)


def diagnose(
    private: ModelCopy,
    threshold: float = 0.05,
    skip_outages: bool = True,
    bounds: Series | None = None,
) -> DeformationReport:
    """Give :func:`deformation`'s report on a copy of a model."""
    x = private.inputs[0].expand(*private.batch, -1, -1)
    members = x.reshape(-1, *x.shape[-2:])
    boxes = _boxes(private, bounds)
    if x.size(-1) == 1:
        lines = [line_gaps(member[:, 0], skip_outages) for member in members]
        outages = [tuple(map(tuple, line.outages.tolist())) for line in lines]
        ranking = _ranking(private)
        rows = zip(lines, boxes, _hat_lengthscales(private), strict=True)
        searches = [search_line(*row, ranking) for row in rows]
    else:
        outages = [()] * len(members)
        searches = [search_box(*row) for row in zip(members, boxes, strict=True)]
    points, ratios = _run(searches, private)
    errors, unexplained = _training_errors(private)
    values = hyperparameters(private.model)

    reports = []
    peaks, places = ratios.max(-1)
    locations = points.take_along_dim(places[:, None, None], 1)[:, 0].tolist()
    fractions = (1 - ratios[:, :SAMPLE] <= max(threshold, _COMPLETE)).double().mean(-1).tolist()
    for k, (ratio, location) in enumerate(zip(peaks.tolist(), locations, strict=True)):
        report = DeformationReport(
            status=_status(1 - ratio, threshold, errors[k], unexplained[k]),
            ratio=ratio,
            location=location[0] if len(location) == 1 else tuple(location),
            fraction=fractions[k],
            training_error=errors[k],
            outages=outages[k],
            threshold=threshold,
            hyperparameters=values,
            _clock=clock(private.model),
        )
        reports.append(report)
    worst = max(reports, key=lambda report: (report.status != "ok", report.ratio))
    return replace(worst, members=tuple(reports)) if private.batch else worst


def check_threshold(threshold: float) -> None:
    """Raise a ``ValueError`` for a threshold that is not a share."""
    if not 0 <= threshold < 1:
        raise ValueError(f"threshold is a share of the prior variance in [0, 1), not {threshold}.")


def _status(margin: float, threshold: float, error: float, unexplained: float) -> Status:
    if margin > max(threshold, _COMPLETE):
        return "underfit" if unexplained > _NO_FIT else "ok"
    if error > _POOR_FIT:
        return "underfit"
    return "deformed" if margin > _COMPLETE else "completely_deformed"


def _ranking(private: ModelCopy) -> Ranking:
    """Under a lone hat and one level of noise, only the inputs' spacing raises the variance."""
    if not private.has_cheap_variances:
        return "widest"
    terms = list(private.train.prior.terms) if private.is_exact else []
    if any(isinstance(term, FadingOperator) for term in terms):
        return "once"
    is_lone_hat = [*map(type, terms)] == [HatLinearOperator]
    if is_lone_hat and torch.equal(*private.train.noise.aminmax(dim=-1)):
        # A model may warp its inputs.
        return "inputs" if torch.equal(terms[0].x1, private.inputs[0].double()) else "midpoints"
    return "midpoints"


def _boxes(private: ModelCopy, bounds: Series | None) -> Tensor:
    """Return the corners of each member's region, as ``(members, 2, d)``."""
    x = private.inputs[0]
    transform: Any = getattr(private.model, "input_transform", None)
    box = torch.stack([x.amin(-2), x.amax(-2)], -2).double()
    if bounds is not None:
        box = read_table(bounds, "bounds", columns(private.model)).values.to(x.device)
        box = box.unsqueeze(-1) if box.dim() == 1 else box
        if (
            box.shape[-2:] != (2, x.size(-1))
            or not (box.isfinite() & (box.diff(dim=-2) >= 0)).all()
        ):
            raise ValueError(
                f"bounds must hold a finite lower and upper corner, of shape (2, {x.size(-1)}), "
                f"but got {box.tolist()}."
            )
    elif hasattr(transform, "learn_bounds") and not transform.learn_bounds:
        given = transform.bounds.double()
        box = given if given.shape == (2, x.size(-1)) else box
    return box.expand(*private.batch, -1, -1).reshape(-1, *box.shape[-2:])


def _run(searches: list[PeakSearch], private: ModelCopy) -> tuple[Tensor, Tensor]:
    """Run the searches side by side; return all their points and ratios, a row for each."""
    wanted, points, ratios = [next(search) for search in searches], [], []
    while True:
        count = max(map(len, wanted))
        points.append(
            torch.stack([torch.cat([x, x[-1:].expand(count - len(x), -1)]) for x in wanted])
        )
        before, after = private.variances(points[-1].view(*private.batch, count, -1))
        ratio = torch.where(before > 0, after.double() / before, 0).amax(-1).clamp(0, 1)
        ratios.append(ratio.view(-1, count))
        try:
            rows = zip(searches, wanted, ratios[-1], strict=True)
            wanted = [search.send(row[: len(x)]) for search, x, row in rows]
        except StopIteration:
            return torch.cat(points, 1), torch.cat(ratios, 1)


def _training_errors(private: ModelCopy) -> tuple[list[float], list[float]]:
    """Return each member's relative training error, and its unexplained share of variance."""
    before, after = private.means()
    targets = private.targets.double()
    if is_robust(private.model):
        targets = targets.masked_fill(private.model.likelihood.excess.noise[:, None] > 0, torch.nan)

    def energy(centre: Tensor) -> Tensor:
        return (targets - centre).square().nansum((-2, -1)).expand(private.batch).flatten()

    residual, spread = energy(after), energy(targets.nanmean(-2, keepdim=True))
    errors = (residual / energy(before)).nan_to_num(0).sqrt()
    return errors.tolist(), torch.where(spread > 0, residual / spread, 0).tolist()


def _hat_lengthscales(private: ModelCopy) -> list[list[float]]:
    """Return each member's hat lengthscales in the user's unit, undoing an affine transform."""
    x = private.inputs[0].double()
    terms = private.train.prior.terms if private.is_exact else ()
    lengths = [x.new_empty(*private.batch, 0)]
    for hat in terms:
        if isinstance(hat, HatLinearOperator) and hat.x1.size(-1) == 1:
            unit = (x.amax(-2) - x.amin(-2)) / (hat.x1.amax(-2) - hat.x1.amin(-2))
            lengths.append(
                (hat.parameter[..., 0] * unit.nan_to_num(1, 1)).expand(*private.batch, 1)
            )
    return torch.cat(lengths, -1).reshape(private.batch.numel(), len(lengths) - 1).tolist()
