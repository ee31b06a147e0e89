"""A surrogate for Bayesian optimisation. This needs BoTorch (the ``botorch`` extra)."""

from ._model import HatSingleTaskGP, accept_kinks

__all__ = ["HatSingleTaskGP", "accept_kinks"]
