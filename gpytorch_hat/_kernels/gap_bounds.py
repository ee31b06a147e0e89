"""The lower bounds on a lengthscale that the gaps between inputs give."""

import math
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from .._errors import require_finite
from .._numbers import Series, read_table
from .gaps import Gaps, line_gaps, tree_gaps

Rule = Literal["connected", "covered", "nearest"]


def check_rule(rule: str) -> None:
    """Raise a ``ValueError`` for a rule that does not exist."""
    if rule not in get_args(Rule):
        raise ValueError(f"rule must be one of {get_args(Rule)}, but got {rule!r}.")


def as_inputs(x: Series) -> Tensor:
    """Return finite inputs as a tensor of shape ``(*batch, n, d)``."""
    if not isinstance(x, Tensor):  # The dtype says how far rounding may have moved the inputs.
        table = read_table(x, "x", resolved=True)
        x = table.values.float() if all(table.were_single) else table.values
    x = x.detach()
    if x.dim() == 0 or x.numel() == 0:
        raise ValueError(f"x must have shape (n,) or (*batch, n, d), but has {tuple(x.shape)}.")
    require_finite(x, "x")
    return x.unsqueeze(-1) if x.dim() == 1 else x


def column_bounds(x: Tensor, rule: Rule, skip_outages: bool) -> Tensor:
    """Return the bound of each column of ``(*batch, n, d)`` inputs; zero for a constant one."""
    members = x.reshape(-1, *x.shape[-2:])
    bounds = [_member_bounds(member, rule, skip_outages) for member in members]
    return torch.stack(bounds).view(x.mT.shape[:-1])


def _member_bounds(x: Tensor, rule: Rule, skip_outages: bool) -> Tensor:
    lines = [line_gaps(column, skip_outages) for column in x.T]
    bounds = [_bound(line.gaps, rule) for line in lines]
    levels = [len(line.points) for line in lines]
    if sum(count > 1 for count in levels) < 2:
        return torch.stack(bounds)

    # A discrete column's own bound bridges its levels, so it sets none for finer columns.
    rows = len(np.unique(x.numpy(force=True), axis=0))
    fineness = [count if count**2 <= max(rows, 9) else math.inf for count in levels]
    for level in set(fineness) - {1, 2}:
        used = [k for k, each in enumerate(fineness) if each >= level]
        if len(used) > 1:
            units = torch.stack([lines[k].length for k in used])
            points = torch.stack([x[:, k] for k in used], -1)
            joint = _bound(tree_gaps(points, units, skip_outages), rule)
            for k, unit in zip(used, units, strict=True):
                if fineness[k] == level:
                    bounds[k] = torch.maximum(bounds[k], joint * unit)
    return torch.stack(bounds)


def _bound(gaps: Gaps, rule: Rule) -> Tensor:
    widths = gaps.nearest if rule == "nearest" else gaps.widths
    largest = torch.nn.functional.pad(widths * (widths <= gaps.longest_regular), (0, 1)).max()
    return largest / 2 if rule == "covered" else largest


def lengthscale_bound(x: Series, rule: Rule = "connected", skip_outages: bool = True) -> Tensor:
    """Return the value that a hat's lengthscale must exceed on these inputs.

    With ``G`` the largest gap between consecutive distinct inputs, ``"connected"`` gives ``G``
    (the kernel matrix is not block diagonal), ``"covered"`` gives ``G / 2`` (no complete
    deformation), and ``"nearest"`` the largest distance from a point to its nearest neighbour.

    In several dimensions the gaps are the edges of the minimum spanning tree in the maximum norm,
    with each column in units of its span. A column's bound is the larger of the tree's and its
    own. A discrete column is left out of the tree of the finer ones.

    Args:
        x: Inputs of shape ``(n,)`` or ``(*batch, n, d)``, in any order. Datetimes count seconds.
        rule: One of the three above.
        skip_outages: Ignore each gap beyond ``Q3 + (ln m + 3)(Q3 - Q1)``, for ``m`` gaps with
            quartiles ``Q1`` and ``Q3``.

    Returns:
        A float64 tensor of shape ``(*batch, d)``. A constant column has the bound zero.

    Raises:
        ValueError: If ``x`` is not finite or has fewer than two distinct points.

    Example:
        >>> lengthscale_bound(torch.tensor([0.0, 1.0, 10.0, 11.0]))
        tensor([9.], dtype=torch.float64)
    """
    check_rule(rule)
    x = as_inputs(x)
    bounds = column_bounds(x, rule, skip_outages)
    if not (bounds > 0).any(-1).all():
        raise ValueError(
            "A bound on the lengthscale needs at least two distinct points, but x, of shape "
            f"{tuple(x.shape)}, holds only one."
        )
    return bounds


def margin_bound(
    x: Series, margin: float, noise_ratio: float = 0.0, skip_outages: bool = True
) -> Tensor:
    r"""Return the lengthscale from which a 1-D hat keeps ``1 - posterior / prior`` at ``margin``.

    With :math:`G` the largest gap, :math:`u = G / \ell \le 2` and :math:`v` the noise over the
    outputscale, the two neighbours of any point between the inputs guarantee

    .. math:: 1 - \text{posterior} / \text{prior} \ge 2 (1 - u / 2)^2 / (1 + \max(0, 1 - u) + v).

    Args:
        x: Inputs of shape ``(n,)`` or ``(*batch, n, 1)``.
        margin: The share of the prior variance that the data must explain everywhere.
        noise_ratio: The largest :math:`v` to allow for.
        skip_outages: Whether the guarantee leaves out unusually long gaps.

    Returns:
        A float64 tensor of shape ``(*batch, 1)``.

    Raises:
        ValueError: If no lengthscale gives the guarantee: ``margin`` is ``2 / (2 + v)`` or more.

    Example:
        >>> from gpytorch.constraints import GreaterThan
        >>> from gpytorch_hat import HatKernel
        >>> bound = margin_bound([0.0, 1.0, 3.0], margin=0.75)
        >>> bound
        tensor([4.], dtype=torch.float64)
        >>> kernel = HatKernel(lengthscale_constraint=GreaterThan(bound))
    """
    if not (margin >= 0 and 0 <= noise_ratio < math.inf):
        raise ValueError(
            f"margin and noise_ratio must not be negative: got {margin}, {noise_ratio}."
        )
    if margin >= 2 / (2 + noise_ratio):
        raise ValueError(
            f"A margin of {margin:g} cannot be reached: with noise_ratio = {noise_ratio:g}, no "
            f"lengthscale guarantees {2 / (2 + noise_ratio):g} or more."
        )
    x = as_inputs(x)
    if x.size(-1) != 1:
        raise ValueError(f"The guarantee holds for one input column, but x has {x.size(-1)}.")
    if 2 * margin * (1 + noise_ratio) <= 1:  # The two neighbours do not see each other.
        u = 2 - math.sqrt(2 * margin * (1 + noise_ratio))
    else:
        u = 2 - margin - math.sqrt(margin**2 + 2 * margin * noise_ratio)
    return lengthscale_bound(x, "connected", skip_outages) / u
