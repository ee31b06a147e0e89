import copy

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
    assert_close,
    dense_hat,
    failing_after,
    layout,
    make,
    wave,
)

from gpytorch_hat import (
    DeformationMonitor,
    DeformationWarning,
    HatGP,
    HatKernel,
    deformation,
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


def lengthscale(model):
    return model.covar_module.base_kernel.lengthscale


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


@pytest.mark.slow
def test_a_needle_at_a_long_lag_is_found(no_dense):
    n, lag = 6000, 1237
    path = torch.randn(n + lag, dtype=torch.float64).cumsum(0)
    model = HatGP(torch.arange(n), path[lag:] - path[:n] + 0.1 * torch.randn(n))
    fit(model)
    assert lengthscale(model).item() == pytest.approx(lag, abs=0.1)


@pytest.mark.parametrize("method", ["scan", "lbfgs", "adam"])
@pytest.mark.slow
def test_units_and_order_do_not_matter(method):
    x = layout("random", 80)
    y, order = wave(x), torch.randperm(80)
    plain = HatGP(x, y)
    other = HatGP(1.7e9 + 3600 * x[order], 1e-9 * (y[order] + 1e3))
    first, second = fit(plain, method), fit(other, method)
    assert first.deformation.status == "ok"
    assert second.log_likelihood + 80 * np.log(1e-9) == pytest.approx(
        first.log_likelihood, abs=0.02
    )
    queries = torch.linspace(5, 70, 9, dtype=torch.float64)
    expected, actual = plain(queries), other(1.7e9 + 3600 * queries)
    assert_close(actual.mean * 1e9 - 1e3, expected.mean, 0.01)
    assert_close(actual.variance * 1e18, expected.variance, 0.01)


@pytest.mark.slow
def test_a_users_model_in_large_units_needs_no_start():
    x = layout("grid", 80)
    y = wave(x)
    large = fit(Tutorial(x * 1e4, 5e3 * y + 1e6))
    assert large.log_likelihood + 80 * np.log(5e3) == pytest.approx(
        fit(HatGP(x, y)).log_likelihood, abs=0.02
    )


@pytest.mark.slow
def test_float32():
    x = layout("random", 400)
    y = wave(x)
    single = fit(Tutorial(x.float(), y.float()))
    assert single.log_likelihood == pytest.approx(fit(Tutorial(x, y)).log_likelihood, abs=0.5)


@pytest.mark.slow
def test_missing_targets_with_fixed_noise():
    x = layout("random", 60)
    y, noise = wave(x), 0.05 + 0.1 * torch.rand(60, dtype=torch.float64)
    y[10:14] = torch.nan
    seen = ~y.isnan()
    model = Tutorial(x, y, likelihood=FixedNoiseGaussianLikelihood(noise))
    clean = Tutorial(x[seen], y[seen], likelihood=FixedNoiseGaussianLikelihood(noise[seen]))
    assert fit(model).log_likelihood == pytest.approx(fit(clean).log_likelihood)
    assert len(model.train_targets) == len(model.likelihood.noise) == 60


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


@pytest.mark.slow
def test_bounds_follow_new_training_data():
    x = layout("grid", 60)
    model = Tutorial(x, wave(x))
    before = fit(model)
    model.set_train_data(x * 1e6)
    assert fit(model).log_likelihood == pytest.approx(before.log_likelihood, abs=0.02)


def test_a_users_interval_is_scanned_to_its_end():
    path = torch.randn(690, dtype=torch.float64).cumsum(0)
    hat = HatKernel(lengthscale_constraint=Interval(2, 120))
    model = Tutorial(layout("grid", 600), path[90:] - path[:600], ScaleKernel(hat))
    fit(model)
    assert lengthscale(model).item() == pytest.approx(90, abs=0.5)


@pytest.mark.parametrize("n", [2, 3, 5, 310])
@pytest.mark.parametrize("kind", ["constant", "line", "noise", "step"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_degenerate_series_end_on_their_exact_likelihood(kind, n):
    x = layout("grid", n)
    y = {"constant": 0 * x + 3, "line": x, "noise": torch.randn_like(x), "step": 1.0 * (x > 0)}
    model = Tutorial(x, y[kind].double())
    assert fit(model).log_likelihood == pytest.approx(Twin(model).log_likelihood().item(), 1e-6)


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


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x, y: (x * 0, y), "two distinct points"),
        (lambda x, y: (x / x, y), "inputs must be finite"),
        (lambda x, y: (x, y / 0), "targets must be finite"),
        (lambda x, y: (x, y * torch.nan), "Every training target is NaN"),
        (lambda x, y: (x, y[1:]), r"targets have shape \(8,\)"),
    ],
)
def test_bad_data_leave_the_model_as_it_was(spoil, cause):
    x = layout("grid", 9)
    model = Tutorial(*spoil(x, wave(x))).eval()
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=cause):
        fit(model)
    assert not model.training
    assert_close(model.state_dict(), state, 0)


def test_a_fit_without_progress_is_silent_and_uses_no_randomness(capsys):
    x = layout("grid", 20)
    model = HatGP(x, wave(x))
    state = torch.get_rng_state()
    fit(model, "lbfgs", progress=False)
    assert capsys.readouterr() == ("", "")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("strays", [[0.0], [0.0, 4e9], 300 * np.arange(100.0)])
@pytest.mark.slow
def test_stray_stamps_leave_the_fit_of_the_clean_series(strays):
    path = torch.randn(3030, dtype=torch.float64).cumsum(0)
    x, y = 1.7e9 + 300 * layout("grid", 3000), path[30:] - path[:-30] + 0.3 * torch.randn(3000)
    clean = HatGP(x, y)
    model = HatGP(np.append(x, strays), np.append(y, y[: len(strays)]))
    fit(clean), fit(model)
    assert lengthscale(model).item() == pytest.approx(lengthscale(clean).item(), rel=0.01)


@pytest.mark.parametrize("shared_inputs", [False, True])
@pytest.mark.parametrize("n", [60, 500])
@pytest.mark.slow
def test_each_member_loses_only_its_own_rows(n, shared_inputs):
    x = layout("random", n).expand(4, -1) * (1 if shared_inputs else torch.arange(1, 5)[:, None])
    y = wave(x).where(torch.rand(4, n) > torch.tensor([[0], [0.1], [0.1], [0.5]]), torch.nan)
    model = Tutorial(x[0] if shared_inputs else x.unsqueeze(-1), y, batch=[4])
    result = fit(model)
    with gpytorch.settings.observation_nan_policy("mask"):
        posterior = model(x[0, :20] + 0.1)
    kernel, total = model.covar_module, 0
    for k, known in enumerate(~y.isnan()):
        values = (lengthscale(model)[k], model.likelihood.noise[k], kernel.outputscale[k])
        alone = make(x[k, known], y[k, known], *(value.item() for value in values))
        alone.mean_module.constant = model.mean_module.constant[k].item()
        mean, covariance = Twin(alone).posterior(x[0, :20] + 0.1)
        found = posterior.mean[k], posterior.variance[k]
        assert_close(found, (mean, covariance.diagonal()), 1e-7)  # The scale may be huge.
        bound = kernel.base_kernel.raw_lengthscale_constraint.data_bound[k]
        assert bound == lengthscale_bound(x[k, known])
        assert result.deformation.members[k].ratio == pytest.approx(deformation(alone).ratio)
        total += Twin(alone).log_likelihood().item()
        assert Twin(alone).log_likelihood() > fit(alone).log_likelihood - 1
    assert result.log_likelihood == pytest.approx(total)


def test_a_member_without_targets_is_named():
    x = layout("grid", 20)
    with pytest.raises(ValueError, match=r"NaN in member \(1,\)"):
        fit(Tutorial(x, torch.stack([x, x * torch.nan]), batch=[2]))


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
    model = HatGP(x, wave(x), [288], drift=False)
    fit(model, "lbfgs", lambda model: seen.add(model.covar_module.kernels[1].base_kernel.knots))
    assert seen == {288}


@pytest.mark.parametrize("n", [2000, 2001])
@pytest.mark.slow
def test_a_hat_beside_a_longer_one_is_scanned_past_32_samples(n):
    path = torch.randn(n + 50, dtype=torch.float64).cumsum(0)
    model = HatGP(layout("grid", n), path[50:] - path[:n], [40], knots=2)
    fit(model, callback=lambda model: short(model) == pytest.approx(50, abs=0.5))
    assert short(model) == pytest.approx(50, abs=0.5)


def short(model):
    return model.covar_module.kernels[0].base_kernel.lengthscale.item()


@pytest.mark.parametrize("build", [HatGP, Tutorial])
@pytest.mark.slow
def test_a_default_fit_is_good_in_any_unit(build):
    x = layout("grid", 60)
    for x_unit, y_unit in ((1, 1), (3600, 1), (1e-4, 1e3)):
        model = build(x * x_unit, y_unit * (x / 4).sin())
        assert fit(model).deformation.status == "ok"
        assert_close(
            model((x[:-1] + 0.5) * x_unit).mean / y_unit, ((x[:-1] + 0.5) / 4).sin(), 0.012
        )


@pytest.mark.slow
def test_missing_targets_leave_a_gap():
    x = layout("grid", 20)
    y = wave(x)
    y[8:13] = torch.nan
    model = make(x, y, 2.0, scale=1.0).eval()
    with gpytorch.settings.observation_nan_policy("mask"):
        assert_close(model(x[10:11] + 0.01).variance, torch.ones(1))
    assert deformation(model).outages == ((7, 13),)
    model.covar_module.base_kernel.skip_outages = False
    fit(model)
    assert model.covar_module.base_kernel.raw_lengthscale_constraint.lower_bound == 6


@pytest.mark.parametrize("n", [60, 600])
@pytest.mark.slow
def test_shuffled_rows_with_their_own_noise(n):
    x, noise = layout("random", n), 0.05 + torch.rand(n).double()
    y, order, queries = wave(x), torch.randperm(n), x[:30] + 0.2
    results = []
    for rows, asked in ((torch.arange(n), torch.arange(30)), (order, torch.randperm(30))):
        model = HatGP(x[rows], y[rows], noise=noise[rows])
        value, posterior = fit(model).log_likelihood, model(queries[asked])
        results.append(
            [value, posterior.mean[asked.argsort()], posterior.variance[asked.argsort()]]
        )
    assert_close(*results, 1e-5)


@pytest.mark.parametrize("shift", [0, 1e-12])
@pytest.mark.parametrize("n", [30, 400])
@pytest.mark.slow
def test_repeats_with_identical_targets_give_a_finite_fit(n, shift):
    x = layout("grid", n)
    y = wave(x)
    for build in (HatGP, Tutorial):
        model = build(torch.cat([x, x + shift]), y.repeat(2))
        assert fit(model).deformation.status == "ok"
        assert (
            model.covar_module.base_kernel.raw_lengthscale_constraint.lower_bound.item()
            == pytest.approx(1)
        )
        assert model(x + 0.5).variance.isfinite().all()
