"""The factors by which a seasonal model's passing terms, and its noise, change over time."""

import operator
from datetime import tzinfo
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor, nn

from .._operators.circle import interpolate
from .anomalies import Cycle, anomalies, local_means, profile, squares
from .wall_clock import clock_phases

# The columns that a `Spread` gives: one; the anomalies' size at that phase; that times the size of
# the present spell; and the same for the changes from one reading to the next.
FLAT, BY_PHASE, BY_SPELL, QUICK = range(4)

_MOST_KNOTS = 48
_FEWEST_STEPS = 12  # That a spell reaches to either side.
_CALM = 2.0  # What is added to each spell, in units of the median one, so that chance counts less.
_MEMORY = 8  # The longest periods over which past spells set the size of those to come.


class Season(NamedTuple):
    """A period, its number of even knots, and a time that lies on one."""

    period: float
    knots: int
    origin: float
    zone: tzinfo | str | None = None

    def phases(self, times: Tensor) -> Tensor:
        """Return how far each time is through the season, from 0 to 1."""
        return clock_phases(times, self.period, self.origin, self.zone)

    def cycle(self, times: Tensor) -> Cycle:
        """Return this season at some times, as arrays."""
        return Cycle(self.period, self.knots, self.phases(times).numpy(force=True))


period_of = operator.attrgetter("period")


class Spread(nn.Module):
    """Scales that follow the phase of the shortest season, and calm or unruly spells.

    The ``profiles`` by phase are hyperparameters, and are saved. The spells describe the rows,
    like a kernel's bounds, and are measured again whenever those change.
    """

    profiles: Tensor
    times: Tensor
    spells: Tensor
    usual: Tensor

    def __init__(self, seasons: tuple[Season, ...], step: float) -> None:
        super().__init__()
        self.seasons, self.step, self.shortest = seasons, step, min(seasons, key=period_of)
        knots = min(self.shortest.knots, _MOST_KNOTS)
        self.register_buffer("profiles", torch.ones(knots, 2, dtype=torch.float64))
        for name in ("times", "spells", "usual"):
            self.register_buffer(name, torch.ones(1, dtype=torch.float64), persistent=False)

    def measure(self, inputs: Tensor, targets: Tensor, keep_profiles: bool = False) -> float:
        """Measure rows of a time and any covariates; return the anomalies' mean square."""
        table = torch.cat([inputs, targets.unsqueeze(-1)], -1).detach().double().cpu()
        table = table[np.lexsort(table.numpy().T[[-1, 0]])]
        times = table[:, 0].contiguous()
        cycles = [season.cycle(times) for season in self.seasons]
        found = anomalies(times.numpy(), table[:, 1:].flip(-1).numpy(), cycles)

        if not keep_profiles:
            knots, kinks = len(self.profiles), np.convolve(found, [-0.5, 1, -0.5])[1:-1]
            bins = cycles[self.seasons.index(self.shortest)].bins(knots)
            both = [profile(squares(each), bins, knots) for each in (found, kinks)]
            self.profiles = torch.from_numpy(np.stack(both, -1)).to(self.profiles)
        by_phase = self._by_phase(times.to(self.profiles.device))[:, 0].numpy(force=True)
        self._measure_spells(times.numpy(), squares(found / by_phase))
        return float(np.mean(found**2))

    def _measure_spells(self, times: np.ndarray, squares: np.ndarray) -> None:
        reach = max(self.shortest.period / 2, _FEWEST_STEPS * self.step)
        local = local_means(times, squares, reach)
        spells = local + _CALM * max(np.median(local), 0.01 * local.mean())
        # The variances are fitted mostly to typical spells, which that made `1 + _CALM` times as
        # large. A spell that is not known yet is of the recent mean size, on the same scale.
        recency = np.exp((times - times[-1]) / (_MEMORY * max(map(period_of, self.seasons))))
        usual = max((1 + _CALM) * np.average(local, weights=recency), spells.min())
        self.times = self.profiles.new_tensor(times)
        self.spells = self.profiles.new_tensor(spells / spells.mean())
        self.usual = self.profiles.new_tensor([usual / spells.mean()])

    def forward(self, times: Tensor) -> Tensor:
        """Return the four scales at ``(..., n)`` times, as ``(..., n, 4)``."""
        (slow, quick), spell = self._by_phase(times).unbind(-1), self._by_spell(times.double())
        return torch.stack([torch.ones_like(slow), slow, slow * spell, quick * spell], -1)

    def _by_phase(self, times: Tensor) -> Tensor:
        phases = self.shortest.phases(times).unsqueeze(-1)
        knots, weights = interpolate(phases, len(self.profiles))
        return (self.profiles.double()[knots] * weights.unsqueeze(-1)).sum(-2)

    def _by_spell(self, x: Tensor) -> Tensor:
        """Interpolate between rows. Far from any, a spell is of the usual size."""
        times, unusual = self.times.double(), (self.spells - self.usual).double()
        later = torch.searchsorted(times, x.detach().contiguous())
        earlier, later = (later - 1).clamp_min(0), later.clamp_max(len(times) - 1)
        since, until = (x - times[earlier]).abs(), (times[later] - x).abs()
        before = unusual[earlier] * torch.exp(-since / self.shortest.period)
        after = unusual[later] * torch.exp(-until / self.shortest.period)
        share = since / (since + until).clamp_min(1e-9 * self.step)
        return (self.usual + before.lerp(after, share)).sqrt()


def measure_spread(model: ExactGP, keep_profiles: bool = False) -> None:
    """Have a model's spread, if it has one, measure the model's rows."""
    for module in model.modules():
        if isinstance(module, Spread) and model.train_targets.dim() == 1:
            module.measure(torch.cat(model.train_inputs, -1), model.train_targets, keep_profiles)
