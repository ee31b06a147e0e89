"""Heavy-tailed noise, as an excess variance for each row that the others contradict."""

import torch
from gpytorch.models import ExactGP

from .._diagnostics.leave_one_out import FAR_OUT, held_out, typical_size
from .._exact_gp import is_robust
from .._model_copy import predicting_copy

# A wild reading also makes its neighbours look wrong, until it has lost its own weight.
_ROUNDS = 4
_MOST_INFLATION = 1e8


def reweight(model: ExactGP) -> None:
    """Set each row's excess from the present hyperparameters alone, if the model is robust.

    Beyond ``FAR_OUT`` deviations it grows as the fourth power, so a wilder reading pulls less.
    """
    if not is_robust(model) or model.train_targets.dim() > 1:
        return
    excess = model.likelihood.excess
    excess.noise = torch.zeros_like(model.train_targets)
    for _ in range(_ROUNDS):
        with predicting_copy(model) as private:
            errors, usual = held_out(private)
        scores = errors / usual.sqrt()
        inflation = (scores / (FAR_OUT * typical_size(scores))).pow(4).clamp(1, _MOST_INFLATION)
        excess.noise = (usual * (inflation - 1)).to(excess.noise)
        if not excess.noise.any():
            return
