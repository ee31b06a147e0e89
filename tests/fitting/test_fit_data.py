"""`fit` on data as people hold them: in any unit or order, with gaps, repeats and faults."""

import copy

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from helpers import (
    Tutorial,
    Twin,
    assert_close,
    layout,
    lengthscale,
    make,
    wave,
)

from gpytorch_hat import (
    HatGP,
    deformation,
    fit,
    lengthscale_bound,
)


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
def test_bounds_follow_new_training_data():
    x = layout("grid", 60)
    model = Tutorial(x, wave(x))
    before = fit(model)
    model.set_train_data(x * 1e6)
    assert fit(model).log_likelihood == pytest.approx(before.log_likelihood, abs=0.02)


@pytest.mark.parametrize("n", [2, 3, 5, 310])
@pytest.mark.parametrize("kind", ["constant", "line", "noise", "step"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_degenerate_series_end_on_their_exact_likelihood(kind, n):
    x = layout("grid", n)
    y = {"constant": 0 * x + 3, "line": x, "noise": torch.randn_like(x), "step": 1.0 * (x > 0)}
    model = Tutorial(x, y[kind].double())
    assert fit(model).log_likelihood == pytest.approx(Twin(model).log_likelihood().item(), 1e-6)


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
