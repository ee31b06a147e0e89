"""The product of a fading term's matrix with vectors, in linear time and with gradients."""

from dataclasses import replace

import torch
from torch import Tensor

from .._tensors import block_size
from .covariance import FadingTerm
from .stretches import cut_stretches, fade, share_out


def fading_product(rows: FadingTerm, columns: FadingTerm, rhs: Tensor) -> Tensor:
    """Multiply one series' matrix by ``(n, c)``. The rows may have a batch of covariances."""
    if not rows.rates.any():
        return rows.expand(rows.covariance @ columns.contract(rhs))
    total = _from_past(rows, columns, rhs, with_ties=True)
    backwards = replace(rows, x=-rows.x), replace(columns, x=-columns.x)
    return total + _from_past(*backwards, rhs, with_ties=False)


def _from_past(rows: FadingTerm, columns: FadingTerm, rhs: Tensor, with_ties: bool) -> Tensor:
    """Multiply by the entries whose column is earlier than their row."""
    by_row, by_column, rates = rows.x.argsort(), columns.x.argsort(), rows.rates
    rows, columns, rhs = rows.take(by_row), columns.take(by_column), rhs[by_column]
    step = block_size(16 * rows.rank * rhs.size(-1))
    stretches = cut_stretches(columns.x, rates, max(step, 32))
    shares = share_out(rows.x, stretches, right=with_ties)

    carried = rhs.new_zeros(rows.rank, rhs.size(-1))
    pieces = [rhs.new_zeros(*rows.covariance.shape[:-2], 0, rhs.size(-1))]
    for (part, start, stop), share in zip(stretches, shares, strict=True):
        own = columns.take(part)
        grown = own.dense() * fade(start - own.x, rates)
        if share.start < share.stop:
            sums = torch.cat([carried[None], grown[..., None] * rhs[part, None]]).cumsum(0)
            for first in range(share.start, share.stop, step):
                asked = rows.take(slice(first, min(first + step, share.stop)))
                past = sums[torch.searchsorted(own.x, asked.x, right=with_ties)]
                past = past * fade(asked.x - start, rates).unsqueeze(-1)
                pieces.append(
                    torch.einsum("...mr,mrc->...mc", asked.dense() @ asked.covariance, past)
                )
        if share.stop == len(by_row):
            break
        carried = (carried + grown.mT @ rhs[part]) * torch.exp((start - stop) * rates)[:, None]
    return torch.cat(pieces, -2)[..., by_row.argsort(), :]
