"""The package on an accelerator: CUDA if there is one, and otherwise a simulated device.

The simulation replaces torch's accelerator for good, so these have a command of their own.
"""

import copy
from unittest.mock import patch

import gpytorch
import numpy as np
import pytest
import remote
import torch
from gpytorch.kernels import IndexKernel, LinearKernel, MaternKernel, RQKernel, ScaleKernel
from helpers import (
    LAYOUTS,
    Tutorial,
    Twin,
    assert_close,
    formula,
    layout,
    log_likelihood,
    make,
    wave,
)
from released import MODELS, load, predict

from gpytorch_hat import (
    DeformationMonitor,
    HatGP,
    HatKernel,
    PeriodicHatKernel,
    SumKernel,
    WienerKernel,
    _tensors,
    average,
    backtest,
    components,
    deformation,
    fit,
    generalization_error,
    leave_one_out,
    lengthscale_bound,
    lml_profile,
    solver,
)
from gpytorch_hat._operators.rounded_matrix import rounded_matrix
from gpytorch_hat._solvers.choose import factorize
from gpytorch_hat._solvers.covariance import Covariance, DenseTerm

simulated = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the simulated device")


@pytest.fixture
def device():
    if torch.cuda.is_available():
        yield torch.device("cuda")
    else:
        with remote.Traffic():
            yield remote.device()


def assert_matches_twin_on(device, model, queries, tolerance=1e-8):
    twin, moved = Twin(model, formula(model.covar_module)), copy.deepcopy(model).to(device)
    expected, value = twin.log_likelihood(), log_likelihood(moved)
    mean, covariance = twin.posterior(queries)
    slopes = torch.autograd.grad(value.sum(), list(moved.parameters()))
    with torch.no_grad():
        posterior = moved.eval()(queries.to(device))
        found = [value, *slopes, posterior.mean, posterior.variance, posterior.covariance_matrix]
        assert {each.device.type for each in (*found, posterior.sample())} == {device.type}
    slopes = torch.autograd.grad(expected.sum(), list(model.parameters()))
    wanted = [expected, *slopes, mean, covariance.diagonal(0, -2, -1), covariance]
    assert_close([each.cpu() for each in found], wanted, tolerance)


@pytest.mark.parametrize("lengthscale", [0.4, 7.0007, 90.009, 2e4])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(device, name, lengthscale):
    x = layout(name, 500)
    assert_matches_twin_on(device, make(x, wave(x), lengthscale), torch.cat([x[:20], x[:20] + 0.3]))


def test_a_small_problem_and_float32(device):
    for n in (40, 700):
        x = layout("unsorted", n).float()
        assert_matches_twin_on(device, make(x, wave(x), 3.0, noise=0.01), x[:30] + 0.3, 2e-4)


def test_a_batch_of_sums(device):
    x, batch = (
        torch.stack([layout(name, 400) for name in ("unsorted", "bursty")]),
        {"batch_shape": torch.Size([2])},
    )
    terms = [
        HatKernel(**batch),
        HatKernel(**batch),
        WienerKernel(100.0),
        PeriodicHatKernel(24, knots=12),
    ]
    terms[0].lengthscale, terms[1].lengthscale = (
        torch.tensor([95.1, 200.3]),
        torch.tensor([310.2, 99.7]),
    )
    kernel = SumKernel(*(ScaleKernel(term, **batch) for term in terms), LinearKernel())
    model = Tutorial(x.unsqueeze(-1), wave(x), kernel, batch=[2])
    log_likelihood(model)
    queries = 400 * torch.rand(2, 30, 1, dtype=torch.float64)
    assert_matches_twin_on(device, model, queries, 1e-5)  # The linear term's prior variance is 1e5.


def test_a_long_series_equals_the_cpu(device):
    x = torch.cat([layout("bursty", 20_000), 20_000 + layout("random", 20_000)])
    model = make(x, wave(x), 120.0)
    results = []
    for each in (model, copy.deepcopy(model).to(device)):
        value = log_likelihood(each)
        found = [value, *torch.autograd.grad(value, list(each.parameters()))]
        found.append(each.eval()(each.train_inputs[0][::40] + 0.1).variance)
        results.append([tensor.cpu() for tensor in found])
    assert_close(*results)


def test_fitting_and_diagnostics(device):
    x = layout("grid", 320)[torch.randperm(320)]
    y = wave(x) + (x * 2 * torch.pi / 8).sin()
    y[:9] = torch.nan
    model, moved = HatGP(x, y), HatGP(x.to(device), y.to(device))
    expected, monitor = fit(model, "lbfgs"), DeformationMonitor(moved)
    result = fit(moved, "lbfgs", callback=monitor)
    assert result.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.01)
    assert result.deformation.ratio == pytest.approx(expected.deformation.ratio, abs=1e-3)
    assert len(result.problems) == len(expected.problems)
    assert monitor.history

    model, moved = HatGP(x[:60], y[:60], [8]), HatGP(x[:60].to(device), y[:60].to(device), [8])
    for function in (
        lambda each: components(each, [1.5, 2.5]).terms[1].variance,
        lambda each: average(each, samples=1)([1.5]).mean,
    ):
        assert_close(function(moved).cpu(), function(model), 1e-6)


def test_a_seasonal_model_with_every_option(device):
    x, rain = layout("grid", 400), torch.rand(400, 1, dtype=torch.float64)
    y = (wave(x) + (x * torch.pi / 6).sin() + rain[:, 0]).exp().index_fill(0, torch.tensor(9), 1e9)
    tables = []
    for place in ("cpu", device):
        options = {"covariates": rain[:380].to(place), "transform": "log", "noise": "robust"}
        model = HatGP(x[:380].to(place), y[:380].to(place), [12], **options)
        result = fit(model)
        model.update(x[380:], y[380:], rain[380:])
        assert model.sample(x[:40], rain[:40], 50).shape == (40, 50)
        assert leave_one_out(model).mean.device.type == torch.device(place).type
        tables.append([model.predict(x[:40], rain[:40]), result.effects, backtest(model, 20, 1)])
    for ours, theirs in zip(*tables, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4)


@pytest.mark.parametrize("n", [50, 400])
def test_the_scan(device, n):
    x = layout("random", n)
    y = wave(x)
    results = [fit(HatGP(x, y).to(place)).log_likelihood for place in ("cpu", device)]
    assert results[0] == pytest.approx(results[1], abs=0.01)


def test_several_dimensions(device):
    x = torch.rand(40, 3, dtype=torch.float64)
    assert_close(lengthscale_bound(x.to(device)).cpu(), lengthscale_bound(x))
    model = Tutorial(x, wave(9 * x.sum(-1)), ScaleKernel(HatKernel(ard_num_dims=3)))
    expected = deformation(model).ratio
    assert deformation(model.to(device)).ratio == pytest.approx(expected)


@pytest.mark.parametrize("name", MODELS)
def test_saved_models_cross_devices(device, name):
    (model, _), fresh = load(name), MODELS[name]()
    expected = predict(load(name)[0])
    assert_close(predict(model.to(device)).cpu(), expected, 1e-7)
    fresh.load_state_dict(model.state_dict())
    assert_close(predict(fresh), expected, 1e-7)


@simulated
def test_a_long_hat_sends_only_integers_to_the_host():
    x = layout("unsorted", 3000)
    with remote.Traffic() as traffic:
        model = make(x, wave(x), 300.0).to(remote.device())
        log_likelihood(model).backward()
        deformation(model)
    assert not any(dtype.is_floating_point for dtype, count in traffic.to_host if count > 20)


@pytest.mark.parametrize("lengthscale", [220.0, 3300.33])
@pytest.mark.parametrize("name", LAYOUTS)
def test_variances_at_coinciding_times_need_no_pivot_at_a_time(device, name, lengthscale):
    x = layout(name, 2000)
    model, queries = make(x, wave(x), lengthscale), torch.cat([x, x + lengthscale, x + 0.55])
    expected = model.eval()(queries).variance, deformation(model).ratio
    moved = copy.deepcopy(model).to(device)
    with patch("gpytorch_hat._elimination.device._gth_factor", side_effect=AssertionError):
        found = moved(queries.to(device)).variance.cpu(), deformation(moved).ratio
    assert_close(found, expected, 1e-8 if name == "unix" else 1e-9)


def test_variances_without_noise(device):
    x = layout("random", 700)
    model = make(x, wave(x), 250.0, noise=torch.full_like(x, 1.0))
    model.likelihood.noise_covar.noise = 0 * x
    queries = torch.cat([x[:50], x + 0.3])
    with gpytorch.settings.min_variance(double_value=0):
        expected = model.eval()(queries).variance
        assert_close(model.to(device)(queries.to(device)).variance.cpu(), expected, 1e-10)


@pytest.mark.parametrize("name", ["unsorted", "bursty", "log"])
def test_products(device, name):
    x = torch.stack([layout(name, 700), torch.randint(3, (700,))], -1)
    hats = [HatKernel(active_dims=[0]) for _ in range(2)]
    hats[0].lengthscale, hats[1].lengthscale = 9.01, 4.01
    kernel = SumKernel(
        ScaleKernel(MaternKernel(active_dims=[0]) * hats[0]),
        hats[1] * IndexKernel(3, active_dims=[1]) * RQKernel(active_dims=[0]),
        LinearKernel(active_dims=[1]),
    )
    model = Tutorial(x, wave(x[:, 0]), kernel).eval()
    for hat in hats:
        hat.raw_lengthscale_constraint.data_bound.fill_(1)
    assert_matches_twin_on(device, model.train(), x[:150] + torch.tensor([0.3, 0]), 1e-7)


@simulated
@pytest.mark.parametrize("is_product", [False, True])
@pytest.mark.parametrize("b", [3.0, 64.0])
def test_a_short_hat_waits_five_times_and_sends_no_array(b, is_product):
    x, hat = layout("unsorted", 30_000), HatKernel()
    model = Tutorial(x, wave(x), ScaleKernel(hat * MaternKernel() if is_product else hat))
    log_likelihood(model)
    hat.raw_lengthscale_constraint.data_bound.fill_(1)
    hat.lengthscale = b
    with remote.Traffic() as traffic:
        assert solver(model.to(remote.device())) == "block"
        log_likelihood(model)
        traffic.reset()
        log_likelihood(model).backward()
    assert traffic.waits <= 5
    assert traffic.launches < 800
    assert all(count <= 3 for _, count in traffic.to_host)


@simulated
def test_the_simulator_counts_hidden_waits():
    with remote.Traffic() as traffic:
        x = torch.arange(5.0, device=remote.device())
        _ = x[x > 1], x.masked_select(x > 1), x.unique_consecutive(), x[torch.arange(2)]
        torch.ones(3).to(x.device)
    assert traffic.waits == 5


@simulated
def test_a_device_without_float64_is_refused():
    x = layout("grid", 50).float()
    ready_made, own = HatGP(x, x.sin()), Tutorial(x, x.sin())
    with remote.Traffic(has_float64=False):
        for module in (ready_made, own.covar_module.base_kernel):
            with pytest.raises(TypeError, match="has no float64"):
                module.to(remote.device(), torch.float32)
            assert all(tensor.is_cpu for tensor in module.state_dict().values())
        with pytest.raises(TypeError, match="has no float64"):
            HatGP(x.to(remote.device()), x.to(remote.device()))
        with pytest.raises(TypeError, match="has no float64"):
            own.to(remote.device())
        own.cpu()
    assert ready_made.train_targets.is_cpu
    assert fit(own, "lbfgs").deformation.status == "ok"


def test_a_product_whose_support_spans_the_data(device):
    x, hat = layout("unsorted", 400), HatKernel()
    hat.lengthscale = 700.0
    model = Tutorial(x, wave(x), ScaleKernel(hat * MaternKernel()))
    log_likelihood(model)
    assert_matches_twin_on(device, model, x[:30] + 0.3)


def test_arguments_from_either_device(device):
    x = layout("random", 320)
    model = HatGP(x, wave(x))
    lengths, queries = torch.tensor([3.0, 200.0]), x[:9] + 0.3

    def results(lengths):
        errors = generalization_error(model, queries, MaternKernel().double(), 0.1)
        return lml_profile(model, lengths).total.cpu(), errors.cpu()

    expected = results(lengths)
    model.to(device)
    assert_close(results(lengths.to(device)), expected)


@pytest.mark.parametrize("method", ["adam", "scan"])
def test_numpy_data_under_a_default_device(device, method):
    x = layout("random", 40).numpy()
    y = np.sin(x / 4) + 0.1 * np.cos(x * 77)
    expected = fit(HatGP(x, y), method).log_likelihood
    with device:
        model = HatGP(x, y)
        assert fit(model, method).log_likelihood == pytest.approx(expected, abs=0.01)
        assert model(x[:9]).variance.device.type == device.type


def test_a_batch_of_dense_factors_solves_half_a_million_columns(device):
    matrix = torch.tensor([[[2.0, 1], [1, 2]], [[3, 1], [1, 1]]], dtype=torch.float64).to(device)
    rhs = torch.randn(2, 2, 530_000, dtype=torch.float64).to(device)
    solution = factorize(Covariance((DenseTerm(matrix),)), ["dense"]).solve(rhs)
    assert_close((matrix @ solution).cpu(), rhs.cpu())


def test_rounded_hats_about_a_trend_in_blocks(device, monkeypatch):
    monkeypatch.setattr(_tensors, "_BLOCK", 1000)
    operands = torch.rand(2, 30, 3), torch.rand(40, 3), 0.3 + torch.rand(2, 1, 10) / 2
    results = []
    for place in ("cpu", device):
        moved = [each.double().to(place).requires_grad_() for each in operands]
        matrix = rounded_matrix(*moved)
        gradients = torch.autograd.grad(matrix.square().sum(), moved)
        results.append([each.cpu() for each in (matrix, *gradients)])
    assert_close(*results)
