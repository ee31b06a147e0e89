"""The rows of a series that carry information."""

import numpy as np
import torch
from torch import Tensor

from ._errors import require_finite
from ._kernels.bounds import lengthscale_bound
from ._numbers import Series, as_numbers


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
