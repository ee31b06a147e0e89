"""The surrogate's search box, priors and likelihood, and its kernel for one column."""

import math
from functools import partial

import torch
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.module import Module
from gpytorch.priors import NormalPrior
from torch import Tensor

from .._kernels.compact import CompactKernel, Extent
from .._kernels.constraints import LogInterval
from .._kernels.hat import HatKernel
from .._kernels.rounded import RoundedHatKernel

_LEAST_SPAN = 0.01  # Inputs that span less of the unit cube are in a unit of their own.


def search_box(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return two corners: the unit cube's where the inputs lie in it, and otherwise their own."""
    low, high = x.amin(-2, keepdim=True), x.amax(-2, keepdim=True)
    span = high - low
    in_cube = (low >= 0) & (high <= 1) & ((span >= _LEAST_SPAN) | (span == 0))
    return low * ~in_cube, torch.where(in_cube, 1, high)


class _InCube(CompactKernel):
    """Bounds its lengthscales for a search of the unit cube, if the inputs lie in it."""

    def _gap_points(self, x: Tensor) -> Tensor:
        return torch.cat([x, *search_box(x)], -2)

    def _extent(self, x: Tensor, bound: Tensor) -> Extent:
        bound, span, _ = super()._extent(x, bound)
        return Extent(bound, span, torch.maximum(0.8 * x.size(-1) * span, 1.5 * bound))


class _CubeKernel(_InCube, RoundedHatKernel):
    """The rounded hat, for a search of the unit cube, as formats 1 to 3 saved it."""


class _CubeHatKernel(_InCube, HatKernel):
    """The plain hat, for a search of the unit cube."""


class _ScaledHat(ScaleKernel):
    """Has its hat's ``lengthscale``, where code for BoTorch's default kernel looks for it."""

    @property
    def lengthscale(self) -> Tensor:
        return self.base_kernel.lengthscale

    @lengthscale.setter
    def lengthscale(self, value: Tensor | float) -> None:
        self.base_kernel.lengthscale = value


def scaled_hat(x: Tensor, batch: torch.Size, rounded: bool = False) -> ScaleKernel:
    """Return a hat with priors, for transformed inputs."""
    kind = _CubeKernel if rounded else _CubeHatKernel
    base = kind(ard_num_dims=x.size(-1), batch_shape=batch, skip_outages=False)
    # The priors are centred on the start, so it must be fixed before a retry draws from them.
    base.observe(x)
    base._history = None
    _add_prior(base, "raw_lengthscale", 1.2)
    if rounded:
        _add_prior(base, "raw_rounding", 1.5)
    kernel = _ScaledHat(base, outputscale_constraint=interval(1e-6, 1, 1e4), batch_shape=batch)
    _add_prior(kernel, "raw_outputscale", 1.0)
    return kernel


def is_scaled_hat(kernel: Kernel) -> bool:
    """Whether ``scaled_hat`` made a kernel, of whatever class a pickle has given it."""
    return hasattr(kernel, "raw_outputscale_prior")


def default_likelihood(batch: torch.Size) -> GaussianLikelihood:
    """Return a likelihood that can tell a deterministic objective from a noisy one."""
    likelihood = GaussianLikelihood(
        noise_constraint=interval(1e-8, math.exp(-7), 1e4), batch_shape=batch
    )
    # From a start as high as the centre, a fit takes some deterministic ripples for noise.
    _add_prior(likelihood.noise_covar, "raw_noise", 3.0, centre=2.0)
    return likelihood


def interval(lower: float, start: float, upper: float) -> LogInterval:
    """Return a constraint whose raw zero means ``start``."""
    return LogInterval(*torch.tensor([lower, upper, start], dtype=torch.float64))


def _add_prior(module: Module, raw: str, deviation: float, centre: float = 0.0) -> None:
    """Put a prior on a raw value: the logarithm of a parameter over its start, near enough."""
    # GPyTorch's own closures for a name cannot be pickled.
    module.register_prior(
        f"{raw}_prior", NormalPrior(centre, deviation), partial(_get, raw), partial(_set, raw)
    )


def _get(raw: str, module: Module) -> Tensor:
    return getattr(module, raw)


def _set(raw: str, module: Module, value: Tensor) -> None:
    module.initialize(**{raw: value})
