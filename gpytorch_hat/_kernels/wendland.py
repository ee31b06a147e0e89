"""The smoother relatives of the hat."""

from typing import Any

import torch
from torch import Tensor

from .._operators.compact_support import CompactOperator
from .._operators.pointwise import KernelOperator, Support
from .compact import CompactKernel
from .hat import HatLinearOperator


class WendlandKernel(CompactKernel):
    r"""The piecewise polynomials of the paper's equation 9, with the bounds of :class:`HatKernel`.

    With :math:`r = \|(x - x') / \ell\|_2` in :math:`d` dimensions and
    :math:`s = \lfloor d / 2 \rfloor + q + 1`, the kernel is :math:`\max(0, 1 - r)^{s + q}` times

    .. math::
        q = 0: &\quad 1 \\
        q = 1: &\quad (s + 1) r + 1 \\
        q = 2: &\quad ((s^2 + 4s + 3) r^2 + (3s + 6) r + 3) / 3 \\
        q = 3: &\quad ((s^3 + 9s^2 + 23s + 15) r^3 + (6s^2 + 36s + 45) r^2 + (15s + 45) r + 15) / 15

    Its samples have :math:`q` derivatives in mean square. ``q = 0`` in one dimension is the hat;
    every other case costs :math:`n b^2` for :math:`b` points in a lengthscale.

    Args:
        q: The smoothness, from 0 to 3.
        **kwargs: As for :class:`HatKernel`.
    """

    _STRUCTURE = ("q",)

    def __init__(self, q: int, **kwargs: Any) -> None:
        if q not in range(4):
            raise ValueError(f"q must be 0, 1, 2 or 3, but got {q!r}.")
        super().__init__(**kwargs)
        self.q = int(q)

    def _operator(self, one: Tensor, lengthscale: Tensor, inputs: list[Tensor]) -> KernelOperator:
        if self.q == 0 and inputs[0].size(-1) == 1:
            return HatLinearOperator(one, lengthscale, *inputs)
        return WendlandLinearOperator(one, lengthscale, *inputs, q=self.q)


class WendlandLinearOperator(CompactOperator):
    """Wendland's function of smoothness ``q``; ``parameter`` is the lengthscale."""

    copies_per_column = 8

    def support(self) -> Support:
        return self._box(self.parameter)

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        q = self.options["q"]
        s = a.size(-1) // 2 + q + 1
        coefficients = (
            (1,),
            (s + 1, 1),
            (s**2 + 4 * s + 3, 3 * s + 6, 3),
            (s**3 + 9 * s**2 + 23 * s + 15, 6 * s**2 + 36 * s + 45, 15 * s + 45, 15),
        )[q]
        r = torch.linalg.vector_norm((a - b) / parameter, dim=-1).clamp_max(1)
        polynomial = torch.zeros_like(r)
        for coefficient in coefficients:
            polynomial = polynomial * r + coefficient / coefficients[-1]
        return torch.relu(1 - r) ** (s + q) * polynomial
