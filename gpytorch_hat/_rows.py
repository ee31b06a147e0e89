"""The rows of a series that carry information."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ._errors import require_finite
from ._kernels.gaps import line_gaps
from ._numbers import Column, Series, Table, read_table


class Rows(NamedTuple):
    """Inputs ``(n, d)``, targets ``(n,)``, and known noise: None, one variance, or one a row."""

    inputs: Tensor
    targets: Tensor
    noise: Tensor | None
    columns: tuple[Column, ...]


def read_rows(
    x: Series, y: Series, noise: Series | float | None, like: Sequence[Column] | None = None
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
    inputs, targets, variances = inputs[kept], targets[kept], variances[kept]
    if (variances < 0).any():
        raise ValueError(f"noise holds variances, but one is {variances.min():g}.")
    for column, was_single in zip(inputs.T, table.were_single, strict=True):
        if was_single:
            line_gaps(column.float(), False)  # Raises if float32 has lost the gaps.

    kept = ~_find_copies(inputs, targets, variances)
    is_shared = known.numel() == 1 and bool(known > 0)
    variances = variances[0] if is_shared else variances[kept]
    return Rows(inputs[kept], targets[kept], None if noise is None else variances, table.columns)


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


def _find_copies(inputs: Tensor, targets: Tensor, variances: Tensor) -> Tensor:
    """Mark each row that repeats an earlier one in full, unless chance explains such rows."""
    none = torch.zeros_like(targets, dtype=torch.bool)
    if (inputs[:, 0].diff() > 0).all() or len(inputs[:, 0].unique()) == len(inputs):
        return none
    frame = pd.DataFrame(inputs.numpy(force=True))
    place = frame.groupby(list(frame.columns)).ngroup()
    rows = pd.DataFrame({"place": place, "y": targets.numpy(force=True)})
    copies = rows.assign(noise=variances.numpy(force=True)).duplicated().to_numpy()
    if not copies.any() or _are_coincidences(rows):
        return none
    return torch.tensor(copies, device=targets.device)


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
