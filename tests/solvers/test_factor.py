"""Every solver against a dense matrix, through the one interface that they share."""

import itertools
from unittest.mock import patch

import pytest
import torch
from gpytorch.kernels import InducingPointKernel, RBFKernel
from gpytorch.likelihoods import GaussianLikelihood
from helpers import (
    LAYOUTS,
    Tutorial,
    assert_close,
    assert_matches_twin,
    forced_solver,
    layout,
    make,
    wave,
)
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_hat import HatGP, HatKernel, SumKernel, WienerKernel, solver
from gpytorch_hat._solvers.choose import factorize
from gpytorch_hat._solvers.covariance import (
    CompactTerm,
    Covariance,
    DenseTerm,
    Features,
    HatTerm,
    WienerTerm,
)
from gpytorch_hat._solvers.factor import Queries
from gpytorch_hat._solvers.split_band import SplitBandFactor

# The sums that each solver takes.
CASES = [
    *((name, "hat") for name in ("dense", "band", "block", "graph")),
    *itertools.product(("band", "block"), ("product", "product hat", "plane product features")),
    *(("graph", kinds) for kinds in ("hat hat", "wiener hat", "hat features", "features")),
]


def tapered(rows, columns, lengths):
    apart = (rows.unsqueeze(-2) - columns.unsqueeze(-3)).abs() / lengths[:, None, None]
    return ((1 - apart).relu() * (-(apart**2)).exp()).prod(-1)


def describe(kinds, x, length):
    """Return a random covariance without noise, for ``(members, n)`` inputs."""
    members, n = x.shape

    def positive(*shape):
        return 0.5 + torch.rand(members, *shape, dtype=torch.float64)

    def term(kind):
        if kind == "hat":
            return HatTerm(x, length * positive(), positive())
        if kind == "wiener":
            return WienerTerm(x, x.mean(-1) + 0.0137, positive() / n)
        inputs = torch.stack([x, 9 * positive(n) - x] if kind == "plane" else [x], -1)
        lengths = length * positive(1, inputs.size(-1))
        groups = tuple((k,) for k in range(inputs.size(-1)))
        return CompactTerm(inputs, lengths, positive(1, 1), lengths, groups, tapered)

    terms = [term(kind) for kind in kinds.split() if kind != "features"]
    root = positive(5, 5)
    features = Features(torch.randint(5, (members, n, 2)), positive(n, 2), root @ root.mT / 5)
    return Covariance(tuple(terms), features if "features" in kinds else None)


def matrix(covariance):
    """Write a covariance out from the definitions of its terms."""
    total = 0 if covariance.noise is None else torch.diag_embed(covariance.noise)
    for term in covariance.terms:
        if isinstance(term, CompactTerm):
            whole = term.inputs.unsqueeze(1)
            total = total + term.scale * tapered(whole, whole, term.parameter).squeeze(1)
            continue
        apart = (term.x.unsqueeze(-1) - term.x.unsqueeze(-2)).abs()
        if isinstance(term, HatTerm):
            values = torch.relu(1 - apart / term.lengthscale[:, None, None])
        else:
            away = (term.x - term.origin[:, None]).abs()
            values = (away.unsqueeze(-1) + away.unsqueeze(-2) - apart) / 2
        total = total + term.scale[:, None, None] * values
    if features := covariance.features:
        u = (torch.nn.functional.one_hot(features.columns, 5) * features.values[..., None]).sum(-2)
        total = total + u @ features.covariance @ u.mT
    return total


def rows(covariance, chosen):
    tensors = covariance.tensors().items()
    return covariance.with_tensors({k: t[:, chosen] for k, t in tensors if covariance.is_by_row(k)})


@pytest.mark.parametrize(("name", "kinds"), CASES)
@given(
    shape=st.sampled_from([each for each in LAYOUTS if each not in ("unix", "repeated")]),
    n=st.integers(2, 150),
    members=st.integers(1, 3),
    log_length=st.floats(-1, 3),
    seed=st.integers(0, 1000),
)
def test_a_factor_equals_the_dense_matrix(name, kinds, shape, n, members, log_length, seed):
    torch.manual_seed(seed)
    x = torch.stack([layout(shape, n + 20)[torch.randperm(n + 20)] for _ in range(members)])
    joint = describe(kinds, x, 10**log_length)
    prior, points, whole = rows(joint, slice(n)), rows(joint, slice(n, None)), matrix(joint)
    noise = 0.05 + torch.rand(members, n, dtype=torch.float64)
    covariance = Covariance(prior.terms, prior.features, noise)
    if name == "dense":
        covariance = Covariance((DenseTerm(matrix(covariance)),))
    factor = factorize(covariance, [name])

    tensors = covariance.tensors().items()
    leaves = {k: t.clone().requires_grad_() for k, t in tensors if t.is_floating_point()}
    leaves = {name: leaf for name, leaf in leaves.items() if not name.endswith("widths")}
    dense = leaves.get("terms.0.matrix")
    dense = matrix(covariance.with_tensors(leaves)) if dense is None else dense
    inverse, cross = dense.detach().inverse(), whole[:, :n, n:]
    left, right = torch.randn(2, members, n, 2, dtype=torch.float64)
    weight = torch.randn(members, dtype=torch.float64)
    total = (weight * dense.logdet()).sum() + (left * (dense @ right)).sum()
    expected = dict(zip(leaves, torch.autograd.grad(total, list(leaves.values())), strict=True))
    found = factor.gradients(weight, left, right, list(leaves))
    if "features.covariance" in found:  # Only its symmetric part has a meaning.
        for each in (found, expected):
            each["features.covariance"] = (
                each["features.covariance"] + each["features.covariance"].mT
            )
    variances = whole.diagonal(0, 1, 2)[:, n:]
    queries = Queries(variances, lambda chosen: cross[..., chosen], lambda: points)

    assert factor.name == name
    assert_close(factor.logdet, dense.logdet())
    assert_close(factor.solve(left), inverse @ left)
    assert_close({key: found[key] for key in expected}, expected, 1e-7)
    assert_close(factor.inverse_diagonal(), inverse.diagonal(0, 1, 2))
    posterior = variances - (cross * (inverse @ cross)).sum(1)
    assert_close(factor.variances(queries), posterior)
    if name != "dense":
        assert_close(factor.selected_variances(points, None), posterior)
    if (found := factor.selected_covariance(points)) is not None or (name, kinds) == (
        "band",
        "hat",
    ):
        assert_close(found, whole[:, n:, n:] - cross.mT @ inverse @ cross)
    if (found := factor.weight_covariance) is not None and prior.features:
        features = prior.features
        shared = features.expand(features.covariance)
        assert_close(found, features.covariance - shared.mT @ inverse @ shared)


@given(
    shape=st.sampled_from([each for each in LAYOUTS if each not in ("unix", "repeated")]),
    n=st.integers(20, 200),
    log_length=st.floats(-1, 1.2),
    seed=st.integers(0, 1000),
)
def test_a_band_in_two_halves_equals_the_dense_matrix(shape, n, log_length, seed):
    check = test_a_factor_equals_the_dense_matrix.hypothesis.inner_test
    with patch.multiple("gpytorch_hat._solvers.choose", _SPLIT_ROWS=0, _SPLIT_WIDTH=0):
        check("band", "hat", shape, n, 1, log_length, seed)


@pytest.mark.slow
def test_a_long_series_is_split_and_equals_the_graph():
    x = layout("repeated", 300_001).sort().values.unsqueeze(0)
    prior = describe("hat", x, 21.0)
    covariance, y = Covariance(prior.terms, None, 0.1 + torch.rand_like(x)), wave(x).unsqueeze(-1)
    points = describe("hat", 150_000 + 30 * torch.randn(1, 500, dtype=torch.float64), 21.0)
    band, graph = (factorize(covariance, [name]) for name in ("band", "graph"))
    assert isinstance(band._inner, SplitBandFactor)
    assert_close(
        *(
            [f.logdet, f.solve(y), f.inverse_diagonal(), f.selected_variances(points, None)]
            for f in (band, graph)
        )
    )


@pytest.mark.parametrize("lengthscale", [3.0003, 80.008])
@pytest.mark.parametrize("name", ["dense", "band", "block", "graph"])
def test_a_model_on_each_solver(name, lengthscale):
    x = layout("unsorted", 350)
    model = make(x, wave(x), lengthscale)
    with forced_solver(name):
        assert solver(model) == name
        assert_matches_twin(model, x[:40] + 0.3)


def test_a_solver_cannot_be_forced_on_what_it_does_not_take():
    x = layout("grid", 20)
    with forced_solver("band"), pytest.raises(ValueError, match="band solver cannot"):
        solver(Tutorial(x, x, SumKernel(HatKernel(), WienerKernel())))


def test_a_model_names_the_solver_that_it_gets():
    x = layout("grid", 1000)
    low_rank = InducingPointKernel(RBFKernel(), x[::100], GaussianLikelihood())
    assert solver(make(x[:300], x[:300], 3.0)) == solver(Tutorial(x, x, RBFKernel())) == "dense"
    assert solver(make(x, x, 3.0)) == "band"
    assert solver(make(x, x, 300.0)) == "graph"
    assert solver(HatGP(x, x, [24])) == "semiseparable"
    assert solver(Tutorial(x, x, low_rank)) == "gpytorch"


@pytest.mark.parametrize(("name", "length"), [("band", 5.0), ("graph", 5.0), ("graph", 1e6)])
def test_a_long_series_solves_its_own_equations_on_any_number_of_threads(name, length):
    """Too large for a twin. The band shares members among threads, and the graph subtrees too."""
    x = torch.stack([layout("unsorted", 30_000) for _ in range(2 if name == "band" else 1)])
    y, ones = wave(x).unsqueeze(-1), torch.ones(len(x), dtype=torch.float64)
    covariance = Covariance((HatTerm(x, length * ones, ones),), None, torch.full_like(x, 0.1))
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            factor = factorize(covariance, [name])
            weights = factor.solve(y)
            results.append(factor.gradients(ones, weights, weights, list(covariance.tensors())))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, tolerance=1e-12)
    kernel = HatKernel().double().eval()
    kernel.lengthscale = length
    assert_close(kernel(x.unsqueeze(-1)).evaluate_kernel() @ weights + 0.1 * weights, y)


@pytest.mark.parametrize("name", ["band", "block"])
def test_draws_have_the_matrix_for_their_covariance(name):
    prior = describe("product hat", layout("random", 70).unsqueeze(0), 6.0)
    covariance = Covariance(prior.terms, None, torch.full((1, 70), 0.1, dtype=torch.float64))
    draws = factorize(covariance, [name])._inner.draw(20_000)[0]
    assert (draws.cov() - matrix(covariance)[0]).abs().max() < 0.1
