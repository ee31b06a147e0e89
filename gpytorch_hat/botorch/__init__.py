"""A surrogate for Bayesian optimisation. This needs BoTorch (the ``botorch`` extra)."""

from . import _paths  # noqa: F401
from ._fit import accept_kinks
from ._kernel import SurrogateKernel
from ._model import HatSingleTaskGP

__all__ = ["HatSingleTaskGP", "SurrogateKernel", "accept_kinks"]
