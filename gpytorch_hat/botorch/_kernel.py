"""The surrogate's kernel: rounded hats about a quadratic trend."""

import math
from collections.abc import Sequence

import torch
from gpytorch.priors import NormalPrior
from torch import Tensor

from .._kernels.base import ExactKernel, floating
from .._kernels.constraints import LogInterval
from .._operators.pointwise import PointwiseOperator
from .._operators.rounded_matrix import rounded_matrix, rounded_values
from .._tensors import fold
from ._defaults import interval, search_box

_SHORTEST, _LONGEST = 0.02, 1e3  # Lengthscales, in sides of the box.
# The prior's standard deviations of the raw values, which are logarithms or logits. Those of the
# lengthscales have a further part in common.
_DEVIATIONS = {
    "raw_lengthscale": 1.0,
    "raw_rounding": 1.5,
    "raw_interaction": 2.0,
    "raw_variance": 1.5,
    "raw_trend": 3.0,
}
_COMMON_DEVIATION = 1.0


class SurrogateKernel(ExactKernel):
    r"""The kernel of :class:`HatSingleTaskGP`, with its priors, for standardised outcomes.

    .. math:: k(x, x') = s \prod_j (1 - w + w\, h_\rho(|x_j - x'_j| / \ell_j)) + \text{trend}

    :math:`h_\rho` is the hat of :class:`~gpytorch_hat.RoundedHatKernel`. The ``interaction``
    :math:`w` runs from a sum over the columns, near 0, to their product, at 1. The trend is a
    random quadratic about the centre of the search box. It weighs each column by
    :math:`1 / \ell_j`, so a long lengthscale switches a column off in both parts.

    The box is fixed at the first training evaluation. It is the unit cube in each column whose
    inputs lie in that and span a hundredth of it, and otherwise their range.

    Pass it as the ``covar_module`` of ``MultiTaskGP``, or pass the class as the
    ``cont_kernel_factory`` of ``MixedSingleTaskGP``. It costs :math:`n^3 + n^2 d`.

    Args:
        ard_num_dims: The number of active columns.
        batch_shape: As for ``gpytorch.kernels.Kernel``.
        active_dims: Likewise.
    """

    has_lengthscale = True
    is_stationary = False
    centre: Tensor
    sides: Tensor
    has_box: Tensor

    def __init__(
        self,
        ard_num_dims: int,
        batch_shape: torch.Size | None = None,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        first = interval(_SHORTEST, 0.45 * math.sqrt(ard_num_dims), _LONGEST)
        super().__init__(ard_num_dims, batch_shape, active_dims, lengthscale_constraint=first)
        self._add_parameter("raw_rounding", interval(0.005, 0.38, 1))
        self._add_parameter("raw_interaction", interval(0.001, 0.73, 1))
        self._add_parameter("raw_variance", interval(0, 0.37, 1e4))
        self._add_parameter("raw_trend", interval(0, 0.135, 1e4), count=4)
        self.register_prior("joint_prior", NormalPrior(0.0, 1.0), _whitened, _set_whitened)
        self.register_buffer("centre", torch.full_like(self.raw_lengthscale, 0.5))
        self.register_buffer("sides", torch.ones_like(self.raw_lengthscale))
        self.register_buffer("has_box", torch.zeros(self.batch_shape, dtype=torch.bool))

    def _add_parameter(self, raw: str, constraint: LogInterval, count: int = 1) -> None:
        self.register_parameter(raw, torch.nn.Parameter(torch.zeros(*self.batch_shape, 1, count)))
        self.register_constraint(raw, constraint)

    @property
    def lengthscale(self) -> Tensor:
        """Each column's lengthscale in the inputs' unit, of shape ``(*batch, 1, d)``."""
        return self.sides * self.raw_lengthscale_constraint.transform(self.raw_lengthscale)

    @lengthscale.setter
    def lengthscale(self, value: Tensor | float) -> None:
        shares = torch.as_tensor(value).to(self.sides) / self.sides
        if not ((shares > _SHORTEST) & (shares < _LONGEST)).all():
            raise ValueError(
                f"A lengthscale must lie between {_SHORTEST} and {_LONGEST:g} sides of the search "
                f"box, but got {shares.tolist()}."
            )
        self._set_lengthscale(shares)

    @property
    def rounding(self) -> Tensor:
        """How much of a hat is rounded, of shape ``(*batch, 1, 1)``."""
        return self.raw_rounding_constraint.transform(self.raw_rounding)

    @property
    def interaction(self) -> Tensor:
        """How far the columns multiply rather than add, of shape ``(*batch, 1, 1)``."""
        return self.raw_interaction_constraint.transform(self.raw_interaction)

    @property
    def variance(self) -> Tensor:
        """The variance of the hats, of shape ``(*batch, 1, 1)``."""
        return self.raw_variance_constraint.transform(self.raw_variance)

    @property
    def trend(self) -> Tensor:
        """The variances of the slopes, squares, bowl and products, as ``(*batch, 1, 4)``."""
        return self.raw_trend_constraint.transform(self.raw_trend)

    def observe(self, x: Tensor) -> None:
        if x.numel() and not self.has_box.all() and x.isfinite().all():
            self._check_columns(x)
            low, high = search_box(fold(x.detach().mT, self.batch_shape)[0].mT)
            self.centre = ((low + high) / 2).to(self.centre)
            self.sides = (high - low).where(high > low, 1).to(self.sides)
            self.has_box = torch.ones_like(self.has_box)

    def operator(self, inputs: list[Tensor]) -> "SurrogateOperator":
        self._check_columns(inputs[0])
        rates, parameter = self.arguments()
        points = [(floating(x) - self.centre) * rates for x in inputs]
        return SurrogateOperator(self._one(inputs[0]), parameter, *points)

    def arguments(self) -> tuple[Tensor, Tensor]:
        """Return the factors that stretch centred inputs, and ``rounded_matrix``'s parameter.

        If the lengthscales are equal shares of the box, a random point's stretched coordinates have
        variance one, and each term of the trend about the variance that ``trend`` gives it.
        """
        d = self.ard_num_dims
        shares = self.raw_lengthscale_constraint.transform(self.raw_lengthscale)
        stretched = math.sqrt(12) * shares.log().mean(-1, keepdim=True).exp()
        trend = self.trend * shares.new_tensor([1 / d, 1.25 / d, 1.25 / d, 1 / d**2])
        parts = [stretched.expand_as(shares), self.rounding, self.interaction, self.variance, trend]
        return stretched / (shares * self.sides), torch.cat(parts, -1)

    def _check_columns(self, x: Tensor) -> None:
        if x.size(-1) != self.ard_num_dims:
            raise ValueError(
                f"ard_num_dims is {self.ard_num_dims}, but x has {x.size(-1)} columns."
            )


def _common_share(d: int) -> float:
    """Return how much of the raw lengthscales' mean must be taken away to decorrelate them."""
    own = _DEVIATIONS["raw_lengthscale"]
    return 1 - own / math.sqrt(own**2 + d * _COMMON_DEVIATION**2)


def _whitened(kernel: SurrogateKernel) -> Tensor:
    """Return all raw values side by side, such that their prior is standard normal."""
    lengths, *others = (getattr(kernel, raw) / scale for raw, scale in _DEVIATIONS.items())
    common = _common_share(kernel.ard_num_dims) * lengths.mean(-1, keepdim=True)
    return torch.cat([lengths - common, *others], -1)


def _set_whitened(kernel: SurrogateKernel, value: Tensor) -> None:
    lengths, *others = value.split([getattr(kernel, raw).size(-1) for raw in _DEVIATIONS], -1)
    share = _common_share(kernel.ard_num_dims)
    lengths = lengths + share / (1 - share) * lengths.mean(-1, keepdim=True)
    for (raw, scale), part in zip(_DEVIATIONS.items(), (lengths, *others), strict=True):
        kernel.initialize(**{raw: scale * part})


class SurrogateOperator(PointwiseOperator):
    """The inputs are centred and stretched, and ``parameter`` is that of ``rounded_matrix``."""

    saved_copies, copies_per_column = 4, 0

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        return rounded_values(a, b, parameter)

    def _matrix(self) -> Tensor:
        return rounded_matrix(self.x1, self.x2, self.parameter)
