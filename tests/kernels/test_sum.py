"""SumKernel, the new kernels and components, against twins built from the formulas."""

import copy

import pytest
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import (
    AdditiveKernel,
    ConstantKernel,
    LinearKernel,
    PolynomialKernel,
    RBFKernel,
    ScaleKernel,
)
from helpers import (
    LAYOUTS,
    Tutorial,
    Twin,
    assert_close,
    assert_matches_twin,
    formula,
    layout,
    log_likelihood,
    wave,
)
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge

from gpytorch_hat import (
    FeatureKernel,
    HatKernel,
    PeriodicHatKernel,
    SumKernel,
    WienerKernel,
    components,
    deformation,
    fit,
)

pytestmark = pytest.mark.filterwarnings("ignore::gpytorch_hat.DeformationWarning")


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.at = torch.nn.Parameter(torch.tensor(20.0))

    def forward(self, x):
        return torch.cat([torch.tanh((x - self.at) / 9), torch.cos(x / 5)], -1)


def scaled(kernel, scale=0.8, lengthscale=None):
    term = ScaleKernel(kernel).double()
    term.outputscale = scale
    if lengthscale:
        kernel.lengthscale = lengthscale
    return term


TERMS = {
    "hat": lambda: scaled(HatKernel(), 1.1, 5.37),
    "long": lambda: scaled(HatKernel(), 0.6, 211.3),
    "wiener": lambda: scaled(WienerKernel(origin=17.5), 0.02),
    "constant": ConstantKernel,
    "linear": lambda: scaled(LinearKernel(), 1e-4),
    "cubic": lambda: scaled(PolynomialKernel(3), 1e-15),
    "own": lambda: scaled(FeatureKernel(Step())),
    "day": lambda: scaled(PeriodicHatKernel(24), 0.7, 3.3),
    "week": lambda: scaled(PeriodicHatKernel(168), 0.4, 100.5),
    "knots": lambda: scaled(PeriodicHatKernel(31.4, knots=12, origin=1.0), 0.7, 7.7),
    "hourly": lambda: scaled(PeriodicHatKernel(24, knots=24), 0.7, 3.3),
    "rbf": lambda: scaled(RBFKernel(), 0.5, 9.0),
    "product": lambda: scaled(HatKernel(), 1.0, 40.1) * RBFKernel(),
}
SPARSE = [
    "hat long",
    "long wiener hat",
    "wiener",
    "wiener constant",
    "linear hat",
    "hat cubic own constant",
    "day week hat",
    "knots hat",
    "hat hourly own",
    "day linear",
    "long day wiener own hat knots",
]


def build(names, n, name="grid"):
    x = layout(name, n)[torch.randperm(n)]
    model = Tutorial(x, wave(x), SumKernel(*(TERMS[name]() for name in names.split())))
    model.likelihood.noise = 0.1
    return model


def queries(n):
    return n * (1.2 * torch.rand(60, dtype=torch.float64) - 0.1)


@pytest.mark.parametrize("n", [40, 700])
@pytest.mark.parametrize("names", SPARSE)
@pytest.mark.slow
def test_structured_sums(names, n, no_dense):
    model = build(names, n)
    for points in (queries(n), queries(n).round(), queries(n).view(5, 3, 4, 1)):
        assert_matches_twin(model, points, formula(model.covar_module))


@given(
    names=st.lists(
        st.sampled_from(["hat", "long", "wiener", "constant", "own", "knots"]),
        min_size=1,
        max_size=4,
    ),
    name=st.sampled_from([name for name in LAYOUTS if name != "unix"]),
    seed=st.integers(0, 1000),
)
@pytest.mark.slow
def test_any_terms_in_any_order(names, name, seed):
    torch.manual_seed(seed)
    model = build(" ".join(names), 400, name)
    assert_matches_twin(model, queries(400), formula(model.covar_module))


@pytest.mark.parametrize("names", ["rbf hat", "wiener product", "day hat"])
@pytest.mark.slow
def test_terms_without_structure_stay_exact(names):
    model = build(names, 850, "random")
    assert_matches_twin(model, queries(850), formula(model.covar_module), 1e-7)


@pytest.mark.parametrize("names", ["hat long wiener own knots linear", "day hat"])
def test_gradients_to_the_inputs(names):
    model = build(names, 400, "random")
    x = model.train_inputs[0].requires_grad_()
    expected = Twin(model, formula(model.covar_module)).log_likelihood()
    assert_close(torch.autograd.grad(log_likelihood(model), x), torch.autograd.grad(expected, x))


@pytest.mark.parametrize("noise", [1e-2, 1e-5, 1e-10])
@pytest.mark.parametrize("names", ["hat long", "hat hourly", "wiener", "wiener constant"])
def test_many_variances_equal_few_on_a_long_series_with_little_noise(names, noise):
    model = build(names, 20_000).eval()
    model.likelihood.noise_covar.register_constraint("raw_noise", Positive())
    model.likelihood.noise = noise
    points = queries(20_000)[:12]
    many, few = (model(x).lazy_covariance_matrix.diagonal() for x in (points, points[:4]))
    assert_close(many[:4], few)


def test_batches_and_active_dims(no_dense):
    n, batch = 400, torch.Size([2])
    x = torch.stack([layout("grid", n).expand(2, n), torch.rand(2, n, dtype=torch.float64)], -1)
    kernel = SumKernel(
        ScaleKernel(LinearKernel(active_dims=[1]), batch_shape=batch),
        HatKernel(active_dims=[0], batch_shape=batch),
        ScaleKernel(PeriodicHatKernel(24, active_dims=[0], batch_shape=batch)),
    )
    kernel.kernels[1].lengthscale = torch.tensor([3.3, 70.7])
    kernel.kernels[2].base_kernel.lengthscale = torch.tensor([2.2, 14.4])
    model = Tutorial(x, wave(x.sum(-1)), kernel, batch=batch)
    assert_matches_twin(model, x[:, :30] + 1, formula(kernel))


@pytest.mark.parametrize("names", ["hat wiener own knots", "day hat linear", "rbf hat"])
def test_samples(names):
    model, points = build(names, 400).eval(), torch.arange(-3.0, 5.0).double()
    with torch.no_grad():
        mean, covariance = Twin(model, formula(model.covar_module)).posterior(points)
        draws = model(points).sample(torch.Size([4000]))
    white = torch.linalg.solve_triangular(
        torch.linalg.cholesky(covariance), (draws - mean).T, upper=False
    )
    assert white.mean(-1).abs().max() < 0.06
    assert (white.cov() - torch.eye(8)).abs().max() < 0.08


def test_fantasies_and_saving():
    model, points = build("day hat own", 400).eval(), queries(400)
    model(points)
    fantasy = model.get_fantasy_model(points[:3].round(), points[:3] / 400)
    mean, covariance = Twin(fantasy, formula(fantasy.covar_module)).posterior(points)
    assert_close((fantasy(points).mean, fantasy(points).variance), (mean, covariance.diagonal()))
    fresh = copy.deepcopy(model)
    for parameter in fresh.parameters():
        parameter.data.normal_()
    fresh.load_state_dict(model.state_dict())
    assert_close(fresh(points).mean, model(points).mean, 0)


@given(lengthscale=st.floats(0.01, 100), knots=st.sampled_from([None, 7]))
def test_the_periodic_hat_is_positive_semidefinite(lengthscale, knots):
    torch.manual_seed(0)
    kernel = PeriodicHatKernel(10, knots).double().eval()
    kernel.lengthscale = lengthscale
    assert torch.linalg.eigvalsh(kernel(50 * torch.rand(60).double()).to_dense()).min() > -1e-12


def test_the_periodic_bound_comes_from_the_phases():
    def bound(x, period):
        kernel = PeriodicHatKernel(period).initialize_from_data(x)
        return kernel.raw_lengthscale_constraint.lower_bound.item()

    assert bound(torch.tensor([2.0, 13.0, 25.0]), 10) == pytest.approx(7)
    assert bound(5 * torch.arange(500), 24) == pytest.approx(1)
    assert bound(torch.arange(50_000).double() / 12, 24) == pytest.approx(1 / 12)


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("n", [40, 700])
@pytest.mark.parametrize(
    "names", ["hat", "day hat own knots", "wiener hat linear", "rbf hat constant"]
)
def test_components(names, n, stock):
    model, points = build(names, n), queries(n).unsqueeze(-1)
    if stock:
        model.covar_module = AdditiveKernel(*model.covar_module.kernels)
    parts, twin = components(model, points), Twin(model, formula(model.covar_module))
    total = parts.prior_mean + sum(term.mean for term in parts.terms)
    assert_close(total, twin.posterior(points)[0])
    for term, kernel in zip(parts.terms, model.covar_module.kernels, strict=True):
        cross = twin.whiten(formula(kernel)(twin.x, points))
        assert term.kernel is getattr(kernel, "base_kernel", kernel)
        assert_close(term.mean, (cross.T @ twin.whiten(twin.residual)).squeeze(-1))
        assert_close(
            term.variance, formula(kernel)(points, points).diagonal() - cross.square().sum(0)
        )
        if isinstance(term.kernel, FeatureKernel):
            features = term.kernel.features(points)
            assert_close(features @ term.weight_mean, term.mean)
            assert_close((features @ term.weight_covariance @ features.T).diagonal(), term.variance)


def test_the_posterior_mean_is_kernel_ridge_regression():
    model, points = build("hat day linear", 500).eval(), queries(500).unsqueeze(-1)
    x, kernel = model.train_inputs[0], formula(model.covar_module)
    with torch.no_grad():
        ridge = KernelRidge(alpha=model.likelihood.noise.item(), kernel="precomputed")
        expected = ridge.fit(kernel(x, x), model.train_targets).predict(kernel(points, x))
        assert_close(model(points).mean, torch.from_numpy(expected))


@pytest.mark.slow
def test_fit_separates_two_hats():
    x = layout("grid", 3000)
    truth = SumKernel(scaled(HatKernel(), 1.0, 6.5), scaled(HatKernel(), 4.0, 300.5)).eval()
    with torch.no_grad():
        y = truth(x).evaluate_kernel().zero_mean_mvn_samples(1)[0] + 0.1 * torch.randn(3000)
    model = Tutorial(x, y, SumKernel(ScaleKernel(HatKernel()), ScaleKernel(HatKernel())))
    planted = Tutorial(x, y, truth)
    planted.likelihood.noise = 0.01
    assert fit(model).log_likelihood > log_likelihood(planted) - 1
    short = min(term.base_kernel.lengthscale.item() for term in model.covar_module.kernels)
    assert short == pytest.approx(6.5, abs=0.3)
    assert deformation(model).status == "ok"


def test_bad_arguments():
    with pytest.raises(TypeError, match="separate arguments"):
        SumKernel([HatKernel()])
    with pytest.raises(ValueError, match="period must be positive"):
        PeriodicHatKernel(0)
    for kernel in (WienerKernel(), PeriodicHatKernel(2).eval()):
        with pytest.raises(ValueError, match="one column"):
            kernel(torch.rand(4, 2)).to_dense()
    with pytest.raises(ValueError, match=r"\(4, 1\) became \(4,\)"):
        FeatureKernel(lambda x: x[:, 0])(torch.rand(4)).to_dense()
