"""The posterior of each term of a sum."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP
from torch import Tensor

from .._kernels.parametric import DotLinearOperator
from .._kernels.periodic import KnottedLinearOperator
from .._model_copy import predicting_copy
from .._numbers import Series
from .._operators.pointwise import PointwiseOperator
from .._operators.posterior import PosteriorLinearOperator
from .._operators.terms import LowRankOperator
from .._solvers.covariance import Features
from .._solvers.factor import System
from .._tensors import block_size
from .wording import term_names


@dataclass(frozen=True)
class Component:
    """The posterior of one term.

    Attributes:
        kernel: The term's kernel in the model, without its ``ScaleKernel``.
        mean: The posterior mean at the given points, ``(*batch, m)``.
        variance: The posterior variance there.
        weight_mean: For features, the posterior mean of each one's weight, ``(*batch, r)``; for
            a polynomial those are its monomials, lowest degree first, and for a season with
            knots its values there. Otherwise None.
        weight_covariance: The posterior covariance of those weights, or None.
        name: What the term is, such as ``"short term"``, ``"daily season"`` or ``"drift"``; in a
            model of your own, mostly its kernel's class.
    """

    kernel: Kernel
    mean: Tensor
    variance: Tensor
    weight_mean: Tensor | None = None
    weight_covariance: Tensor | None = None
    name: str = field(default="", kw_only=True)


@dataclass(frozen=True)
class Components:
    """A posterior taken apart: its mean is ``prior_mean`` plus the means of all ``terms``.

    The variances do not add up likewise, since given the data the terms are correlated.
    """

    prior_mean: Tensor
    terms: tuple[Component, ...]


def components(model: ExactGP, x: Series, covariates: Any = None) -> Components:
    """Return the exact posterior of each term of the model's kernel, in the order of the sum.

    Args:
        model: An ``ExactGP`` whose kernel is a :class:`SumKernel` or a stock sum; nested sums
            are taken apart too. It is left as it was.
        x: Points of shape ``(m,)`` or ``(*batch, m, d)``.
        covariates: Those of the points, for a ``HatGP`` that has any; by default the nearest row's.

    Raises:
        TypeError: If the model's ``forward`` does not return a kernel's own output.
    """
    with predicting_copy(model) as private:
        inputs = private.complete(x) if covariates is None else model._inputs(x, covariates)
        train, weights, prior_mean, asked, kernels = private.exact_terms(inputs)
        system = train.system()

        originals = dict(zip(private.model.modules(), model.modules(), strict=True))
        terms, names = [], term_names(model, kernels)
        for k, (kernel, operator) in enumerate(zip(kernels, asked.terms, strict=True)):
            posterior = PosteriorLinearOperator(operator, train, term=k)
            mean = posterior.compact().cross().product(weights).squeeze(-1)
            moments: tuple[Tensor, ...]
            if isinstance(operator, DotLinearOperator | KnottedLinearOperator):
                moments = feature_moments(train.prior.terms[: k + 1], operator, system, weights)
            else:
                moments = (posterior.diagonal().clamp_min(0),)
            moments = tuple(each.to(asked.dtype) for each in (mean, *moments))
            terms.append(Component(originals[kernel], *moments, name=names[k]))
        return Components(prior_mean, tuple(terms))


def feature_moments(
    observed: Sequence[PointwiseOperator], asked: PointwiseOperator, system: System, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the variance at the queries, and the mean and covariance of the features' weights.

    They are those of the last ``observed`` term.
    """
    train: Features = observed[-1].compact().features()
    test: Features = asked.compact().features()
    prior, covariance = train.covariance, system.factor.weight_covariance
    if covariance is None:
        blocks = prior.split(block_size(observed[-1].size(-1)), -1)
        explained = [train.contract(system.solve(train.expand(block))) for block in blocks]
        covariance = prior - prior @ torch.cat(explained, -1)
    else:  # The features of all terms stand side by side.
        earlier = (each.features() for each in observed[:-1] if isinstance(each, LowRankOperator))
        first = sum(features.rank for features in earlier if features)
        covariance = covariance.narrow(-1, first, train.rank).narrow(-2, first, train.rank)
    return test.variances(covariance), (prior @ train.contract(weights)).squeeze(-1), covariance
