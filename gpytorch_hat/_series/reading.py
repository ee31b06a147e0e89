"""A user's rows and queries, as a model of some design takes them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._numbers import Column, Series, read_table
from .._transforms import transformed
from .covariates import read_covariates, require_known
from .rows import Rows, paired, read_rows
from .terms import Design


def read_series(
    design: Design,
    x: Series,
    y: Series,
    noise: Series | float | None,
    covariates: Any,
    like: Sequence[Column] | None = None,
) -> Rows:
    """Read rows, with the targets transformed."""
    rows = read_rows(x, y, noise, read_covariates(covariates, design.covariates), like)
    if rows.covariates is not None:
        require_known(rows.covariates, design.covariates)
    return rows._replace(targets=transformed(rows.targets, design.transform))


def read_points(
    design: Design, columns: Sequence[Column], x: Series, covariates: Any
) -> tuple[Tensor, ...]:
    """Read queries as ``(..., m, d)``, and any covariates as ``(..., m, k)``."""
    points, _, _, labels = read_table(x, "x", columns)
    if (points.size(-1) if points.dim() > 1 else 1) != len(columns):
        raise ValueError(
            f"x must have shape (..., m, {len(columns)}) like the training inputs, but has "
            f"{tuple(points.shape)}."
        )
    points = points.unsqueeze(-1) if points.dim() == 1 else points
    others = read_covariates(covariates, design.covariates)
    if others is None:
        return (points,)
    values = paired(others, x, labels, points)
    require_known(values, design.covariates)
    return points, values
