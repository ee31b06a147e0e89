"""The log marginal likelihood taken apart, and followed along the lengthscale."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP
from numpy.typing import ArrayLike
from torch import Tensor

from .._errors import BAD_HYPERPARAMETERS
from .._model_copy import training_copy
from .._numbers import as_numbers
from .._training_data import likelihood_terms
from .._upstream import remove_prior
from .objective import Objective
from .optimizers import initial_variances, lbfgs, step_sizes


class LikelihoodTerms(NamedTuple):
    r"""The terms of the paper's equation 6, in nats, with :math:`C` the noisy covariance.

    Attributes:
        complexity: :math:`-\log \det C / 2`.
        data_fit: :math:`-r^\top C^{-1} r / 2`, for the targets less their mean.
        constant: :math:`-n \log(2 \pi) / 2`.
    """

    complexity: Tensor
    data_fit: Tensor
    constant: Tensor

    @property
    def total(self) -> Tensor:
        """The log marginal likelihood, without priors."""
        return self.complexity + self.data_fit + self.constant


def lml_terms(model: ExactGP) -> LikelihoodTerms:
    """Return the terms of an ``ExactGP``'s log marginal likelihood, each of its batch shape."""
    with training_copy(model) as private:
        return LikelihoodTerms(*likelihood_terms(private))


def lml_profile(
    model: ExactGP,
    lengthscales: Tensor | ArrayLike,
    optimize: bool = False,
    kernel: Kernel | None = None,
) -> LikelihoodTerms:
    """Return the terms of the log marginal likelihood at each of some lengthscales.

    Constraints on the lengthscale do not apply, and the model is left as it was.

    Args:
        model: Any ``ExactGP`` with a kernel that has a lengthscale.
        lengthscales: ``(k,)`` positive values, each of which serves for all input dimensions.
        optimize: Whether the other parameters are optimised at each lengthscale, as
            :func:`fit` does it, or keep their values.
        kernel: The kernel in the model whose lengthscale is meant, if there are several.

    Returns:
        Terms of shape ``(k, *batch)``. They are NaN where the covariance is singular.
    """
    values = as_numbers(lengthscales, "lengthscales")
    if values.dim() != 1 or not len(values) or not (values.isfinite() & (values > 0)).all():
        raise ValueError("lengthscales must be a vector of positive, finite numbers.")
    with training_copy(model) as private:
        chosen = private.get_submodule(lengthscale_kernel(model, kernel)[0])
        remove_prior(chosen, "lengthscale_prior")
        chosen.register_constraint("raw_lengthscale", Positive(transform=None))
        raw = chosen.raw_lengthscale.requires_grad_(False)
        optimize = optimize and any(parameter.requires_grad for parameter in private.parameters())
        initial, rows = copy.deepcopy(private.state_dict()), []
        for value in values:
            private.load_state_dict(initial)
            raw.fill_(value.item())
            if optimize:
                _optimize(private)
            try:
                rows.append(torch.stack(likelihood_terms(private)))
            except BAD_HYPERPARAMETERS:
                rows.append(torch.tensor(np.nan, device="cpu"))
    blank = values.new_zeros(3, *max((row.shape[1:] for row in rows), key=len), device="cpu")
    return LikelihoodTerms(*torch.stack([row.cpu() + blank for row in rows], 1))


def lengthscale_kernel(model: ExactGP, kernel: Kernel | None) -> tuple[str, Kernel]:
    """Return the name and module of ``kernel``, or of the only kernel with a lengthscale."""
    found = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, Kernel) and module.has_lengthscale and kernel in (None, module)
    ]
    if len(found) != 1:
        raise ValueError(
            f"Found {len(found)} kernels with a lengthscale in the model "
            f"({', '.join(name for name, _ in found)}); pass exactly one of them as `kernel`."
        )
    return found[0]


def _optimize(model: ExactGP) -> None:
    objective = Objective(model)
    step = initial_variances(objective, objective.best_point)
    lbfgs(objective, step.restart, step_sizes(objective, step), 50)
    objective.coordinates.write(objective.best_point)
