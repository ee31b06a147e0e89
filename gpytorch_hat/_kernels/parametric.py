"""Kernels with nothing to learn but a scale: Brownian motion and a user's own features."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._operators.terms import DotLinearOperator, WienerLinearOperator
from .base import ExactKernel, floating, require_one_column


class WienerKernel(ExactKernel):
    r"""Brownian motion in one input column, for a drift that does not return.

    .. math:: k(x, x') = \min(x, x') - \text{origin}

    for inputs after the origin. Before it, an independent motion runs backwards in time. In a
    ``ScaleKernel``, the outputscale is the variance that the drift gains in a unit of ``x``.

    Args:
        origin: The time at which the drift is zero; usually the start of the data.
        **kwargs: As for ``gpytorch.kernels.Kernel``.
    """

    _STRUCTURE = ("origin",)

    def __init__(self, origin: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.origin = float(origin)

    def operator(self, inputs: list[Tensor]) -> WienerLinearOperator:
        require_one_column(self, inputs[0])
        one = self._one(inputs[0]).expand(*self.batch_shape, 1, 1)
        return WienerLinearOperator(one, one.double() * self.origin, *map(floating, inputs))


class FeatureKernel(ExactKernel):
    r"""A sum of given functions whose weights are independent and standard normal.

    .. math:: k(x, x') = \phi(x)^\top \phi(x')

    In a :class:`SumKernel` it keeps the sparse solver, and :func:`components` gives the
    posterior of the weights.

    Args:
        features: Maps ``(*batch, n, d)`` to ``(*batch, n, r)``. A module's parameters are learned.
        **kwargs: As for ``gpytorch.kernels.Kernel``.
    """

    def __init__(self, features: Callable[[Tensor], Tensor], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.features = features

    def operator(self, inputs: list[Tensor]) -> DotLinearOperator:
        one = self._one(inputs[0]).expand(*self.batch_shape, 1, 1)
        features = [self.features(x).to(one.dtype) for x in inputs]
        if features[0].dim() < 2 or features[0].size(-2) != inputs[0].size(-2):
            raise ValueError(
                f"features must map (..., n, d) to (..., n, r), but {tuple(inputs[0].shape)} "
                f"became {tuple(features[0].shape)}."
            )
        return DotLinearOperator(one, one, *features)
