"""The kernels of ``HatGP``'s seasonal model, and of its covariates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._operators.fading import FadingOperator, Group
from .base import ExactKernel, require_one_column
from .constraints import LogInterval
from .parametric import DotLinearOperator
from .spread import Season, Spread


class FadingKernel(ExactKernel):
    """A mixture of levels, or of one season's shapes, that fade at fixed rates.

    Only each one's ``variance`` is learned, so the likelihood is smooth and needs no scan.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        spread: Spread,
        constraint: LogInterval,
        season: Season | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.groups, self.spread, self.season = tuple(groups), spread, season
        count = sum(group.size for group in groups)
        self.register_parameter("raw_variance", torch.nn.Parameter(torch.zeros(count)))
        self.register_constraint("raw_variance", constraint)

    @property
    def variance(self) -> Tensor:
        """The variances of all groups, end to end."""
        return self.raw_variance_constraint.transform(self.raw_variance)

    def operator(self, inputs: list[Tensor]) -> FadingOperator:
        require_one_column(self, inputs[0])
        tables = (self._table(x.double()) for x in inputs)
        variances = self.variance.double().unsqueeze(0)
        return FadingOperator(self._one(inputs[0]), variances, *tables, groups=self.groups)

    def _table(self, x: Tensor) -> Tensor:
        phases = self.season.phases(x) if self.season else torch.zeros_like(x)
        return torch.cat([x, phases, self.spread(x[..., 0])], -1)

    def extra_repr(self) -> str:
        items = self.season._asdict().items() if self.season else ()
        return ", ".join(f"{name}={value!r}" for name, value in items if value is not None)


class CovariateKernel(ExactKernel):
    """Linear effects of standardised columns. The weights are in the columns' own units."""

    centres: Tensor
    sizes: Tensor

    def __init__(self, centres: Tensor, sizes: Tensor, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.register_buffer("centres", centres)
        self.register_buffer("sizes", sizes)

    def operator(self, inputs: list[Tensor]) -> DotLinearOperator:
        centred = (x - self.centres for x in inputs)
        return DotLinearOperator(self._one(inputs[0]), self.sizes.pow(-2)[None], *centred)
