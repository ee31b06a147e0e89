import copy
import dataclasses
import warnings

import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from helpers import Tutorial, Twin, assert_close, layout, log_likelihood, make, wave
from hypothesis import given
from hypothesis import strategies as st
from linear_operator.utils.errors import NanError, NotPSDError

from gpytorch_hat import DeformationMonitor, DeformationWarning, HatKernel, deformation, fit


def dense_ratios(model, queries):
    twin = Twin(model)
    explained = twin.whiten(twin.kernel(twin.x, queries.unsqueeze(-1))).square().sum(0)
    return 1 - explained / model.covar_module.outputscale


@given(
    name=st.sampled_from(["grid", "unsorted", "repeated", "bursty"]),
    n=st.sampled_from([12, 40, 320]),
    lengthscale=st.floats(0.7, 60),
    seed=st.integers(0, 1000),
)
@pytest.mark.slow
def test_no_point_beats_the_reported_peak(name, n, lengthscale, seed):
    torch.manual_seed(seed)
    x = layout(name, n)
    model = make(x, wave(x), lengthscale, 0.01 + torch.rand(n, dtype=torch.float64))
    report = deformation(model, skip_outages=False)
    grid = torch.linspace(x.min(), x.max(), 5000, dtype=torch.float64)
    ratios = dense_ratios(model, torch.cat([x.new_tensor([report.location]), grid]))
    assert ratios[0].item() == pytest.approx(report.ratio, abs=1e-9)
    assert ratios.max() <= report.ratio + 1e-9
    assert report.fraction == pytest.approx((ratios >= 0.95).double().mean().item(), abs=0.08)


@pytest.mark.parametrize(
    ("lengthscale", "noise", "status"),
    [
        (8.3, 0.1, "ok"),
        (0.55, 0.01, "deformed"),
        (0.4, 0.01, "completely_deformed"),
        (8.3, 100.0, "underfit"),
    ],
)
def test_status(lengthscale, noise, status):
    x = layout("grid", 60)
    report = deformation(make(x, torch.sin(x / 4), lengthscale, noise))
    assert report.status == status
    grid = torch.linspace(0, 59, 1181, dtype=torch.float64)
    least = 1 - dense_ratios(make(x, torch.sin(x / 4), lengthscale, noise), grid).max()
    assert report.margin == pytest.approx(least.item(), abs=1e-3)
    assert str(report).startswith(status)
    assert ("Try" in str(report)) == (status != "ok")
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.ratio = 0


@pytest.mark.parametrize(
    ("lengthscale", "status"), [(0.15, "deformed"), (3.0, "ok"), (1e5, "underfit")]
)
def test_another_kernel(lengthscale, status):
    x = layout("grid", 60)
    model = Tutorial(x, wave(x), ScaleKernel(RBFKernel()))
    model.initialize(
        **{"covar_module.base_kernel.lengthscale": lengthscale, "likelihood.noise": 0.05}
    )
    assert deformation(model).status == status


def test_another_kernel_is_read_exactly_under_approximate_settings():
    x = layout("random", 900)
    model = Tutorial(x, wave(x), ScaleKernel(MaternKernel(0.5)))
    model.covar_module.base_kernel.lengthscale = 9.0
    with gpytorch.settings.fast_pred_var():
        report = deformation(model)
    twin = Twin(model, lambda a, b: model.covar_module(a, b).to_dense())
    variance = twin.posterior(x.new_tensor([report.location]))[1]
    assert report.ratio == pytest.approx(
        (variance / model.covar_module.outputscale).item(), abs=1e-6
    )


def test_outages_and_missing_targets_are_listed_not_blamed():
    x = layout("grid", 60)
    y = wave(x)
    y[20:30] = torch.nan
    model = make(x, y, 3.0, torch.full_like(x, 0.1))
    report = deformation(model)
    assert (report.status, report.outages) == ("ok", ((19.0, 30.0),))
    strict = deformation(model, skip_outages=False)
    assert (strict.status, strict.outages) == ("completely_deformed", ())
    assert 22 <= strict.location <= 27


def test_a_hole_in_two_dimensions_is_found():
    x = torch.rand(500, 2, dtype=torch.float64)
    x = x[(x - torch.tensor([0.6, 0.4])).abs().amax(-1) > 0.25]
    model = Tutorial(x, wave(20 * x.sum(-1)), ScaleKernel(HatKernel(ard_num_dims=2))).eval()
    model.initialize(**{"covar_module.base_kernel.lengthscale": 0.24, "likelihood.noise": 0.01})
    report = deformation(model)
    assert report.status == "completely_deformed"
    assert report.location == pytest.approx((0.6, 0.4), abs=0.08)


@pytest.mark.parametrize("d", [1, 3])
def test_the_users_bounds_are_searched(d):
    x = torch.rand(150, d, dtype=torch.float64)
    model = Tutorial(x, (5 * x).sin().sum(-1), ScaleKernel(HatKernel(ard_num_dims=d))).eval()
    model.initialize(**{"covar_module.base_kernel.lengthscale": 0.9, "likelihood.noise": 0.01})
    box = torch.tensor([[0.0] * d, [2.5] + [1.0] * (d - 1)])
    assert deformation(model).status == "ok"
    report = deformation(model, bounds=box)
    assert report.status == "completely_deformed"
    assert 1.8 < torch.tensor(report.location).view(-1)[0] <= 2.5
    assert 0.2 < report.fraction < 0.5
    inner = deformation(model, bounds=[[0.4] * d, [0.5] * d])
    assert (torch.tensor(inner.location) - 0.45).abs().max() < 0.0501
    with pytest.warns(DeformationWarning):
        DeformationMonitor(model, bounds=box)()
    for bad in (box.flip(0), box[:1], box / 0):
        with pytest.raises(ValueError, match="lower and upper corner"):
            deformation(model, bounds=bad)


def test_constant_and_indicator_columns_are_searched_at_their_values():
    x = torch.cat([torch.rand(200, 1), torch.randint(2, (200, 4)), torch.full((200, 1), 3)], -1)
    y = (5 * x[:, 0]).sin() + (3 * x[:, 1:].cumsum(-1)).sum(-1).sin()
    model = Tutorial(x.double(), y.double(), ScaleKernel(HatKernel(ard_num_dims=6)))
    report = fit(model, "lbfgs").deformation
    assert report.status == "ok"
    assert set(report.location[1:5]) <= {0, 1}
    assert report.location[5] == 3


def test_each_member_of_a_batch_has_a_report():
    x = torch.stack([layout("random", 50), 2 * layout("grid", 50)]).unsqueeze(-1)
    y = wave(x.squeeze(-1))
    model = Tutorial(x, y, batch=[2]).eval()
    model.covar_module.base_kernel.lengthscale = torch.tensor([9.0, 0.9])
    model.covar_module.outputscale, model.likelihood.noise = torch.tensor([1.3, 1.3]), 0.1
    report = deformation(model)
    assert [member.status for member in report.members] == ["ok", "completely_deformed"]
    assert report.status == "completely_deformed"
    assert report.members[0].ratio == pytest.approx(deformation(make(x[0], y[0], 9.0)).ratio)


def test_bad_arguments():
    x = layout("grid", 9)
    with pytest.raises(ValueError, match="threshold"):
        deformation(Tutorial(x, x), threshold=5)
    with pytest.raises(ValueError, match=r"targets have shape \(9, 1\)"):
        deformation(Tutorial(x, x.unsqueeze(-1)))
    with pytest.raises(TypeError, match="ExactGP"):
        DeformationMonitor(HatKernel())


def train(model, optimizer, steps, callback):
    def closure():
        optimizer.zero_grad()
        loss = -log_likelihood(model) / len(model.train_targets)
        loss.backward()
        return loss

    for _ in range(steps):
        callback()
        optimizer.step(closure)


@pytest.mark.parametrize("kind", ["adam", "lbfgs"])
@pytest.mark.parametrize(("n", "kernel"), [(50, HatKernel), (900, HatKernel), (850, RBFKernel)])
@pytest.mark.slow
def test_watching_leaves_training_bit_identical(n, kernel, kind):
    x = layout("unsorted", n)
    y, results = wave(x), []
    for watched in (False, True):
        torch.manual_seed(1)
        model = Tutorial(x, y, ScaleKernel(kernel()))
        optimizer = (
            torch.optim.Adam(model.parameters(), lr=0.1)
            if kind == "adam"
            else torch.optim.LBFGS(model.parameters(), max_iter=2, line_search_fn="strong_wolfe")
        )
        monitor = DeformationMonitor(model, every=2)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeformationWarning)
            train(model, optimizer, 3, monitor if watched else lambda: None)
        results.append((model.state_dict(), torch.get_rng_state()))
    assert_close(*results, tolerance=0)
    assert [report.step for report in monitor.history] == [0, 2]


def test_a_model_in_eval_mode_keeps_its_mode_and_cache():
    x = layout("random", 50)
    model = make(x, wave(x), 9.0).eval()
    model(x[:3] + 0.1)
    strategy, state = model.prediction_strategy, copy.deepcopy(model.state_dict())
    deformation(model)
    assert not model.training
    assert model.prediction_strategy is strategy
    assert_close(model.state_dict(), state, 0)


def test_one_warning_for_each_episode():
    x = layout("grid", 40)
    model = Tutorial(x, wave(x), ScaleKernel(RBFKernel()))
    monitor, kernel = DeformationMonitor(model, every=1, stop=True), model.covar_module.base_kernel
    answers = []
    with pytest.warns(DeformationWarning) as caught:
        for lengthscale in (3.0, 0.1, 0.1, 3.0, 0.1):
            kernel.lengthscale = lengthscale
            answers.append(monitor("any", argument=None))
    assert [str(warning.message)[:9] for warning in caught] == ["At step 1", "At step 4"]
    assert answers == [False, True, True, False, True]
    recorded = monitor.history[3].hyperparameters["covar_module.base_kernel.lengthscale"]
    assert recorded.item() == pytest.approx(3.0)


def test_the_monitor_survives_divergence():
    x = layout("grid", 40)
    model = make(x, wave(x), 5.0)
    monitor, state = DeformationMonitor(model, every=1), copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    with pytest.warns(DeformationWarning, match="cannot be evaluated"):
        monitor()
    model.load_state_dict(state)
    monitor()
    assert [(report.step, report.status) for report in monitor.history] == [(1, "ok")]


@pytest.mark.slow
def test_lbfgs_without_a_line_search_does_not_break_the_monitor():
    x = layout("random", 80)
    model = Tutorial(x, 1e3 * wave(x))
    monitor, optimizer = (
        DeformationMonitor(model, every=1),
        torch.optim.LBFGS(model.parameters(), 1e200),
    )
    with pytest.raises((NanError, NotPSDError, RuntimeError)):
        train(model, optimizer, 30, lambda: None)
    with pytest.warns(DeformationWarning) as caught:
        for _ in range(5):
            monitor()
    assert len(caught) == 1
    assert fit(model).deformation.status == "ok"


@pytest.mark.parametrize("length", [4.0, 25.0, 300.0])
@pytest.mark.parametrize("name", ["grid", "random", "repeated"])
def test_gaps_that_are_chosen_by_spacing_hold_the_peak(name, length):
    x = layout(name, 2500)
    model = make(x, wave(x), length, noise=0.5).eval()
    grid = torch.linspace(x.min(), x.max(), 60_000, dtype=torch.float64)
    with torch.no_grad():
        peak = model(grid).variance.max() / model.covar_module.outputscale
    assert deformation(model, skip_outages=False).ratio >= 0.999 * peak
