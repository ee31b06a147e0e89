"""What the package's kernels have in common."""

import warnings
from abc import abstractmethod
from typing import Any

import torch
from gpytorch import settings
from gpytorch.kernels import Kernel
from gpytorch.utils.warnings import NumericalWarning
from linear_operator.operators import LinearOperator
from torch import Tensor

from .._operators.pointwise import KernelOperator
from .strategy import ExactPredictionStrategy

_MASKED = (
    'Under `observation_nan_policy("mask")` GPyTorch estimates the likelihood by CG without asking '
    "the kernel. For the exact one, leave out the rows whose target is NaN, as `fit` does."
)


class ExactKernel(Kernel):
    """A kernel that gives one of the package's operators, and predicts exactly with it."""

    @abstractmethod
    def operator(self, inputs: list[Tensor]) -> KernelOperator:
        """Return the matrix for the rows and, if they differ, the columns."""

    def observe(self, x: Tensor) -> None:
        """Take note of the inputs of a training evaluation."""

    def forward(
        self,
        x1: Tensor,
        x2: Tensor,
        diag: bool = False,
        last_dim_is_batch: bool = False,
        **params: Any,
    ) -> Tensor | LinearOperator:
        same = x1 is x2 or torch.equal(x1, x2)
        if same and self.training and not diag:
            self.observe(x1.detach())
            masked = settings.observation_nan_policy.value() == "mask"
            if masked and x1.size(-2) > settings.max_cholesky_size.value():
                warnings.warn(_MASKED, NumericalWarning, stacklevel=2)
        # Equal tensors that are not one tensor still need their own gradients.
        apart = x1 is not x2 and (x1.requires_grad or x2.requires_grad)
        inputs = [x1] if same and not apart else [x1, x2]
        operator = self._per_column(inputs) if last_dim_is_batch else self.operator(inputs)
        return operator._diagonal() if diag else operator

    def prediction_strategy(self, *args: Any) -> ExactPredictionStrategy:
        return ExactPredictionStrategy(*args)

    def __call__(
        self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, **params: Any
    ) -> Any:
        if diag and 1 < x1.dim() < len(self.batch_shape) + 2:
            # GPyTorch would take a batch of n diagonals for one n x n matrix.
            x1 = x1[(None,) * (len(self.batch_shape) + 2 - x1.dim())]
        return super().__call__(x1, x2, diag=diag, **params)

    def _per_column(self, inputs: list[Tensor]) -> KernelOperator:
        raise NotImplementedError(f"{type(self).__name__} does not support last_dim_is_batch.")

    def _one(self, x: Tensor) -> Tensor:
        """Return a unit scale in the dtype that the kernel's values have at ``x``."""
        dtype = next((raw.dtype for raw in self.parameters()), None)
        dtype = torch.promote_types(dtype, x.dtype) if dtype else floating(x).dtype
        return torch.ones(1, 1, dtype=dtype, device=x.device)


def floating(x: Tensor) -> Tensor:
    """Return inputs in floating point; integers, such as timestamps, stay exact in float64."""
    return x if x.is_floating_point() else x.double()


def require_one_column(kernel: Kernel, x: Tensor) -> None:
    """Raise unless the inputs are one-dimensional."""
    if x.size(-1) != 1:
        raise ValueError(
            f"{type(kernel).__name__} takes one column, but got {x.size(-1)}; choose it with "
            "`active_dims`."
        )
