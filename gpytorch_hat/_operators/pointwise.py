"""Operators whose entries are a scaled function of two inputs, and their sums."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from linear_operator.operators import LinearOperator, to_linear_operator
from linear_operator.utils.errors import NanError
from torch import Tensor

from .._errors import require_finite, require_memory
from .._solvers.choose import is_small
from .._solvers.covariance import Covariance, add_covariances
from .._tensors import block_size, broadcast, collapse
from .exact import ExactLinearOperator, same_index

_SMALL_PRODUCT = 2**16  # Entries up to which a dense product is the quickest.
_PRODUCT_COPIES = 6
NO_STRUCTURE = (
    "A kernel is sparse in `SumKernel` if a hat much shorter than the data multiplies it."
)


class Support(NamedTuple):
    """Where a kernel vanishes, as ``CompactTerm`` says; ``widths`` is ``(*batch, 1, d)``."""

    widths: Tensor
    groups: tuple[tuple[int, ...], ...]


class KernelOperator(ExactLinearOperator):
    """A kernel's matrix that can be taken to other inputs, as prediction needs."""

    is_symmetric: bool
    terms: tuple["PointwiseOperator", ...]

    @abstractmethod
    def map_inputs(self, choose: Callable[..., list[Tensor]], other: "KernelOperator") -> Self:
        """Evaluate each term at ``choose(term, the other's matching term)``."""

    def square(self) -> Self:
        """Return the covariance of this operator's rows with themselves."""
        if self.is_symmetric:
            return self
        return self.map_inputs(lambda own, _: [own.x1], self)

    def cross(self, other: "KernelOperator") -> Self:
        """Return the covariance between this operator's rows and the other's columns."""
        return self.map_inputs(lambda own, theirs: [own.x1, theirs.x2], other)

    def select(self, rows: Any, columns: Any) -> Self:
        """Return some of the rows and columns, of every member of the batch."""
        return self._getitem(rows, columns, *[slice(None)] * self.batch_dim)

    def join(self, other: "KernelOperator") -> Self:
        """Return the joint covariance of this operator's rows followed by the other's."""
        return self.map_inputs(lambda own, theirs: [torch.cat([own.x1, theirs.x1], -2)], other)

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, KernelOperator):
            return SumKernelOperator(*self.terms, *other.terms)
        return super().__add__(other)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return self.mul(other[..., None, None])

    def _mul_matrix(self, other: LinearOperator) -> LinearOperator:
        # The stock product goes through approximate roots.
        return to_linear_operator(self.to_dense() * other.to_dense())


class PointwiseOperator(KernelOperator):
    """``scale * values(x1[i], x2[j])``.

    Args:
        scale: ``(*batch, 1, 1)``. Its dtype is the operator's.
        parameter: ``(*batch, 1, p)``. linear_operator rebuilds an operator from its arguments and
            indexes them all alike, so a subclass packs its own into this one, and says how.
        inputs: The rows ``(*batch, m, d)``, then the columns ``(*batch, n, d)`` if they differ.
    """

    # Matern's order, if that is the kernel, or zero for a hat.
    order: float | None = None
    is_correlation = False  # Whether `values(a, a)` is one.
    saved_copies = 0  # Matrices that autograd keeps,
    copies_per_column = 4  # and those that it adds for each input column.

    def __init__(self, scale: Tensor, parameter: Tensor, *inputs: Tensor, **options: Any) -> None:
        args = [scale, parameter, *inputs]
        batch = broadcast(*(arg.shape[:-2] for arg in args))
        args = [arg if arg.shape[:-2] == batch else arg.expand(*batch, -1, -1) for arg in args]
        super().__init__(*args, **options)
        self.scale, self.parameter, *self.inputs = args
        self.options = options
        self.x1, self.x2, self.is_symmetric = args[2], args[-1], len(inputs) == 1
        self._shape = torch.Size([*batch, self.x1.size(-2), self.x2.size(-2)])

    @abstractmethod
    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        """Evaluate the unscaled kernel, broadcasting over all but the last dimension."""

    def support(self) -> Support | None:
        """Say where the kernel vanishes, if it is compact."""
        return None

    @property
    def takes_batches(self) -> bool:
        """Whether the kernel gives the same values on a batch of tiles as on all inputs at once."""
        return True

    def _fast_product(self, rhs: Tensor) -> Tensor | None:
        """Multiply the unscaled matrix by ``rhs`` in linear time, if that can be done."""
        return None

    def _draws(self, count: int) -> Tensor | None:
        """Draw ``(*batch, n, count)`` from the unscaled kernel in linear time, if possible."""
        return None

    def _describe(self) -> Covariance | None:
        """Describe a symmetric matrix of a positive scale, if it has structure."""
        return None

    @property
    def terms(self) -> tuple["PointwiseOperator", ...]:  # type: ignore[override]
        return (self,)

    def map_inputs(self, choose: Callable[..., list[Tensor]], other: KernelOperator) -> Self:
        return self._on(*choose(self, other.terms[0]))

    def describe(self) -> Covariance | None:
        if self.is_symmetric and self._is_finite() & (self.scale > 0).all():
            return self._describe()
        self.validate()
        return None

    def validate(self) -> None:
        """Check the arguments.

        This is not done in a kernel's ``forward``: GPyTorch clears ``active_dims`` around that
        call, and would not put them back after an error.
        """
        if self._is_finite():
            return
        for x in self.inputs:
            require_finite(x, "The kernel's inputs")
        raise NanError("A hyperparameter of the kernel is not finite; has the optimiser diverged?")

    def _is_finite(self) -> Tensor:
        """Test all the arguments at once, without waiting for a GPU."""
        sums = [each.detach().sum() for each in (self.parameter, *self.inputs)]
        return sum(sums, self.scale.detach().sum()).isfinite()

    def to_dense(self) -> Tensor:
        self.validate()
        saved = self.saved_copies + self.copies_per_column * self.x1.size(-1)
        self._require_memory(NO_STRUCTURE, saved)
        return self.scale * self._matrix().to(self.dtype)

    def _matrix(self) -> Tensor:
        return self._values(
            self.x1.unsqueeze(-2), self.x2.unsqueeze(-3), self.parameter.unsqueeze(-2)
        )

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        # A Brownian path has no derivative, so small problems that need one use a Cholesky factor.
        wants_gradient = self.requires_grad and torch.is_grad_enabled()
        if self.is_symmetric and not (wants_gradient and is_small(self.size(-1))):
            self.validate()
            self._require_memory_for_draws(num_samples)
            draws = self.compact()._expand_batch(self.batch_shape)._draws(num_samples)
            if draws is not None:
                return (self.scale.sqrt() * draws).movedim(-1, 0).contiguous().to(self.dtype)
        return super().zero_mean_mvn_samples(num_samples)

    def mul(self, other: Any) -> LinearOperator:
        if isinstance(other, Tensor) and other.shape[-2:] == (1, 1):
            return self._like(
                collapse(self.scale, self.batch_dim) * other, self.parameter, *self.inputs
            )
        return super().mul(other)

    def product(self, rhs: Tensor) -> Tensor:
        if self._shape.numel() <= _SMALL_PRODUCT:
            return self.to_dense() @ rhs
        self.validate()
        vectors = broadcast(self.batch_shape, rhs.shape[:-2]).numel() * rhs.size(-1)
        size = 8 * _PRODUCT_COPIES * vectors * self.size(-2) + 8 * _PRODUCT_COPIES * rhs.numel()
        require_memory(
            size, rhs.device, "A product with the kernel matrix", "Ask for less at a time."
        )
        product = self.compact()._fast_product(rhs.double())
        if product is not None:
            return (self.scale * product).to(self.dtype)
        rows = block_size(self._shape.numel() // self.size(-2))
        return torch.cat(
            [self._on(x, self.x2).to_dense() @ rhs for x in self.x1.split(rows, -2)], -2
        )

    def _size(self) -> torch.Size:
        return self._shape

    def _transpose_nonbatch(self) -> Self:
        return self._on(*reversed(self.inputs))

    def _diagonal(self) -> Tensor:
        if self.is_symmetric and self.is_correlation:
            return self.scale[..., 0].expand(self._shape[:-1]).contiguous()
        return self.scale[..., 0] * self._values(self.x1, self.x2, self.parameter).to(self.dtype)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Any) -> Tensor:
        x1, x2 = self.x1[(*batch_indices, row_index)], self.x2[(*batch_indices, col_index)]
        values = self._values(x1, x2, self.parameter[(*batch_indices, 0)])
        return self.scale[(*batch_indices, 0, 0)] * values.to(self.dtype)

    def check_batch_index(self, batch_indices: tuple[Any, ...]) -> None:
        """Raise if the kernel cannot be taken to those members of the batch."""

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> Self:
        self.check_batch_index(batch_indices)
        inputs = [self.x1[batch_indices][..., row_index, :]]
        if not (self.is_symmetric and same_index(row_index, col_index)):
            inputs.append(self.x2[batch_indices][..., col_index, :])
        return self._like(self.scale[batch_indices], self.parameter[batch_indices], *inputs)

    def _expand_batch(self, batch_shape: torch.Size) -> Self:
        if batch_shape == self.batch_shape:
            return self
        return self._like(self.scale.expand(*batch_shape, 1, 1), self.parameter, *self.inputs)

    def _unexpanded(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows, the columns and the parameter, without repeated batch dimensions."""
        x1, x2, parameter = (
            collapse(t, self.batch_dim) for t in (self.x1, self.x2, self.parameter)
        )
        return x1, x2, parameter

    def _on(self, *inputs: Tensor) -> Self:
        return self._like(self.scale, self.parameter, *inputs)

    def _like(self, *args: Tensor) -> Self:
        return type(self)(*args, **self.options)


class SumKernelOperator(KernelOperator):
    """A sum of pointwise operators, which the sparse solver takes whole."""

    def __init__(self, *terms: PointwiseOperator) -> None:
        batch = broadcast(*(term.batch_shape for term in terms))
        self.terms = tuple(term._expand_batch(batch) for term in terms)
        self.is_symmetric = all(term.is_symmetric for term in terms)
        super().__init__(*self.terms)

    def map_inputs(self, choose: Callable[..., list[Tensor]], other: KernelOperator) -> Self:
        pairs = zip(self.terms, other.terms, strict=True)
        return type(self)(*(own.map_inputs(choose, theirs) for own, theirs in pairs))

    def describe(self) -> Covariance | None:
        parts = [part for term in self.terms if (part := term.describe())]
        return add_covariances(parts) if len(parts) == len(self.terms) else None

    def to_dense(self) -> Tensor:
        return self._total(lambda term: term.to_dense())

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        return self._total(lambda term: term.zero_mean_mvn_samples(num_samples))

    def mul(self, other: Any) -> LinearOperator:
        if isinstance(other, Tensor) and other.shape[-2:] == (1, 1):
            return self._map(lambda term: term.mul(other))
        return super().mul(other)

    def product(self, rhs: Tensor) -> Tensor:
        return self._total(lambda term: term.product(rhs))

    def _size(self) -> torch.Size:
        return self.terms[0].shape

    def _transpose_nonbatch(self) -> Self:
        return self._map(lambda term: term._transpose_nonbatch())

    def _diagonal(self) -> Tensor:
        return self._total(lambda term: term._diagonal())

    def _get_indices(self, *indices: Tensor) -> Tensor:
        return self._total(lambda term: term._get_indices(*indices))

    def _getitem(self, *indices: Any) -> Self:
        return self._map(lambda term: term._getitem(*indices))

    def _expand_batch(self, batch_shape: torch.Size) -> Self:
        return self._map(lambda term: term._expand_batch(batch_shape))

    def _map(self, function: Callable[[PointwiseOperator], Any]) -> Self:
        return type(self)(*map(function, self.terms))

    def _total(self, function: Callable[[PointwiseOperator], Tensor]) -> Tensor:
        return sum(map(function, self.terms[1:]), function(self.terms[0]))
