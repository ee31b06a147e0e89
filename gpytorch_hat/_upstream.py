"""Every use of a private name of torch, GPyTorch or linear_operator.

Look here first when one of them is upgraded. The hooks that linear_operator documents for
subclasses, such as ``_matmul``, are not listed. BoTorch's are in ``botorch/_upstream.py``, since
importing it changes the process, and Numba's one is in ``_elimination/jit.py``.
"""

from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.module import Module
from torch import Tensor


def is_interleaved(distribution: MultitaskMultivariateNormal) -> bool:
    """Whether the covariance lists all tasks of a point together."""
    return distribution._interleaved


def was_made_with_gradients(lazy: LazyEvaluatedKernelTensor) -> bool:
    """Whether autograd was on when a lazy kernel matrix was made."""
    return lazy._is_grad_enabled


def is_loading_samples(module: Module) -> bool:
    """Whether ``pyro_load_from_samples`` is running, which gives parameters a batch dimension."""
    return not module._strict_init


def remove_prior(module: Module, name: str) -> None:
    """Take away a prior, if it is there."""
    module._priors.pop(name, None)


def entries_before(tail: Tensor, count: int) -> Tensor:
    """Return ``whole[..., :count]``, given the view ``tail = whole[..., count:]``.

    ``ExactGP`` computes the mean at the training inputs for every prediction, but passes on only
    that view. Without this, a mean's parameter could change unnoticed.
    """
    storage = tail if tail._base is None else tail._base
    start = tail.storage_offset() - count * tail.stride(-1)
    return storage.as_strided((*tail.shape[:-1], count), tail.stride(), start)
