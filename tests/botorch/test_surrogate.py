"""The surrogate, and the kernel in stock BoTorch.

Importing BoTorch changes GPyTorch's settings for good, so these have a command of their own.
"""

import copy
import pickle
import warnings

import pytest
import torch
from botorch import acquisition
from botorch.exceptions import OptimizationWarning
from botorch.generation import MaxPosteriorSampling
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.optim.fit import fit_gpytorch_mll_scipy, fit_gpytorch_mll_torch
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions import Branin
from gpytorch.kernels import Kernel, MaternKernel
from gpytorch.priors import GammaPrior
from helpers import assert_close, formula
from released import PLANE, SAVED, SURROGATES, Y, predict, read, surrogate
from surrogates import box, data, fitted, ours, stock

from gpytorch_hat import DeformationMonitor, HatKernel, deformation, fit, lengthscale_bound
from gpytorch_hat.botorch import HatSingleTaskGP, accept_kinks

pytestmark = pytest.mark.filterwarnings("ignore::gpytorch_hat.DeformationWarning")


class Dense(Kernel):
    def __init__(self, kernel):
        super().__init__()
        self.function = formula(copy.deepcopy(kernel).requires_grad_(False))

    def forward(self, a, b, diag=False, **params):
        matrix = self.function(a, b)
        return matrix.diagonal(dim1=-2, dim2=-1) if diag else matrix


def with_twin(build, x, y, noise=None):
    model = fitted(build(x, y, noise), warning_handler=accept_kinks)
    twin = SingleTaskGP(
        x,
        y,
        noise,
        likelihood=model.likelihood,
        covar_module=Dense(model.covar_module),
        mean_module=model.mean_module,
        input_transform=Normalize(x.size(-1)),
    )
    return model, twin.eval()


def sampler(count=4):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)


@pytest.mark.parametrize("build", [stock, ours])
class TestAgainstADenseTwin:
    @pytest.mark.parametrize(
        ("n", "d", "m"), [(25, 1, 1), (25, 3, 1), (25, 2, 2), (400, 1, 1), (400, 1, 2)]
    )
    @pytest.mark.parametrize("known_noise", [False, True])
    def test_posterior_and_fantasies(self, build, n, d, m, known_noise):
        x, y = data(n, d, m)
        noise = torch.full_like(y, 0.09) if known_noise else None
        queries = (100 + 50 * torch.rand(6, 3, d, dtype=torch.float64)).requires_grad_()
        results = []
        for model in with_twin(build, x, y, noise):
            found = []
            for points in (queries, queries[:, :1]):
                posterior = model.posterior(points, observation_noise=True)
                found += [posterior.mean, posterior.variance, sampler()(model.posterior(points))]
            found += torch.autograd.grad(sum(each.sum() for each in found), queries)
            options = {"noise": noise[:3] / 100} if known_noise else {}
            for other in (
                model.fantasize(queries, sampler(2)),
                model.condition_on_observations(queries[0], y[:3], **options),
            ):
                for points in (queries[1] + 1, queries[1, :1] + 1):
                    posterior = other.posterior(points)
                    found += [posterior.mean, posterior.variance]
            results.append(found)
        assert_close(*results, tolerance=1e-6)

    @pytest.mark.parametrize(("n", "d"), [(20, 2), (320, 1)])
    @pytest.mark.parametrize(
        ("q", "make"),
        [
            (1, lambda model, x, y: acquisition.LogExpectedImprovement(model, y.median())),
            (1, lambda model, x, y: acquisition.UpperConfidenceBound(model, 2.0)),
            (
                3,
                lambda model, x, y: acquisition.qLogExpectedImprovement(
                    model, y.median(), sampler()
                ),
            ),
            (
                2,
                lambda model, x, y: acquisition.qLogNoisyExpectedImprovement(
                    model, x[:9], sampler()
                ),
            ),
            (2 + 4, lambda model, x, y: acquisition.qKnowledgeGradient(model, 4, sampler())),
        ],
    )
    def test_acquisitions(self, build, n, d, q, make):
        x, y = data(n, d)
        queries = (115 + 10 * torch.rand(5, q, d, dtype=torch.float64)).requires_grad_()
        results = []
        for model in with_twin(build, x, y):
            torch.manual_seed(0)
            value = make(model, x, y)(queries)
            results.append([value, *torch.autograd.grad(value.sum(), queries)])
        assert_close(*results, tolerance=1e-5)

    @pytest.mark.parametrize(("n", "d"), [(8, 2), (320, 1)])
    def test_thompson_sampling(self, build, n, d):
        x, y = data(n, d)
        candidates = 119.6 + 0.8 * torch.rand(6, d, dtype=torch.float64)
        shares = []
        for model in with_twin(build, x, y):
            picks = MaxPosteriorSampling(model)(candidates, num_samples=4000)
            shares.append((picks[:, None] == candidates).all(-1).double().mean(0))
        assert_close(*shares, tolerance=0.04)


@pytest.mark.parametrize("build", [stock, ours])
@pytest.mark.parametrize(("n", "d", "m"), [(25, 1, 1), (25, 3, 1), (25, 2, 2), (400, 1, 1)])
def test_the_monitor_as_a_callback(build, n, d, m):
    model = build(*data(n, d, m))
    monitor = DeformationMonitor(model, every=5)
    fitted(model, optimizer_kwargs={"callback": monitor})
    assert monitor.history[0].step == 0
    assert min(torch.tensor(deformation(model).location).view(-1)) >= 100


@pytest.mark.parametrize("d", [1, 3])
def test_the_bound_is_in_normalised_units(d):
    x, y = data(25, d)
    bound = fitted(stock(x, y)).covar_module.raw_lengthscale_constraint.lower_bound
    assert_close(bound[0], lengthscale_bound(x) / (x.amax(0) - x.amin(0)))


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: ours(x, y, 0 * y + 0.1),
        lambda x, y: stock(x, y, lengthscale_prior=GammaPrior(3, 600)),
    ],
)
def test_retries_start_somewhere_new_and_feasible(build):
    model, starts = build(*data(12, 2)), []
    kernel = getattr(model.covar_module, "base_kernel", model.covar_module)

    def fails_twice(mll, **options):
        model(*model.train_inputs).covariance_matrix  # noqa: B018
        starts.append(kernel.lengthscale.detach().clone())
        if len(starts) < 3:
            warnings.warn("no luck", OptimizationWarning, stacklevel=1)
        return fit_gpytorch_mll_scipy(mll, options={"maxiter": 3})

    fitted(model, optimizer=fails_twice)
    assert len({tuple(start.flatten().tolist()) for start in starts}) == 3
    assert (kernel.lengthscale > kernel.raw_lengthscale_constraint.lower_bound).all()


@pytest.mark.parametrize("build", [stock, ours])
@pytest.mark.parametrize("d", [1, 2])
def test_acquisitions_find_the_kink(build, d):
    x, y = data(40, d)
    model = build(x, y)
    assert fit(model).deformation.status == "ok"
    for q, function in [
        (1, acquisition.LogExpectedImprovement(model, y.max())),
        (2, acquisition.qLogNoisyExpectedImprovement(model, x)),
    ]:
        candidates, _ = optimize_acqf(function, box(d), q, 3, 64, options={"maxiter": 20})
        assert (candidates - 120).abs().amax(-1).min() < 8


def test_the_bounds_of_normalize_are_searched():
    x, y = data(30, 2)
    transform = Normalize(2, bounds=torch.tensor([[100.0, 100], [900, 150]]).double())
    model = SingleTaskGP(x, y, covar_module=HatKernel(ard_num_dims=2), input_transform=transform)
    model.covar_module.lengthscale = torch.tensor([0.1, 2.0])
    report = deformation(model)
    assert (report.status, report.location[0] > 200) == ("completely_deformed", True)


class TestHatSingleTaskGP:
    @pytest.mark.parametrize("d", [1, 3])
    def test_three_close_points_leave_a_slope_across_the_cube(self, d):
        x = 0.3 + 0.06 * torch.rand(3, d, dtype=torch.float64)
        x[0], x[1] = 0.3, 0.35
        y = torch.tensor([[0.0], [1], [-1]]).double()
        model = fitted(HatSingleTaskGP(x, y))
        points = torch.rand(500, 1, d, dtype=torch.float64, requires_grad=True)
        value = acquisition.LogExpectedImprovement(model, 1.0)(points)
        assert torch.autograd.grad(value.sum(), points)[0].any(-1).all()

    @pytest.mark.parametrize("unit", [1e-6, 1e4])
    def test_inputs_need_no_normalising(self, unit):
        x, y = data(20, 2)
        means = [
            fitted(HatSingleTaskGP(x * k, y)).posterior((x[:4] + 3) * k).mean for k in (1, unit)
        ]
        assert_close(*means, tolerance=1e-3)

    @pytest.mark.parametrize("n", [1, 2, 20])
    def test_degenerate_data(self, n):
        x = torch.cat([torch.rand(n, 1), torch.ones(n, 1), torch.randint(2, (n, 1))], -1).double()
        x = torch.cat([x, x[:1]])
        posterior = fitted(HatSingleTaskGP(x, 0 * x[:, :1] + 5)).posterior(
            torch.rand(4, 3).double()
        )
        assert_close(posterior.mean, torch.full((4, 1), 5.0), 1e-3)
        assert (posterior.variance > 0).all()

    def test_float32_a_batch_and_other_optimisers(self):
        x, y = (torch.stack(each).float() for each in zip(data(15, 2), data(15, 2), strict=True))
        model = HatSingleTaskGP(x, y, input_transform=Normalize(2, batch_shape=torch.Size([2])))
        fitted(model, optimizer=fit_gpytorch_mll_torch, optimizer_kwargs={"step_limit": 50})
        mean = model.posterior(x).mean
        assert mean.dtype == torch.float32
        assert (mean - y).abs().max() < 2

    @pytest.mark.parametrize("chosen", [[1], [2, 0]])
    def test_subset_output(self, chosen):
        x, y = data(15, 2, 3)
        model = fitted(ours(x, y))
        expected = model.posterior(x[:4] + 1)
        posterior = model.subset_output(chosen).posterior(x[:4] + 1)
        assert_close(posterior.mean, expected.mean[:, chosen])
        assert_close(posterior.variance, expected.variance[:, chosen])

    def test_a_callback_gets_botorchs_arguments_from_the_scan(self):
        calls = []
        model = fitted(
            ours(*data(320, 1)), optimizer_kwargs={"callback": lambda *args: calls.append(args)}
        )
        parameters, result = calls[-1]
        assert len(parameters) == len(list(model.parameters()))
        assert (result.step, result.fval <= calls[0][1].fval) == (len(calls), True)

    def test_another_kernel(self):
        x, y = data(15, 2)
        model = fitted(
            HatSingleTaskGP(x, y, covar_module=MaternKernel(), input_transform=Normalize(2))
        )
        assert (model.posterior(x).mean - y).abs().max() < 2

    def test_saving(self):
        model, path = ours(PLANE, Y[:, None]), SAVED / "botorch.pt"
        if not path.exists():
            fitted(model)
            torch.save(
                {"state": model.state_dict(), "mean": model.posterior(PLANE + 0.2).mean}, path
            )
            pytest.fail(f"wrote {path}; commit it")
        saved = torch.load(path, weights_only=True)
        model.load_state_dict(saved["state"])
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_close(each.posterior(PLANE + 0.2).mean, saved["mean"], 1e-7)

    @pytest.mark.parametrize("path", sorted(SAVED.glob("format*/surrogate*")), ids=str)
    def test_each_format_opens(self, path):
        name = path.name.removesuffix(".pt.gz")
        model, saved = SURROGATES[name](), read(path.parent.name, name)
        model.load_state_dict(saved["state"])
        for each in (model, pickle.loads(saved["pickle"])):
            assert_close(predict(each), saved["prediction"], 1e-7)
            again = SURROGATES[name]()
            again.load_state_dict(fitted(each).state_dict())
            assert_close(predict(again), predict(each), 1e-7)

    def test_a_state_brings_its_search_box(self):
        x, y = data(20, 2)
        source, target = HatSingleTaskGP(3 * x, y), HatSingleTaskGP(x, y)
        target.posterior(x + 1)
        target.load_state_dict(source.state_dict())
        few, many = (target.posterior((x + 1).repeat(k, 1)).mean[:20] for k in (1, 30))
        assert_close(few, many, 1e-7)

    def test_one_more_point_changes_little(self):
        small, large, loaded = fitted(surrogate(300)), fitted(surrogate(301)), surrogate(301)
        loaded.load_state_dict(small.state_dict())
        for other in (large, loaded):
            assert (predict(other)[1] / predict(small)[1] - 1).abs().max() < 0.2

    def test_the_choice_of_kernel_comes_with_the_state(self):
        x, y = data(20, 1)
        source, target = fitted(HatSingleTaskGP(x, y, rounded=True)), HatSingleTaskGP(x, y)
        target.load_state_dict(source.state_dict())
        assert_close(target.posterior(x + 1).variance, source.posterior(x + 1).variance)

    @pytest.mark.parametrize("seed", range(3))
    def test_noise_is_found_in_each_output_that_has_it(self, seed):
        torch.manual_seed(seed)
        x, function = torch.quasirandom.SobolEngine(2, True, seed).draw(100).double(), Branin()
        truth = function(function.bounds[0] + x * function.bounds.diff(dim=0))
        y = torch.stack([truth + 0.3 * truth.std() * torch.randn(100), truth], -1)
        noisy, clean = fitted(HatSingleTaskGP(x, y)).likelihood.noise.sqrt().flatten()
        alone = fitted(HatSingleTaskGP(x, y[:, :1])).likelihood.noise.sqrt()
        assert [noisy.item(), alone.item()] == pytest.approx([0.27, 0.27], abs=0.09)
        assert clean < 0.01


def test_a_stock_model_can_accept_a_peak_on_a_kink():
    def ends_on_a_kink(mll, **options):
        warnings.warn("ABNORMAL: ", OptimizationWarning, stacklevel=1)

    model = fitted(stock(*data(12, 1)), optimizer=ends_on_a_kink, warning_handler=accept_kinks)
    assert not model.training
