import numpy as np
import pytest
import torch
from helpers import LAYOUTS, dense_hat, layout
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial.distance import cdist

from gpytorch_hat import DeformationWarning, HatKernel, lengthscale_bound
from gpytorch_hat._kernels.gaps import spanning_tree


@pytest.mark.parametrize(("rule", "expected"), [("connected", 9), ("covered", 4.5), ("nearest", 1)])
def test_rules(rule, expected):
    assert lengthscale_bound([10, 0, 11, 1], rule).tolist() == [expected]


@given(name=st.sampled_from(LAYOUTS), n=st.integers(12, 80), seed=st.integers(0, 1000))
def test_the_bound_is_where_the_matrix_becomes_connected(name, n, seed):
    torch.manual_seed(seed)
    x = layout(name, n).unsqueeze(-1)
    bound = lengthscale_bound(x, skip_outages=False).view(1, 1)
    parts = [connected_components(dense_hat(x, x, bound * k).numpy() > 0)[0] for k in (1, 1 + 1e-9)]
    assert parts[0] > 1 == parts[1]


@given(name=st.sampled_from(LAYOUTS), log_unit=st.integers(-9, 9), seed=st.integers(0, 1000))
def test_order_repeats_and_units_do_not_matter(name, log_unit, seed):
    torch.manual_seed(seed)
    x = layout(name, 60)
    messy = torch.cat([x, x[:40], x[:40] + 1e-12])[torch.randperm(140)] * 10.0**log_unit
    expected = lengthscale_bound(x).item() * 10.0**log_unit
    assert lengthscale_bound(messy).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_outage_does_not_set_the_bound(dtype):
    x = torch.cat([torch.arange(100), 500 + torch.arange(100)]).to(dtype) / 10
    assert lengthscale_bound(x).item() == pytest.approx(0.1, rel=1e-3)
    assert lengthscale_bound(x, skip_outages=False).item() == pytest.approx(40.1)


def test_random_sampling_rarely_has_an_outage():
    x = torch.rand(400, 200, 1, dtype=torch.float64)
    bounds = lengthscale_bound(x)
    assert bounds.shape == (400, 1)
    assert (bounds == lengthscale_bound(x, skip_outages=False)).double().mean() > 0.97


def test_integer_timestamps_are_exact():
    assert lengthscale_bound(1_700_000_000 + 60 * np.arange(200)).item() == 60


def test_float32_timestamps_are_named_as_the_cause():
    x = (1.7e9 + 60 * torch.arange(200.0).double()).float()
    with pytest.raises(ValueError, match="float32 has lost the gaps"):
        lengthscale_bound(x)
    with pytest.warns(DeformationWarning, match="float32 has lost the gaps"):
        HatKernel()(x).to_dense()


@pytest.mark.parametrize(
    ("x", "cause"),
    [([], "shape"), ([1.0], "two distinct"), ([2.0, 2.0], "two distinct"), ([0, np.nan], "finite")],
)
def test_bad_inputs(x, cause):
    with pytest.raises(ValueError, match=cause):
        lengthscale_bound(x)


def parts(x, lengthscale):
    return connected_components(dense_hat(x, x, lengthscale.view(1, -1)).numpy() > 0)[0]


@given(n=st.integers(3, 60), d=st.integers(2, 6), seed=st.integers(0, 1000))
@pytest.mark.slow
def test_the_bound_is_where_several_dimensions_become_connected(n, d, seed):
    torch.manual_seed(seed)
    x = torch.randn(n, d, dtype=torch.float64) * 10.0 ** torch.randint(-6, 6, (d,))
    bound = lengthscale_bound(x, skip_outages=False)
    assert parts(x, bound * (1 - 1e-9)) > 1 == parts(x, bound * (1 + 1e-9))
    messy = torch.cat([x, x[: n // 2]])[torch.randperm(n + n // 2)]
    for rule in ("connected", "covered", "nearest"):
        torch.testing.assert_close(lengthscale_bound(messy, rule), lengthscale_bound(x, rule))


def test_the_nearest_rule_in_two_dimensions():
    x = torch.tensor([[0.0, 0], [1, 2], [9, 8], [10, 10], [5, 5]])
    assert lengthscale_bound(x, "nearest", skip_outages=False).tolist() == pytest.approx([4, 4])


def test_an_outage_between_two_clouds_sets_no_bound():
    x = torch.rand(400, 2, dtype=torch.float64) + 10 * (torch.arange(400) < 200).unsqueeze(-1)
    assert parts(x, lengthscale_bound(x) * 1.001) == 2
    assert lengthscale_bound(x).max() < 0.3


def test_constant_and_discrete_columns():
    line = torch.rand(300, dtype=torch.float64)
    x = torch.stack(
        [line, 0 * line + 7, torch.randint(2, (300,)), 5 * torch.randint(3, (300,))], -1
    )
    assert lengthscale_bound(x[:, :2]).tolist() == [lengthscale_bound(line).item(), 0]
    bound = lengthscale_bound(x)
    assert bound[0] < 0.2
    assert bound[1:].tolist() == [0, 1, 5]
    assert parts(x, bound * 1.001 + 1e-9) == 1


@pytest.mark.parametrize("skip_outages", [False, True])
@pytest.mark.parametrize("levels", [[2], [5], [2, 2, 3]])
def test_discrete_columns_do_not_set_the_bounds_of_the_others(levels, skip_outages):
    plane = torch.rand(200, 2, dtype=torch.float64)
    x = torch.cat([plane, *(torch.randint(count, (200, 1)) for count in levels)], -1)
    expected = lengthscale_bound(plane, skip_outages=skip_outages)
    assert lengthscale_bound(x, skip_outages=skip_outages)[:2].tolist() == expected.tolist()


def test_columns_that_are_all_discrete_stay_connected():
    x = torch.randint(10, (200, 6)).double()
    assert parts(x, lengthscale_bound(x, skip_outages=False) * 1.001) == 1


@given(
    n=st.integers(2, 300), d=st.integers(1, 5), clusters=st.integers(1, 30), seed=st.integers(0, 99)
)
def test_the_spanning_tree_is_that_of_all_distances(n, d, clusters, seed):
    random = np.random.default_rng(seed)
    centres = random.uniform(0, 50, (clusters, d))
    points = centres[random.integers(clusters, size=n)] + random.normal(size=(n, d))
    points = np.unique(np.vstack([points.round(seed % 3), np.full(d, -99)]), axis=0)
    distances = cdist(points, points, "chebyshev")
    edges, nearest = spanning_tree(points)
    assert sorted(edges) == sorted(minimum_spanning_tree(distances).data)
    assert nearest.tolist() == np.sort(distances)[:, 1].tolist()


@pytest.mark.parametrize("d", [1, 2])
def test_a_stray_input_sets_no_bound(d):
    x = 1.7e9 + 300 * torch.rand(500, d, dtype=torch.float64)
    stray = torch.cat([x, torch.full((1, d), -1e15)])
    assert lengthscale_bound(stray).tolist() == pytest.approx(lengthscale_bound(x).tolist(), 0.1)


def test_an_unknown_rule():
    with pytest.raises(ValueError, match="rule must be one of"):
        HatKernel(rule="widest")
