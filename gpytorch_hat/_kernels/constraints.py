"""Constraints whose raw values carry no unit."""

import math
from collections.abc import Callable, Iterator

import torch
from gpytorch.constraints import Interval
from torch import Tensor

HEADROOM = 1e3  # The upper bound on a lengthscale, in spans of the inputs.
_UNBOUNDED = 1e30


class _Float64Interval(Interval):
    """An interval whose buffers stay in float64 through every cast."""

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> "_Float64Interval":
        for name, buffer in self.named_buffers():
            moved = fn(buffer)
            setattr(self, name, moved if moved.dtype == buffer.dtype else buffer.to(moved.device))
        return self


class AffineInterval(_Float64Interval):
    """The whole line, as ``centre + unit * raw``."""

    centre: Tensor
    unit: Tensor

    def __init__(self, centre: Tensor, unit: Tensor) -> None:
        super().__init__(-math.inf, math.inf)
        self.register_buffer("centre", centre.double())
        self.register_buffer("unit", unit.double())

    def transform(self, tensor: Tensor) -> Tensor:
        tensor = torch.as_tensor(tensor)
        return (self.centre + self.unit * tensor).to(tensor.dtype)

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        return (transformed_tensor - self.centre) / self.unit


class LogInterval(_Float64Interval):
    """``lower + (upper - lower) * sigmoid(raw + offset)``, with raw zero at ``start``.

    Far below ``upper``, raw is ``log(value - lower)`` up to a constant, so an optimiser's steps
    are the same in any unit.
    """

    offset: Tensor

    def __init__(self, lower: Tensor, upper: Tensor, start: Tensor) -> None:
        super().__init__(0.0, 1.0)
        self.lower_bound, self.upper_bound = lower.double(), upper.double()
        self.register_buffer("offset", self._logit(start.double()))

    def transform(self, tensor: Tensor) -> Tensor:
        tensor = torch.as_tensor(tensor)
        # The nudge keeps the value beyond the bound when it is rounded to the tensor's dtype.
        lower = self.lower_bound * (1 + 2 * torch.finfo(tensor.dtype).eps)
        share = torch.sigmoid(tensor + self.offset)
        return torch.addcmul(lower, self.upper_bound - lower, share).to(tensor.dtype)

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        return (self._logit(transformed_tensor) - self.offset).to(transformed_tensor.dtype)

    def _logit(self, value: Tensor) -> Tensor:
        value = value.double()
        return ((value - self.lower_bound) / (self.upper_bound - value)).log()

    def __iter__(self) -> Iterator[Tensor | None]:
        # BoTorch turns these into a box for the raw value, which needs none, and fails on a batch.
        batched = self.lower_bound.dim() > 2
        yield from (None, None) if batched else (self.lower_bound, self.upper_bound)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.lower_bound.min():.3E}, {self.upper_bound.max():.3E})"


def clears(value: Tensor, bound: Tensor) -> Tensor:
    """Whether a value exceeds a bound by more than rounding."""
    return value > bound * (1 + 5e-7)


class GapInterval(LogInterval):
    """The interval of a lengthscale: from a bound set by the inputs to far past their span.

    ``data_bound`` is the bound that the inputs gave, or zero before there were any.
    ``lower_bound`` equals it, unless the user has chosen a lengthscale below it.
    """

    data_bound: Tensor

    def __init__(self, shape: torch.Size) -> None:
        zeros = torch.zeros(shape, dtype=torch.float64)
        # Without data, raw zero means what it does in GPyTorch's own kernels.
        super().__init__(zeros, zeros + _UNBOUNDED, start=zeros + math.log(2))
        self.register_buffer("data_bound", zeros.clone())

    def place(self, bound: Tensor, span: Tensor, raw: Tensor, value: Tensor) -> None:
        """Take the bounds from the data, such that ``raw`` means ``value``.

        Only the offset moves: an optimiser may already hold a copy of the raw value.
        """
        self.data_bound = bound
        self.upper_bound = torch.where(span > 0, HEADROOM * span, _UNBOUNDED)
        self.admit(value)
        self.offset = self._logit(value) - raw

    def admit(self, value: Tensor) -> None:
        """Widen the interval where ``value`` is not strictly inside it."""
        self.lower_bound = torch.where(clears(value, self.data_bound), self.data_bound, value / 2)
        self.upper_bound = torch.where(value < self.upper_bound, self.upper_bound, value * 2)
