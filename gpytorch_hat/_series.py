"""A series as people hold it, turned into float64 tensors."""

from datetime import datetime, timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ._errors import require_finite
from ._kernels.bounds import lengthscale_bound

Series = Tensor | ArrayLike


def as_numbers(values: Any, name: str) -> Tensor:
    """Convert to float64. Times become seconds, counted from 1970, and missing values NaN."""
    if isinstance(values, Tensor):
        return torch.atleast_1d(values.double())
    try:
        kind = _kind(values)
        if kind == "M":
            values = np.asarray(values, dtype="datetime64[us]") - np.datetime64(0, "s")
        if kind in "mM":
            values = np.asarray(values) / np.timedelta64(1, "s")
        return torch.from_numpy(np.array(values, dtype=np.float64, order="C", ndmin=1))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers or datetime64 values: {error}") from error


def as_periods(periods: Any, x: Series) -> list[float]:
    """Convert periods to the unit that ``as_numbers`` gives ``x``."""
    items = list(periods) if np.ndim(periods) else [periods]
    are_times = [isinstance(item, timedelta | np.timedelta64) for item in items]
    if any(is_time != (_kind(x) in "mM") for is_time in are_times):
        raise TypeError(
            "periods must be timedeltas if x holds times, and numbers if it holds numbers."
        )
    return as_numbers(
        np.array(items, "timedelta64[us]" if any(are_times) else float), "periods"
    ).tolist()


def _kind(values: Any) -> str:
    """Return NumPy's letter for the kind of the values."""
    if isinstance(values, Tensor):
        return "f"
    if isinstance(values[0] if isinstance(values, list | tuple) and values else values, datetime):
        return "M"
    return (values if hasattr(values, "dtype") else np.asarray(values)).dtype.kind


def clean_series(
    x: Series, y: Series, noise: Series | float | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return inputs ``(n, d)``, targets ``(n,)`` and any noise, for the informative rows."""
    inputs, targets = as_numbers(x, "x").detach(), as_numbers(y, "y").detach()
    inputs = inputs.unsqueeze(-1) if inputs.dim() == 1 else inputs
    targets = targets.squeeze(-1) if targets.dim() == 2 else targets
    if inputs.dim() != 2 or targets.shape != inputs.shape[:1]:
        raise ValueError(
            "x must have shape (n,) or (n, d) and y shape (n,), but they have "
            f"{tuple(np.shape(x))} and {tuple(np.shape(y))}."
        )
    targets = targets.to(inputs.device)
    known = torch.zeros_like(targets) if noise is None else as_numbers(noise, "noise").to(targets)
    if known.numel() not in (1, len(targets)):
        raise ValueError(f"noise must hold 1 or {len(targets)} variances, but has {known.numel()}.")

    observed = ~targets.isnan()
    if not observed.any():
        raise ValueError("y holds no value that is not NaN.")
    table = torch.column_stack([inputs, targets, known.flatten().expand_as(targets)])
    for name, column in (
        ("x", table[:, :-2].squeeze(-1)),
        ("y", table[:, -2]),
        ("noise", table[:, -1]),
    ):
        require_finite(torch.where(observed.view(-1, *[1] * (column.dim() - 1)), column, 0), name)
    table = _without_copies(table[observed])
    if (table[:, -1] < 0).any():
        raise ValueError(f"noise holds variances, but one is {table[:, -1].min():g}.")
    if getattr(x, "dtype", None) in (torch.float32, np.float32):
        lengthscale_bound(inputs.float()[observed])  # Raises if float32 has lost the gaps.

    inputs, targets, variances = (
        t.contiguous() for t in (table[:, :-2], table[:, -2], table[:, -1])
    )
    shared = known.numel() == 1 and bool(known > 0)
    return inputs, targets, None if noise is None else variances[0] if shared else variances


def _without_copies(table: Tensor) -> Tensor:
    """Keep the first of the rows at each input, if they are all identical."""
    order = torch.arange(len(table), device=table.device)
    for column in table[:, :-2].T:
        order = order[column[order].argsort(stable=True)]
    equal = table[order[1:]] == table[order[:-1]]
    repeats = equal[:, :-2].all(-1)
    if not repeats.any() or not equal[repeats].all():
        return table
    return table[torch.cat([order[:1], order[1:][~repeats]]).sort().values]
