"""A private copy of a model, to predict from while the original is being trained."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models import ExactGP
from torch import Tensor

from .._errors import DeformationWarning
from .._exact_gp import clock, exact_settings, observed_rows, prior, require_exact_gp
from .._kernels.strategy import ExactPredictionStrategy
from .._kernels.sum import split_terms
from .._numbers import Series, as_numbers
from .._operators.pointwise import SumKernelOperator

_BLOCK = 1024  # Queries at a time for other kernels, whose test covariance is dense.


class Moments(NamedTuple):
    """A quantity before and after conditioning, each of shape ``(*batch, m, tasks)``."""

    prior: Tensor
    posterior: Tensor


class View(NamedTuple):
    """An exact strategy for a model, its prior at some points, and the kernel of each term."""

    strategy: ExactPredictionStrategy
    mean: Tensor
    covariance: SumKernelOperator
    kernels: tuple[Kernel, ...]


class Replica:
    """A model in eval mode that takes inputs as its user holds them. See ``replicate``."""

    def __init__(self, model: ExactGP) -> None:
        self.model = model
        self.inputs, targets = model.train_inputs, model.train_targets
        model.eval()
        with settings.skip_posterior_variances():
            first = self._call([x[..., :1, :] for x in self.inputs])
        self.batch = first.batch_shape
        self.targets = targets if len(first.event_shape) > 1 else targets.unsqueeze(-1)

    @property
    def is_exact(self) -> bool:
        """Whether predictions take the package's own route."""
        return isinstance(self.model.prediction_strategy, ExactPredictionStrategy)

    def prior(self, x: Series) -> MultivariateNormal:
        """Return the prior at ``x``."""
        with settings.prior_mode():
            return self._call(self.complete(x))

    def exact_view(self, x: Series) -> View:
        """Return the model as a sum of exact terms, whatever its kernel, for points ``x``."""
        stock, test = self.model.prediction_strategy, self.prior(x)
        priors = stock.train_prior_dist, test
        if (
            not isinstance(test.lazy_covariance_matrix, LazyEvaluatedKernelTensor)
            or test.mean.dim() > test.loc.dim()
        ):
            raise TypeError(
                "This needs a single-task model whose covariance is a plain `kernel(x)`."
            )
        (kernels, observed), (_, asked) = (
            zip(*split_terms(lazy.kernel, [lazy.x1]), strict=True)
            for lazy in (dist.lazy_covariance_matrix for dist in priors)
        )
        train = MultivariateNormal(stock.train_prior_dist.mean, SumKernelOperator(*observed))
        strategy = ExactPredictionStrategy(
            stock.train_inputs, train, stock.train_labels, stock.likelihood
        )
        return View(strategy, test.mean, SumKernelOperator(*asked), kernels)

    def means(self, x: Series | None = None) -> Moments:
        """Return the means at ``x``, or else at the training inputs."""
        with settings.skip_posterior_variances():
            return self._moments(self.inputs if x is None else self.complete(x), variance=False)

    def variances(self, x: Series) -> Moments:
        """Return the variances at ``x``, without the floor that GPyTorch puts under them."""
        return self._moments(self.complete(x), variance=True)

    def _moments(self, inputs: tuple[Tensor, ...], variance: bool) -> Moments:
        def evaluate(block: tuple[Tensor, ...]) -> Tensor:
            output = self._call(block)
            values = output.lazy_covariance_matrix.diagonal() if variance else output.loc
            rows = block[0].size(-2)
            if getattr(output, "_interleaved", True):  # Multitask outputs come in two orders.
                return values.unflatten(-1, (rows, -1)).expand(*self.batch, -1, -1)
            return values.unflatten(-1, (-1, rows)).mT.expand(*self.batch, -1, -1)

        size = max(1, inputs[0].size(-2)) if self.is_exact else _BLOCK
        blocks = list(zip(*(x.split(size, -2) for x in inputs), strict=True))
        with settings.prior_mode():
            before = torch.cat([evaluate(block) for block in blocks], -2)
        return Moments(before, torch.cat([evaluate(block) for block in blocks], -2))

    def _call(self, inputs: tuple[Tensor, ...] | list[Tensor]) -> MultivariateNormal:
        # BoTorch's models leave their input transform to the caller in eval mode.
        transform = getattr(self.model, "transform_inputs", lambda x: x)
        return self.model(transform(inputs[0]), *inputs[1:])

    def complete(self, x: Series) -> tuple[Tensor, ...]:
        """Add any further inputs of the model, such as a task index, from the nearest row."""
        first, *others = self.inputs
        x = as_numbers(x, "x", clock(self.model))
        x = x.unsqueeze(-1) if x.dim() == 1 else x
        x = x.to(first.device, first.dtype if first.is_floating_point() else torch.float64)
        if not others:
            return (x,)
        nearest = torch.cdist(x, first.to(x)).argmin(-1, keepdim=True)
        return x, *(
            other.expand(*self.batch, -1, -1).take_along_dim(nearest, -2) for other in others
        )


@contextlib.contextmanager
def training_copy(model: ExactGP) -> Iterator[ExactGP]:
    """Copy a model, less its rows without a target, leaving it and the random state untouched."""
    require_exact_gp(model)
    data = (*model.train_inputs, model.train_targets)
    devices = [data[0].device] if data[0].is_cuda else []
    with torch.no_grad(), torch.random.fork_rng(devices), exact_settings():
        twin = copy.deepcopy(model, {id(tensor): tensor.detach() for tensor in data})
        twin.train()  # BoTorch's models show their untransformed inputs only in this mode.
        for child in twin.children():  # A bound or a transform must not be set unless it is due.
            child.train(model.training)
        with observed_rows(twin):
            if model.training:  # The next step would do this, and so set them.
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", DeformationWarning)
                    prior(twin).lazy_covariance_matrix.evaluate_kernel()
            yield twin


@contextlib.contextmanager
def replicate(model: ExactGP) -> Iterator[Replica]:
    """Like ``training_copy``, for predictions."""
    with training_copy(model) as twin:
        yield Replica(twin)
