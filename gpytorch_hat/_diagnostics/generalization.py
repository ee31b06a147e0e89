"""The paper's Bayesian generalisation error."""

import copy

import torch
from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP
from torch import Tensor

from .._kernels.sum import evaluate
from .._model_copy import predicting_copy
from .._numbers import Series
from .._tensors import block_size


def generalization_error(
    model: ExactGP,
    x: Series,
    true_kernel: Kernel | None = None,
    true_noise: Tensor | float | None = None,
) -> Tensor:
    r"""Return the expected squared error of the posterior mean at each point of ``x``.

    If the data come from the model's own prior, that is the posterior variance (equation 23).
    If they come from a kernel :math:`k_u` with noise :math:`N_u`, it is (equation 27)

    .. math:: k_u(x, x) - 2 w^\top k_u(X, x) + w^\top (K_u + N_u) w, \quad w = C^{-1} k(X, x),

    which is never less than the true model's own error (Proposition 2). It costs one solve and
    one product with :math:`K_u` for each point. The model's mean is taken to be the true one.

    Args:
        model: Any single-task ``ExactGP``. It is left as it was.
        x: Points of shape ``(m,)`` or ``(*batch, m, d)``.
        true_kernel: The kernel that the data come from, on inputs as the user holds them.
        true_noise: Their noise variance, one or one for each observed row; by default the model's.
    """
    if true_kernel is None and true_noise is not None:
        raise ValueError("true_noise needs a true_kernel; pass the model's own if that is right.")
    with predicting_copy(model) as private:
        if true_kernel is None:
            return private.variances(x).posterior.squeeze(-1).clamp_min(0)
        train, _, _, test, _ = private.exact_terms(private.complete(x))
        system, inputs, queries = train.system(), private.inputs[0], private.complete(x)[0]
        noise = train.noise if true_noise is None else torch.as_tensor(true_noise).to(train.noise)

        # Evaluating must not set a hat's bounds.
        truth = copy.deepcopy(true_kernel).to(inputs.device).eval()
        covariance, errors = evaluate(truth(inputs)), []
        step = block_size(inputs.size(-2))
        cross = test.cross(train.prior)
        for start in range(0, queries.size(-2), step):
            points = queries[..., start : start + step, :]
            weights = system.solve(cross[..., start : start + step, :].to_dense().mT).to(
                covariance.dtype
            )
            spread = covariance @ weights + noise.unsqueeze(-1) * weights
            shared = evaluate(truth(inputs, points)).to_dense()
            errors.append(truth(points, diag=True) + (weights * (spread - 2 * shared)).sum(-2))
        return torch.cat(errors, -1).clamp_min(0)
