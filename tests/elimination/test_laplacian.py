"""The elimination of any graph, by both back ends, against its dense Laplacian."""

import numpy as np
import pytest
import torch
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_hat._elimination import device_plan, dissection
from gpytorch_hat._elimination.cpu import CpuLaplacian
from gpytorch_hat._elimination.device import DeviceLaplacian
from gpytorch_hat._elimination.graph import Graph
from gpytorch_hat._elimination.plan import plan_elimination


def random_edges(n, window, seed):
    """Return the edges of a path through nodes 0 to n with random chords, and a reach."""
    random, k = np.random.default_rng(seed), np.arange(n)
    head = np.concatenate([k, k]).astype(np.int32)
    tail = np.minimum(head + np.append(np.ones(n), random.integers(1, window + 1, n)), n)
    tail, reach = tail.astype(np.int32), np.minimum(k + window, n).astype(np.int32)
    return head, tail, reach


@given(n=st.integers(1, 600), window=st.integers(1, 80), seed=st.integers(0, 1000))
def test_a_plan_holds_each_edge_once_and_eliminates_each_node_once(n, window, seed):
    head, tail, reach = random_edges(n, window, seed)
    tree, fronts, _ = plan_elimination(head, tail, head, reach, n, 0, 1.0, 1)
    ranges = zip(fronts.start + fronts.kept, fronts.start + fronts.size, strict=True)
    assert sorted(tree.edges) == list(range(2 * n))
    assert sorted(np.concatenate([fronts.nodes[a:b] for a, b in ranges])) == list(range(n))


@pytest.mark.parametrize("kind", [CpuLaplacian, DeviceLaplacian])
@given(n=st.integers(1, 500), window=st.integers(1, 80), seed=st.integers(0, 1000))
def test_determinant_solve_and_resistances(kind, n, window, seed):
    torch.manual_seed(seed)
    head, tail, reach = random_edges(n, window, seed)
    weight, nodes = torch.randn(2 * n, dtype=torch.float64).exp(), torch.eye(n + 1).double()
    incidence = (nodes[head] - nodes[tail])[:, :n]
    matrix = incidence.T @ (weight.unsqueeze(-1) * incidence)
    fields = (torch.as_tensor(each)[None] for each in (head, tail, weight, head, reach))
    laplacian = kind(Graph(*fields, n, 0, 1.0))
    values = torch.randn(1, 2, n + 1, dtype=torch.float64)
    expected = torch.linalg.solve(matrix, values[0, :, :n].T).T
    laplacian.substitute(values, upward=True)
    values[..., n] = 0
    laplacian.substitute(values, upward=False)

    assert_close(laplacian.logdet[0], matrix.logdet())
    assert_close(values[0, :, :n], expected)
    resistances = laplacian.resistances(weight.new_empty(1, 0, 0))[0]
    assert_close(resistances, (incidence @ matrix.inverse() * incidence).sum(-1))


@given(n=st.integers(1, 200), length=st.floats(0.1, 300), seed=st.integers(0, 1000))
def test_both_devices_line_the_edges_up_alike(n, length, seed):
    random = np.random.default_rng(seed)
    x, event = np.sort(random.integers(n, size=n)), random.integers(2 * n, size=3 * n, dtype="i4")
    reach = x.searchsorted(x + length).astype(np.int32)
    found = device_plan.line_up(torch.tensor(event)[None], torch.tensor(reach)[None])
    for ours, expected in zip(found, dissection.line_up(event, reach), strict=True):
        assert ours[0].tolist() == expected.tolist()


def test_a_short_circuit_costs_a_device_no_digits():
    n = 400
    head, tail, reach = random_edges(n, 9, 0)
    weight = torch.randn(2 * n, dtype=torch.float64).exp()
    weight[::37] = 1e100
    fields = (torch.as_tensor(each)[None] for each in (head, tail, weight, head, reach))
    graph, none = Graph(*fields, n, 0, 1.0), weight.new_empty(1, 0, 0)
    assert_close(DeviceLaplacian(graph).resistances(none), CpuLaplacian(graph).resistances(none))
