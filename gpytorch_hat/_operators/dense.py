"""The matrix of any of GPyTorch's kernels, or a user's, so that it too is solved exactly."""

import functools
from types import SimpleNamespace
from typing import Any, Self

import torch
from gpytorch.kernels import (
    AdditiveKernel,
    InducingPointKernel,
    Kernel,
    LinearKernel,
    ProductKernel,
    RFFKernel,
    ScaleKernel,
)
from linear_operator import to_dense, to_linear_operator
from linear_operator.operators import LinearOperator, SumLinearOperator
from torch import Tensor

from .._errors import require_dense_memory
from .._tensors import broadcast
from .pointwise import NO_STRUCTURE, PointwiseOperator

_LOW_RANK = (InducingPointKernel, LinearKernel, RFFKernel)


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

    def check_batch_index(self, batch_indices: tuple[Any, ...]) -> None:
        sizes = self.options["kernel"].batch_shape
        for size, index in zip(reversed(sizes), reversed(batch_indices), strict=False):
            if not (isinstance(index, slice) and range(size)[index] == range(size)):
                raise NotImplementedError("Index the batch of the kernel, or of the dense matrix.")

    @property
    def takes_batches(self) -> bool:
        """Try it on a few inputs, since a user's kernel may have been written for one matrix."""
        x = self.x1[..., :6, :].detach()
        with torch.no_grad():
            tiles = torch.stack([x[..., :2, :], x[..., -2:, :]])
            expected = self._call(x, x)
            try:
                found = self._call(tiles, x.expand(2, *x.shape))
            except (RuntimeError, IndexError, ValueError):
                return False
        expected = torch.stack([expected[..., :2, :], expected[..., -2:, :]])
        tolerance = 1e-5 * expected.abs().max().item()
        return found.shape == expected.shape and torch.allclose(found, expected, 0, tolerance)

    def _call(self, a: Tensor, b: Tensor, diag: bool = False) -> Tensor:
        kernel = self.options["kernel"]
        raws = dict(kernel.named_parameters())
        flat = self.parameter[(0,) * (self.batch_dim + 1)]
        pieces = flat.split([raw.numel() for raw in raws.values()]) if raws else ()
        values: dict[str, Any] = {
            name: piece.view_as(raws[name]) for name, piece in zip(raws, pieces, strict=True)
        }
        values["active_dims"] = None
        values = {f"kernel.{name}": value for name, value in values.items()}
        return torch.func.functional_call(_Values(kernel), values, (a.to(flat), b.to(flat), diag))


class _Values(torch.nn.Module):
    """Gives ``functional_call`` a module whose call evaluates a kernel at once."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, a: Tensor, b: Tensor, diag: bool) -> Tensor:
        return to_dense(self.kernel(a, b, diag=True) if diag else kernel_matrix(self.kernel, a, b))


def is_scale(kernel: Kernel) -> bool:
    """Whether a kernel is evaluated as a ``ScaleKernel`` is."""
    return type(kernel).forward is ScaleKernel.forward


def kernel_matrix(kernel: Kernel, x1: Tensor, x2: Tensor, **options: Any) -> LinearOperator:
    """Evaluate any kernel on inputs from which its inactive columns have been taken.

    Stock sums and products are taken apart here, since GPyTorch would switch a setting to evaluate
    their parts, and multiply them through approximate roots.
    """
    if is_scale(kernel) and not options:
        return kernel_matrix(kernel.base_kernel, x1, x2).mul(kernel.outputscale[..., None, None])
    if type(kernel) in (AdditiveKernel, ProductKernel):
        parts = [
            kernel_matrix(part, *active_columns(part, [x1, x2]), **options)
            for part in kernel.kernels
        ]
        if type(kernel) is AdditiveKernel:
            return SumLinearOperator(*parts)
        return to_linear_operator(functools.reduce(torch.mul, map(to_dense, parts)))
    if not isinstance(kernel, _LOW_RANK) and not hasattr(kernel, "operator"):
        batch = broadcast(x1.shape[:-2], x2.shape[:-2], kernel.batch_shape)
        shape = torch.Size([*batch, x1.size(-2), x2.size(-2)])
        copies = 10 if torch.is_grad_enabled() else 4
        require_dense_memory(shape, x1.dtype, x1.device, copies, NO_STRUCTURE)
    return to_linear_operator(kernel.forward(x1, x2, **options))


def active_columns(kernel: Kernel, inputs: list[Tensor]) -> list[Tensor]:
    """Select a kernel's ``active_dims``; inputs that were one tensor stay one tensor."""
    if kernel.active_dims is None:
        return inputs
    first = inputs[0].index_select(-1, kernel.active_dims)
    return [first if x is inputs[0] else x.index_select(-1, kernel.active_dims) for x in inputs]


def __getattr__(name: str) -> type:
    """Open pickles of format 1, whose caches name matrices that were here. They are never read."""
    if name in ("RoundedHatLinearOperator", "WendlandLinearOperator"):
        return SimpleNamespace
    raise AttributeError(name)
