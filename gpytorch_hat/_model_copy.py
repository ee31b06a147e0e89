"""A private copy of a model, to predict from while the original is being trained."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models import ExactGP
from linear_operator.operators import LinearOperator
from scipy.spatial import KDTree
from torch import Tensor, nn

from ._kernels.compact import CompactKernel
from ._kernels.periodic import PeriodicLinearOperator
from ._kernels.sum import evaluate, split_terms
from ._numbers import Series, read_table
from ._operators.exact import ExactLinearOperator, NoisyLinearOperator
from ._operators.memo import Memo
from ._operators.pointwise import KernelOperator, SumKernelOperator
from ._operators.posterior import PosteriorLinearOperator
from ._solvers.factor import explained_variance
from ._training_data import (
    columns,
    density_terms,
    observations,
    observed_rows,
    prior,
    require_exact_gp,
)
from ._upstream import is_interleaved

_BLOCK = 1024  # Queries at a time for other kernels, whose covariances are dense.
_DROPOUT = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout


class Moments(NamedTuple):
    """A quantity before and after conditioning, each of shape ``(*batch, m, tasks)``."""

    prior: Tensor
    posterior: Tensor


class ExactTerms(NamedTuple):
    """A model as a sum of exact terms: its data, its prior at some points, and their kernels."""

    train: NoisyLinearOperator
    weights: Tensor
    mean: Tensor
    covariance: SumKernelOperator
    kernels: tuple[Kernel, ...]


class ModelCopy:
    """Exact predictions of any ``ExactGP``, for inputs as its user holds them."""

    def __init__(self, model: ExactGP) -> None:
        self.model = model
        self.inputs, targets = model.train_inputs, model.train_targets
        model.eval()
        self._latent = model.forward(*model.train_inputs)
        self.train, self._residual, self._excess = self._condition(self._latent)
        self.batch = torch.broadcast_shapes(self.train.batch_shape, self._residual.shape[:-1])
        self.targets = targets if len(self._latent.event_shape) > 1 else targets.unsqueeze(-1)

    def log_likelihood(self) -> float:
        """Return the log marginal likelihood, summed over any batch."""
        terms = density_terms(self.model, self.train, self._residual, self._excess)
        return float(sum(term.sum() for term in terms))

    @property
    def is_exact(self) -> bool:
        """Whether the covariance is one of the package's operators, plus noise."""
        return isinstance(getattr(self.train, "prior", None), KernelOperator)

    @property
    def has_cheap_variances(self) -> bool:
        """Whether variances at all the inputs' midpoints cost about as much as a likelihood."""
        if not isinstance(self.train, ExactLinearOperator):
            return False
        factor = self.train.system().factor
        if factor.name == "dense":
            return True
        # An exact periodic hat has other features at new points than at the observed ones.
        periodic = any(isinstance(term, PeriodicLinearOperator) for term in self.train.prior.terms)
        return factor.can_invert_selectively and not periodic

    def like_targets(self, values: Tensor) -> Tensor:
        """Give values that are in the order of the covariance's rows the targets' shape."""
        values, event = values.expand(*self.batch, -1), self._latent.event_shape
        if len(event) == 1 or is_interleaved(self._latent):
            return values.unflatten(-1, event)
        return values.unflatten(-1, event[::-1]).mT

    def prior(self, x: Series) -> MultivariateNormal:
        """Return the prior at ``x``."""
        return self.model.forward(*self._transformed(self.complete(x)))

    def exact_terms(self, inputs: Sequence[Tensor]) -> ExactTerms:
        """Return the model as a sum of exact terms, whatever its kernel, for complete inputs."""
        test = self.model.forward(*self._transformed(inputs))
        lazies = [dist.lazy_covariance_matrix for dist in (self._latent, test)]
        is_plain = all(isinstance(lazy, LazyEvaluatedKernelTensor) for lazy in lazies)
        if not is_plain or len(test.event_shape) > 1:
            raise TypeError(
                "This needs a single-task model whose covariance is a plain, lazy `kernel(x)`."
            )
        (kernels, observed), (_, asked) = (
            zip(*split_terms(lazy.kernel, [lazy.x1]), strict=True) for lazy in lazies
        )
        latent = MultivariateNormal(self._latent.mean, SumKernelOperator(*observed))
        train, residual, _ = self._condition(latent)
        weights = train.system().solve(residual.unsqueeze(-1))
        return ExactTerms(train, weights, test.mean, SumKernelOperator(*asked), kernels)

    def means(self, x: Series | None = None) -> Moments:
        """Return the means at ``x``, or else at the training inputs."""
        if x is None and self.is_exact and not self.targets.isnan().any():
            errors = self.train.noise * self.weights.squeeze(-1)
            return self._by_task([self._latent.loc], [self.model.train_targets - errors])
        before, after = [], []
        for test, cross in self._blocks(self.inputs if x is None else self.complete(x)):
            before.append(test.loc)
            after.append(test.loc + (cross @ self.weights).squeeze(-1).to(test.loc.dtype))
        return self._by_task(before, after)

    def variances(self, x: Series) -> Moments:
        """Return the variances at ``x``, without the floor that GPyTorch puts under them."""
        before, after = [], []
        for test, cross in self._blocks(self.complete(x)):
            covariance = evaluate(test.lazy_covariance_matrix)
            before.append(covariance.diagonal())
            if self.is_exact:
                kernel = _without_jitter(covariance)
                jitter = before[-1] - kernel.diagonal()
                after.append(PosteriorLinearOperator(kernel, self.train).diagonal() + jitter)
            else:
                explained = explained_variance(self.train.solve, cross.mT.contiguous())
                after.append(before[-1] - explained.to(covariance.dtype))
        return self._by_task(before, after)

    def complete(self, x: Series) -> tuple[Tensor, ...]:
        """Add any further inputs of the model, such as a task index, from the nearest row."""
        first, *others = self.inputs
        x = read_table(x, "x", columns(self.model)).values
        x = x.unsqueeze(-1) if x.dim() == 1 else x
        x = x.to(first.device, first.dtype if first.is_floating_point() else torch.float64)
        if not others:
            return (x,)
        nearest = _nearest(x, first.to(x))
        return x, *(
            other.expand(*self.batch, -1, -1).take_along_dim(nearest, -2) for other in others
        )

    def _condition(
        self, latent: MultivariateNormal
    ) -> tuple[LinearOperator, Tensor, Tensor | float]:
        """Return ``observations``, whose covariance keeps its factor."""
        train, residual, excess = observations(self.model, latent)
        if isinstance(train, ExactLinearOperator):
            noisy = train.compact().add_jitter(0.0)
            return NoisyLinearOperator(noisy.prior, noisy.noise, Memo()), residual.double(), excess
        return train, residual, excess

    @cached_property
    def weights(self) -> Tensor:
        """The targets less their mean, solved for by their covariance, as a column."""
        return self.train.solve(self._residual.unsqueeze(-1))

    def _blocks(
        self, inputs: tuple[Tensor, ...]
    ) -> Iterator[tuple[MultivariateNormal, Tensor | LinearOperator]]:
        """Yield the prior at some of the inputs, and their covariance with the training inputs."""
        inputs = self._transformed(inputs)
        if self.is_exact:
            test = self.model.forward(*inputs)
            kernel = _without_jitter(evaluate(test.lazy_covariance_matrix))
            yield test, kernel.compact().cross(self.train.prior)
            return
        count = self._residual.size(-1)
        for block in zip(*(x.split(_BLOCK, -2) for x in inputs), strict=True):
            joint = self.model.forward(*map(_join, self.model.train_inputs, block))
            cross = evaluate(joint.lazy_covariance_matrix[..., count:, :count]).to_dense()
            yield self.model.forward(*block), cross.to(self._residual.dtype)

    def _by_task(self, *moments: list[Tensor]) -> Moments:
        shape = -1, self.targets.size(-1)
        joined = (torch.cat(blocks, -1).unflatten(-1, shape) for blocks in moments)
        before, after = torch.broadcast_tensors(*joined)
        batch = torch.broadcast_shapes(self.batch, after.shape[:-2])
        return Moments(before.expand(*batch, -1, -1), after.expand(*batch, -1, -1))

    def _transformed(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        # A model may leave its input transform to the caller in eval mode, as BoTorch's do.
        transform = getattr(self.model, "transform_inputs", lambda x: x)
        return transform(inputs[0]), *inputs[1:]


def _nearest(x: Tensor, rows: Tensor) -> Tensor:
    """Return, as a column, the index of the row that is nearest to each point."""
    if rows.dim() > 2:
        return torch.cdist(x, rows).argmin(-1, keepdim=True)
    _, found = KDTree(rows.numpy(force=True)).query(x.numpy(force=True), [1])
    return torch.as_tensor(found, device=x.device)


def _without_jitter(covariance: LinearOperator) -> KernelOperator:
    return covariance.prior if isinstance(covariance, NoisyLinearOperator) else covariance


def _join(first: Tensor, second: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    return torch.cat([first.expand(*batch, -1, -1), second.expand(*batch, -1, -1)], -2)


@torch.no_grad()
def private_copy(model: ExactGP) -> ExactGP:
    """Copy all of a model but its data. The copy gives its prior, without dropout or warnings."""
    data = (*model.train_inputs, model.train_targets)
    private = copy.deepcopy(model, {id(tensor): tensor.detach() for tensor in data})
    private.train()  # BoTorch's models show their untransformed inputs only in this mode.
    for child in private.children():  # A bound or a transform must not be set unless it is due.
        child.train(model.training)
    for module in private.modules():
        if isinstance(module, _DROPOUT):
            module.eval()
        elif isinstance(module, CompactKernel):
            module._warns = False  # The original will.
    return private


@contextlib.contextmanager
def training_copy(model: ExactGP) -> Iterator[ExactGP]:
    """Copy a model, less its rows without a target, leaving it and the random state untouched."""
    require_exact_gp(model)
    private = private_copy(model)
    with torch.no_grad(), observed_rows(private):
        if model.training:  # The first training evaluation sets the kernels' bounds.
            evaluate(prior(private).lazy_covariance_matrix)
        yield private


@contextlib.contextmanager
def predicting_copy(model: ExactGP) -> Iterator[ModelCopy]:
    """Like ``training_copy``, for predictions."""
    with training_copy(model) as private:
        yield ModelCopy(private)
