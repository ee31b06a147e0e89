"""The hat with its corners rounded off."""

from typing import Any

import torch
from torch import Tensor

from .._operators.compact_support import CompactOperator
from .._operators.pointwise import KernelOperator, Support
from .._operators.rounded_matrix import rounded_matrix, rounded_values
from .compact import CompactKernel
from .constraints import LogInterval

_LEAST_ROUNDING, _FIRST_ROUNDING = 0.005, 0.08


class RoundedHatKernel(CompactKernel):
    r"""A hat process averaged over a window of :math:`\rho` lengthscales, multiplied over columns.

    With :math:`a = |x - x'| / \ell` and :math:`(u)_+ = \max(0, u)`, each column contributes

    .. math::
        \frac{(1 - a)_+ + ((\rho - |1 - a|)_+^3 - 2 (\rho - a)_+^3) / (6 \rho^2)}{1 - \rho / 3}

    The ``rounding`` :math:`\rho` is learned. Near 0 this is :class:`HatKernel`, and at 1 the cubic
    B-spline. It always has two derivatives, so gradient methods converge on its posterior, where
    the hat's kinks stall them. It costs :math:`n b^2` for :math:`b` points in a lengthscale.

    Args:
        **kwargs: As for :class:`HatKernel`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.register_parameter(
            "raw_rounding", torch.nn.Parameter(torch.zeros(*self.batch_shape, 1, 1))
        )
        limits = torch.tensor([_LEAST_ROUNDING, 1, _FIRST_ROUNDING], dtype=torch.float64)
        self.register_constraint("raw_rounding", LogInterval(*limits))

    @property
    def rounding(self) -> Tensor:
        """The window's share of the lengthscale, of shape ``(*batch, 1, 1)``."""
        return self.raw_rounding_constraint.transform(self.raw_rounding)

    @rounding.setter
    def rounding(self, value: Tensor | float) -> None:
        value = torch.as_tensor(value, dtype=torch.float64, device=self.raw_rounding.device)
        if not ((value > _LEAST_ROUNDING) & (value < 1)).all():
            raise ValueError(
                f"rounding must lie between {_LEAST_ROUNDING} and 1, but got {value.tolist()}."
            )
        self.initialize(raw_rounding=self.raw_rounding_constraint.inverse_transform(value))

    def _operator(self, one: Tensor, lengthscale: Tensor, inputs: list[Tensor]) -> KernelOperator:
        return RoundedHatLinearOperator(one, torch.cat([lengthscale, self.rounding], -1), *inputs)


class RoundedHatLinearOperator(CompactOperator):
    """The product of rounded hats; ``parameter`` holds the lengthscales, then the rounding."""

    is_correlation = True
    saved_copies, copies_per_column = 4, 0

    def support(self) -> Support:
        return self._box(self.parameter[..., :-1] * (1 + self.parameter[..., -1:]))

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        return rounded_values(a, b, self._in_full(parameter))

    def _matrix(self) -> Tensor:
        return rounded_matrix(self.x1, self.x2, self._in_full(self.parameter))

    def _in_full(self, parameter: Tensor) -> Tensor:
        """Give each column its lengthscale, and add an interaction of one."""
        lengthscale, rounding = parameter[..., :-1], parameter[..., -1:]
        lengthscale = lengthscale.expand(*parameter.shape[:-1], self.x1.size(-1))
        return torch.cat([lengthscale, rounding, torch.ones_like(rounding)], -1)
