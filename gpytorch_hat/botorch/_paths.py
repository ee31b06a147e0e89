"""Random features of the package's hats, for ``botorch.sampling.pathwise``.

BoTorch looks these up by the kernel's class, so they are registered for those classes alone.
"""

import math

import torch
from botorch.sampling.pathwise.features import FeatureMap
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Identity

from .._kernels.hat import HatKernel
from .._kernels.rounded import RoundedHatKernel
from .._operators.dense import active_columns
from ._kernel import SurrogateKernel

# The frequencies, in radians a lengthscale, that get more features than their density would give.
_TAIL = math.pi, 1e5
_TAIL_SHARE = 0.5


class FourierFeatures(FeatureMap):
    """Sines and cosines whose inner products are, on average, a product of rounded hats."""

    frequencies: Tensor
    amplitudes: Tensor

    def __init__(self, kernel: Kernel, frequencies: Tensor, amplitudes: Tensor) -> None:
        super().__init__()
        self.kernel, self.batch_shape = kernel, kernel.batch_shape
        # BoTorch's features of a `ScaleKernel` chain their own transforms to these.
        self.input_transform, self.output_transform = Identity(), Identity()
        self.num_outputs = 2 * frequencies.size(-2)
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("amplitudes", amplitudes)

    def forward(self, x: Tensor) -> Tensor:
        (x,) = active_columns(self.kernel, [x])
        return self._waves(x / self.kernel.lengthscale.double()).to(x.dtype)

    def _waves(self, points: Tensor) -> Tensor:
        angles = points @ self.frequencies.mT
        return torch.cat([self.amplitudes * angles.sin(), self.amplitudes * angles.cos()], -1)


class SurrogateFeatures(FourierFeatures):
    """The hats' random features, and then the trend's own, which are exact."""

    def __init__(self, kernel: SurrogateKernel, frequencies: Tensor, amplitudes: Tensor) -> None:
        super().__init__(kernel, frequencies, amplitudes)
        d = kernel.ard_num_dims
        self.num_outputs += 2 * d + 1 + d * (d + 1) // 2

    def forward(self, x: Tensor) -> Tensor:
        (x,) = active_columns(self.kernel, [x])
        rates, parameter = (each.double() for each in self.kernel.arguments())
        points, d = (x - self.kernel.centre) * rates, x.size(-1)
        hats, slope, square, bowl, product = parameter[..., d + 2 :].sqrt().split(1, -1)
        squares = points.square() - 1
        first, second = torch.triu_indices(d, d, device=x.device)
        repeats = (2 - (first == second).double()).sqrt()  # A mixed product stands for two.
        parts = [
            hats * self._waves(points / parameter[..., :d]),
            slope * points,
            square * squares,
            bowl * squares.sum(-1, keepdim=True),
            product * repeats * points[..., first] * points[..., second],
        ]
        return torch.cat(parts, -1).to(x.dtype)


@GenKernelFeatures.register((HatKernel, RoundedHatKernel, SurrogateKernel))
@torch.no_grad()
def _features(kernel: Kernel, *, num_inputs: int, num_outputs: int) -> FourierFeatures:
    if num_outputs % 2:
        raise ValueError(f"The number of features must be even, but is {num_outputs}.")
    d = num_inputs if kernel.active_dims is None else len(kernel.active_dims)
    one = torch.ones_like(kernel.lengthscale[..., :1], dtype=torch.float64)
    rounding = one * getattr(kernel, "rounding", 0)
    interaction = one * getattr(kernel, "interaction", 1)
    kind = SurrogateFeatures if isinstance(kernel, SurrogateKernel) else FourierFeatures
    return kind(kernel, *_spectrum(rounding, interaction, num_outputs // 2, d))


def _spectrum(rounding: Tensor, interaction: Tensor, count: int, d: int) -> tuple[Tensor, Tensor]:
    """Draw ``(*batch, count, d)`` frequencies, and give their ``(*batch, 1, count)`` amplitudes.

    Between close observations the posterior's variance comes from high frequencies, of which plain
    sampling would draw few or none. So some rows take one entry from an even grid of the tail's
    logarithm, and importance weights undo that.
    """
    frequencies = _draw(rounding.expand(*rounding.shape[:-2], count, d))
    frequencies *= torch.rand_like(frequencies) < interaction
    moved, (low, high) = int(_TAIL_SHARE * count), _TAIL
    rows = torch.arange(moved, device=rounding.device)
    steps = (rows + torch.rand_like(frequencies[..., :moved, 0])) / moved
    columns = (rows + torch.randint(d, (), device=rows.device)) % d
    frequencies[..., rows, columns] = low * (high / low) ** steps

    size = frequencies.abs()
    density = interaction * _sinc_squares(size / 2, rounding) / (math.pi * (1 - rounding / 3))
    tail_density = 1 / (size * math.log(high / low))
    ratios = (tail_density / density).where((size >= low) & (size <= high), 0)
    draws = count - moved + moved * ratios.mean(-1)
    return frequencies, draws.rsqrt().unsqueeze(-2)


def _sinc_squares(half: Tensor, rounding: Tensor) -> Tensor:
    """Return the spectral density of a rounded hat at twice ``half``, up to a factor."""
    return (torch.sinc(half / math.pi) * torch.sinc(rounding * half / math.pi)).square()


def _draw(rounding: Tensor) -> Tensor:
    """Draw a frequency for each entry, by rejection from a Cauchy distribution."""
    halves = rounding.new_zeros(rounding.shape)
    is_wanted = torch.ones_like(halves, dtype=torch.bool)
    while is_wanted.any():
        trial = torch.empty_like(halves).cauchy_()
        chance = _sinc_squares(trial, rounding) * (1 + trial.square()) / 1.5  # Never above one.
        halves = trial.where(is_wanted, halves)
        is_wanted &= torch.rand_like(chance) > chance
    return 2 * halves
