"""The hat kernel: its class, its matrix, and its values, products and draws on plain tensors."""

import torch
from torch import Tensor

from .._operators.compact_support import CompactOperator
from .._operators.pointwise import KernelOperator, Support
from .._solvers.covariance import Covariance, HatTerm
from .._tensors import (
    align,
    chunk_size,
    hat_values,
    prefix_sums,
    put,
    random_walk,
    rank,
    sorting,
    support_edge,
    take,
)
from .compact import CompactKernel

_CACHED = 50_000  # Rows up to which their order does not affect the speed.


class HatKernel(CompactKernel):
    r"""The triangular kernel of Liu, Lyu, Huo, Wang and Chen (2022), multiplied over dimensions.

    .. math:: k(x, x') = \prod_k \max(0, 1 - |x_k - x'_k| / \ell_k)

    At its first training evaluation the kernel bounds :math:`\ell` from below by the gaps
    between its inputs (see :func:`lengthscale_bound`). A lengthscale that was set or loaded is
    kept, with a :class:`DeformationWarning` if it lies below that bound.

    An ``ExactGP`` with this kernel, scaled or not, is solved directly whatever GPyTorch's
    settings for CG and Lanczos are. In one dimension that costs about :math:`n \min(b, n / b)`
    for :math:`b` points per lengthscale. In more, or times another kernel, it costs :math:`n b^2`.

    Args:
        rule: ``"connected"``, ``"covered"`` or ``"nearest"``.
        skip_outages: Whether the bound ignores unusually long gaps.
        **kwargs: As for ``gpytorch.kernels.Kernel``. A ``lengthscale_constraint`` replaces
            the bounds from the data.

    Example:
        >>> import torch
        >>> x = torch.tensor([0.0, 1.0, 3.0])
        >>> HatKernel()(x).to_dense()  # Here the lengthscale starts at twice the bound.
        tensor([[1.0000, 0.7500, 0.2500],
                [0.7500, 1.0000, 0.5000],
                [0.2500, 0.5000, 1.0000]], grad_fn=<MulBackward0>)
    """

    def _operator(self, one: Tensor, lengthscale: Tensor, inputs: list[Tensor]) -> KernelOperator:
        return HatLinearOperator(one, lengthscale, *inputs)

    def _per_column(self, inputs: list[Tensor]) -> KernelOperator:
        (whole,) = self.operator(inputs).terms
        columns = (each.mT.unsqueeze(-1) for each in (whole.parameter, *whole.inputs))
        return HatLinearOperator(whole.scale.unsqueeze(-1), *columns)


class HatLinearOperator(CompactOperator):
    """The product of hats; ``parameter`` is the lengthscale."""

    order = 0.0

    def support(self) -> Support:
        return self._box(self.parameter)

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        return hat_values(a, b, parameter)

    def _fast_product(self, rhs: Tensor) -> Tensor | None:
        if self.x1.size(-1) > 1:
            return super()._fast_product(rhs)
        return hat_matmul(*self._unexpanded(), rhs)

    def _draws(self, count: int) -> Tensor | None:
        if self.x1.size(-1) > 1:
            return super()._draws(count)
        return hat_draws(self.x1, self.parameter, count)

    def _describe(self) -> Covariance | None:
        if self.x1.size(-1) > 1:
            return super()._describe()
        term = HatTerm(self.x1[..., 0], self.parameter[..., 0, 0], self.scale[..., 0, 0])
        return Covariance((term,))


def hat_matmul(rows: Tensor, columns: Tensor, lengthscale: Tensor, rhs: Tensor) -> Tensor:
    """Multiply the 1-D kernel matrix by ``rhs``, using prefix sums.

    Shapes are ``(*b, m, 1)``, ``(*b, n, 1)``, ``(*b, 1, 1)`` and ``(*b, n, c)``.
    """
    rows, x, lengthscale, rhs = align(rows, columns, lengthscale, rhs)
    # Look-ups in order stay in the cache.
    if rows.is_cpu and rows.size(-2) > _CACHED and (order := sorting(rows.mT)) is not None:
        return put(hat_matmul(take(rows, order.mT), x, lengthscale, rhs), order.mT)
    if (order := sorting(x.mT)) is not None:
        x, rhs = take(x, order.mT), take(rhs, order.mT)

    # First moments are taken about the start of a cell one lengthscale wide, since moments
    # about one origin would lose as many digits as the series has lengthscales.
    fixed, length = x.detach(), lengthscale.detach()
    cell = ((fixed - fixed[..., :1, :]) / (1.001 * length)).floor()
    opens = cell.diff(dim=-2, prepend=cell[..., :1, :] - 1) > 0
    count = torch.arange(x.size(-2), device=x.device).unsqueeze(-1)
    cell_start = (count * opens).mT.cummax(-1).values.mT
    origin = take(fixed, cell_start)
    mass, moment = prefix_sums(rhs), prefix_sums(rhs * (x - origin))

    def moments(rows: Tensor, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
        """``sum v_j`` and ``sum v_j (x_j - row)`` over a range, which spans two cells at most."""
        first, last = start.clamp_max(x.size(-2) - 1), (stop - 1).clamp_min(0)
        before, split = take(mass, start), take(mass, torch.maximum(start, take(cell_start, last)))
        early, late = split - before, take(mass, stop) - split
        shift = early * (take(origin, first) - rows) + late * (take(origin, last) - rows)
        return before, take(moment, stop) - take(moment, start) + shift

    def product(rows: Tensor) -> Tensor:
        centre = rows.detach()
        first = rank(fixed, support_edge(centre, -length), False)
        last = rank(fixed, support_edge(centre, length), True)
        middle = beyond = rank(fixed, centre, False)
        if rows.requires_grad or x.requires_grad:  # An input equal to its row has no slope.
            beyond = rank(fixed, centre, True)
        (before, below), (_, above) = moments(rows, first, middle), moments(rows, beyond, last)
        return take(mass, last) - before + (below - above) / lengthscale

    return torch.cat([product(part) for part in rows.split(chunk_size(rows.mT), -2)], -2)


def hat_draws(x: Tensor, lengthscale: Tensor, count: int) -> Tensor:
    """Draw ``(W(x + l) - W(x)) / sqrt(l)`` for Brownian ``W``, as ``(*b, n, count)``."""
    start = (x - x.amin(-2, keepdim=True)) / lengthscale
    before, after = random_walk(torch.cat([start, start + 1], -2), count, 1.0).chunk(2, -2)
    return after - before
