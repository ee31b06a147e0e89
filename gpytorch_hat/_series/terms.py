"""The mean, the kernel and the likelihood that ``HatGP`` builds from a design."""

import math
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from gpytorch.means import ConstantMean, Mean
from torch import Tensor

from .._exact_gp import ReadingLikelihood, RowNoiseLikelihood
from .._kernels.anomalies import winsorised
from .._kernels.constraints import AffineInterval, LogInterval
from .._kernels.gap_bounds import lengthscale_bound
from .._kernels.hat import HatKernel
from .._kernels.periodic import PeriodicHatKernel
from .._kernels.seasonal import CovariateKernel, FadingKernel
from .._kernels.spread import BY_PHASE, BY_SPELL, FLAT, QUICK, Season, Spread, period_of
from .._kernels.sum import SumKernel
from .._operators.fading import Group, Levels, Shapes, Trend
from .._training_data import spread as deviation
from .._transforms import Transform
from .covariates import Covariate
from .rows import Rows

_LEAST_NOISE = 1e-10  # As a share of the targets' variance.
_LEAST_SEASONAL_NOISE = 1e-8  # The semiseparable solver subtracts, and needs more.
_LEAST_VARIANCE, _MOST_VARIANCE = 1e-12, 1e12
_RUNG = 4.0  # The ratio of one level's time to the next.
_MOST_SHORT_RUNGS = 6
_COARSE_STEPS = 60  # In the longest period, up to which the data count as coarse.
_CHANGING_KNOTS = 84  # At most.


class Design(NamedTuple):
    """All that defines a ``HatGP``, but its rows and its hyperparameters.

    ``step`` is the usual gap between the times, and ``centre`` their median. The seasonal states of
    formats 1 and 2 have no step: they are a hat, a periodic hat for each season, and a long hat.
    """

    seasons: tuple[Season, ...] = ()
    drift: bool = False
    step: float | None = None
    centre: float = 0.0
    covariates: tuple[Covariate, ...] = ()
    transform: Transform | None = None
    is_robust: bool = False

    @property
    def effects(self) -> list[str]:
        """The name of each numeric column that the covariates become."""
        return [effect for each in self.covariates for effect in each.effects]


def build_terms(design: Design, rows: Rows) -> tuple[Mean, Kernel, Likelihood]:
    """Return a mean, a kernel and a likelihood whose bounds and starting values suit the rows."""
    targets = rows.targets
    if design.is_robust:
        targets = targets.new_tensor(winsorised(targets.numpy(force=True)))
    variance, width = deviation(targets)[0].square(), rows.inputs.size(-1)
    options = {"active_dims": range(width)} if design.covariates else {}
    if design.step is None:
        hats = _hats(design, rows.inputs, options)
        terms = [_scaled(hat, variance, 1 / len(hats)) for hat in hats]
        spread, noise = None, _interval(variance, _LEAST_NOISE, 0.1)
    else:
        spread = Spread(design.seasons, design.step).to(rows.inputs.device)
        passing = spread.measure(torch.cat(rows.train_inputs, -1), rows.targets) / variance.item()
        passing = min(max(passing, 1e-4), 1)
        terms = _mixtures(design, spread, variance, passing, options)
        noise = _interval(variance, _LEAST_SEASONAL_NOISE, 0.05 * passing)
    if rows.covariates is not None:
        terms.append(_effects(rows.covariates, variance, width))
    kernel = SumKernel(*terms) if len(terms) > 1 else terms[0]
    mean = ConstantMean(constant_constraint=AffineInterval(targets.mean(), deviation(targets)[0]))
    return mean, kernel, _likelihood(design, rows, noise, spread)


def _hats(design: Design, inputs: Tensor, options: dict[str, Any]) -> list[Kernel]:
    hats: list[Kernel] = [HatKernel(ard_num_dims=inputs.size(-1), **options)]
    hats += [PeriodicHatKernel(*season) for season in design.seasons]
    hats = [hat.initialize_from_data(inputs) for hat in hats]
    if design.drift:  # Its bounds come with the saved state.
        longest = max(map(period_of, design.seasons)), 2 * min(map(period_of, design.seasons))
        lower = inputs.new_full((1, 1), max(*longest, lengthscale_bound(inputs).item()))
        upper = 1e3 * lower.maximum(inputs.max() - inputs.min())
        hats.append(HatKernel(lengthscale_constraint=LogInterval(lower, upper, 1.5 * lower)))
    return hats


def _mixtures(
    design: Design, spread: Spread, variance: Tensor, passing: float, options: dict[str, Any]
) -> list[Kernel]:
    """Return the short term, the seasons and the drift. ``passing`` is the anomalies' share."""

    def mixture(groups: list[Group], season: Season | None = None) -> Kernel:
        starts = [_start(group, passing) for group in groups for _ in range(group.size)]
        constraint = _interval(variance, _LEAST_VARIANCE, variance.new_tensor(starts))
        return FadingKernel(groups, spread, constraint, season, **options)

    shortest, longest = spread.shortest, max(design.seasons, key=period_of)
    terms = [mixture(_short_term(shortest.period, spread.step))]
    terms += [mixture(_season(each, each is shortest), each) for each in design.seasons]
    if design.drift:
        terms.append(mixture(_drift(shortest.period, longest.period, spread.step, design.centre)))
    return terms


def _start(group: Group, passing: float) -> float:
    if isinstance(group, Levels):
        return 0.1 * passing if group.scale != FLAT else 0.02
    if isinstance(group, Trend):
        return 0.01
    return 0.05 if math.isinf(group.time) else 0.03 * passing


def _rungs(period: float, first: int, last: int) -> tuple[float, ...]:
    return tuple(period * _RUNG**k for k in range(first, last + 1))


def _short_term(period: float, step: float) -> list[Group]:
    """Return levels that last from about one step to one period."""
    count = min(max(math.floor(math.log(3 * period / step, _RUNG)), 2), _MOST_SHORT_RUNGS)
    quick = Levels(QUICK, _rungs(period, -count, -1), is_smooth=True)
    return [quick, Levels(BY_SPELL, _rungs(period, -1, 0))]


def _season(season: Season, is_shortest: bool) -> list[Group]:
    """Return a fixed shape, and shapes on fewer knots that fade over some periods."""
    period, knots = season.period, season.knots
    widths = tuple(3**k / knots for k in range(8) if 3**k <= knots / 2)
    fewer = knots // math.ceil(knots / _CHANGING_KNOTS)
    changing = 1 / fewer, min(4 / fewer, 0.5)
    if is_shortest:
        return [
            Shapes(FLAT, math.inf, knots, widths),
            Shapes(BY_SPELL, 2 * period, fewer, changing),
            Shapes(BY_PHASE, 8 * period, fewer, changing),
        ]
    # Weekdays differ most in the hours that vary most. With a flat scale here, the likelihood
    # would take the changing shape for that, and forget the week too soon.
    return [
        Shapes(BY_PHASE, math.inf, knots, widths),
        Shapes(BY_PHASE, 4 * period, fewer, changing),
    ]


def _drift(shortest: float, longest: float, step: float, centre: float) -> list[Group]:
    """Return levels that last from four of the shortest periods to many of the longest.

    Coarse data, such as months, also get a trend. On fine data, which span few cycles, a line
    mostly extends a passing dip.
    """
    top = math.ceil(math.log(longest / shortest, _RUNG) - 1e-9)
    levels: list[Group] = [
        Levels(BY_SPELL, _rungs(shortest, 1, 1)),
        Levels(BY_PHASE, _rungs(shortest, 2, max(top, 2))),
        Levels(FLAT, _rungs(shortest, 2, top + 2)),
    ]
    if longest <= _COARSE_STEPS * step:
        levels.append(Trend(FLAT, centre, longest))
    return levels


def _effects(covariates: Tensor, variance: Tensor, first: int) -> Kernel:
    """Give the effects of standardised columns one learned variance, which shrinks many weak ones.

    Its floor keeps a few effects from being shrunk to a certain zero.
    """
    is_indicator = ((covariates == 0) | (covariates == 1)).all(0)
    sizes = deviation(covariates.T).squeeze(-1).masked_fill(is_indicator, 0.5)
    columns, least = range(first, first + len(sizes)), 0.5 / len(sizes) ** 2
    kernel = CovariateKernel(covariates.mean(0), sizes, active_dims=columns)
    return ScaleKernel(kernel, outputscale_constraint=_interval(variance, least, 4 * least))


def _scaled(kernel: Kernel, variance: Tensor, start: float) -> ScaleKernel:
    return ScaleKernel(kernel, outputscale_constraint=_interval(variance, 0, start))


def _interval(variance: Tensor, least: float, start: float | Tensor) -> LogInterval:
    return LogInterval(least * variance, _MOST_VARIANCE * variance, start * variance)


def _likelihood(
    design: Design, rows: Rows, learned: LogInterval, spread: Spread | None
) -> Likelihood:
    if rows.noise is None and (spread or design.is_robust):
        return ReadingLikelihood(learned, spread, rows.targets if design.is_robust else None)
    if rows.noise is None:
        return GaussianLikelihood(noise_constraint=learned)
    if rows.noise.dim() == 0:  # Unlike a fixed vector, this also serves new points.
        likelihood = GaussianLikelihood(noise_constraint=_interval(rows.noise, 0, 1))
        return likelihood.requires_grad_(False)
    return RowNoiseLikelihood(rows.noise)
