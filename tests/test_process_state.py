"""Nothing of the process, and no stale cache, changes an answer."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpytorch
import pytest
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import LinearKernel, RBFKernel, ScaleKernel
from gpytorch.utils.warnings import NumericalWarning
from helpers import (
    Tutorial,
    Twin,
    assert_close,
    formula,
    layout,
    log_likelihood,
    wave,
)

import gpytorch_hat
from gpytorch_hat import (
    HatGP,
    HatKernel,
    SumKernel,
    average,
    components,
    deformation,
    fit,
    generalization_error,
    lml_profile,
)


@pytest.fixture
def frozen_process(monkeypatch):
    """Fail on any switch of a GPyTorch setting, the warning filters or the random state."""

    def refuse(*args, **kwargs):
        raise AssertionError("changed the state of the process")

    for name in gpytorch.settings.__all__:
        monkeypatch.setattr(getattr(gpytorch.settings, name), "__enter__", refuse, raising=False)
    monkeypatch.setattr("torch.set_rng_state", refuse)


def test_the_source_enters_no_context_of_the_process():
    pattern = re.compile(r"with .*settings\.|catch_warnings|fork_rng|sys\.modules")
    sources = Path(gpytorch_hat.__file__).parent.rglob("*.py")
    lines = [line for path in sources for line in path.read_text().splitlines()]
    assert [line for line in lines if pattern.search(line) and "`with" not in line] == []


@pytest.mark.parametrize("n", [50, 900])
@pytest.mark.slow
def test_hatgp_switches_nothing(n, frozen_process):
    x = layout("grid", n)
    model = HatGP(x, wave(x), [24])
    log_likelihood(model).backward()
    fit(model, "lbfgs")
    reading = model.likelihood(model(x[:20] + 0.5))
    assert reading.log_prob(reading.sample()).isfinite()
    assert model.get_fantasy_model([3.5], [1.0])([3.5]).variance < model([3.5]).variance
    assert len(components(model, x[:20]).terms) == 3
    assert average(model, samples=1)(x[:3]).mean.isfinite().all()


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: ScaleKernel(HatKernel()),
        lambda: ScaleKernel(RBFKernel()),
        lambda: ScaleKernel(HatKernel()) + LinearKernel(),
        lambda: ScaleKernel(RBFKernel() * HatKernel()),
        lambda: SumKernel(RBFKernel() * HatKernel(), RBFKernel()),
    ],
)
@pytest.mark.slow
def test_fit_and_diagnostics_switch_nothing_and_stay_exact(kernel, frozen_process, monkeypatch):
    x = layout("random", 850)
    model, queries = Tutorial(x, wave(x), kernel()), x[:20] + 0.3
    result = fit(model, "lbfgs", callback=lambda model: True)
    variance = generalization_error(model, queries)
    hat = next(each for each in model.modules() if getattr(each, "has_lengthscale", False))
    profile = lml_profile(model, hat.lengthscale[0].detach(), kernel=hat)
    monkeypatch.undo()
    twin = Twin(model, formula(model.covar_module))
    assert_close([result.log_likelihood, profile.total.item()], [twin.log_likelihood().item()] * 2)
    assert_close(variance, twin.posterior(queries)[1].diagonal(), 1e-6)


@pytest.mark.parametrize("build", [HatGP, Tutorial])
@pytest.mark.slow
def test_threads_give_the_serial_results(build):
    inputs = [layout("random", 60 + 70 * k) for k in range(12)]
    series = [(x, wave(x)) for x in inputs]

    def run(pair):
        model = build(*pair)
        result = fit(model, "lbfgs")
        posteriors = [model(pair[0][:30] + k / 10) for k in range(10)]
        return result.deformation.ratio, [(each.mean, each.variance) for each in posteriors]

    serial, filters = list(map(run, series)), list(warnings.filters)
    # GPyTorch switches these two when a user's own model predicts, and its threads race.
    with (
        gpytorch.settings.lazily_evaluate_kernels(True),
        gpytorch.settings.cg_tolerance(1),
        ThreadPoolExecutor(4) as pool,
    ):
        assert_close(list(pool.map(run, series)), serial, 1e-6)
    assert warnings.filters == filters


@pytest.mark.parametrize("build", [HatGP, Tutorial])
def test_another_threads_settings_change_no_fit(build):
    x = layout("random", 400)
    y = wave(x)
    expected = fit(build(x, y), "lbfgs")
    with (
        gpytorch.settings.lazily_evaluate_kernels(False),
        gpytorch.settings.skip_posterior_variances(),
        gpytorch.settings.prior_mode(),
        gpytorch.settings.fast_computations(False, False, False),
    ):
        assert fit(build(x, y), "lbfgs") == expected


class Deep(Tutorial):
    def __init__(self, x, y):
        super().__init__(x, y)
        self.mean_module = gpytorch.means.LinearMean(1).double()
        self.warp = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(1, 1)).double()

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(self.warp(x)))


@pytest.mark.parametrize("shape", [(1,), (20,), (3, 2, 1)])
@pytest.mark.parametrize("n", [30, 400])
@pytest.mark.parametrize("build", [HatGP, lambda x, y: HatGP(x, y, [24]), Tutorial, Deep])
def test_every_parameter_refreshes_the_caches(build, n, shape):
    x = layout("random", n)
    y, queries = wave(x), n * torch.rand(shape, dtype=torch.float64)
    model, fresh = build(x, y).eval(), build(x, y)
    model(queries)
    for parameter in model.parameters():
        parameter.data += 0.5
        fresh.load_state_dict(model.state_dict())
        a, b = model(queries), fresh.eval()(queries)
        assert_close((a.mean, a.variance), (b.mean, b.variance))


def test_a_users_mean_gives_the_twins_answer_and_gradients():
    x = layout("random", 50)
    model, queries = Deep(x, wave(x)).eval(), x[:5, None] + 0.3
    with gpytorch.settings.detach_test_caches(False):
        mean = model(queries).mean
    kernel, inputs = formula(model.covar_module), model.warp(x[:, None])
    noisy = kernel(inputs, inputs) + model.likelihood.noise * torch.eye(50)
    weights = torch.linalg.solve(noisy, model.train_targets - model.mean_module(x[:, None]))
    expected = model.mean_module(queries) + kernel(model.warp(queries), inputs) @ weights
    parameters = list(model.parameters())
    assert_close(
        *([each, *torch.autograd.grad(each.sum(), parameters)] for each in (mean, expected))
    )


def test_diagnosing_a_model_with_dropout_draws_no_random_number():
    x = layout("random", 50)
    model, state = Deep(x, wave(x)), torch.get_rng_state()
    deformation(model)
    assert torch.equal(state, torch.get_rng_state())


class Jittered(Tutorial):
    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x).add_jitter(1e-3))


class TestStockWrappers:
    def spreads(self, model):
        x = model.train_inputs[0][:30] + 0.3
        log_likelihood(model)
        kernel, jitter = formula(model.covar_module), 1e-3 * isinstance(model, Jittered)
        twin = Twin(
            model, lambda a, b: kernel(a, b) + (jitter * torch.eye(len(a)) if a is b else 0)
        )
        expected = twin.posterior(x)[1].diagonal()
        assert_close(generalization_error(model, x), expected)
        return model.eval()(x).variance, expected

    @pytest.mark.filterwarnings("error::gpytorch.utils.warnings.NumericalWarning")
    @pytest.mark.parametrize(
        ("build", "kernel"),
        [
            (Tutorial, lambda: HatKernel() + ScaleKernel(HatKernel())),
            (Jittered, HatKernel),
            (Jittered, lambda: SumKernel(ScaleKernel(HatKernel()))),
        ],
    )
    def test_exact_where_a_hook_allows(self, build, kernel, no_dense):
        x = layout("random", 1200)
        assert_close(*self.spreads(build(x, wave(x), kernel())))

    @pytest.mark.parametrize(
        ("build", "kernel"),
        [
            (Tutorial, lambda: ScaleKernel(HatKernel()) + ScaleKernel(HatKernel())),
            (Jittered, lambda: ScaleKernel(HatKernel())),
        ],
    )
    def test_otherwise_one_warning(self, build, kernel):
        x = layout("random", 1200)
        with pytest.warns(NumericalWarning, match="SumKernel") as caught:
            self.spreads(build(x, wave(x), kernel()))
        assert len(caught) == 1


def test_a_column_of_targets_is_named_wherever_it_can_be_seen():
    x = layout("random", 40)
    y = wave(x).unsqueeze(-1)
    ready, bare = HatGP(x, y), Tutorial(x, y, HatKernel())
    for attempt in (
        lambda: gpytorch.ExactMarginalLogLikelihood(ready.likelihood, ready)(ready(x), y),
        lambda: log_likelihood(bare),
        lambda: Tutorial(x, y).eval()(x[:3]),
        lambda: gpytorch_hat.DeformationMonitor(Tutorial(x, y)),
    ):
        with pytest.raises(ValueError, match=r"targets have shape \(40, 1\)"):
            attempt()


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
