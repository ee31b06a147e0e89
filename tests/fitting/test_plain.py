"""A plain series' trials against the dense twin, and which models count as one."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.means import ConstantMean, LinearMean, ZeroMean
from gpytorch.priors import GammaPrior, HalfCauchyPrior, LogNormalPrior, NormalPrior, UniformPrior
from helpers import LAYOUTS, Tutorial, Twin, layout, make, wave
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_hat import HatKernel, fit
from gpytorch_hat._fitting.objective import Objective
from gpytorch_hat._fitting.plain import PlainSeries
from gpytorch_hat._fitting.trials import Request

pytestmark = pytest.mark.filterwarnings("ignore::gpytorch_hat.DeformationWarning")


def plain(model):
    hat = next(each for each in model.modules() if isinstance(each, HatKernel))
    hat.initialize_from_data(model.train_inputs[0])
    objective = Objective(model)
    (column,) = objective.coordinates.columns(hat.raw_lengthscale)
    return objective, PlainSeries.of(objective, column)


@given(
    name=st.sampled_from(LAYOUTS),
    n=st.sampled_from([40, 330]),
    log_b=st.floats(0.9, 2.5),
    seed=st.integers(0, 1000),
)
@pytest.mark.slow
def test_trials_equal_the_twin(name, n, log_b, seed):
    torch.manual_seed(seed)
    x = layout(name, n)
    model = make(x, 5 + wave(x), 1.0137 * 10**log_b)
    objective, series = plain(model)
    point = objective.best_point[0]
    for _ in range(8):
        (trial,) = series.trials([Request(0, point)])
        point = trial.point
    objective.coordinates.write(objective.best_point)
    assert objective.best_value.item() == pytest.approx(Twin(model).log_likelihood().item(), 1e-8)
    if trial.optimistic_score - trial.score < 1e-8:
        _, value, gradient, _ = objective(point[None])
        column = series.columns.length
        assert trial.score == pytest.approx(value.item(), abs=1e-6)
        assert trial.gradient[column] == pytest.approx(gradient[0, column], abs=0.01, rel=1e-3)
        assert gradient[0, series.columns.mean] == pytest.approx(0, abs=0.01)


def test_candidates_of_any_length_share_a_call():
    x = layout("grid", 500)
    objective, series = plain(make(x, wave(x), 3.0))
    points = objective.best_point.repeat(4, 0)
    points[:, series.columns.length] = np.log([200.5, 3.5, 90.5, 7.5])
    requests = [Request(0, point) for point in points]
    alone = [series.trials([each])[0].score for each in requests]
    assert [each.score for each in series.trials(requests)] == pytest.approx(alone, 1e-10)


class Warped(Tutorial):
    def forward(self, x):
        return super().forward(x * self.covar_module.outputscale)


def with_mean(mean):
    def build(x, y):
        model = Tutorial(x, y)
        model.mean_module = mean
        return model.double()

    return build


def with_prior(closure):
    def build(x, y):
        model = Tutorial(x, y)
        model.covar_module.register_prior("prior", NormalPrior(0, 1), closure)
        return model

    return build


@pytest.mark.parametrize(
    "build",
    [
        Warped,
        lambda x, y: Tutorial(x, y, likelihood=FixedNoiseGaussianLikelihood(0.1 + 0 * x)),
        lambda x, y: Tutorial(x, y, ScaleKernel(HatKernel(lengthscale_prior=UniformPrior(1, 9)))),
        with_prior(lambda kernel: kernel.outputscale / kernel.base_kernel.lengthscale),
        with_prior(lambda kernel: kernel.outputscale.expand(2)),
        with_mean(ConstantMean(constant_prior=NormalPrior(0, 1))),
        lambda x, y: Tutorial(x, y, ScaleKernel(HatKernel()) + ScaleKernel(HatKernel())),
        with_mean(LinearMean(1)),
    ],
)
def test_other_models_are_not_taken_for_one(build):
    x = layout("grid", 30)
    assert plain(build(x, wave(x)))[1] is None


def test_a_zero_mean_is_fitted_as_by_the_general_search(monkeypatch):
    x = layout("random", 90)
    y, build = 1 + wave(x), with_mean(ZeroMean())
    assert plain(build(x, y))[1].columns.mean is None
    found = fit(build(x, y)).log_likelihood
    monkeypatch.setattr(PlainSeries, "of", lambda *_: None)
    assert found == pytest.approx(fit(build(x, y)).log_likelihood, abs=1)


def two_series_with_priors(noise_prior):
    """Each series has priors of its own, on two values and on a raw value."""
    x, batch = torch.stack([layout("random", 60), 3 * layout("grid", 60)]), torch.Size([2])
    hat = HatKernel(batch_shape=batch)
    centres = torch.tensor([-1.0, 1.0])
    hat.register_prior(
        "prior", NormalPrior(centres.view(2, 1, 1), 0.5), lambda m: m.raw_lengthscale
    )
    kernel = ScaleKernel(
        hat, outputscale_prior=GammaPrior(9.0, 9 * centres.exp()), batch_shape=batch
    )
    likelihood = GaussianLikelihood(noise_prior, batch_shape=batch)
    return Tutorial(x.unsqueeze(-1), wave(x), kernel, likelihood, batch=[2])


NOISE_PRIORS = [None, HalfCauchyPrior(0.01), LogNormalPrior(1.0, 0.1), GammaPrior(30.0, 1e4)]


@pytest.mark.parametrize("noise_prior", NOISE_PRIORS)
def test_trials_with_priors_end_where_the_objective_has_no_slope(noise_prior):
    objective, series = plain(two_series_with_priors(noise_prior))
    rows, points = [1, 0, 1], objective.best_point[[1, 0, 1]]
    points[:, series.columns.length] += [0.11, 0.23, -0.37]
    for _ in range(60):
        trials = series.trials(list(map(Request, rows, points)))
        points = [trial.point for trial in trials]
    for trial in trials:
        _, value, gradient, _ = objective(np.stack([trial.point] * 2))
        assert trial.score == pytest.approx(value[trial.row], abs=1e-4)
        assert trial.gradient == pytest.approx(gradient[trial.row], abs=0.02)


@pytest.mark.parametrize("noise_prior", NOISE_PRIORS)
def test_priors_are_fitted_as_by_the_general_search(noise_prior, monkeypatch):
    def peak():
        torch.manual_seed(0)
        fit(model := two_series_with_priors(noise_prior))
        objective = Objective(model.train())
        return objective.values(objective.best_point)

    found = peak()
    monkeypatch.setattr(PlainSeries, "of", lambda *_: None)
    assert (found > peak() - 0.3).all()
