"""The verdict on a fit: every reason not to trust it."""

import math

import numpy as np
import torch
from torch import Tensor

from .._exact_gp import is_robust
from .._kernels.anomalies import anomalies
from .._kernels.spread import period_of
from .._model_copy import ModelCopy
from .._tensors import sorting
from .._training_data import columns
from . import checks, periodicity, wording
from .checks import Residuals
from .leave_one_out import FAR_OUT, has_cheap_errors, held_out
from .report import DeformationReport
from .variance_peak import even_sample

_LEFT_OUT = 0.25  # The share of the range that may lie in outages, and be hardly informed.
_HARDLY_INFORMED = 0.5  # A posterior variance, as a share of the prior's.
_OUTAGE_POINTS = 64
_FELT = 0.2  # The share of a prediction's variance from which a floor on the noise matters.


def find_problems(
    private: ModelCopy, report: DeformationReport, noise_floor: float | None
) -> tuple[str, ...]:
    """Check each series of a fitted model, given its deformation and any floor that binds."""
    reports = report.members or (report,)
    if not has_cheap_errors(private):
        finding = f"deformation: {report}".split("\n")[0]
        return () if report.status == "ok" else (finding,)
    series = _series(private, *held_out(private))
    periods = _periods_left(private, series)
    left_out = _shares_left_out(private, reports)

    problems = []
    deviations = (np.median(rows.deviations) for rows in series if len(rows.y))
    if noise_floor and noise_floor > _FELT * min(deviations) ** 2:
        problems.append(_floor_remark(noise_floor))
    tasks = private.targets.size(-1)
    for k, rows in enumerate(series):
        member, task = divmod(k, tasks)
        owner = [f"member {member}"] * bool(private.batch) + [f"task {task}"] * (tasks > 1)
        suffix = f" ({', '.join(owner)})" if owner else ""
        found = _check(rows, reports[member], periods[k], left_out[member])
        problems += [problem + suffix for problem in found if problem]
    return tuple(problems)


def _check(
    rows: Residuals, report: DeformationReport, period: tuple[float, float] | None, left_out: float
) -> list[str | None]:
    if not len(rows.y):  # A task may have no target.
        return []
    faults = [checks.stuck_sensor(rows), checks.outliers(rows)]
    period = period or _week_left(rows)
    season = period and checks.season_left(rows, *period)
    blank = checks.no_signal(rows)
    if blank or report.status == "underfit":
        if any(faults):  # They may hide the signal.
            return faults
        return [season or blank or checks.no_signal_remark(rows)]
    return [
        *faults,
        season,
        checks.failing_bands(rows),
        checks.growing_spread(rows),
        checks.negative_limits(rows),
        _left_out_remark(rows, report, left_out) if left_out > _LEFT_OUT else None,
        None if report.status == "ok" else _deformation_remark(rows, report),
    ]


def _week_left(rows: Residuals) -> tuple[float, float] | None:
    """Look for a week, if the longest season may be a day."""
    times, day = rows.x[:, 0], max(map(period_of, rows.seasons), default=math.inf)
    if np.ptp(times) < 14 * day or (wording.is_time(rows.column) and day != wording.DAY):
        return None
    cycles = [season.cycle(torch.from_numpy(times)) for season in rows.seasons]
    found = anomalies(times, np.column_stack([rows.y, rows.others]), cycles)
    share = periodicity.weekly_share(times, found, day)
    return None if share is None else (7 * day, share)


def _series(private: ModelCopy, errors: Tensor, variances: Tensor) -> list[Residuals]:
    """Return each task of each member, in the order of its inputs and less its missing rows."""
    model, (n, tasks) = private.model, private.targets.shape[-2:]
    x = torch.cat([each.double().expand(*private.batch, -1, -1) for each in private.inputs], -1)
    x, width = x.reshape(-1, n, x.size(-1)), private.inputs[0].size(-1)
    values = [each.double().reshape(len(x), n, tasks) for each in (errors, variances.sqrt())]
    targets = private.targets.double().expand(*private.batch, -1, -1).reshape(len(x), n, tasks)
    design, order, series = getattr(model, "_design", None), sorting(x[..., 0]), []
    options = (True, design.seasons, design.transform, is_robust(model)) if design else ()
    for member, task in np.ndindex(len(x), tasks):
        arrays = [x[member], *(each[member, :, task] for each in (targets, *values))]
        arrays = arrays if order is None else [each[order[member]] for each in arrays]
        if (is_missing := arrays[1].isnan()).any():
            arrays = [each[~is_missing] for each in arrays]
        inputs, y, wrong, deviations = (each.numpy(force=True) for each in arrays)
        inputs, others = np.hsplit(inputs, [width])
        series.append(Residuals(inputs, others, y, wrong, deviations, columns(model)[0], *options))
    return series


def _periods_left(private: ModelCopy, series: list[Residuals]) -> list[tuple[float, float] | None]:
    """Return each series' strongest period, and its share. One solve tests those of all members."""
    if private.inputs[0].size(-1) > 1 or private.targets.size(-1) > 1:
        return [None] * len(series)
    nominees = [
        periodicity.nominate(rows.x[:, 0], rows.scores.clip(-FAR_OUT, FAR_OUT) / rows.deviations)
        for rows in series
    ]
    if not (count := max(map(len, nominees))):
        return [None] * len(series)
    padded = np.stack([np.pad(each, (0, count - len(each))) for each in nominees])
    frequencies = private.weights.new_tensor(padded).view(*private.batch, count)
    weights = private.weights.squeeze(-1)
    times = private.inputs[0][..., 0].double()
    scores = periodicity.scores(times, weights, frequencies, private.train.solve).view(-1, count)
    return [
        periodicity.strongest_period(
            each, found[: len(each)], len(rows.y), np.ptp(rows.x), wording.is_time(rows.column)
        )
        for each, found, rows in zip(nominees, scores.numpy(force=True), series, strict=True)
    ]


def _shares_left_out(private: ModelCopy, reports: tuple[DeformationReport, ...]) -> np.ndarray:
    """Return the share of each member's range that is in outages which the fit does not bridge."""
    members = private.inputs[0][..., 0].expand(*private.batch, -1).reshape(len(reports), -1)
    shares, points = np.zeros(len(reports)), np.zeros((len(reports), _OUTAGE_POINTS))
    for k, (report, x) in enumerate(zip(reports, members, strict=True)):
        points[k] = np.atleast_1d(report.location)[0]
        if report.outages:
            starts, stops = torch.from_numpy(np.transpose(report.outages))
            points[k] = even_sample(starts, stops - starts, _OUTAGE_POINTS)[0].numpy()
            shares[k] = (stops - starts).sum().item() / (x.max() - x.min()).item()
    if shares.max() <= _LEFT_OUT:
        return shares
    before, after = private.variances(torch.tensor(points).view(*private.batch, -1, 1))
    is_blank = (after >= _HARDLY_INFORMED * before).any(-1).view(len(reports), -1)
    return shares * is_blank.double().mean(-1).numpy(force=True)


def _left_out_remark(rows: Residuals, report: DeformationReport, share: float) -> str:
    start, stop = max(report.outages, key=lambda outage: outage[1] - outage[0])
    first, last = (wording.place([each], rows.column) for each in (start, stop))
    remedy = "add a longer term"
    if rows.advises:
        remedy = "pass `covariates=` that cover them" if rows.seasons else "pass `periods=`"
    return (
        f"range left out: about {share:.0%} of the range is in gaps where the data say little. "
        f"There are {len(report.outages):,}, the longest from {first} to {last}. Fit each stretch "
        f"by itself, resample to one rate, or {remedy}."
    )


def _deformation_remark(rows: Residuals, report: DeformationReport) -> str:
    where = wording.place(np.atleast_1d(report.location).tolist(), rows.column)
    return (
        f"deformation: the fit follows the readings, but at {where} its variance is back at "
        f"{report.ratio:.0%} of the prior's. The data are too sparse there to interpolate: add "
        "rows, or predict only near those that there are."
    )


def _floor_remark(floor: float) -> str:
    return (
        f"noise floor: the likelihood's floor of {floor:.3g} holds the noise up, so the bands may "
        "be too wide everywhere. Standardise the targets, or give the likelihood "
        "`noise_constraint=GreaterThan(1e-8 * y.var())`."
    )
