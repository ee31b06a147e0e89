"""Inputs that break other Gaussian-process libraries, each with its right answer."""

import gpytorch
import pytest
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import ScaleKernel
from gpytorch.utils.warnings import NumericalWarning
from helpers import (
    LAYOUTS,
    Tutorial,
    Twin,
    assert_close,
    assert_matches_twin,
    layout,
    log_likelihood,
    make,
    wave,
)
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_hat import (
    DeformationMonitor,
    HatGP,
    HatKernel,
    RoundedHatKernel,
    SumKernel,
    WendlandKernel,
    average,
    components,
    deformation,
    fit,
    generalization_error,
)

KERNELS = {
    "hat": HatKernel,
    "rounded": RoundedHatKernel,
    "wendland": lambda **options: WendlandKernel(2, **options),
}


@given(
    name=st.sampled_from(LAYOUTS),
    n=st.sampled_from([2, 30, 301, 450]),
    model_batch=st.sampled_from([(), (1,), (2,), (2, 1), (2, 2)]),
    shared=st.booleans(),
    log_lengthscale=st.floats(-1, 3),
    log_scale=st.floats(-4, 4),
    log_noise=st.floats(-3, 1),
    seed=st.integers(0, 1000),
)
def test_any_batch_scale_and_noise(
    name, n, model_batch, shared, log_lengthscale, log_scale, log_noise, seed
):
    torch.manual_seed(seed)
    count, scale = torch.Size(model_batch).numel(), 10**log_scale
    x = torch.stack([layout(name, n) for _ in range(count)]).view(*model_batch, n, 1)
    model = Tutorial(
        x.view(-1, n, 1)[0] if shared else x, scale**0.5 * wave(x[..., 0]), batch=model_batch
    )
    model.likelihood.noise_covar.register_constraint("raw_noise", gpytorch.constraints.Positive())
    model.covar_module.base_kernel.initialize_from_data([0.0, 1e-3])
    model.covar_module.base_kernel.lengthscale = 10**log_lengthscale * (
        1 + torch.rand(count).double()
    )
    model.covar_module.outputscale, model.likelihood.noise = scale, scale * 10**log_noise
    assert_matches_twin(
        model, x.min() + n * torch.rand(3, *[1] * len(model_batch), 11, 1).double(), tolerance=1e-7
    )


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("n", [200, 900])
def test_unix_times_equal_times_from_zero(kernel, n):
    x, queries = layout("grid", n), torch.arange(40).double() * 2.25
    y, results = wave(x), []
    for origin in (0, 1.7e9):
        model = Tutorial(origin + x, y, ScaleKernel(KERNELS[kernel]()))
        model.covar_module.base_kernel.lengthscale = 2.5
        value, posterior = log_likelihood(model), model.eval()(origin + queries)
        results.append([value, posterior.mean, posterior.variance])
    assert_close(*results, 1e-10)


@pytest.mark.parametrize("seed", range(5))
def test_float32_needs_no_jitter(seed):
    torch.manual_seed(seed)
    x = 700 * torch.rand(700)
    model = make(x, wave(x), 3.0, noise=0.01)
    assert abs(log_likelihood(model) - Twin(model).log_likelihood()) < 700 * 1e-5


@pytest.mark.parametrize("kernel", KERNELS)
def test_no_setting_changes_an_answer_or_a_report(kernel):
    x = layout("random", 801)
    model, state = Tutorial(x, wave(x), ScaleKernel(KERNELS[kernel]())), torch.get_rng_state()

    def answers():
        value = log_likelihood(model.train())
        return value, model.eval()(x[:50] + 0.1).variance, deformation(model).ratio

    expected = answers()
    with gpytorch.settings.fast_pred_var(), gpytorch.settings.max_cholesky_size(0):
        assert_close(answers(), expected, 0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("build", [HatGP, Tutorial])
def test_a_default_fit_is_good_in_any_unit(build):
    x = layout("grid", 60)
    for x_unit, y_unit in ((1, 1), (3600, 1), (1e-4, 1e3)):
        model = build(x * x_unit, y_unit * (x / 4).sin())
        assert fit(model).deformation.status == "ok"
        assert_close(
            model((x[:-1] + 0.5) * x_unit).mean / y_unit, ((x[:-1] + 0.5) / 4).sin(), 0.012
        )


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


def test_a_masked_likelihood_that_gpytorch_would_estimate_is_not_silent():
    x = layout("grid", 801)
    with (
        gpytorch.settings.observation_nan_policy("mask"),
        pytest.warns(NumericalWarning, match="CG"),
    ):
        log_likelihood(Tutorial(x, wave(x)))


@pytest.mark.parametrize("n", [60, 600])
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


@pytest.mark.parametrize("n", [1, 5, 400])
def test_equal_inputs_evaluate_but_give_no_bound(n):
    x = torch.full((n,), 3.0, dtype=torch.float64)
    model = Tutorial(x, wave(x))
    assert_matches_twin(model, torch.linspace(2, 4, 20).double())
    with pytest.raises(ValueError, match="two distinct points"):
        fit(model)


@pytest.mark.parametrize("n", [30, 400])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_every_interface_refuses_a_query_that_is_not_finite(n, bad):
    x = layout("grid", n)
    model = HatGP(x, wave(x), periods=[8]).eval()
    averaged = average(HatGP(x, wave(x)), samples=1)
    for function in (
        model,
        averaged,
        lambda points: components(model, points),
        lambda points: generalization_error(model, points),
        lambda points: generalization_error(model, points, HatKernel().double()),
    ):
        for points in ([1.0, 2.0, bad, 4.0], [bad]):
            with pytest.raises(ValueError, match="finite"):
                function(points)


@pytest.mark.parametrize("kernel", KERNELS)
def test_batches_index_like_dense_matrices(kernel):
    covariance = KERNELS[kernel](batch_shape=torch.Size([2]), active_dims=[1]).double()
    x = torch.rand(2, 3, dtype=torch.float64)
    dense = covariance(x).to_dense()
    assert_close(covariance(x)[1].to_dense(), dense[1])
    assert_close(covariance(x, diag=True), dense.diagonal(0, -2, -1))
    assert_close(covariance[1](x).to_dense(), dense[1])


@pytest.mark.parametrize("n", [30, 400])
@pytest.mark.parametrize("m", [1, 20])
def test_any_hyperparameter_set_in_eval_mode_takes_effect(n, m):
    x = layout("random", n)
    y = wave(x)
    model, fresh = (
        Tutorial(x, y, SumKernel(ScaleKernel(HatKernel()), HatKernel())) for _ in range(2)
    )
    model.eval()(x[:m] + 0.1)
    for parameter in model.parameters():
        parameter.data += 0.5
        fresh.load_state_dict(model.state_dict())
        a, b = model(x[:m] + 0.1), fresh.eval()(x[:m] + 0.1)
        assert_close((a.mean, a.variance), (b.mean, b.variance))


def test_a_state_under_another_constraint_is_converted_or_refused():
    source = HatKernel(lengthscale_constraint=Interval(1, 1000))
    source.lengthscale = 100.0
    other = HatKernel(lengthscale_constraint=Interval(1, 20))
    other.load_state_dict(source.state_dict())
    assert other.lengthscale.item() == pytest.approx(100)
    for target in (
        HatKernel(),
        HatKernel(lengthscale_constraint=gpytorch.constraints.GreaterThan(1)),
    ):
        with pytest.raises(RuntimeError, match="another constraint"):
            target.load_state_dict(source.state_dict())


def test_lbfgs_without_a_line_search_does_not_break_the_monitor():
    x = layout("random", 80)
    model = Tutorial(x, 1e3 * wave(x))
    monitor = DeformationMonitor(model, every=1)
    model.covar_module.raw_outputscale.data.fill_(torch.nan)
    with pytest.warns(Warning, match="cannot be evaluated") as caught:
        for _ in range(30):
            monitor()
    assert len(caught) == 1
    assert fit(model).deformation.status == "ok"


def test_a_request_too_large_for_memory_is_refused_at_once():
    x = layout("random", 2000)
    model, queries = HatGP(x, wave(x)).eval(), 2000 * torch.rand(1_000_000).double()
    latent = model(queries)
    for request in (
        lambda: latent.covariance_matrix,
        lambda: model.likelihood(latent).covariance_matrix,
        lambda: latent.rsample(base_samples=torch.zeros(1, 1_000_000)),
        lambda: latent.log_prob(queries),
        lambda: latent.scale_tril,
        lambda: model.covar_module(queries).to_dense(),
    ):
        with pytest.raises(
            MemoryError, match=r"1,000,000 x 1,000,000 matrix of 8,000.0 GB.*(variance|sparse)"
        ):
            request()
