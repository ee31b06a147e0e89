"""The matrices of GPyTorch's own kernels: as features, by their formulas, or else by their code."""

import functools
import itertools
import math
from collections import Counter

import torch
from gpytorch.kernels import (
    ConstantKernel,
    IndexKernel,
    Kernel,
    LinearKernel,
    MaternKernel,
    PolynomialKernel,
    RBFKernel,
)
from torch import Tensor

from .._operators.dense import AnyKernelOperator
from .._operators.pointwise import PointwiseOperator
from .._tensors import collapse
from .parametric import DotLinearOperator

_MOST_MONOMIALS = 200


def stock_operator(kernel: Kernel, inputs: list[Tensor]) -> PointwiseOperator:
    """Return the matrix of a kernel that is not one of the package's."""

    def dot(variances: Tensor, features: list[Tensor]) -> DotLinearOperator:
        one = torch.ones(
            1, 1, dtype=torch.result_type(variances, features[0]), device=variances.device
        )
        return DotLinearOperator(one, variances, *features)

    if type(kernel) is ConstantKernel:
        return dot(kernel.constant.unsqueeze(-1), [torch.ones_like(x[..., :1]) for x in inputs])
    if type(kernel) is LinearKernel:
        return dot(kernel.variance, inputs)
    d = inputs[0].size(-1)
    if type(kernel) is PolynomialKernel and math.comb(d + kernel.power, d) <= _MOST_MONOMIALS:
        # Expand (offset + x.x')^p over the monomials of (1, x), lowest degree first.
        monomials = list(itertools.combinations_with_replacement(range(d + 1), kernel.power))
        variances = [_arrangements(m) * kernel.offset ** m.count(0) for m in monomials]
        index = torch.tensor(monomials, device=inputs[0].device)
        padded = (torch.nn.functional.pad(x, (1, 0), value=1) for x in inputs)
        return dot(torch.stack(variances, -1), [x[..., index].prod(-1) for x in padded])
    if type(kernel) in (MaternKernel, RBFKernel):
        one = kernel.lengthscale.new_ones(
            1, 1, dtype=torch.result_type(kernel.lengthscale, inputs[0])
        )
        return MaternOperator(one, kernel.lengthscale, *inputs, nu=getattr(kernel, "nu", math.inf))
    if type(kernel) is IndexKernel and d == 1:
        table = kernel.covar_matrix.to_dense().flatten(-2).unsqueeze(-2)
        return IndexOperator(table.new_ones(1, 1), table, *inputs)
    return AnyKernelOperator.of(kernel, inputs)


def _arrangements(items: tuple[int, ...]) -> int:
    return math.factorial(len(items)) // math.prod(map(math.factorial, Counter(items).values()))


class MaternOperator(PointwiseOperator):
    """Matern's kernel of order ``nu``, the RBF if that is infinite; ``parameter``: lengthscales.

    GPyTorch expands the squared distance, which loses digits far from the inputs' mean.
    """

    is_correlation = True
    copies_per_column = 6

    def __init__(self, *tensors: Tensor, nu: float) -> None:
        super().__init__(*tensors, nu=nu)
        self.order = nu

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        nu, d = self.options["nu"], a.size(-1)
        rates = (math.sqrt(0.5 if nu == math.inf else 2 * nu) / parameter).expand(
            *parameter.shape[:-1], d
        )
        if d == 1 and nu < math.inf:
            r = (a[..., 0] - b[..., 0]).abs() * rates[..., 0]
        else:
            steps = ((a[..., k] - b[..., k]) * rates[..., k] for k in range(d))
            squared = functools.reduce(torch.add, (step.square() for step in steps))
            if nu == math.inf:
                return squared.neg().exp()
            r = squared.clamp_min(torch.finfo(squared.dtype).tiny).sqrt()
        decay = r.neg().exp()
        if nu == 0.5:
            return decay
        return torch.addcmul(decay, decay, r if nu == 1.5 else torch.addcmul(r, r, r, value=1 / 3))


class IndexOperator(PointwiseOperator):
    """The inputs are task numbers, and ``parameter`` is the tasks' covariance, row after row."""

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        count = math.isqrt(parameter.size(-1))
        if not all(((x >= 0) & (x < count)).all() for x in (a, b)):
            raise ValueError(f"An IndexKernel of {count} tasks takes the numbers 0 to {count - 1}.")
        places = (a.long() * count + b.long()).squeeze(-1)
        tables = collapse(parameter, parameter.dim() - 1)
        starts = torch.arange(0, tables.numel(), count**2, device=a.device).view(tables.shape[:-1])
        places = places + starts
        return tables.flatten().index_select(0, places.flatten()).view(places.shape)
