"""Wendland's kernels, the paper's equation 9."""

import unittest

import numpy as np
import pytest
import torch
from gpytorch.kernels import PiecewisePolynomialKernel, ScaleKernel
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from helpers import (
    Tutorial,
    assert_close,
    assert_matches_twin,
    layout,
    wave,
)
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_hat import (
    WendlandKernel,
    lengthscale_bound,
)


class TestWendlandConformance(BaseKernelTestCase, unittest.TestCase):
    def create_kernel_no_ard(self, **kwargs):
        return WendlandKernel(2, **kwargs)

    def create_kernel_ard(self, num_dims, **kwargs):
        return WendlandKernel(2, ard_num_dims=num_dims, **kwargs)


class TestWendland:
    @pytest.mark.parametrize(
        ("q", "inside"), [(0, 1 / 2), (1, 5 / 16), (2, 11 / 64), (3, 95 / 1024)]
    )
    def test_values_inside_on_and_beyond_the_support(self, q, inside):
        values = wendland(q, 2.0)(torch.zeros(1).double(), torch.tensor([0, -1, 2, 3]).double())
        assert_close(values.to_dense(), torch.tensor([[1, inside, 0, 0]]))

    @pytest.mark.parametrize("d", [1, 2, 5])
    @pytest.mark.parametrize("q", [0, 1, 3])
    def test_agrees_with_gpytorch_where_that_is_right(self, q, d):
        a, b, stock = (
            torch.rand(9, d).double(),
            torch.rand(8, d).double(),
            PiecewisePolynomialKernel(q).double(),
        )
        assert_close(wendland(q, stock.lengthscale)(a, b).to_dense(), stock(a, b).to_dense())

    @pytest.mark.parametrize("d", [1, 2, 5])
    def test_q_2_is_smooth_enough(self, d):
        """The right coefficients cancel the r and r^3 terms."""
        r = torch.tensor([1e-3, 2e-3]).double()
        x = torch.nn.functional.pad(r.unsqueeze(-1), (0, d - 1))
        curvature = (1 - wendland(2)(x, 0 * x[:1]).to_dense().flatten()) / r**2
        assert abs(curvature[1] - curvature[0]) < 1e-3

    @given(q=st.integers(0, 3), d=st.integers(1, 5), lengthscale=st.floats(0.05, 5))
    def test_positive_definite(self, q, d, lengthscale):
        x = torch.from_numpy(np.random.default_rng(0).random((60, d)))
        assert torch.linalg.eigvalsh(wendland(q, lengthscale)(x).to_dense()).min() > -1e-12

    @pytest.mark.parametrize("q", range(4))
    @pytest.mark.slow
    def test_bounds_and_exact_inference(self, q):
        x = layout("random", 850)
        model = Tutorial(x, wave(x), ScaleKernel(WendlandKernel(q)))
        assert_matches_twin(
            model, x[:30] + 0.2, lambda a, b: model.covar_module(a, b + 0).to_dense()
        )
        assert (
            model.covar_module.base_kernel.raw_lengthscale_constraint.lower_bound
            == lengthscale_bound(x)
        )


def wendland(q, lengthscale=1.0):
    kernel = WendlandKernel(q).double().eval()
    kernel.lengthscale = lengthscale
    return kernel
