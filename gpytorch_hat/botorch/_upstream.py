"""Every use of a private name of BoTorch's, and why no public one will do."""

from typing import Any

from botorch.fit import _fit_fallback
from botorch.models import SingleTaskGP
from gpytorch.mlls import MarginalLogLikelihood


def fit_with_retries(mll: MarginalLogLikelihood, **options: Any) -> MarginalLogLikelihood:
    """Run the loop that ``fit_gpytorch_mll`` runs for a stock model.

    That function hands a model with ``custom_fit`` back to it, so the model cannot call it. A copy
    of the loop would not follow BoTorch's options, such as ``max_attempts``.
    """
    return _fit_fallback(mll, **options)


def describe_outputs(model: SingleTaskGP) -> None:
    """Tell ``subset_output`` where each tensor has its outputs.

    It asks for this attribute by name, and ``SingleTaskGP`` sets it only for its own kernel.
    """
    model._subset_batch_dict = {
        name: model.train_targets.dim() - 2
        for name, tensor in model.state_dict().items()
        if name.startswith(("likelihood.", "mean_module.", "covar_module.")) and tensor.dim()
    }
