"""The result of a check for deformation."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

from torch import Tensor

from .._numbers import Clock

Status = Literal["ok", "deformed", "completely_deformed", "underfit"]

_LENGTHEN = (
    "Try a longer lengthscale: `fit(model)` searches for one, and `HatKernel` keeps it above the "
    "gaps. If the best fit still deforms, the data are too sparse there to interpolate."
)
_FINDINGS: dict[Status, str] = {
    "ok": "The data inform the posterior across the input range.",
    "deformed": f"The fit follows the observations but nears the prior between them. {_LENGTHEN}",
    "completely_deformed": f"Between some observations the posterior is the prior. {_LENGTHEN}",
    "underfit": (
        "The fit treats nearly everything as noise. Try `fit(model)`, less noise or a shorter "
        "lengthscale; if the best fit is no better, the kernel finds no signal in these data."
    ),
}


@dataclass(frozen=True)
class DeformationReport:
    """How far a model's posterior is from its prior. Printing it explains the finding.

    Attributes:
        status: ``"ok"``, ``"deformed"``, ``"completely_deformed"`` or ``"underfit"``.
        ratio: The largest posterior variance over prior variance in the input range.
        location: Where that is: a number for 1-D inputs, else a tuple.
        fraction: The share of the range whose margin is at most ``threshold``, from an even
            sample of 256 points.
        training_error: The root mean square residual at the observations, as a share of
            their distance from the prior mean.
        outages: The ``(start, stop)`` of each gap that the range leaves out.
        threshold: The margin at or below which a fit counts as deformed.
        hyperparameters: The model's constrained parameter values, by name.
        step: In a monitor's history, how many calls came before this one.
        members: For a batch, each member's report, in row-major order. The other fields are
            then those of the worst member.
    """

    status: Status
    ratio: float
    location: float | tuple[float, ...]
    fraction: float
    training_error: float
    outages: tuple[tuple[float, float], ...] = field(repr=False)
    threshold: float
    hyperparameters: dict[str, Tensor] = field(repr=False, compare=False)
    step: int | None = None
    members: tuple["DeformationReport", ...] = field(default=(), repr=False)
    _clock: Clock | None = field(default=None, repr=False)

    @property
    def margin(self) -> float:
        """``1 - ratio``: the paper's least gap between the variances, as a share of the prior's."""
        return 1 - self.ratio

    @property
    def peak(self) -> str:
        """The ``ratio`` and its ``location``, in words."""
        many = isinstance(self.location, tuple)
        coordinates = self.location if isinstance(self.location, tuple) else (self.location,)
        place = ", ".join(f"{value:.{4 if many else 10}g}" for value in coordinates)
        place = str(self._clock.time(coordinates[0])) if self._clock else place
        return f"posterior / prior variance: at most {self.ratio:.3f}, at x = {place}"

    def __str__(self) -> str:
        lines = [
            f"{self.status}: {_FINDINGS[self.status]}",
            f"  {self.peak}",
            f"  range at or past {1 - self.threshold:g}: {self.fraction:.1%}",
            f"  relative training error: {self.training_error:.3f}",
        ]
        if self.outages:
            longest = max(stop - start for start, stop in self.outages)
            length = timedelta(seconds=round(longest)) if self._clock else f"{longest:.4g}"
            lines.append(f"  outages left out: {len(self.outages):,}, the longest {length}")
        if self.members:
            bad = sum(member.status != "ok" for member in self.members)
            lines.append(f"  this is the worst of {len(self.members)} members; {bad} are not ok")
        return "\n".join(lines)
