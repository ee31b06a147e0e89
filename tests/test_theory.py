"""The paper's equations and propositions, and the counterexamples to two of its claims."""

import copy
import math

import pytest
import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from helpers import (
    Tutorial,
    Twin,
    assert_close,
    dense_hat,
    layout,
    log_likelihood,
    make,
    wave,
)
from hypothesis import assume, given
from hypothesis import strategies as st

from gpytorch_hat import (
    HatKernel,
    deformation,
    fit,
    generalization_error,
    lengthscale_bound,
    lml_profile,
    lml_terms,
    margin_bound,
)

designs = st.lists(st.integers(0, 1000), min_size=2, max_size=15, unique=True).map(
    lambda values: torch.tensor(values, dtype=torch.float64) / 10
)


@pytest.mark.parametrize("n", [30, 900])
def test_equation_6(n):
    x = layout("unsorted", n)
    model = make(x, wave(x), 7.0)
    terms, twin = lml_terms(model), Twin(model)
    assert_close(terms.complexity, -twin.lower.diagonal().log().sum())
    assert_close(terms.data_fit, -twin.whiten(twin.residual).square().sum() / 2)
    assert terms.constant.item() == pytest.approx(-n / 2 * math.log(2 * math.pi))
    assert_close(terms.total, log_likelihood(model))


class TestProfile:
    @pytest.mark.parametrize("optimize", [False, True])
    @pytest.mark.parametrize("kind", [HatKernel, RBFKernel])
    def test_equals_a_model_at_each_lengthscale(self, kind, optimize):
        x = layout("random", 40)
        y, lengths = wave(x), [1e-5, 0.3, 4.0, 11.0, 1e3]
        model = Tutorial(x, y, ScaleKernel(kind(lengthscale_constraint=Interval(5, 6))))
        state = copy.deepcopy(model.state_dict())
        profile = lml_profile(model, lengths, optimize)
        assert_close(model.state_dict(), state, 0)
        for length, total in zip(lengths, profile.total, strict=True):
            free = kind(lengthscale_constraint=GreaterThan(0)).double()
            free.requires_grad_(False).lengthscale = length
            other = Tutorial(x, y, ScaleKernel(free))
            expected = fit(other).log_likelihood if optimize else log_likelihood(other).item()
            assert total.item() == pytest.approx(expected, abs=0.05 if optimize else 1e-6)

    def test_a_batch_and_a_chosen_kernel(self):
        x, second = layout("grid", 20), RBFKernel()
        y = torch.stack([wave(x), wave(x)])
        model = Tutorial(x, y, HatKernel() + second, batch=[2])
        assert lml_profile(model, [1, 2, 3], kernel=second).total.shape == (3, 2)
        with pytest.raises(ValueError, match="Found 2 kernels"):
            lml_profile(model, [1.0])
        with pytest.raises(ValueError, match="positive"):
            lml_profile(model, [0.0], kernel=second)


@pytest.mark.parametrize("biased", [False, True])
def test_equations_23_and_27_against_monte_carlo(biased):
    x, queries = layout("random", 25), torch.tensor([-1.0, 3.3, 12.1, 26.0]).double()
    model = make(x, wave(x), 6.0)
    truth = MaternKernel(1.5).double() if biased else model.covar_module
    noise = 0.3 if biased else 0.1
    joint = truth(torch.cat([x, queries])).to_dense().detach()
    draws = torch.linalg.cholesky(joint) @ torch.randn(29, 200_000).double()
    observed = draws[:25] + noise**0.5 * torch.randn(25, 200_000)
    twin = Twin(model)
    predicted = twin.whiten(twin.kernel(twin.x, queries.unsqueeze(-1))).T @ twin.whiten(observed)
    error = generalization_error(model, queries, *([truth, noise] if biased else []))
    assert_close(error / (predicted - draws[25:]).square().mean(-1), torch.ones(4), 0.01)


@given(x=designs, used=st.floats(0.1, 100), true=st.floats(0.1, 100))
@pytest.mark.slow
def test_proposition_2(x, used, true):
    queries, right = torch.linspace(-5, 105, 40).double(), make(x, x, true)
    least = generalization_error(right, queries)
    assert_close(generalization_error(right, queries, right.covar_module), least)
    assert (
        generalization_error(make(x, x, used), queries, right.covar_module) >= least - 1e-10
    ).all()


@given(x=designs)
@pytest.mark.slow
def test_proposition_3(x):
    bound = lengthscale_bound(x, "covered", skip_outages=False).item()
    below, above = (
        deformation(make(x, x, k * bound, 1e-3), skip_outages=False) for k in (0.999, 1.001)
    )
    assert below.status == "completely_deformed"
    assert above.margin > 1e-8


@given(x=designs)
def test_proposition_4(x):
    x = x.sort().values.unsqueeze(-1)
    bound = lengthscale_bound(x, skip_outages=False).view(1, 1)

    def is_block_diagonal(length):
        matrix = dense_hat(x, x, length)
        return any(not matrix[:k, k:].any() for k in range(1, len(x)))

    assert is_block_diagonal(bound)
    assert not is_block_diagonal(1.000001 * bound)


def test_the_printed_bound_does_not_prevent_deformation():
    x = torch.tensor([0.0, 1.0, 10.0, 11.0]).double()
    assert lengthscale_bound(x, "nearest") == 1
    assert generalization_error(make(x, x, 1.01, scale=1.0), [5.5]).item() == pytest.approx(1)


def test_proposition_1_is_false_for_the_hat():
    x = torch.arange(6.0).double()
    model = Tutorial(x, x, HatKernel(), likelihood=None)
    model.likelihood.noise_covar.register_constraint("raw_noise", GreaterThan(0))
    model.likelihood.noise = 1e-12
    determinants = (-2 * lml_profile(model, [2.0, 2.1]).complexity).exp()
    assert determinants.tolist() == pytest.approx([0.109375, 0.112973], abs=1e-6)


class TestMarginBound:
    @given(x=designs, margin=st.floats(0.01, 0.99), noise=st.floats(1e-3, 5))
    @pytest.mark.slow
    def test_the_guarantee_holds_and_is_tight_for_two_points(self, x, margin, noise):
        assume(margin < 0.99 * 2 / (2 + noise))
        for points in (x, x[:2]):
            length = margin_bound(points, margin, noise, skip_outages=False).item()
            grid = torch.linspace(points.min(), points.max(), 2001, dtype=torch.float64)
            least = 1 - generalization_error(make(points, points, length, noise, 1.0), grid).max()
            assert least >= margin - 1e-7
        middle = generalization_error(make(points, points, length, noise, 1.0), points.mean())
        assert 1 - middle.item() == pytest.approx(margin, abs=1e-6)

    def test_as_a_constraint(self):
        x = layout("random", 50)
        bound = margin_bound(x, 0.9, noise_ratio=0.1)
        model = Tutorial(
            x,
            torch.randn_like(x),
            ScaleKernel(HatKernel(lengthscale_constraint=GreaterThan(bound))),
        )
        model.covar_module.base_kernel.raw_lengthscale.data.fill_(-30)  # On the bound.
        model.covar_module.outputscale, model.likelihood.noise = 1.0, 0.1
        assert 0.9 <= deformation(model).margin < 0.95

    def test_a_margin_that_cannot_be_reached(self):
        with pytest.raises(ValueError, match="cannot be reached"):
            margin_bound([0, 1], 0.8, noise_ratio=1)
        with pytest.raises(ValueError, match="one input column"):
            margin_bound(torch.rand(5, 2), 0.1)
