"""Long series, which are scanned on some of their rows and climbed on all."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from helpers import Tutorial, layout, lengthscale, log_likelihood, wave

from gpytorch_hat import HatGP, HatKernel, fit
from gpytorch_hat._fitting import progress
from gpytorch_hat._fitting.newton import NewtonSearch
from gpytorch_hat._fitting.objective import Objective
from gpytorch_hat._fitting.views import Views, _curve_order

pytestmark = pytest.mark.slow
N = 17_000


@pytest.fixture(autouse=True)
def views_of_short_series(monkeypatch):
    monkeypatch.setattr(NewtonSearch, "long_series", N)


def draw(x, length):
    kernel = HatKernel().double().eval()
    kernel.lengthscale = length
    with torch.no_grad():
        return kernel(x).evaluate_kernel().zero_mean_mvn_samples(1)[0] + 0.3 * torch.randn_like(x)


@pytest.mark.parametrize(("name", "length"), [("grid", 3.3), ("unsorted", 60), ("grid", 1700.4)])
def test_the_true_lengthscale_is_found_with_few_evaluations_of_all_rows(name, length, monkeypatch):
    x, sizes, record = layout(name, N), [], Objective.record

    def counted(self, rows, *others):
        sizes.extend([self.targets.numel()] * len(rows))
        record(self, rows, *others)

    monkeypatch.setattr(Objective, "record", counted)
    model = HatGP(x, draw(x, length))
    result = fit(model)
    assert lengthscale(model).item() == pytest.approx(length, rel=0.02)
    assert result.log_likelihood == pytest.approx(log_likelihood(model.train()).item(), 1e-10)
    assert 2 <= sizes.count(N) <= 20


@pytest.mark.parametrize("kind", ["changes halfway", "outages"])
def test_views_find_what_a_scan_of_all_rows_finds(kind, monkeypatch):
    x = layout("grid", N)
    y = torch.where(x < N / 2, draw(x, 7.5), 2 * draw(x, 300.2))
    if kind == "outages":
        x = x + 5000 * (x // 3000)
        y = draw(x, 400.3)
    found = fit(HatGP(x, y)).log_likelihood
    monkeypatch.setattr(Views, "of", lambda *_: None)
    assert found > fit(HatGP(x, y)).log_likelihood - 1


def test_each_member_of_a_batch_has_views_of_its_own():
    x = torch.stack([layout("unsorted", N), layout("grid", N)])
    model = Tutorial(x.unsqueeze(-1), torch.stack([draw(x[0], 900), draw(x[1], 12.5)]), batch=[2])
    fit(model)
    assert lengthscale(model).flatten().tolist() == pytest.approx([900, 12.5], rel=0.02)


def test_a_product_is_searched_in_views_and_keeps_its_rows():
    x, seen = layout("grid", N), set()
    model = Tutorial(x, draw(x, 9.5), ScaleKernel(HatKernel() * MaternKernel()))
    fit(model, callback=lambda model: seen.add(len(model.train_targets)))
    assert model.covar_module.base_kernel.kernels[0].lengthscale.item() == pytest.approx(9.5, 0.05)
    assert seen == {N}


def test_a_model_that_holds_something_for_each_row_is_scanned_whole():
    x = layout("grid", N)

    class Offset(Tutorial):
        def forward(self, inputs):
            prior = super().forward(inputs)
            if inputs.size(-2) < N and self.training:
                raise RuntimeError("sizes differ")
            return prior

    model = Offset(x, draw(x, 4.5))
    fit(model)
    assert lengthscale(model).item() == pytest.approx(4.5, rel=0.02)


def test_windows_of_several_columns_are_compact():
    x = torch.rand(2**14, 2, dtype=torch.float64) * torch.tensor([1, 1e6])
    windows = (x / x.amax(0))[_curve_order(x)].view(64, -1, 2)
    assert (windows.amax(1) - windows.amin(1)).median() < 0.3


@pytest.mark.parametrize(("n", "method"), [(50, "scan"), (50, "adam"), (50, "lbfgs"), (N, "scan")])
def test_the_bar_only_advances_and_ends_on_its_total(n, method, monkeypatch):
    moves = []
    monkeypatch.setattr(progress.tqdm, "update", lambda self, move: moves.append(move))
    x = layout("grid", n)
    fit(HatGP(x, wave(x)), method)
    assert min(moves) >= 0
    assert np.sum(moves) == pytest.approx(1)
    assert max(moves) < 0.8
