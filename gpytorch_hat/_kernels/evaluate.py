"""Any covariance that a model returns, evaluated without changing one of GPyTorch's settings."""

import functools
import operator

from gpytorch.kernels import AdditiveKernel, Kernel, ScaleKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator.operators import (
    AddedDiagLinearOperator,
    ConstantMulLinearOperator,
    KroneckerProductAddedDiagLinearOperator,
    LinearOperator,
    LowRankRootAddedDiagLinearOperator,
    SumKroneckerLinearOperator,
    SumLinearOperator,
)

from .._operators.dense import kernel_matrix
from .._operators.exact import ExactLinearOperator, as_exact
from .._operators.pointwise import KernelOperator, SumKernelOperator
from .base import ExactKernel, is_exact, rows_and_columns
from .sum import observe, split_terms

# Stock operators that solve by Woodbury's identity or by eigenvalues, under any settings.
_DIRECT = (
    ExactLinearOperator,
    KroneckerProductAddedDiagLinearOperator,
    LowRankRootAddedDiagLinearOperator,
    SumKroneckerLinearOperator,
)


def evaluate(covariance: LinearOperator) -> LinearOperator:
    """Evaluate the lazy kernels in a covariance, as the package's operators where they can be."""
    if isinstance(covariance, LazyEvaluatedKernelTensor):
        return _evaluate_kernel(covariance)
    if type(covariance) is ConstantMulLinearOperator:
        return evaluate(covariance.base_linear_op).mul(covariance.expanded_constant)
    if type(covariance) in (AddedDiagLinearOperator, SumLinearOperator):
        parts = [evaluate(part) for part in covariance.linear_ops]
        is_noise = type(covariance) is AddedDiagLinearOperator
        if is_noise or all(isinstance(part, KernelOperator) for part in parts):
            return functools.reduce(operator.add, parts)
        return SumLinearOperator(*parts)
    return covariance


def with_direct_solver(covariance: LinearOperator) -> LinearOperator:
    """Return an equal operator whose solves and log determinant are exact at any size."""
    return covariance if isinstance(covariance, _DIRECT) else as_exact(covariance)


def _evaluate_kernel(lazy: LazyEvaluatedKernelTensor) -> LinearOperator:
    kernel, options = lazy.kernel, dict(lazy.params)
    if lazy.last_dim_is_batch:
        options["last_dim_is_batch"] = True
    if is_exact(kernel):
        return kernel.forward(lazy.x1, lazy.x2, **options)
    if (
        options
        or not _has_exact_term(kernel)
        or kernel.num_outputs_per_input(lazy.x1, lazy.x2) != 1
    ):
        return kernel_matrix(kernel, lazy.x1, lazy.x2, **options)
    inputs = rows_and_columns(lazy.x1, lazy.x2)
    if kernel.training and len(inputs) == 1:
        observe(kernel, lazy.x1)
    return SumKernelOperator(*(term for _, term in split_terms(kernel, inputs)))


def _has_exact_term(kernel: Kernel) -> bool:
    if type(kernel) is ScaleKernel:
        return _has_exact_term(kernel.base_kernel)
    if type(kernel) is AdditiveKernel:
        return any(map(_has_exact_term, kernel.kernels))
    return isinstance(kernel, ExactKernel)
