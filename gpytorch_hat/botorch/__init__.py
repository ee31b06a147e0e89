"""A surrogate for Bayesian optimisation. This needs BoTorch (the ``botorch`` extra)."""

from ._model import HatSingleTaskGP

__all__ = ["HatSingleTaskGP"]
