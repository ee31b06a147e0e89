"""The prediction of each observation from all the others."""

import torch
from gpytorch.models import ExactGP
from linear_operator.operators import (
    DiagLinearOperator,
    LinearOperator,
    LowRankRootAddedDiagLinearOperator,
)
from torch import Tensor
from torch.distributions import Normal

from .._exact_gp import is_robust
from .._model_copy import ModelCopy, predicting_copy
from .._operators.exact import ExactLinearOperator, as_exact
from .._training_data import known_rows

FAR_OUT = 5.0  # The deviations beyond which a reading is an outlier.
_MOST_DENSE_ROWS = 3000
_UPPER_QUARTILE = 1.1503  # Of the size of a standard normal value.


def leave_one_out(model: ExactGP) -> Normal:
    """Return the predictive distribution of each observation, given all the others.

    It includes the noise, and has the shape and the units of ``model.train_targets``; where a
    target is NaN, so is the result. The kernel stays as it is, and so does the model. Under
    robust noise it is that of an ordinary reading, so that wild ones stand out. This costs about
    one training step.

    Example:
        >>> from gpytorch_hat import HatGP
        >>> model = HatGP(range(5), [1.0, 2.0, 9.0, 4.0, 5.0])
        >>> others = leave_one_out(model)
        >>> int(((model.train_targets - others.mean) / others.stddev).argmax())
        2
    """
    with predicting_copy(model) as private:
        errors, variances = held_out(private)
        targets = private.model.train_targets
        means, has_tasks = targets - errors, private.targets.dim() == targets.dim()
    if model.train_targets.isnan().any():
        means, variances = (
            _in_all_rows(each, model.train_targets, has_tasks) for each in (means, variances)
        )
    return Normal(means.to(targets.dtype), variances.sqrt().to(targets.dtype), validate_args=False)


def held_out(private: ModelCopy) -> tuple[Tensor, Tensor]:
    """Return each target's error and its variance when it is left out, in the targets' shape."""
    precisions = _inverse_diagonal(private.train)
    errors = private.weights.squeeze(-1) / precisions
    errors, variances = (private.like_targets(each) for each in (errors, 1 / precisions))
    if is_robust(private.model):  # A row's excess comes from its own target.
        variances = variances - private.model.likelihood.excess.noise
    is_missing = private.model.train_targets.isnan()
    return errors.masked_fill(is_missing, torch.nan), variances.masked_fill(is_missing, torch.nan)


def has_cheap_errors(private: ModelCopy) -> bool:
    """Whether ``held_out`` costs about a step. GPyTorch's Kronecker solvers would go dense."""
    is_direct = isinstance(private.train, ExactLinearOperator | LowRankRootAddedDiagLinearOperator)
    return is_direct or private.train.size(-1) <= _MOST_DENSE_ROWS


def _inverse_diagonal(covariance: LinearOperator) -> Tensor:
    if not isinstance(covariance, LowRankRootAddedDiagLinearOperator):
        return as_exact(covariance).system().factor.inverse_diagonal()
    with torch.enable_grad():
        shift = covariance.diagonal().detach().mul(0).requires_grad_()
        logdet = (covariance + DiagLinearOperator(shift)).logdet()
        return torch.autograd.grad(logdet.sum(), shift)[0]


def typical_size(scores: Tensor) -> float:
    """Estimate the deviation of standardised errors, whatever a few of them are."""
    sizes = scores.abs().flatten()
    return max(sizes.kthvalue(1 + 3 * (len(sizes) - 1) // 4).values.item() / _UPPER_QUARTILE, 0.05)


def _in_all_rows(values: Tensor, targets: Tensor, has_tasks: bool) -> Tensor:
    """Put the values of the rows that have a target back among all rows."""
    values, targets = (each if has_tasks else each.unsqueeze(-1) for each in (values, targets))
    rows, is_real = known_rows(~targets.isnan().all(-1))
    count = targets.size(-2)
    out = values.new_full((*values.shape[:-2], count + 1, values.size(-1)), torch.nan)
    out.scatter_(-2, rows.where(is_real, count).unsqueeze(-1).expand_as(values), values)
    return out[..., :count, :] if has_tasks else out[..., :count, 0]
