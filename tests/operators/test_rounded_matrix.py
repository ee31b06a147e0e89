"""The compiled product of rounded hats, against the same function in tensor operations."""

import pytest
import torch
from helpers import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

from gpytorch_hat._operators.rounded_matrix import rounded_matrix, rounded_values

BATCHES = st.sampled_from([(), (1,), (2,), (3, 1), (3, 2)])


def check(rows, columns, parameter):
    operands = [each.double().requires_grad_() for each in (rows, columns, parameter)]
    a, b, p = operands
    plain = rounded_values(a.unsqueeze(-2), b.unsqueeze(-3), p.unsqueeze(-2))
    weights = torch.randn_like(plain)
    results = [
        [matrix, *torch.autograd.grad(matrix, operands, weights)]
        for matrix in (rounded_matrix(*operands), plain)
    ]
    assert_close(*results)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(BATCHES, BATCHES, BATCHES, st.integers(1, 20), st.integers(1, 4), st.sampled_from([2, 7]))
def test_any_batches_with_and_without_a_trend(first, second, third, n, d, more):
    # Eighths put many pairs on a peak or a corner.
    rows, columns = (torch.randint(9, (*batch, n, d)) / 8 for batch in (first, second))
    check(rows, columns, torch.randint(1, 8, (*third, 1, d + more)) / 8)


def test_threads_share_the_rows(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check(torch.rand(2, 250, 6), torch.rand(400, 6), 0.3 + torch.rand(2, 1, 13) / 2)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_no_points(shape):
    matrix = rounded_matrix(*(torch.rand(n, 2) for n in shape), torch.rand(1, 9))
    assert matrix.shape == shape


def test_autograd_keeps_one_matrix():
    sizes, x = [], torch.rand(100, 20).double()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        rounded_matrix(x, x, torch.rand(1, 27).double().requires_grad_())
    assert sum(sizes) < 1.5 * 100**2
