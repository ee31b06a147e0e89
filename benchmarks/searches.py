"""The loops of Bayesian optimisation that the benchmarks run, as BoTorch's tutorials have them."""

from collections.abc import Callable
from typing import NamedTuple

import objectives
import torch
from botorch import acquisition
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.utils.gpytorch_modules import (
    get_covar_module_with_dim_scaled_prior as stock_rbf,
)
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.utils.multi_objective.box_decompositions import DominatedPartitioning
from gpytorch import ExactMarginalLogLikelihood

from gpytorch_hat.botorch import HatSingleTaskGP, SurrogateKernel

FLOOR = 1e-5  # Regret counts down to this share of a random point's median regret.


def without(raw, d):
    """Return the surrogate's kernel with a variance held at nothing."""
    kernel = SurrogateKernel(d)
    getattr(kernel, raw).requires_grad_(False).fill_(-30)
    return kernel


def ablation(kernel):
    """Keep the surrogate's noise prior and fit, but change its kernel."""
    return lambda x, y: HatSingleTaskGP(x, y, covar_module=kernel(x.size(-1)))


MODELS = {
    "default": SingleTaskGP,
    "ours": HatSingleTaskGP,
    "RBF": ablation(stock_rbf),
    "hats": ablation(lambda d: without("raw_trend", d)),
    "RBF and trend": ablation(lambda d: without("raw_variance", d) + stock_rbf(d)),
}


def sampler():
    return SobolQMCNormalSampler(torch.Size([128]))


def log_ei(model, x, y, problem):
    return acquisition.LogExpectedImprovement(model, y.max())


def q_log_ei(model, x, y, problem):
    return acquisition.qLogExpectedImprovement(model, y.max(), sampler())


def q_log_nei(model, x, y, problem):
    return acquisition.qLogNoisyExpectedImprovement(model, x, sampler())


def constrained_ei(model, x, y, problem):
    limits = dict.fromkeys(range(1, y.size(-1)), (None, 0.0))
    return acquisition.analytic.LogConstrainedExpectedImprovement(model, attained(y), 0, limits)


def q_log_nehvi(model, x, y, problem):
    return qLogNoisyExpectedHypervolumeImprovement(
        model, problem.reference, x, sampler(), prune_baseline=True
    )


class Case(NamedTuple):
    problems: dict
    acquire: Callable
    iterations: int
    q: int = 1
    noise: float = 0.0  # Its standard deviation, as a share of a random point's median regret.


CASES = {
    "sequential": Case(objectives.HEADLINE, log_ei, 30),
    "noisy": Case(objectives.HEADLINE, q_log_nei, 25, noise=0.05),
    "batches": Case(objectives.SHORT_LIST, q_log_ei, 7, q=4),
    "constrained": Case(objectives.CONSTRAINED, constrained_ei, 25),
    "two objectives": Case(objectives.TWO_OBJECTIVES, q_log_nehvi, 15),
    "one column": Case(objectives.ONE_COLUMN, log_ei, 15),
}


def attained(y):
    """Return the best feasible objective, or the worst of all if none is feasible."""
    return y[:, 0].where((y[:, 1:] <= 0).all(-1), y[:, 0].min()).max()


def sobol(count, d, seed):
    return torch.quasirandom.SobolEngine(d, True, seed).draw(count, dtype=torch.float64)


def typical_regret(problem):
    return problem.best - problem.outcomes(sobol(256, problem.dimensions, 0))[:, 0].median()


def fitted(surrogate, x, y):
    model = surrogate(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def propose(case, problem, surrogate, x, y):
    """Run one iteration: a fit, and a search of the acquisition function."""
    function = case.acquire(fitted(surrogate, x, y), x, y, problem)
    cube = x.new_tensor([[0], [1]]).expand(2, x.size(-1))
    return optimize_acqf(function, cube, case.q, 10, 512, options={"maxiter": 200})[0]


def optimize(case, problem, surrogate, seed):
    """Return the regret of a search; with noise, that of the row with the best posterior mean."""
    torch.manual_seed(seed)
    d, typical = problem.dimensions, typical_regret(problem)
    x = sobol(2 * d + 3, d, seed)
    errors = case.noise * typical * torch.randn(len(x) + case.q * case.iterations, 1)
    for _ in range(case.iterations):
        y = problem.outcomes(x) + errors[: len(x)]
        x = torch.cat([x, propose(case, problem, surrogate, x, y)])
    truth = problem.outcomes(x)
    if problem.reference is not None:
        volume = DominatedPartitioning(problem.reference, truth).compute_hypervolume()
        return problem.best - volume.item()
    if case.noise:
        best = truth[fitted(surrogate, x, truth + errors).posterior(x).mean.argmax()]
    else:
        best = attained(truth)
    return max(problem.best - best.item(), FLOOR * typical.item())
