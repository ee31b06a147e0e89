"""The tutorial model against its dense twin."""

import gpytorch
import pytest
import torch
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
from linear_operator.utils.errors import NanError, NotPSDError

from gpytorch_hat import (
    HatGP,
    HatKernel,
    fit,
)

SIZES = [40, 900]  # One for the dense solver, one for the sparse.


def around(x, m=120):
    span = x.max() - x.min()
    return torch.cat([x.min() + span * (1.2 * torch.rand(m, dtype=x.dtype) - 0.1), x[:5]])


@pytest.mark.parametrize("lengthscale", [0.4, 3.0, 31.7, 400.0, 2e4])
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("n", SIZES)
def test_layouts(n, name, lengthscale, no_dense):
    x = layout(name, n)
    # Off the kinks, where the two sides may pick different slopes.
    assert_matches_twin(make(x, wave(x), lengthscale * 1.0001), around(x))


@given(
    name=st.sampled_from(LAYOUTS),
    n=st.integers(1, 700),
    log_lengthscale=st.floats(-2, 4),
    log_unit=st.floats(-6, 6),
    log_noise=st.floats(-3, 2),
    seed=st.integers(0, 1000),
)
@pytest.mark.slow
def test_any_layout_unit_and_noise(name, n, log_lengthscale, log_unit, log_noise, seed):
    torch.manual_seed(seed)
    x, unit = layout(name, n), 10**log_unit
    noise = 10**log_noise * (0.5 + torch.rand(n, dtype=torch.float64))
    model = make(x * unit, wave(x), 1.0137 * 10**log_lengthscale * unit, noise)
    assert_matches_twin(model, around(x) * unit)


@pytest.mark.parametrize("n", SIZES)
def test_gradients_to_inputs_targets_and_noise(n):
    x = layout("unsorted", n).requires_grad_()
    y = wave(x).detach().requires_grad_()
    noise = (0.1 + torch.rand(n, dtype=torch.float64)).requires_grad_()
    model = make(x, y, 7.3, noise)
    assert_close(
        torch.autograd.grad(log_likelihood(model), (x, y, noise)),
        torch.autograd.grad(Twin(model).log_likelihood(), (x, y, noise)),
    )


@pytest.mark.parametrize("m", [3, 200])
@pytest.mark.parametrize("n", SIZES)
def test_gradients_of_predictions(n, m):
    x = layout("random", n)
    model, queries = make(x, wave(x), 7.3).eval(), around(x, m)[:m].requires_grad_()
    weights = torch.randn(m, dtype=torch.float64)

    def gradients(mean, variance, inputs):
        return torch.autograd.grad((mean + variance) @ weights, inputs)

    inputs = (queries, *model.parameters())
    mean, covariance = Twin(model).posterior(queries)
    expected = gradients(mean, covariance.diagonal(), inputs)
    posterior = model(queries)
    assert_close(gradients(posterior.mean, posterior.variance, queries)[0], expected[0])
    with gpytorch.settings.detach_test_caches(False):
        posterior = model(queries)
        assert_close(gradients(posterior.mean, posterior.variance, inputs), expected)


@pytest.mark.parametrize("spacing", [1.0, 0.1])
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_gradient_at_a_kink_lies_between_the_slopes(spacing, steps):
    x = layout("grid", 400)
    y = wave(x)

    def slope(lengthscale):
        model = make(x * spacing, y, lengthscale)
        kernel = model.covar_module.base_kernel
        (by_raw,) = torch.autograd.grad(log_likelihood(model), kernel.raw_lengthscale)
        (chain,) = torch.autograd.grad(kernel.lengthscale, kernel.raw_lengthscale)
        return (by_raw / chain).item()

    low, high = sorted(slope(steps * spacing * (1 + shift)) for shift in (-1e-9, 1e-9))
    slack = 1e-6 * (abs(low) + abs(high))
    assert low - slack <= slope(steps * spacing) <= high + slack


@pytest.mark.parametrize("shared_inputs", [True, False])
@pytest.mark.parametrize("n", SIZES)
@pytest.mark.slow
def test_batches(n, shared_inputs, no_dense):
    x = torch.stack([layout(name, n) for name in ("unsorted", "bursty", "random")]).unsqueeze(-1)
    y = wave(x.squeeze(-1))
    model = Tutorial(x[0] if shared_inputs else x, y, batch=[3])
    model.covar_module.base_kernel.lengthscale = torch.tensor([100.5, 150.5, 3000.0])
    assert_matches_twin(model, n * torch.rand(2, 1, 15, 1, dtype=torch.float64))


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.slow
def test_batches_of_queries(n):
    x = layout("random", n)
    assert_matches_twin(make(x, wave(x), 9.1), n * torch.rand(40, 2, 3, 1, dtype=torch.float64))


def test_several_dimensions_stay_exact_beyond_the_cholesky_limit():
    x = torch.rand(850, 3, dtype=torch.float64)
    model = Tutorial(x, wave(10 * x.sum(-1)), ScaleKernel(HatKernel(ard_num_dims=3)))
    assert_matches_twin(model, torch.rand(100, 3, dtype=torch.float64))


@pytest.mark.parametrize("n", [40, 700])
def test_float32_is_solved_in_float64(n):
    x = layout("unsorted", n).float()
    assert_matches_twin(make(x, wave(x), 3.0, noise=0.01), around(x), tolerance=2e-4)


@pytest.mark.parametrize("n", SIZES)
def test_integer_timestamps(n):
    x = 1_700_000_000 + 60 * torch.arange(n)
    model = make(x, wave(torch.arange(n).double()), 150.0)
    assert_matches_twin(model, x[::7] + 13)


@pytest.mark.slow
def test_settings_change_nothing_and_no_randomness_is_used(no_dense):
    x = layout("random", 3000)
    model, queries = make(x, wave(x), 12.0), around(x)
    state = torch.get_rng_state()
    with gpytorch.settings.fast_pred_var(), gpytorch.settings.max_cholesky_size(0):
        assert_matches_twin(model, queries)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("n", SIZES)
def test_samples_have_the_posterior_moments(n, noisy, no_dense):
    x = layout("unsorted", n)
    model, queries = make(x, wave(x), 6.0).eval(), torch.linspace(-4, 6, 12, dtype=torch.float64)
    with torch.no_grad():
        posterior = model.likelihood(model(queries)) if noisy else model(queries)
        draws = posterior.sample(torch.Size([5000]))
        mean, covariance = Twin(model).posterior(queries)
    covariance = covariance + noisy * 0.1 * torch.eye(12)
    white = torch.linalg.solve_triangular(
        torch.linalg.cholesky(covariance), (draws - mean).T, upper=False
    )
    assert white.mean(-1).abs().max() < 0.06
    assert (white.cov() - torch.eye(12)).abs().max() < 0.08


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("n", SIZES)
def test_fantasies(n, fixed, no_dense):
    x = layout("unsorted", n + 6)
    y, queries = wave(x), around(x)
    noise = 0.1 + torch.rand(n + 6, dtype=torch.float64)
    model = make(x[:n], y[:n], 8.2, noise[:n] if fixed else 0.1).eval()
    model(queries)
    targets = torch.stack([y[n:], -y[n:]])
    kwargs = {"noise": noise[n:]} if fixed else {}
    posterior = model.get_fantasy_model(x[n:], targets, **kwargs)(queries)
    for k in range(2):
        whole = make(x, torch.cat([y[:n], targets[k]]), 8.2, noise if fixed else 0.1)
        mean, covariance = Twin(whole).posterior(queries)
        assert_close(posterior.mean[k], mean)
        assert_close(posterior.variance[k], covariance.diagonal())


def test_a_fantasy_model_is_independent_of_its_parent():
    x = layout("random", 50)
    model, queries = make(x, wave(x), 8.2).eval(), around(x)
    model(queries)
    fantasy = model.get_fantasy_model(x[:2] + 0.5, x[:2])
    before = fantasy(queries).mean
    model.covar_module.base_kernel.lengthscale = 20.0
    model.mean_module.constant = 3.0
    assert_close(fantasy(queries).mean, before)


@pytest.mark.parametrize("n", SIZES)
def test_hyperparameters_set_in_eval_mode_take_effect(n):
    x = layout("random", n)
    model, queries = make(x, wave(x), 9.0).eval(), around(x)
    model(queries)
    model.covar_module.base_kernel.lengthscale = 20.0
    model.likelihood.noise = 0.7
    model.mean_module.constant = -1.0
    mean, covariance = Twin(model).posterior(queries)
    assert_close(model(queries).mean, mean)
    assert_close(model(queries).variance, covariance.diagonal())


@pytest.mark.parametrize("policy", ["mask", "fill"])
@pytest.mark.parametrize("n", SIZES)
def test_missing_targets(n, policy):
    x = layout("grid", n)
    y, queries = wave(x), around(x)
    y[8:13] = torch.nan
    seen = ~y.isnan()
    mean, covariance = Twin(make(x[seen], y[seen], 2.0)).posterior(queries)
    model = make(x, y, 2.0).eval()
    with gpytorch.settings.observation_nan_policy(policy):
        posterior = model(queries)
    assert_close(posterior.mean, mean)
    assert_close(posterior.variance, covariance.diagonal())
    with pytest.raises(ValueError, match=r"targets must be finite.*index \(8,\)"):
        model(queries)


@pytest.mark.parametrize("lengthscale", [5.0, 200.0])
def test_inference_mode(lengthscale):
    x = layout("unsorted", 900)
    model, queries = make(x, wave(x), lengthscale), around(x)
    twin = Twin(model)
    with torch.inference_mode():
        assert_close(log_likelihood(model), twin.log_likelihood())
        assert_close(model.eval()(queries).variance, twin.posterior(queries)[1].diagonal())


def test_one_sample_at_a_noiseless_observation():
    x = layout("random", 60)
    model = HatGP(x, wave(x), noise=0).eval()
    assert_close(model(x[:, None, None]).sample()[:, 0], model.train_targets, 1e-6)


@pytest.mark.parametrize("gap", [1e-3, 1e-7, 1e-11])
def test_a_short_hat_keeps_its_digits_at_near_repeats_without_noise(gap):
    """The pairs are independent, so the determinant has a closed form."""
    x = 10 * layout("grid", 400)
    x = torch.cat([x, x + gap])
    kernel = HatKernel().double().eval()
    kernel.lengthscale = 2.0
    share = (x[400:] - x[:400]) / kernel.lengthscale.item()
    assert_close(kernel(x).evaluate_kernel().logdet(), (share * (2 - share)).log().sum(), 1e-11)


def test_skipping_the_variance():
    x = layout("random", 50)
    model, queries = make(x, wave(x), 9.0).eval(), around(x)
    with gpytorch.settings.skip_posterior_variances():
        posterior = model(queries)
    assert_close(posterior.mean, Twin(model).posterior(queries)[0])
    assert not posterior.covariance_matrix.any()


@pytest.mark.parametrize("n", [100, 2000])
@pytest.mark.slow
def test_many_queries_need_no_square_matrix(n):
    x = layout("random", n)
    model = make(x, wave(x), 9.0).eval()
    queries = torch.rand(600_000, dtype=torch.float64) * n
    posterior = model(queries)
    mean, covariance = Twin(model).posterior(queries[::5000])
    assert_close(posterior.mean[::5000], mean)
    assert_close(posterior.variance[::5000], covariance.diagonal())
    with pytest.raises(MemoryError, match=r"600,000 x 600,000 .* `variance`"):
        posterior.covariance_matrix  # noqa: B018


@pytest.mark.parametrize("n", SIZES)
class TestErrors:
    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_bad_queries(self, n, bad):
        x = layout("random", n)
        model = Tutorial(x, wave(x), ScaleKernel(HatKernel(active_dims=[0]))).eval()
        with pytest.raises(ValueError, match="inputs must be finite"):
            model(torch.tensor([1.0, bad], dtype=torch.float64))
        assert model.covar_module.active_dims.tolist() == [0]

    def test_bad_inputs(self, n):
        x = layout("random", n)
        y, x[3] = wave(x), torch.inf
        with pytest.raises(ValueError, match=r"inputs must be finite.*inf at index \(3, 0\)"):
            log_likelihood(Tutorial(x, y))

    def test_bad_targets(self, n):
        x = layout("random", n)
        with pytest.raises(ValueError, match=r"targets.*must be finite"):
            log_likelihood(Tutorial(x, x / 0))

    def test_singular(self, n):
        x = layout("repeated", n)
        with pytest.raises(NotPSDError, match="Repeated inputs need noise"):
            HatKernel().double()(x).evaluate_kernel().solve(x)

    def test_mismatched_shapes(self, n):
        x = layout("random", n)
        with pytest.raises(RuntimeError, match=f"needs {n} rows"):
            HatKernel().double()(x).evaluate_kernel().solve(x[1:])

    def test_diverged(self, n):
        x = layout("random", n)
        model = make(x, wave(x), 9.0)
        model.covar_module.base_kernel.raw_lengthscale.data.fill_(torch.nan)
        with pytest.raises(NanError, match="diverged"):
            log_likelihood(model)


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
@pytest.mark.slow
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


@pytest.mark.parametrize("seed", range(5))
def test_float32_needs_no_jitter(seed):
    torch.manual_seed(seed)
    x = 700 * torch.rand(700)
    model = make(x, wave(x), 3.0, noise=0.01)
    assert abs(log_likelihood(model) - Twin(model).log_likelihood()) < 700 * 1e-5


def test_a_masked_likelihood_that_gpytorch_would_estimate_is_not_silent():
    x = layout("grid", 801)
    with (
        gpytorch.settings.observation_nan_policy("mask"),
        pytest.warns(NumericalWarning, match="CG"),
    ):
        log_likelihood(Tutorial(x, wave(x)))


@pytest.mark.parametrize("n", [1, 5, 400])
def test_equal_inputs_evaluate_but_give_no_bound(n):
    x = torch.full((n,), 3.0, dtype=torch.float64)
    model = Tutorial(x, wave(x))
    assert_matches_twin(model, torch.linspace(2, 4, 20).double())
    with pytest.raises(ValueError, match="two distinct points"):
        fit(model)
