"""Which solver a model is on."""

from gpytorch.models import ExactGP

from .._model_copy import training_copy
from .._operators.exact import ExactLinearOperator
from .._training_data import observations, prior


def solver(model: ExactGP) -> str:
    """Name the solver that a model's likelihood gets at its present hyperparameters.

    All are exact. This costs one factorisation, since a solver may decline after trying.

    Returns:
        ``"dense"``, ``"band"``, ``"block"``, ``"graph"`` or ``"semiseparable"``; or
        ``"gpytorch"`` for one of GPyTorch's own structured operators. A stock sum or product
        outside :class:`SumKernel` may hide the solver from your own training loop, but not
        from :func:`fit`.

    Example:
        >>> from gpytorch_hat import HatGP
        >>> solver(HatGP(range(50), range(50)))
        'dense'
    """
    with training_copy(model) as private:
        covariance, _, _ = observations(private, prior(private))
        if isinstance(covariance, ExactLinearOperator):
            return covariance.system().factor.name
        return "gpytorch"
