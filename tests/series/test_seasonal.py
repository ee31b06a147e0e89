"""The seasonal model: that it is exact, and that it forecasts."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, layout, log_likelihood, wave
from seasonal_twin import DAY, WEEK, SeriesTwin, traffic

from gpytorch_hat import HatGP, components, fit, leave_one_out, solver


def shaken(name, n, periods, **options):
    x = layout(name, n)
    y = wave(x) * (1.2 + (x * 2 * torch.pi / 24).sin()) + (x * 2 * torch.pi / 24).cos()
    y[n // 2] = 40
    model = HatGP(x, y, periods, **options)
    with torch.no_grad():
        for raw in model.parameters():
            raw.normal_(0, 0.5)
    model.load_state_dict(model.state_dict())  # Robust weights follow the hyperparameters.
    return model


@pytest.mark.parametrize(
    ("name", "n", "periods", "options"),
    [
        ("grid", 60, [12], {}),
        ("grid", 420, [24, 168], {}),
        ("unsorted", 400, [24], {"noise": "robust"}),
        ("repeated", 400, [24], {"noise": 0.3, "drift": False}),
        ("bursty", 400, [24, 100], {"covariates": torch.randn(400, 2).double()}),
        ("unix", 400, [24], {"knots": 7}),
        ("random", 400, None, {"covariates": torch.randn(400, 2).double(), "noise": "robust"}),
    ],
)
def test_against_the_twin(name, n, periods, options):
    model = shaken(name, n, periods, **options)
    twin, free = SeriesTwin(model), [raw for raw in model.parameters() if raw.requires_grad]
    assert solver(model) == ("dense" if n < 300 else "semiseparable" if periods else "graph")
    value, expected = log_likelihood(model), twin.log_likelihood()
    tolerance = 1e-5 if name == "unix" else 1e-7
    assert_close(value, expected, tolerance)
    assert_close(torch.autograd.grad(value, free), torch.autograd.grad(expected, free), tolerance)

    table = torch.cat([twin.x[:20], twin.x[:20] + 0.3, twin.x[:20] + n])
    inputs = table[:, :1], *[table[:, 1:]][: len(model.train_inputs) - 1]
    with torch.no_grad():
        posterior, (mean, covariance) = model.eval()(*inputs), twin.posterior(table)
        assert_close(posterior.mean - model.mean_module.constant, mean, tolerance)
        assert_close(posterior.variance, covariance.diagonal(), tolerance)
        assert_close(posterior.covariance_matrix, covariance, tolerance)
        readings = model.likelihood(posterior).variance
        assert_close(readings, covariance.diagonal() + twin.noise(table), tolerance)
        for k, term in enumerate(components(model, *inputs).terms):
            mean, covariance = twin.posterior(table, slice(k, k + 1))
            assert_close((term.mean, term.variance), (mean, covariance.diagonal()), tolerance)
        inverse = twin.matrix.inverse()
        errors = inverse @ twin.residual / inverse.diagonal()
        assert_close(leave_one_out(model).mean, model.train_targets - errors, 10 * tolerance)


def test_gradients_by_batches_of_queries():
    model = shaken("grid", 400, [24]).eval()
    x = (100.3 + 77.6 * torch.arange(6.0).double()).view(3, 2, 1).requires_grad_()
    for moment in ("mean", "variance"):
        assert torch.autograd.gradcheck(lambda x, m=moment: getattr(model(x), m), x, fast_mode=True)


@pytest.mark.parametrize("count", [30, 320])
def test_paths_have_the_posterior_moments(count):
    model, x = shaken("grid", 310, [24]), 290.5 + torch.arange(count).double()
    paths, twin = torch.tensor(model.sample(x, paths=4000).to_numpy()), SeriesTwin(model)
    mean, covariance = twin.posterior(x[:, None])
    covariance = covariance + twin.noise(x[:, None]).diag()
    scale = covariance.diagonal().sqrt()
    assert ((paths.mean(1) - model.mean_module.constant - mean) / scale).abs().max() < 0.08
    assert ((paths.cov() - covariance) / torch.outer(scale, scale)).abs().max() < 0.1


def test_the_likelihood_asks_for_the_times_if_it_cannot_know_them():
    model, x = shaken("grid", 60, [12]).eval(), torch.tensor([70.0, 73.0, 76.0])
    with pytest.raises(ValueError, match="depends on the time of a reading"):
        model.likelihood(model(x)[1:])
    sliced = model.likelihood(model(x)[1:], x[1:])
    assert_close(sliced.variance, model.likelihood(model(x)).variance[1:])


@pytest.mark.slow
def test_it_matches_the_mean_of_a_fixed_week_and_its_band_holds_in_every_hour(no_dense):
    table = traffic(56)
    past, ahead = table[: 28 * 24], table[28 * 24 :]
    model = HatGP(past.time, past.flow, [DAY, WEEK])
    fit(model)
    found = model.predict(ahead.time).set_axis(ahead.index)
    usual = np.resize(past.flow.to_numpy().reshape(4, -1).mean(0), len(ahead))
    assert np.std(found["mean"] - ahead.flow) < 1.05 * np.std(usual - ahead.flow)
    coverage = ahead.flow.between(found.lower, found.upper).groupby(ahead.time.dt.hour).mean()
    assert coverage.min() > 0.78
    assert 0.92 < coverage.mean() < 0.99
    width = (found.upper - found.lower).groupby(ahead.time.dt.hour).mean()
    assert width[8] > 2.5 * width[2]


@pytest.mark.slow
def test_a_level_reverts_and_an_unruly_day_does_not_bend_the_season():
    x = layout("grid", 24 * 30)
    season = 10 * (x * 2 * torch.pi / 24).sin()
    y = season + 0.5 * torch.randn_like(x)
    y[240:264] = 0  # A closure.
    y[-6:] += 4
    model = HatGP(x, y, [24])
    fit(model)
    errors = model.predict(x[:168] + len(x))["mean"].to_numpy() - season[:168].numpy()
    assert errors[0] > 1
    assert np.abs(errors[-48:]).max() < 0.6


def test_months_follow_their_trend():
    months = pd.date_range("2010-01-01", periods=132, freq="MS")
    truth = 100 + 0.5 * np.arange(132) + 8 * np.sin(months.month.to_numpy() ** 2)
    y = truth + np.random.default_rng(0).normal(0, 1, 132)
    model = HatGP(months[:120], y[:120], pd.Timedelta(days=365.25))
    assert "yearly season" in str(fit(model))
    assert np.abs(model.predict(months[120:])["mean"] - truth[120:]).max() < 2.5


@pytest.mark.slow
def test_scoring_ends_at_the_peak_and_forgets_its_start():
    table = traffic()
    model = HatGP(table.time, table.flow, [DAY, WEEK])
    result = fit(model)
    assert fit(copy.deepcopy(model), "adam").log_likelihood < result.log_likelihood + 1
    with torch.no_grad():
        model.likelihood.raw_noise.add_(9)
    assert fit(model).log_likelihood == pytest.approx(result.log_likelihood, abs=1e-6)


@pytest.mark.slow
def test_a_long_series_starts_on_windows_and_ends_at_the_peak_of_all_rows():
    x = layout("grid", 18_500)
    model, sizes = HatGP(x, wave(x) + (x * torch.pi / 6).sin(), [12], noise="robust"), set()
    result = fit(model, callback=lambda each: sizes.add(len(each.train_targets)))
    assert sizes == {len(x)}
    assert fit(model, "lbfgs").log_likelihood < result.log_likelihood + 3


def test_order_and_units_change_nothing():
    table = traffic(14)
    hours, mixed = np.arange(len(table)), np.random.default_rng(0).permutation(len(table))
    plain = HatGP(hours, table.flow.to_numpy(), [24])
    other = HatGP(3.6e6 * hours[mixed], 1e-7 * table.flow.to_numpy()[mixed] - 5e-6, [24 * 3.6e6])
    fit(plain), fit(other)
    ahead = len(table) + hours[:30]
    found = (other.predict(3.6e6 * ahead) + 5e-6) * 1e7
    np.testing.assert_allclose(found, plain.predict(ahead), atol=1e-3)


def test_the_terms_have_names_and_the_printout_has_the_users_units():
    table = traffic(15)
    model = HatGP(table.time, table.flow, [DAY, WEEK], covariates=table[["rain"]])
    names = [term.name for term in components(model, table.time[:3]).terms]
    assert names == ["short term", "daily season", "weekly season", "drift", "covariates"]
    text = str(fit(model))
    assert all(f"  {name}: " in text for name in (*names[:-1], "rain", "noise"))
    assert "kernels" not in text


@pytest.mark.parametrize(
    "y", [np.zeros(400), np.arange(400) % 24, np.arange(400.0), np.arange(400) == 7]
)
def test_degenerate_series_give_finite_answers(y):
    model = HatGP(np.arange(400), y, [24])
    assert np.isfinite(fit(model).log_likelihood)
    assert np.isfinite(model.predict([400, 410.5]).to_numpy()).all()


def test_two_rows():
    model = HatGP([0, 1], [2, 5], [24])
    assert not fit(model).ok
    assert np.isfinite(model.predict([3]).to_numpy()).all()
