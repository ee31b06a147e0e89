"""Any kernel times a compact one, on the band and the block solver, against the dense twin."""

import gpytorch
import pytest
import torch
from gpytorch import kernels
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import IndexKernel, LinearKernel, MaternKernel, RBFKernel, ScaleKernel
from helpers import (
    LAYOUTS,
    Tutorial,
    Twin,
    assert_close,
    assert_matches_twin,
    forced_solver,
    formula,
    layout,
    log_likelihood,
    wave,
)
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_hat import (
    DeformationMonitor,
    HatGP,
    HatKernel,
    PeriodicHatKernel,
    RoundedHatKernel,
    SumKernel,
    WendlandKernel,
    components,
    deformation,
    fit,
    solver,
)
from gpytorch_hat._solvers.block_plan import BlockPlan

pytestmark = pytest.mark.filterwarnings("ignore::gpytorch_hat.DeformationWarning")
TIME, TASK, PLACE = ({"active_dims": [k]} for k in range(3))


class Cauchy(kernels.Kernel):
    has_lengthscale = True

    def forward(self, a, b, diag=False, **params):
        apart = a - b if diag else a.unsqueeze(-2) - b.unsqueeze(-3)
        return 1 / (
            1
            + apart.square().sum(-1)
            / self.lengthscale[..., 0 if diag else slice(None), :1].square()
        )


def of(kernel, lengthscale):
    kernel.double().lengthscale = lengthscale
    return kernel


def hat(length):
    return of(HatKernel(**TIME), length)


TERMS = {
    "matern": lambda b: ScaleKernel(of(MaternKernel(1.5, **TIME), b / 2) * hat(b)),
    "own": lambda b: hat(b) * ScaleKernel(of(Cauchy(**TIME), b)),
    "wendland": lambda b: of(WendlandKernel(2, **TIME), b),
    "rounded": lambda b: ScaleKernel(of(RoundedHatKernel(**TIME), b)),
    "plane": lambda b: of(HatKernel(ard_num_dims=2, active_dims=[2, 0]), torch.tensor([0.7, b])),
    "tasks": lambda b: IndexKernel(3, rank=2, **TASK) * hat(b),
    "season": lambda b: of(PeriodicHatKernel(7.3, **TIME), 2.1037) * hat(b),
    "knots": lambda b: of(PeriodicHatKernel(7.3, 6, **TIME), 2.1037) * hat(b),
    "of sums": lambda b: (RBFKernel(**PLACE) + LinearKernel(**PLACE)) * (hat(b) + hat(b / 3)),
    "hat": lambda b: hat(b / 2),
    "features": lambda b: LinearKernel(**PLACE) + of(PeriodicHatKernel(24, 8, **TIME), 5.5),
}


def table(name, n):
    columns = layout(name, n), torch.randint(3, (n,)), torch.rand(n, dtype=torch.float64)
    return torch.stack(columns, -1)[torch.randperm(n)]


def build(names, n=400, b=9.0137, name="random"):
    x = table(name, n)
    model = Tutorial(x, wave(x[:, 0]), SumKernel(*(TERMS[each](b) for each in names)))
    model.likelihood.noise = 0.1
    return model


def near(model, m=60):
    x = model.train_inputs[0]
    points = x[torch.randint(len(x), (m,))].clone()
    points[:, 0] += 20 * torch.randn(m) * (torch.arange(m) % 3) + 1e4 * (torch.arange(m) == 0)
    return points


@pytest.mark.parametrize("name", ["band", "block"])
@pytest.mark.parametrize("term", [term for term in TERMS if term not in ("hat", "features")])
def test_each_term(term, name):
    model = build([term])
    assert solver(model) == "band"
    with forced_solver(name):
        assert_matches_twin(model, near(model, 200), formula(model.covar_module))


@pytest.mark.parametrize("name", ["band", "block"])
@given(
    terms=st.lists(st.sampled_from(list(TERMS)), max_size=2),
    shape=st.sampled_from(LAYOUTS),
    n=st.integers(2, 420),
    log_b=st.floats(-0.5, 2.7),
    seed=st.integers(0, 1000),
)
@pytest.mark.slow
def test_any_sum_on_any_layout(name, terms, shape, n, log_b, seed):
    torch.manual_seed(seed)
    model = build(["own", *terms], n, 1.0137 * 10**log_b, shape)
    model.train_inputs[0][:, 0] -= 1.7e9 * (shape == "unix" and "matern" in terms)  # For the twin.
    with forced_solver(name):
        assert_matches_twin(model, near(model, 200), formula(model.covar_module), 1e-7)


@pytest.mark.parametrize("name", ["band", "block"])
def test_a_learned_shear_and_the_gradients_of_predictions(name):
    class Sheared(Tutorial):
        def forward(self, x):
            return MultivariateNormal(self.mean_module(x), self.covar_module(self.warp(x)))

        def warp(self, x):
            return torch.cat([x[..., :1] + self.slope * x[..., 2:], x[..., 1:]], -1)

    def twin(a, b):
        return formula(model.covar_module)(model.warp(a), model.warp(b))

    plain = build(["own", "plane", "features"])
    model = Sheared(*plain.train_inputs, plain.train_targets, plain.covar_module)
    model.slope = torch.nn.Parameter(torch.tensor(30.0).double())
    points = near(model, 200).requires_grad_()
    with forced_solver(name), gpytorch.settings.detach_test_caches(False):
        assert_matches_twin(model, points, twin)
        posterior, (mean, covariance) = model(points), Twin(model, twin).posterior(points)
        totals = (
            posterior.mean.square() + posterior.variance,
            mean.square() + covariance.diagonal(),
        )
        assert_close(*(torch.autograd.grad(t.sum(), [points, *model.parameters()]) for t in totals))


@pytest.mark.parametrize("name", ["band", "block"])
@pytest.mark.parametrize("smooth", [MaternKernel, Cauchy])
def test_batches_of_series_and_of_queries(smooth, name):
    batch = {"batch_shape": torch.Size([2])}
    x = torch.stack([layout("unsorted", 350), layout("bursty", 350)]).unsqueeze(-1)
    taper = of(HatKernel(**batch), torch.tensor([5.3, 21.7]))
    kernel = ScaleKernel(taper * of(smooth(**batch), torch.tensor([3.0, 4.0])), **batch)
    kernel.outputscale = torch.tensor([0.5, 2.0])
    model = Tutorial(x, wave(x[..., 0]), kernel, batch=[2])
    with forced_solver(name):
        for shape in ((2, 120, 1), (3, 1, 40, 1)):
            assert_matches_twin(model, 350 * torch.rand(shape).double(), formula(kernel))


@pytest.mark.parametrize(
    "smooth",
    [
        *(lambda nu=nu: MaternKernel(nu, ard_num_dims=2) for nu in (0.5, 1.5, 2.5)),
        RBFKernel,
        kernels.RQKernel,
        kernels.PeriodicKernel,
        lambda: kernels.SpectralMixtureKernel(2, ard_num_dims=2),
        lambda: kernels.PolynomialKernel(2),
    ],
)
def test_stock_kernels(smooth, no_dense):
    x = 3 * torch.rand(350, 2, dtype=torch.float64)
    model = Tutorial(x, wave(9 * x[:, 0]), hat(0.1) * smooth())
    assert solver(model) == "band"
    assert_matches_twin(model, x[:200] + 0.01, formula(model.covar_module), 2e-6)


def test_a_kernel_that_takes_no_batch_is_solved_densely():
    class OneMatrix(kernels.Kernel):
        def forward(self, a, b, diag=False, **params):
            matrix = (-(a[:, :1] - b[:, 0]).abs()).exp()
            return matrix.diagonal() if diag else matrix

    x = layout("random", 350)
    model = Tutorial(x, wave(x), hat(9.1) * OneMatrix())
    assert solver(model) == "dense"
    assert_matches_twin(model, x[:200] + 0.1, formula(model.covar_module))


def test_the_solver_follows_the_support():
    assert [solver(build(["matern"], 2000, b)) for b in (30, 400, 1500)] == [
        "band",
        "block",
        "dense",
    ]
    model = build(["matern", "features"], 1200, 300.1)
    assert_matches_twin(model, near(model, 200), formula(model.covar_module))


def test_a_burst_widens_only_its_own_blocks():
    x = torch.cat([layout("grid", 50_000), 25_000 + torch.rand(1500)]).sort().values
    reach = torch.searchsorted(x, x + 10)
    widths = reach - torch.arange(len(x))
    plan = BlockPlan(reach, int(widths.max()), 100.0)
    assert plan.entries < 50_000 * 60 + 12 * 1600**2
    assert (reach[plan.stops[:-1] - 1].numpy() <= plan.stops[1:]).all()


@pytest.mark.parametrize("terms", [["matern"], ["tasks", "hat", "features"]])
def test_samples(terms):
    model = build(terms, name="repeated").eval()
    points = near(model, 330)
    with torch.no_grad():
        mean, covariance = Twin(model, formula(model.covar_module)).posterior(points)
        draws = torch.cat([model(points).sample(torch.Size([300])) for _ in range(8)])
    deviation = covariance.diagonal().sqrt()
    assert ((draws.mean(0) - mean) / deviation).abs().max() < 0.09
    assert ((draws.T.cov() - covariance) / deviation / deviation[:, None]).abs().max() < 0.13


def test_samples_have_the_gradient_of_the_covariance():
    kernel, x = (hat(6.5) * of(MaternKernel(), 3.0)).eval(), layout("grid", 400)[:, None]
    draws = kernel(x).evaluate_kernel().zero_mean_mvn_samples(500)
    found = torch.autograd.grad((draws[:, 2:] * draws[:, :-2]).mean(), list(kernel.parameters()))
    assert_close(
        found, torch.autograd.grad(kernel(x[:3]).to_dense()[0, 2], list(kernel.parameters())), 0.01
    )


@pytest.mark.parametrize("name", ["band", "block"])
def test_fantasies_and_components(name):
    model = build(["matern", "features", "tasks"]).eval()
    points = near(model)
    with forced_solver(name):
        model(points)
        fantasy = model.get_fantasy_model(points[:3], points[:3, 2])
        posterior, parts = fantasy(points), components(model, points)
        mean, covariance = Twin(fantasy, formula(fantasy.covar_module)).posterior(points)
        assert_close((posterior.mean, posterior.variance), (mean, covariance.diagonal()))
    twin = Twin(model, formula(model.covar_module))
    for k in (0, -1):
        kernel = formula(model.covar_module.kernels[k])
        cross = twin.whiten(kernel(twin.x, points))
        assert_close(parts.terms[k].mean, (cross.T @ twin.whiten(twin.residual))[:, 0])
        assert_close(
            parts.terms[k].variance, kernel(points, points).diagonal() - cross.square().sum(0)
        )


def test_little_noise_keeps_the_variances_digits():
    x = layout("grid", 400)
    kernel = of(WendlandKernel(3), 30.0)
    model = Tutorial(
        x,
        (x / 9).sin(),
        kernel,
        gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive()),
    )
    model.likelihood.noise = 1e-10
    many, few = (model.eval()(x[:m] + 0.5).lazy_covariance_matrix.diagonal() for m in (50, 4))
    torch.testing.assert_close(many[:4], few, rtol=1e-4, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 3600])
def test_fit_and_the_monitor_on_a_long_product(unit, no_dense):
    x, truth = layout("random", 12_000), (hat(12.0) * of(MaternKernel(1.5), 6.0)).eval()
    with torch.no_grad():
        y = truth(x[:, None]).evaluate_kernel().zero_mean_mvn_samples(1)[0] + 0.1 * torch.randn(
            12_000
        )
    model, planted = (
        Tutorial(x * unit, y, ScaleKernel(MaternKernel(1.5) * HatKernel())),
        Tutorial(x, y, truth),
    )
    planted.likelihood.noise = 0.01
    monitor = DeformationMonitor(model)
    assert fit(model, callback=monitor).log_likelihood > log_likelihood(planted) - 1
    assert monitor.history[-1].status == deformation(model).status != "underfit"


def test_hatgp_with_several_columns_is_sparse():
    x = torch.rand(8000, 2, dtype=torch.float64) * torch.tensor([1e3, 1])
    x[:, 1] = (4 * x[:, 1]).floor()
    model = HatGP(x, wave(x[:, 0]))
    assert solver(model) in ("band", "block")


@pytest.mark.parametrize("name", ["unsorted", "repeated", "bursty", "grid"])
@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, None])
def test_the_compiled_product_equals_the_general_one(nu, name):
    x, results = layout(name, 500), []
    y = wave(x)
    for solver_name in ("band", "block", "dense"):
        factors = [hat(12.0), of(MaternKernel(nu) if nu else RBFKernel(), 4.0)]
        product = kernels.ProductKernel(*(factors if name == "grid" else factors[::-1]))
        model = Tutorial(x, y, SumKernel(ScaleKernel(product)))
        with forced_solver(solver_name):
            value = log_likelihood(model)
        results.append([value, *torch.autograd.grad(value, list(model.parameters()))])
    assert_close(results[:2], results[1:])
