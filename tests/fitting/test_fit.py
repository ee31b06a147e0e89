"""The search, and how a fit ends."""

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.priors import LogNormalPrior
from helpers import (
    Tutorial,
    Twin,
    dense_hat,
    failing_after,
    layout,
    lengthscale,
    wave,
)

from gpytorch_hat import (
    DeformationMonitor,
    DeformationWarning,
    HatGP,
    HatKernel,
    PeriodicHatKernel,
    SumKernel,
    fit,
    lengthscale_bound,
)


def brute_force(x, y):
    """The best log likelihood over 500 lengthscales and 120 noise ratios, by eigendecomposition."""
    n, best = len(x), -np.inf
    ratios = torch.logspace(-8, 3, 120, dtype=torch.float64).unsqueeze(-1)
    for length in np.geomspace(lengthscale_bound(x).item() * 1.0001, 2 * np.ptp(x.numpy()), 500):
        values, vectors = torch.linalg.eigh(
            dense_hat(x[:, None], x[:, None], x.new_tensor([[length]]))
        )
        u, v, spectrum = y @ vectors, vectors.sum(0), values.clamp_min(0) + ratios
        uu, uv, vv = ((a * b / spectrum).sum(-1) for a, b in ((u, u), (u, v), (v, v)))
        scale = (uu - uv**2 / vv) / n
        best = max(
            best, (-0.5 * (spectrum.log().sum(-1) + n * (2 * np.pi * np.e * scale).log())).max()
        )
    return best.item()


@pytest.mark.parametrize("name", ["grid", "unsorted", "repeated", "bursty", "log", "unix"])
@pytest.mark.slow
def test_the_scan_finds_the_best_peak(name):
    x = layout(name, 120)
    y = wave(x) + torch.sin(x * 0.9)
    model = Tutorial(x, y)
    result = fit(model)
    assert not model.training
    assert result.log_likelihood == pytest.approx(Twin(model).log_likelihood().item())
    assert result.log_likelihood > brute_force(x, y) - 1


@pytest.mark.parametrize("start", [1e-5, 1e5])
@pytest.mark.filterwarnings("ignore::gpytorch_hat.DeformationWarning")
@pytest.mark.slow
def test_the_start_does_not_matter(start):
    x = 40 * torch.rand(50, dtype=torch.float64)
    model = Tutorial(x, x.sin() + 5)
    model.covar_module.base_kernel.lengthscale = start
    assert fit(model).log_likelihood > brute_force(x, x.sin() + 5) - 1


@pytest.mark.parametrize("method", ["lbfgs", "adam"])
@pytest.mark.parametrize("period", [4.3, 80])
def test_a_local_climb_of_a_new_model_finds_a_quick_or_a_slow_signal(method, period):
    x = layout("grid", 120)
    y = (2 * torch.pi * x / period).sin() + 0.05 * torch.randn(120)
    best = fit(Tutorial(x, y)).log_likelihood
    assert fit(Tutorial(x, y), method).log_likelihood > best - 0.15 * len(x)


@pytest.mark.slow
def test_a_needle_at_a_long_lag_is_found(no_dense):
    n, lag = 6000, 1237
    path = torch.randn(n + lag, dtype=torch.float64).cumsum(0)
    model = HatGP(torch.arange(n), path[lag:] - path[:n] + 0.1 * torch.randn(n))
    fit(model)
    assert lengthscale(model).item() == pytest.approx(lag, abs=0.1)


@pytest.mark.slow
def test_members_of_a_batch_get_their_own_optima():
    x = torch.stack([layout("random", 70), 100 * layout("grid", 70)])
    y = torch.stack([wave(x[0]), 30 * wave(x[1] / 40)])
    model = Tutorial(x.unsqueeze(-1), y, batch=[2])
    result = fit(model)
    alone = [fit(Tutorial(*pair)).log_likelihood for pair in zip(x, y, strict=True)]
    assert Twin(model).log_likelihood().tolist() == pytest.approx(alone, abs=0.3)
    assert len(result.deformation.members) == 2


def test_several_dimensions():
    x = torch.rand(80, 2, dtype=torch.float64)
    model = HatGP(x, torch.sin(9 * x[:, 0]) + 0.05 * torch.randn(80))
    fit(model)
    relevant, irrelevant = lengthscale(model).flatten()
    assert irrelevant > 10 * relevant


@pytest.mark.slow
def test_constraints_priors_and_frozen_parameters_are_respected():
    x = layout("grid", 60)
    y = wave(x)
    boxed = Tutorial(x, y, ScaleKernel(HatKernel(lengthscale_constraint=Interval(1.2, 1.6))))
    assert fit(boxed).bound_binds
    assert lengthscale(boxed).item() == pytest.approx(1.6, rel=0.01)

    prior = LogNormalPrior(np.log(30.0), 0.001)
    pulled = Tutorial(x, y, ScaleKernel(HatKernel(lengthscale_prior=prior)))
    assert not fit(pulled).bound_binds
    assert lengthscale(pulled).item() == pytest.approx(30, rel=0.01)

    frozen = Tutorial(x, y)
    frozen.covar_module.base_kernel.requires_grad_(False).lengthscale = 4.2
    fit(frozen)
    assert lengthscale(frozen).item() == pytest.approx(4.2)


def test_a_users_interval_is_scanned_to_its_end():
    path = torch.randn(690, dtype=torch.float64).cumsum(0)
    hat = HatKernel(lengthscale_constraint=Interval(2, 120))
    model = Tutorial(layout("grid", 600), path[90:] - path[:600], ScaleKernel(hat))
    fit(model)
    assert lengthscale(model).item() == pytest.approx(90, abs=0.5)


def test_another_kernel_is_climbed():
    x = layout("grid", 60)
    model = Tutorial(x, wave(x), ScaleKernel(RBFKernel()))
    assert fit(model).deformation.status == "ok"
    assert 3 < lengthscale(model) < 12


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interrupted_fit_keeps_its_best_state(error):
    x = layout("grid", 60)
    values = []

    class Failing(Tutorial):
        def forward(self, x):
            if torch.is_grad_enabled():
                if len(values) >= 20 and values[-1] < max(values) - 1:
                    raise error
                values.append(Twin(self).log_likelihood().item())
            return super().forward(x)

    model = Failing(x, wave(x), likelihood=FixedNoiseGaussianLikelihood(0.1 + 0 * x))
    with pytest.raises(error):
        fit(model)
    assert max(values) > values[-1]
    assert Twin(model).log_likelihood().item() == pytest.approx(max(values))


def test_an_interrupted_plain_series_keeps_its_best_state():
    x = layout("grid", 60)
    y = wave(x)
    model = Tutorial(x, y)
    with failing_after(10, KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        fit(model)
    assert Twin(model).log_likelihood() > fit(Tutorial(x, y)).log_likelihood - 5


def test_the_monitor_can_stop_a_fit():
    x = layout("grid", 60)
    model = Tutorial(x, wave(x), ScaleKernel(HatKernel(lengthscale_constraint=Interval(0.1, 0.3))))
    monitor = DeformationMonitor(model, every=1, stop=True)
    with pytest.warns(DeformationWarning):
        result = fit(model, "adam", callback=monitor)
    assert result.stopped
    assert len(monitor.history) == 1
    assert "stopped" in str(result)


def test_a_fit_without_progress_is_silent_and_uses_no_randomness(capsys):
    x = layout("grid", 20)
    model = HatGP(x, wave(x))
    state = torch.get_rng_state()
    fit(model, "lbfgs", progress=False)
    assert capsys.readouterr() == ("", "")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_a_noise_floor_that_binds_is_named():
    x = layout("grid", 300)
    y = wave(x)
    result = fit(Tutorial(x, 0.003 * y))
    assert result.noise_floor == pytest.approx(1e-4, rel=1e-3)
    assert "floor of 0.0001" in str(result)
    assert "noise_constraint" in str(result)
    assert fit(Tutorial(x, y)).noise_floor is fit(HatGP(x, x.sin())).noise_floor is None


@pytest.mark.slow
def test_a_callback_sees_the_models_own_knots():
    x, seen = layout("grid", 700), set()
    model = hats(x, wave(x), HatKernel(), PeriodicHatKernel(288, 288))
    fit(model, "lbfgs", lambda model: seen.add(model.covar_module.kernels[1].base_kernel.knots))
    assert seen == {288}


@pytest.mark.parametrize("n", [2000, 2001])
@pytest.mark.slow
def test_a_hat_beside_a_longer_one_is_scanned_past_32_samples(n):
    path = torch.randn(n + 50, dtype=torch.float64).cumsum(0)
    longer = HatKernel(lengthscale_constraint=gpytorch.constraints.Interval(80, 1e6))
    model = hats(layout("grid", n), path[50:] - path[:n], HatKernel(), longer)
    fit(model, callback=lambda model: short(model) == pytest.approx(50, abs=0.5))
    assert short(model) == pytest.approx(50, abs=0.5)


def hats(x, y, *kernels):
    return Tutorial(x, y, SumKernel(*map(ScaleKernel, kernels)))


def short(model):
    return model.covar_module.kernels[0].base_kernel.lengthscale.item()
