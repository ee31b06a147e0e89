"""Code that was written for BoTorch's default model, run on the surrogate and on its kernel."""

import pytest
import torch
from botorch import acquisition
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.predictive_entropy_search import qPredictiveEntropySearch
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.acquisition.utils import get_optimal_samples
from botorch.models import MixedSingleTaskGP, MultiTaskGP, SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.optim.utils import sample_all_priors
from botorch.sampling.pathwise import draw_matheron_paths, gen_kernel_features
from gpytorch.kernels import ScaleKernel
from helpers import assert_close, formula
from surrogates import box, data, fitted, ours, stock

from gpytorch_hat import HatKernel, RoundedHatKernel
from gpytorch_hat.botorch import HatSingleTaskGP, SurrogateKernel, accept_kinks

pytestmark = pytest.mark.filterwarnings("ignore::gpytorch_hat.DeformationWarning")


def randomised(kernel):
    for raw in kernel.double().parameters():
        raw.data.normal_(0, 0.7)
    return kernel.eval().requires_grad_(False)


class TestPaths:
    @pytest.mark.parametrize("kind", [HatKernel, RoundedHatKernel, SurrogateKernel])
    def test_features_give_the_kernel(self, kind):
        options = {"ard_num_dims": 3, "batch_shape": torch.Size([2]), "active_dims": [0, 1, 3]}
        kernel, x = randomised(ScaleKernel(kind(**options))), torch.rand(9, 4).double()
        feature_map = gen_kernel_features(kernel, num_inputs=4, num_outputs=100_000)
        features = feature_map(x)
        assert features.size(-1) == feature_map.num_outputs
        assert (features @ features.mT - formula(kernel)(x, x)).abs().max() < 0.02

    @pytest.mark.parametrize(
        ("build", "n", "d", "m"),
        [(ours, 200, 1, 1), (ours, 40, 3, 1), (ours, 25, 2, 2), (stock, 30, 2, 1)],
    )
    @torch.no_grad()
    def test_moments_are_the_posteriors(self, build, n, d, m):
        with torch.enable_grad():
            model = fitted(build(*data(n, d, m)), warning_handler=accept_kinks)
        points = data(20, d)[0]
        paths = [draw_matheron_paths(model, torch.Size([125])) for _ in range(16)]
        values = torch.cat([each(points) for each in paths])
        values = values.view(2000, m, 20).mT
        exact = model.posterior(points)
        assert ((values.mean(0) - exact.mean) / exact.variance.sqrt()).abs().max() < 0.15
        assert (values.var(0) / exact.variance).log().abs().max() < 0.3

    @pytest.mark.parametrize("d", [1, 2])
    def test_thompson_sampling_and_entropy_search_go_to_the_peak(self, d):
        x, y = data(15, d)
        model, cube = fitted(HatSingleTaskGP((x - 100) / 50, y)), (box(d) - 100) / 50
        places, values = get_optimal_samples(model, cube, 3, raw_samples=128, num_restarts=2)
        assert (places - 0.4).abs().max() < 0.2
        for function in (
            PathwiseThompsonSampling(model),
            qJointEntropySearch(model, places, values),
            qPredictiveEntropySearch(model, places),
        ):
            # BoTorch advises finite differences for the last.
            options = {"maxiter": 5, "with_grad": type(function) is not qPredictiveEntropySearch}
            candidate, _ = optimize_acqf(function, cube, 1, 2, 128, options=options)
            assert (candidate - 0.4).abs().max() < 0.2


class TestSurrogateKernel:
    @pytest.mark.parametrize("d", [1, 3])
    def test_the_lengthscale_is_where_a_trust_region_reads_it(self, d):
        x = torch.rand(30, d).double()
        model = fitted(HatSingleTaskGP(x, (9 * x[:, :1]).sin()))
        lengthscale = model.covar_module.lengthscale
        assert lengthscale.shape == (1, d)
        assert (lengthscale[0, 1:] > 3 * lengthscale[0, 0]).all()
        model.covar_module.lengthscale = 2 * lengthscale
        assert_close(model.covar_module.lengthscale, 2 * lengthscale)

    def test_bad_arguments_are_named(self):
        kernel = SurrogateKernel(2)
        with pytest.raises(ValueError, match="and 1000 sides"):
            kernel.lengthscale = 0.001
        with pytest.raises(ValueError, match="ard_num_dims is 2, but x has 3"):
            kernel.forward(*[torch.rand(4, 3)] * 2)

    def test_values_and_two_derivatives_are_the_formulas(self):
        kernel = randomised(SurrogateKernel(3, torch.Size([2]))).requires_grad_()
        a, b = (torch.rand(*shape, 3).double().requires_grad_() for shape in [(4, 1, 5), (6,)])
        weights, results = torch.randn(4, 2, 5, 6).double(), []
        for function in (lambda *x: kernel(*x).to_dense(), formula(kernel)):
            matrix = function(a, b)
            first = torch.autograd.grad(matrix, [a, b, *kernel.parameters()], weights, True)
            (slope,) = torch.autograd.grad(matrix, a, weights, create_graph=True)
            results.append([matrix, *first, *torch.autograd.grad(slope.square().sum(), a)])
        assert_close(*results)
        assert_close(kernel(b, diag=True), formula(kernel)(b, b).diagonal(0, -2, -1))

    def test_draws_from_the_prior_share_a_part_of_their_lengthscales(self):
        kernel = SurrogateKernel(2, torch.Size([4000]))
        sample_all_priors(kernel)
        covariance = kernel.raw_lengthscale[:, 0].T.cov()
        assert_close(covariance, 1 + torch.eye(2), 0.1)

    @pytest.mark.parametrize("kind", ["tasks", "mixed"])
    def test_in_other_models(self, kind):
        x = torch.cat([torch.rand(140, 2), torch.randint(2, (140, 1))], -1).double()
        y = (x[:, :2] - 0.4).abs().sum(-1, keepdim=True) * (1 + x[:, 2:])
        errors = []
        for factory in (None, SurrogateKernel):
            if kind == "tasks":
                model = MultiTaskGP(x[:40], y[:40], -1, covar_module=factory and factory(2))
            else:
                model = MixedSingleTaskGP(x[:40], y[:40], [2], cont_kernel_factory=factory)
            fitted(model, optimizer_kwargs={"options": {"maxiter": 30}})
            errors.append((model.posterior(x[40:]).mean - y[40:]).abs().mean())
        assert errors[1] < errors[0]

    def test_in_a_stock_model(self):
        x, y = data(20, 2)
        model = ours(x, y)
        twin = SingleTaskGP(x, y, None, model.likelihood, model.covar_module, model.mean_module)
        twin.input_transform = model.input_transform
        function = [acquisition.LogExpectedImprovement(each, y.max()) for each in (model, twin)]
        assert_close(*(each(x[:5, None] + 1) for each in function), tolerance=1e-6)

    def test_a_posterior_follows_its_parameters_and_data(self):
        x, y = data(20, 2)
        model = HatSingleTaskGP(x, y)
        for change in (
            lambda: model.covar_module.raw_trend.data.add_(3),
            lambda: model.likelihood.initialize(noise=0.2),
            lambda: model.train_targets.mul_(2),
            lambda: model.set_train_data(x[:9], model.train_targets[:9], strict=False),
        ):
            model.posterior(x + 1)
            change()
            many = model.posterior((x + 1).repeat(30, 1))  # Too many for the quick way.
            few = model.posterior(x + 1)
            assert_close([few.mean, few.variance], [many.mean[:20], many.variance[:20]], 1e-7)
