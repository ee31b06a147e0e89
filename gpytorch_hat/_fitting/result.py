"""What ``fit`` returns."""

import textwrap
from dataclasses import dataclass, field

import pandas as pd

from .._diagnostics.report import DeformationReport


@dataclass(frozen=True)
class FitResult:
    """What :func:`fit` found. Printing it gives a summary and the verdict.

    Attributes:
        log_likelihood: The log marginal likelihood in nats, summed over any batch, without priors.
            With a transform, it is that of the transformed targets.
        deformation: The report on the fitted model.
        bound_binds: Whether a lengthscale ended on one of its bounds.
        stopped: Whether the callback ended the search.
        terms: The model's kernels, each with the choices that define it, such as its knots.
        noise_floor: The lower bound of the noise's constraint, if that held the noise up.
        problems: Each reason not to trust the fit: its cause, a colon, its place and its remedy.
        effects: For a ``HatGP`` with covariates, the ``mean`` of each one's effect in a unit, with
            its ``lower`` and ``upper`` 95% limits. Otherwise None.
    """

    log_likelihood: float
    deformation: DeformationReport
    bound_binds: bool
    stopped: bool
    terms: tuple[str, ...] = ()
    noise_floor: float | None = None
    problems: tuple[str, ...] = ()
    effects: pd.DataFrame | None = field(default=None, repr=False, compare=False)
    _summary: tuple[str, ...] = field(default=(), repr=False)

    @property
    def ok(self) -> bool:
        """Whether the fit passed every check."""
        return not self.problems and self.deformation.status == "ok"

    def __str__(self) -> str:
        lines = [f"log likelihood: {self.log_likelihood:,.2f} nats"]
        lines += [f"  {line}" for line in (*self._summary, self.deformation.peak)]
        if self.bound_binds:
            lines.append("  A lengthscale is on its bound: the likelihood alone would go past it.")
        if self.stopped:
            lines.append("  The callback stopped the search early.")
        lines.append("ok: the fit passed every check." if self.ok else "not ok:")
        lines += [
            textwrap.fill(problem, 100, initial_indent="- ", subsequent_indent="  ")
            for problem in self.problems
        ]
        return "\n".join(lines)
