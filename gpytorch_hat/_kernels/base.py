"""What the package's kernels have in common."""

import json
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from gpytorch import Module
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator.operators import DiagLinearOperator, LinearOperator, to_linear_operator
from torch import Tensor

from .._errors import require_float64
from .._operators.dense import active_columns, is_scale
from .._operators.pointwise import KernelOperator
from .._upstream import was_made_with_gradients
from .strategy import ExactPredictionStrategy

# The entry of a `state_dict` that holds a structure: as JSON, in a tensor of bytes, since much code
# takes every entry for a tensor. Format 1 had none.
_STRUCTURE_KEY = "structure"


class ExactLazyKernel(LazyEvaluatedKernelTensor):
    """A lazy kernel matrix that is evaluated without switching a setting of the whole process."""

    @classmethod
    def of(cls, kernel: Kernel, x: Tensor) -> Self:
        """Return ``kernel(x)``."""
        (x,) = active_columns(kernel, [x])
        return cls(x, x, kernel)

    def evaluate_kernel(self) -> LinearOperator:
        if not is_exact(self.kernel):
            return super().evaluate_kernel()
        if "_matrix" not in vars(self):
            with torch.set_grad_enabled(was_made_with_gradients(self)):
                matrix = self.kernel.forward(
                    self.x1, self.x2, last_dim_is_batch=self.last_dim_is_batch, **self.params
                )
            self._matrix = to_linear_operator(matrix)
        return self._matrix

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator) and is_exact(self.kernel):
            return self.evaluate_kernel() + other
        return super().__add__(other)

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        # A stock sum keeps the likelihood exact, but hands predictions to CG.
        if self.kernel.training:
            return super().add_diagonal(diag)
        return self.evaluate_kernel().add_diagonal(diag)


class NeedsFloat64(Module):
    """A module that refuses a device without float64 before any of it has moved."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        require_float64(fn(torch.empty(0, dtype=torch.float32, device="cpu")).device)
        return super()._apply(fn, *args, **kwargs)


class ExactKernel(NeedsFloat64, Kernel):
    """A kernel that gives one of the package's operators, and predicts exactly with it."""

    _STRUCTURE: ClassVar[tuple[str, ...]] = ()  # Attributes that a `state_dict` saves and restores.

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
        if isinstance(self, AdditiveKernel | ProductKernel) and (last_dim_is_batch or params):
            # Only GPyTorch's own sum or product can pass these on to its parts.
            return super().forward(x1, x2, diag, last_dim_is_batch=last_dim_is_batch, **params)
        inputs = rows_and_columns(x1, x2)
        if self.training and not diag and (len(inputs) == 1 or torch.equal(x1, x2)):
            self.observe(x1)
        elif self.training and last_dim_is_batch and torch.equal(x1, x2[..., :1, :]):
            self.observe(x2)  # `GridKernel` asks only for the first row of its matrices.
        operator = self._per_column(inputs) if last_dim_is_batch else self.operator(inputs)
        return operator._diagonal() if diag else operator

    def prediction_strategy(
        self, train_inputs: list[Tensor], train_prior_dist: MultivariateNormal, *others: Any
    ) -> DefaultPredictionStrategy:
        has_params = bool(train_prior_dist.lazy_covariance_matrix.params)
        is_stock = has_params and isinstance(self, AdditiveKernel | ProductKernel)
        kind = DefaultPredictionStrategy if is_stock else ExactPredictionStrategy
        return kind(train_inputs, train_prior_dist, *others)

    def __call__(
        self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, **params: Any
    ) -> Any:
        if diag and 1 < x1.dim() < len(self.batch_shape) + 2:
            # GPyTorch would take a batch of n diagonals for one n x n matrix.
            x1 = x1[(None,) * (len(self.batch_shape) + 2 - x1.dim())]
        matrix = super().__call__(x1, x2, diag=diag, **params)
        if type(matrix) is not LazyEvaluatedKernelTensor:
            return matrix
        return ExactLazyKernel(
            matrix.x1, matrix.x2, self, matrix.last_dim_is_batch, **matrix.params
        )

    def __add__(self, other: Kernel) -> Kernel:
        from .sum import SumKernel  # It is an `ExactKernel` itself.

        return SumKernel(self, *(other.kernels if isinstance(other, AdditiveKernel) else [other]))

    def __mul__(self, other: Kernel) -> Kernel:
        from .sum import ExactProductKernel

        sides = (
            each.kernels if isinstance(each, ProductKernel) else [each] for each in (self, other)
        )
        return ExactProductKernel(*(factor for side in sides for factor in side))

    def structure(self) -> dict[str, Any]:
        """Return the arguments that define the function, beyond its parameters."""
        return {name: getattr(self, name) for name in self._STRUCTURE}

    def restore(self, structure: dict[str, Any]) -> None:
        """Take on a saved ``structure``."""
        for name in self._STRUCTURE:
            setattr(self, name, structure[name])

    def extra_repr(self) -> str:
        items = self.structure().items()
        return ", ".join(f"{name}={value!r}" for name, value in items if value is not None)

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(state, prefix, *args)
        if self._STRUCTURE:
            write_structure(state, prefix, self.structure())

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if self._STRUCTURE and (saved := pop_structure(state, prefix)):
            if set(saved) != set(self._STRUCTURE):
                raise RuntimeError(f"{prefix} was saved by another kind of kernel, with {saved}.")
            self.restore(saved)
        super()._load_from_state_dict(state, prefix, *args)

    def _per_column(self, inputs: list[Tensor]) -> KernelOperator:
        raise NotImplementedError(f"{type(self).__name__} does not support last_dim_is_batch.")

    def _one(self, x: Tensor) -> Tensor:
        """Return a unit scale in the dtype that the kernel's values have at ``x``."""
        dtype = next((raw.dtype for raw in self.parameters()), None)
        dtype = torch.promote_types(dtype, x.dtype) if dtype else floating(x).dtype
        return torch.ones(1, 1, dtype=dtype, device=x.device)


def is_exact(kernel: Kernel) -> bool:
    """Whether a kernel is one of the package's, scaled or not."""
    if is_scale(kernel):
        return is_exact(kernel.base_kernel)
    return isinstance(kernel, ExactKernel)


def rows_and_columns(x1: Tensor, x2: Tensor) -> list[Tensor]:
    """Return the inputs of a matrix, once if they are the same."""
    # Equal tensors that are not one tensor still need their own gradients.
    if x1 is x2 or (not (x1.requires_grad or x2.requires_grad) and torch.equal(x1, x2)):
        return [x1]
    return [x1, x2]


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


def write_structure(state: dict[str, Tensor], prefix: str, structure: dict[str, Any]) -> None:
    """Add the structure of the module at ``prefix`` to a ``state_dict``."""
    text = json.dumps(structure).encode()
    state[prefix + _STRUCTURE_KEY] = torch.tensor(list(text), dtype=torch.uint8, device="cpu")


def pop_structure(state: dict[str, Tensor], prefix: str) -> dict[str, Any] | None:
    """Remove and return the structure of the module at ``prefix``, if there is one."""
    entry = state.pop(prefix + _STRUCTURE_KEY, None)
    return None if entry is None else json.loads(bytes(entry.to(torch.uint8).tolist()))
