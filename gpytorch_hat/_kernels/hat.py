"""The hat kernel."""

from torch import Tensor

from .._operators.terms import HatLinearOperator
from .bounded import BoundedKernel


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
        >>> import torch
        >>> x = torch.tensor([0.0, 1.0, 3.0])
        >>> HatKernel()(x).to_dense()  # The lengthscale starts at twice the bound.
        tensor([[1.0000, 0.7500, 0.2500],
                [0.7500, 1.0000, 0.5000],
                [0.2500, 0.5000, 1.0000]], grad_fn=<MulBackward0>)
    """

    def _operator(
        self, one: Tensor, lengthscale: Tensor, inputs: list[Tensor]
    ) -> HatLinearOperator:
        return HatLinearOperator(one, lengthscale, *inputs)

    def _per_column(self, inputs: list[Tensor]) -> HatLinearOperator:
        scale, *args = self.operator(inputs)._args
        return HatLinearOperator(scale.unsqueeze(-1), *(arg.mT.unsqueeze(-1) for arg in args))
