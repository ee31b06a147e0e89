"""The matrices of kernels that have no structure, so that they too are solved exactly."""

import functools
from typing import Any, Self

import torch
from gpytorch import settings
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor

from .pointwise import PointwiseOperator


class WendlandLinearOperator(PointwiseOperator):
    """Wendland's function of smoothness ``q``; ``parameter`` is the lengthscale."""

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        q = self._kwargs["q"]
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


class RoundedHatLinearOperator(PointwiseOperator):
    """The product of rounded hats; ``parameter`` holds the lengthscales, then the rounding."""

    is_correlation = True

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        lengthscale, rounding = parameter[..., :-1], parameter[..., -1:]
        apart = (a - b).abs() / lengthscale
        left = 1 - apart
        foot, peak = (rounding - left.abs()).relu_(), (rounding - apart).relu_()
        corners = torch.add(foot**3, peak**3, alpha=-2)
        factors = torch.addcdiv(left.relu(), corners, 6 * rounding**2) / (1 - rounding / 3)
        return functools.reduce(torch.mul, factors.unbind(-1))


class AnyKernelOperator(PointwiseOperator):
    """Any GPyTorch ``kernel``; ``parameter`` holds its raw parameters, end to end."""

    @classmethod
    def of(cls, kernel: Kernel, inputs: list[Tensor]) -> Self:
        """Evaluate a kernel lazily, on inputs from which its ``active_dims`` have been taken."""
        pieces = [raw.flatten() for raw in kernel.parameters()]
        flat = torch.cat([*pieces, inputs[0].new_zeros(0)]).view(1, -1)
        return cls(flat.new_ones(*kernel.batch_shape, 1, 1), flat, *inputs, kernel=kernel)

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        return self._call(a, b, diag=True)

    def _matrix(self) -> Tensor:
        return self._call(self.x1, self.x2)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Any) -> Tensor:
        return self.to_dense()[(*batch_indices, row_index, col_index)]

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> Self:
        whole = all(isinstance(index, slice) and index == slice(None) for index in batch_indices)
        if self._kwargs["kernel"].batch_shape and not whole:
            raise NotImplementedError("Index the batch of the kernel, or of the dense matrix.")
        return super()._getitem(row_index, col_index, *batch_indices)

    def _call(self, a: Tensor, b: Tensor, diag: bool = False) -> Tensor:
        kernel = self._kwargs["kernel"]
        raws = dict(kernel.named_parameters())
        flat = self.parameter[(0,) * (self.batch_dim + 1)]
        pieces = flat.split([raw.numel() for raw in raws.values()]) if raws else ()
        values: dict[str, Any] = {
            name: piece.view_as(raws[name]) for name, piece in zip(raws, pieces, strict=True)
        }
        values["active_dims"] = None
        with settings.lazily_evaluate_kernels(False):
            return to_dense(torch.func.functional_call(kernel, values, (a, b), {"diag": diag}))
