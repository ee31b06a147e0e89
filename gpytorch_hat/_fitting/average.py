"""Predictions averaged over the posterior of the hyperparameters."""

import copy
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor
from torch.distributions import Categorical, MixtureSameFamily, Normal
from tqdm.auto import trange

from .._model_copy import predicting_copy
from .._numbers import Series
from .._training_data import hyperparameters
from .coordinates import Coordinates
from .lengthscales import free_lengthscales, measure_kernels
from .objective import Objective
from .optimizers import mackay_update, step_sizes

_STEPS_PER_SAMPLE = 40
_BURN_IN = 0.1  # As a share of the steps that count.
_REACH = np.log(1e8)  # Of a logarithm that nothing else bounds, on either side.


class AveragedPosterior:
    """A mixture of one model's posteriors under several hyperparameters; see :func:`average`.

    Attributes:
        weights: The weight of each setting, ``(k,)``.
        hyperparameters: Each constrained parameter's values, with a leading dimension ``k``.
    """

    def __init__(self, model: ExactGP, states: list[dict[str, Tensor]], weights: Tensor) -> None:
        self._model, self._states, self.weights = copy.deepcopy(model), states, weights
        values = [hyperparameters(self._load(state)) for state in states]
        self.hyperparameters = {name: torch.stack([v[name] for v in values]) for name in values[0]}

    def __call__(self, x: Series) -> MixtureSameFamily:
        """Return the distribution of the latent function at each point of ``x``, on its own."""
        means, variances = [], []
        for state in self._states:
            with predicting_copy(self._load(state)) as private:
                means.append(private.means(x).posterior.squeeze(-1))
                variances.append(private.variances(x).posterior.squeeze(-1))
        mean, variance = torch.stack(means, -1), torch.stack(variances, -1)
        deviation = variance.clamp_min(torch.finfo(variance.dtype).tiny).sqrt()
        return MixtureSameFamily(Categorical(self.weights.to(mean)), Normal(mean, deviation))

    def _load(self, state: dict[str, Tensor]) -> ExactGP:
        self._model.load_state_dict(state)
        return self._model


def average(
    model: ExactGP, samples: int = 100, seed: int = 0, progress: bool = True
) -> AveragedPosterior:
    """Average a fitted model's predictions over the posterior of its hyperparameters.

    The best lengthscale is often one peak among dozens of similar height. A Metropolis chain
    starts from the model's state and mixes short steps with jumps across the whole range. A
    parameter without a prior is uniform, in its logarithm if it is positive: a hat's lengthscale
    from its bound to twice the span of the inputs, and a variance within a factor of 1e8 of the
    targets', both within their constraints.

    Args:
        model: An ``ExactGP`` without a batch, usually after :func:`fit`. It is left as it was.
        samples: How many states to keep. Each costs 44 likelihoods now, and one prediction
            whenever the result is called.
        seed: Seeds the chain; the global random state is not used.
        progress: Whether a run that lasts more than two seconds shows a progress bar.

    Example:
        >>> from gpytorch_hat import HatGP, fit
        >>> model = HatGP([0, 1, 2, 4, 5, 7], [0.1, 0.9, 1.2, 0.4, -0.6, -0.9])
        >>> _ = fit(model)
        >>> mixture = average(model, samples=20)([3.0, 6.0])
        >>> mixture.mean.shape
        torch.Size([2])
    """
    if samples < 1:
        raise ValueError(f"samples must be at least 1, but got {samples}.")
    with predicting_copy(model) as private:
        if private.batch:
            raise ValueError("average takes a model without a batch; average each member.")
        points, coordinates = _sample(
            private.model.train(), samples, np.random.default_rng(seed), progress
        )
        counts, states = Counter(map(tuple, points)), []
        for point in counts:
            coordinates.write(np.array([point]))
            states.append(copy.deepcopy(private.model.state_dict()))
    return AveragedPosterior(model, states, torch.tensor(list(counts.values())) / samples)


def _sample(
    model: ExactGP, samples: int, random: np.random.Generator, progress: bool
) -> tuple[list[np.ndarray], Coordinates]:
    objective = Objective(model)
    coordinates, box = objective.coordinates, _box(model, objective)
    with_jacobian = coordinates.is_log & coordinates.has_prior  # Priors are densities of the value.

    def density(point: np.ndarray) -> float:
        if np.any((point < box.low) | (point > box.high)):
            return -np.inf
        return objective.values(point[None])[0] + point[with_jacobian].sum()

    point, kept = np.clip(objective.best_point[0], box.low, box.high), []
    level, steps = density(point), _STEPS_PER_SAMPLE * samples
    first = -int(_BURN_IN * steps)
    for step in trange(first, steps, desc="average", delay=2, leave=False, disable=not progress):
        proposal = point + _move(box, coordinates, random)
        if (proposed := density(proposal)) > level + np.log(random.random()):
            point, level = proposal, proposed
        if step >= 0 and (step + 1) % _STEPS_PER_SAMPLE == 0:
            kept.append(point)
    return kept, coordinates


class _Box(NamedTuple):
    """For each coordinate, its limits and the sizes of its shortest and longest moves."""

    low: np.ndarray
    high: np.ndarray
    shortest: np.ndarray
    longest: np.ndarray


def _box(model: ExactGP, objective: Objective) -> _Box:
    coordinates, start = objective.coordinates, objective.best_point
    sizes = step_sizes(objective, mackay_update(objective, start))[0]
    centre = np.where(coordinates.is_variance, 2 * np.log(objective.spread), start)[0]
    reach = np.where(coordinates.is_log, _REACH, np.inf)
    low, high = coordinates.clip(np.stack([centre - reach, centre + reach]))
    for length in free_lengthscales(measure_kernels(model), objective):
        low[length.column], high[length.column] = length.low[0], length.high[0]
        sizes[length.column] = 1 / objective.targets.numel()  # Peaks narrow as the series grows.
    return _Box(low, high, sizes, np.where(coordinates.is_log, high - low, 100 * sizes))


def _move(box: _Box, coordinates: Coordinates, random: np.random.Generator) -> np.ndarray:
    """Draw a symmetric move of one coordinate, whose size is anywhere between the box's two."""
    move, column = np.zeros_like(box.low), random.integers(len(box.low))
    is_length = coordinates.is_log[column] and not coordinates.is_variance[column]
    boldness = random.random() ** (0.5 if is_length else 2)
    size = box.shortest[column] * (box.longest[column] / box.shortest[column]) ** boldness
    move[column] = size * random.normal()
    if is_length:  # At long lengthscales only the ratio of outputscale to lengthscale is known.
        signals = coordinates.is_variance & ~coordinates.is_noise
        move += signals * random.integers(2, size=len(move)) * move[column]
    return move
