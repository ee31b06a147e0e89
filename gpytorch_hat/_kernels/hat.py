"""The hat kernel."""

from typing import Any

import torch
from linear_operator.operators import LinearOperator
from torch import Tensor

from .._operators.hat import HatLinearOperator
from .bounded import BoundedKernel
from .strategy import ExactPredictionStrategy


class HatKernel(BoundedKernel):
    r"""The triangular kernel of Liu, Lyu, Huo, Wang and Chen (2022), multiplied over dimensions.

    .. math:: k(x, x') = \prod_k \max(0, 1 - |x_k - x'_k| / \ell_k)

    At its first training evaluation the kernel bounds :math:`\ell` from below by the gaps
    between its inputs (see :func:`lengthscale_bound`). A lengthscale that was set or loaded is
    kept, with a :class:`DeformationWarning` if it lies below that bound.

    An ``ExactGP`` with this kernel, scaled or not, is solved directly whatever GPyTorch's
    settings for CG and Lanczos are. In one dimension that costs about :math:`n \min(b, n / b)`
    for :math:`b` points per lengthscale; in more, it is a dense Cholesky factorisation.

    Args:
        rule: ``"connected"``, ``"covered"`` or ``"nearest"``.
        skip_outages: Whether the bound ignores unusually long gaps.
        **kwargs: As for ``gpytorch.kernels.Kernel``. A ``lengthscale_constraint`` replaces
            the bounds from the data.

    Example:
        >>> x = torch.tensor([0.0, 1.0, 3.0])
        >>> HatKernel()(x).to_dense()  # The lengthscale starts at twice the bound.
        tensor([[1.0000, 0.7500, 0.2500],
                [0.7500, 1.0000, 0.5000],
                [0.2500, 0.5000, 1.0000]], grad_fn=<MulBackward0>)
    """

    def forward(
        self,
        x1: Tensor,
        x2: Tensor,
        diag: bool = False,
        last_dim_is_batch: bool = False,
        **params: Any,
    ) -> Tensor | LinearOperator:
        inputs = self._inputs(x1, x2, diag)
        lengthscale = self.lengthscale.to(torch.promote_types(self.raw_lengthscale.dtype, x1.dtype))
        if last_dim_is_batch:
            lengthscale, *inputs = (tensor.mT.unsqueeze(-1) for tensor in (lengthscale, *inputs))
        operator = HatLinearOperator(lengthscale.new_ones(1, 1), lengthscale, *inputs)
        return operator._diagonal() if diag else operator

    def prediction_strategy(self, *args: Any) -> ExactPredictionStrategy:
        return ExactPredictionStrategy(*args)
