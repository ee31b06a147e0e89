"""The semiseparable solver and the fading product, against matrices written out in full."""

from dataclasses import replace

import pytest
import torch
from helpers import LAYOUTS, assert_close, layout
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_hat._solvers.choose import factorize, fading_draws
from gpytorch_hat._solvers.covariance import Covariance, FadingTerm, Features
from gpytorch_hat._solvers.fading_product import fading_product


def random_terms(x, rates):
    """Return a term of three features for each rate, at ``(members, n)`` times."""
    terms = []
    for rate in rates:
        root = torch.randn(len(x), 3, 3, dtype=torch.float64)
        columns, values = torch.randint(3, (*x.shape, 2)), torch.rand(*x.shape, 2).double()
        terms.append(FadingTerm(columns, values, root @ root.mT, x, x.new_full((len(x), 3), rate)))
    return terms


def part(term, rows):
    return replace(term, **{field: getattr(term, field)[:, rows] for field in term.BY_ROW})


def matrix(term):
    loads = (torch.nn.functional.one_hot(term.columns, 3) * term.values[..., None]).sum(-2)
    lags = (term.x[..., None] - term.x[..., None, :]).abs()
    return loads @ term.covariance @ loads.mT * torch.exp(-lags * term.rates[..., :1, None])


def check(x, queries, rates, has_features=False):
    n = x.size(1)
    joint = random_terms(torch.cat([x, queries], 1), [*rates, *[0.0] * has_features])
    for term in joint:
        term.covariance.requires_grad_()
    noise = (0.05 + torch.rand_like(x)).requires_grad_()
    matrices = [matrix(term) for term in joint]
    full = sum(matrices)
    dense = full[:, :n, :n] + torch.diag_embed(noise)

    def describe(rows, noise=None):
        terms = [part(term, rows) for term in joint]
        last = terms.pop() if has_features else None
        return Covariance(tuple(terms), last and Features(*list(vars(last).values())[:3]), noise)

    factor = factorize(describe(slice(n), noise), ["semiseparable"])
    left, right = torch.randn(2, len(x), n, 2, dtype=torch.float64)
    weight = torch.rand(len(x), dtype=torch.float64)
    assert_close(factor.logdet, dense.logdet())
    assert_close(factor.solve(left), torch.linalg.solve(dense, left))
    assert_close(factor.inverse_diagonal(), dense.inverse().diagonal(0, -2, -1))

    total = weight @ dense.logdet() + (left * (dense @ right)).sum()
    by_noise, *by_terms = torch.autograd.grad(total, [noise, *(t.covariance for t in joint)])
    found, *others = factor.gradients(weight, left, right, ()).values()
    assert_close(found, by_noise)
    assert_close([each + each.mT for each in others], [each + each.mT for each in by_terms], 1e-7)

    def posterior(prior):
        return prior[:, n:, n:] - prior[:, n:, :n] @ torch.linalg.solve(dense, prior[:, :n, n:])

    points = describe(slice(n, None))
    assert_close(factor.selected_covariance(points), posterior(full))
    assert_close(factor.selected_variances(points, None), posterior(full).diagonal(0, -2, -1))
    last = len(rates) - 1
    alone = factor.selected_variances(Covariance(points.terms[last:]), last)
    assert_close(alone, posterior(matrices[last]).diagonal(0, -2, -1))


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("rates", [(0.0,), (0.02, 0.0, 1.5), (40.0, 0.1)])
def test_layouts(name, rates):
    x = torch.stack([layout(name, 330), layout(name, 330).flip(0) * 3])
    queries = torch.cat([x[:, :9], x[:, 100:109] + 0.3, x[:, :4] - 2e4, x[:, :4] + 2e4], 1)
    check(x, queries, rates, has_features=len(rates) == 2)


def test_a_forecast_needs_no_pass_over_the_rows():
    x = layout("grid", 250)[None]
    check(x, 249.5 + 40 * x[:, :30], [0.3, 0.001])


TIMES = st.lists(st.sampled_from([0, 1e-3, 1, 7, 900, 1e7]), min_size=1, max_size=120)


@given(TIMES, TIMES, st.sampled_from([1e-4, 0.5, 300]))
def test_any_gaps(gaps, query_gaps, rate):
    x, queries = (torch.tensor([each]).double().cumsum(1) for each in (gaps, query_gaps))
    check(x, queries - 1, [rate, 0.01])


@given(TIMES, TIMES, st.sampled_from([0, 0.5, 300]))
def test_products(gaps, row_gaps, rate):
    x = torch.cat([torch.tensor([each]).double().cumsum(1).flip(1) for each in (gaps, row_gaps)], 1)
    (term,), n = random_terms(x, [rate]), len(gaps)
    rhs = torch.randn(n, 2, dtype=torch.float64)
    rows, columns = (part(term, each).member(0) for each in (slice(n, None), slice(n)))
    assert_close(fading_product(rows, columns, rhs), matrix(term)[0, n:, :n] @ rhs)


@pytest.mark.parametrize("rate", [0.0, 0.05])
def test_draws_have_the_covariance(rate):
    (term,) = random_terms(layout("repeated", 220)[None], [rate])
    expected = matrix(term)[0]
    assert (fading_draws(term, 20_000)[0].cov() - expected).abs().max() < 0.06 * expected.max()
