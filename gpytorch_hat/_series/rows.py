"""The rows of a series that carry information."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .._errors import require_finite
from .._kernels.gaps import line_gaps
from .._numbers import Column, Series, Table, as_index, read_table


class Rows(NamedTuple):
    """Inputs ``(n, d)``, targets ``(n,)``, known noise, and any covariates ``(n, k)``.

    The noise is None, one variance, or one for each row.
    """

    inputs: Tensor
    targets: Tensor
    noise: Tensor | None
    columns: tuple[Column, ...]
    covariates: Tensor | None = None

    @property
    def train_inputs(self) -> tuple[Tensor, ...]:
        """The arguments of the model's ``forward``."""
        return (self.inputs,) if self.covariates is None else (self.inputs, self.covariates)

    def take(self, chosen: Tensor) -> "Rows":
        """Return some of the rows."""
        return self._replace(**{name: each[chosen] for name, each in self._by_row().items()})

    def joined(self, other: "Rows") -> "Rows":
        """Return these rows and then the others, less any copies."""
        more = other._by_row()
        both: Any = {name: torch.cat([each, more[name]]) for name, each in self._by_row().items()}
        return _without_copies(self._replace(**both))

    def _by_row(self) -> dict[str, Any]:
        fields = self._asdict().items()
        return {name: each for name, each in fields if isinstance(each, Tensor) and each.dim()}


def read_rows(
    x: Series,
    y: Series,
    noise: Series | float | None,
    covariates: Table | None,
    like: Sequence[Column] | None = None,
) -> Rows:
    """Pair up the columns, and leave out the rows that have no target or are copies."""
    table = read_table(x, "x", like, resolved=True)
    observed = read_table(y, "y")
    labels = observed.labels if table.labels is None else table.labels
    inputs, targets = table.values.detach(), _aligned(observed, labels, "y")
    inputs = inputs.unsqueeze(-1) if inputs.dim() == 1 else inputs
    targets = targets.squeeze(-1) if targets.dim() == 2 else targets
    if inputs.dim() != 2 or targets.shape != inputs.shape[:1]:
        raise ValueError(
            "x must have shape (n,) or (n, d) and y shape (n,), but they have "
            f"{tuple(table.values.shape)} and {tuple(observed.values.shape)}."
        )
    targets = targets.to(inputs.device)
    known = targets.new_zeros(1)
    if noise is not None:
        known = _aligned(read_table(noise, "noise"), labels, "noise")
    if known.numel() not in (1, len(targets)):
        raise ValueError(f"noise must hold 1 or {len(targets)} variances, but has {known.numel()}.")
    variances = known.to(targets).flatten().expand_as(targets)

    kept = ~targets.isnan()
    if not kept.any():
        raise ValueError("y holds no value that is not NaN.")
    require_finite(inputs.where(kept.unsqueeze(-1), 0).squeeze(-1), "x")
    require_finite(targets.where(kept, 0), "y")
    require_finite(variances.where(kept, 0), "noise")
    others = None if covariates is None else paired(covariates, x, labels, inputs)[kept]
    inputs, targets, variances = inputs[kept], targets[kept], variances[kept]
    if (variances < 0).any():
        raise ValueError(f"noise holds variances, but one is {variances.min():g}.")
    for column, was_single in zip(inputs.T, table.were_single, strict=True):
        if was_single:
            line_gaps(column.float(), False)  # Raises if float32 has lost the gaps.

    variances = variances[0] if known.numel() == 1 and known > 0 else variances
    rows = Rows(inputs, targets, None if noise is None else variances, table.columns, others)
    return _without_copies(rows)


def paired(covariates: Table, x: Series, labels: pd.Index | None, inputs: Tensor) -> Tensor:
    """Return each input's covariates: by its time if they are indexed so, or else like ``y``."""
    own, count = covariates.labels, covariates.values.size(-2)
    times = as_index(x, ()) if isinstance(own, pd.DatetimeIndex) and own.is_unique else None
    if own is not None and isinstance(times, pd.DatetimeIndex):
        places = own.get_indexer(times)
        found = covariates.values[places].to(inputs)
        return found.masked_fill(inputs.new_tensor(places < 0).bool().unsqueeze(-1), torch.nan)
    if count != inputs.size(-2):
        raise ValueError(f"x has {inputs.size(-2):,} rows, but covariates has {count:,}.")
    return _aligned(covariates, labels, "covariates").to(inputs)


def _without_copies(rows: Rows) -> Rows:
    """Keep one of each set of copies of a record, with the mean of their covariates."""
    records = _records(rows.inputs, rows.targets, rows._by_row().get("noise"))
    if records is None:
        return rows
    if rows.covariates is not None:
        means = pd.DataFrame(rows.covariates.numpy(force=True)).groupby(records).transform("mean")
        rows = rows._replace(covariates=rows.covariates.new_tensor(means.to_numpy()))
    return rows.take(torch.tensor(~records.duplicated().to_numpy(), device=rows.targets.device))


def _aligned(table: Table, labels: pd.Index | None, name: str) -> Tensor:
    """Return the values in the order of ``labels``, if both came from pandas."""
    values, own = table.values.detach(), table.labels
    if own is None or labels is None or len(own) != len(labels) or own.equals(labels):
        return values
    if not (own.is_unique and labels.is_unique and labels.isin(own).all()):
        raise ValueError(
            f"{name} has another index than the other columns, so their rows cannot be paired by "
            f"label. To pair them by position, pass `{name}.to_numpy()`."
        )
    return values[own.get_indexer(labels)]


def _records(inputs: Tensor, targets: Tensor, noise: Tensor | None) -> pd.Series | None:
    """Number the distinct rows, unless none repeats or chance explains those that do."""
    if (inputs[:, 0].diff() > 0).all() or len(inputs[:, 0].unique()) == len(inputs):
        return None
    frame = pd.DataFrame(inputs.numpy(force=True))
    place = frame.groupby(list(frame.columns)).ngroup()
    rows = pd.DataFrame({"place": place, "y": targets.numpy(force=True)})
    whole = rows.assign(noise=0 if noise is None else noise.numpy(force=True))
    records = whole.groupby(list(whole.columns)).ngroup()
    return None if records.is_unique or _are_coincidences(rows) else records


def _are_coincidences(rows: pd.DataFrame) -> bool:
    """Whether rounding explains how often two readings at one place are equal.

    It would also make readings equal at neighbouring places, or leave them one step apart.
    """
    values, level = np.unique(rows.y, return_inverse=True)
    counts = rows.assign(y=level).value_counts().astype(float)
    place, level = (counts.index.get_level_values(key) for key in ("place", "y"))
    sizes = counts.groupby("place").sum().to_numpy()

    def pairs_with(other_place: pd.Index, other_level: pd.Index) -> np.ndarray:
        others = pd.MultiIndex.from_arrays([other_place, other_level])
        return counts.to_numpy() * counts.reindex(others, fill_value=0).to_numpy()

    pairs, equal = (float((each * (each - 1)).sum()) / 2 for each in (sizes, counts))
    if equal == pairs:  # As readings, they would prove that there is no noise.
        return False
    steps = np.diff(values, append=np.inf)
    one_step = pairs_with(place, level + 1)[steps[level] < 1.5 * steps.min()].sum()
    # Noise well below a step leaves most pairs equal, and nearly all the others a step apart.
    by_steps = one_step * (10 if one_step > 0.8 * (pairs - equal) else 1)
    by_neighbours = pairs * pairs_with(place + 1, level).sum() / max(1, sizes[1:] @ sizes[:-1])
    expected = max(by_steps, by_neighbours)
    return equal <= 2 * expected + 3 * math.sqrt(expected)
