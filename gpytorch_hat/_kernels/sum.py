"""Sums that keep their terms' structure, and the evaluation of any covariance by way of them."""

import functools
import operator
from typing import Any

from gpytorch.kernels import (
    AdditiveKernel,
    Kernel,
    ProductKernel,
)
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
from torch import Tensor

from .._operators.dense import active_columns, is_scale, kernel_matrix
from .._operators.exact import ExactLinearOperator, as_exact
from .._operators.pointwise import KernelOperator, PointwiseOperator, SumKernelOperator
from .._operators.product import ProductOperator
from .base import ExactKernel, floating, is_exact, rows_and_columns
from .compact import CompactKernel
from .stock import stock_operator

# Stock operators that solve by Woodbury's identity or by eigenvalues, under any settings.
_DIRECT = (
    ExactLinearOperator,
    KroneckerProductAddedDiagLinearOperator,
    LowRankRootAddedDiagLinearOperator,
    SumKroneckerLinearOperator,
)


class SumKernel(ExactKernel, AdditiveKernel):
    """A sum of kernels that is solved exactly, and sparsely where its terms allow.

    It looks through stock scales, sums and products. A term is sparse if it is compact: a hat,
    :class:`WendlandKernel`, :class:`RoundedHatKernel`, or any kernel times one of those. With these
    go ``ConstantKernel``, ``LinearKernel``, ``PolynomialKernel``, :class:`FeatureKernel` and
    :class:`PeriodicHatKernel`, and with 1-D hats also :class:`WienerKernel`. With any other term
    the whole sum is solved by a dense Cholesky factorisation.

    Args:
        kernels: The terms. Each keeps its own ``active_dims``, and each hat its own bound.
    """

    def __init__(self, *kernels: Kernel) -> None:
        if not kernels or not all(isinstance(kernel, Kernel) for kernel in kernels):
            raise TypeError("SumKernel takes one or more GPyTorch kernels, as separate arguments.")
        super().__init__(*kernels)

    def observe(self, x: Tensor) -> None:
        _observe_parts(self, x)

    def operator(self, inputs: list[Tensor]) -> SumKernelOperator:
        return SumKernelOperator(*(operator for _, operator in split_terms(self, inputs)))

    def __add__(self, other: Kernel) -> "SumKernel":
        return SumKernel(*self.kernels, other)

    def expand_batch(self, *sizes: Any) -> "SumKernel":
        return SumKernel(*(kernel.expand_batch(*sizes) for kernel in self.kernels))


class ExactProductKernel(ExactKernel, ProductKernel):
    """What ``HatKernel() * other`` gives: a stock product that is solved as in a ``SumKernel``."""

    def observe(self, x: Tensor) -> None:
        _observe_parts(self, x)

    def operator(self, inputs: list[Tensor]) -> ProductOperator:
        return _product(self, inputs)

    def expand_batch(self, *sizes: Any) -> "ExactProductKernel":
        return ExactProductKernel(*(kernel.expand_batch(*sizes) for kernel in self.kernels))


def _product(kernel: ProductKernel, inputs: list[Tensor]) -> ProductOperator:
    factors = (split_terms(part, active_columns(part, inputs)) for part in kernel.kernels)
    return ProductOperator.of([[term for _, term in factor] for factor in factors])


def split_terms(kernel: Kernel, inputs: list[Tensor]) -> list[tuple[Kernel, PointwiseOperator]]:
    """Return the unscaled kernel and the scaled matrix of each term, nested sums included.

    The kernel's own ``active_dims`` have been taken from the inputs already.
    """
    if is_scale(kernel):
        scale = kernel.outputscale[..., None, None]
        return [(leaf, term.mul(scale)) for leaf, term in split_terms(kernel.base_kernel, inputs)]
    if type(kernel) in (AdditiveKernel, SumKernel):
        return [
            term
            for part in kernel.kernels
            for term in split_terms(part, active_columns(part, inputs))
        ]
    if type(kernel) is ProductKernel:
        return [(kernel, _product(kernel, inputs))]
    if isinstance(kernel, ExactKernel):
        return [(kernel, term) for term in kernel.operator(inputs).terms]
    return [(kernel, stock_operator(kernel, [floating(x) for x in inputs]))]


def observe(kernel: Kernel, x: Tensor) -> None:
    """Show training inputs, less the kernel's inactive columns, to the bounded kernels in it."""
    if is_scale(kernel):
        observe(kernel.base_kernel, x)
    elif type(kernel) in (AdditiveKernel, ProductKernel):
        _observe_parts(kernel, x)
    elif isinstance(kernel, ExactKernel):
        kernel.observe(x)
    elif any(isinstance(module, CompactKernel) for module in kernel.modules()):
        # A user's kernel may transform its inputs, so only running it shows what its hats see.
        kernel_matrix(kernel, x, x).evaluate_kernel()


def _observe_parts(kernel: AdditiveKernel | ProductKernel, x: Tensor) -> None:
    for part in kernel.kernels:
        observe(part, *active_columns(part, [x]))


def evaluate(covariance: LinearOperator) -> LinearOperator:
    """Evaluate the lazy kernels in a covariance, as the package's operators where they can be.

    Unlike GPyTorch's own evaluation, this changes no setting.
    """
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
    if is_scale(kernel):
        return _has_exact_term(kernel.base_kernel)
    if type(kernel) in (AdditiveKernel, ProductKernel):
        return any(map(_has_exact_term, kernel.kernels))
    return isinstance(kernel, ExactKernel)
