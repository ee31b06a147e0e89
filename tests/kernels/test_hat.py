import copy
import io
import pickle
import unittest

import pytest
import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.priors import GammaPrior
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from helpers import (
    LAYOUTS,
    Tutorial,
    assert_close,
    dense_hat,
    formula,
    layout,
    log_likelihood,
    wave,
)
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_hat import DeformationWarning, HatKernel, RoundedHatKernel

X = torch.tensor([0.0, 1.0, 3.0, 4.0], dtype=torch.float64)


class TestConformance(BaseKernelTestCase, unittest.TestCase):
    def create_kernel_no_ard(self, **kwargs):
        return HatKernel(**kwargs)

    def create_kernel_ard(self, num_dims, **kwargs):
        return HatKernel(ard_num_dims=num_dims, **kwargs)


class TestRoundedConformance(BaseKernelTestCase, unittest.TestCase):
    def create_kernel_no_ard(self, **kwargs):
        return RoundedHatKernel(**kwargs)

    def create_kernel_ard(self, num_dims, **kwargs):
        return RoundedHatKernel(ard_num_dims=num_dims, **kwargs)


@given(d=st.integers(1, 4), rounding=st.floats(0.006, 0.999), seed=st.integers(0, 1000))
def test_the_rounded_hat_is_a_convolution_of_hats(d, rounding, seed):
    torch.manual_seed(seed)
    kernel, x = RoundedHatKernel(ard_num_dims=d).double().eval(), 3 * torch.rand(40, d).double()
    kernel.lengthscale, kernel.rounding = 0.5 + torch.rand(d), rounding
    matrix = kernel(x).to_dense()
    assert_close(matrix, formula(kernel)(x, x))
    assert torch.linalg.eigvalsh(matrix).min() > -1e-12
    with pytest.raises(ValueError, match="rounding must lie between"):
        kernel.rounding = 1.5


def bound(kernel):
    return kernel.raw_lengthscale_constraint.lower_bound


def test_values_inside_on_and_beyond_the_support():
    kernel = HatKernel().eval()
    kernel.lengthscale = 2.0
    values = kernel(torch.zeros(1), torch.tensor([0.0, -0.5, 1.0, 2.0, 3.0])).to_dense()
    assert_close(values, torch.tensor([[1.0, 0.75, 0.5, 0.0, 0.0]]), 1e-6)


@given(d=st.integers(1, 4), lengthscale=st.floats(0.01, 10), seed=st.integers(0, 1000))
def test_positive_semidefinite(d, lengthscale, seed):
    torch.manual_seed(seed)
    kernel = HatKernel().double().eval()
    kernel.lengthscale = lengthscale
    assert torch.linalg.eigvalsh(kernel(torch.rand(40, d).double()).to_dense()).min() > -1e-12


@given(name=st.sampled_from(LAYOUTS), log_lengthscale=st.floats(-3, 5), seed=st.integers(0, 1000))
def test_products_by_prefix_sums(name, log_lengthscale, seed):
    torch.manual_seed(seed)
    x = layout(name, 400).unsqueeze(-1)
    rows = torch.cat([x[:200], x[200:] + 10**log_lengthscale]).requires_grad_()
    kernel, rhs = HatKernel().double().eval(), torch.randn(2, 400, 3).double()
    kernel.lengthscale = 1.0137 * 10**log_lengthscale
    results = []
    for matrix in (kernel(rows, x).evaluate_kernel(), dense_hat(rows, x, kernel.lengthscale)):
        product = matrix @ rhs
        results.append(
            [product, *torch.autograd.grad(product.sum(), (rows, kernel.raw_lengthscale))]
        )
    assert_close(*results)


def test_ard_diag_and_gradients_to_the_inputs():
    kernel = HatKernel(ard_num_dims=3, batch_shape=torch.Size([5])).double().eval()
    kernel.lengthscale = 0.5 + torch.rand(5, 1, 3)
    a, b = (torch.rand(5, 5, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    expected = dense_hat(a, b, kernel.lengthscale)
    assert_close(kernel(a, b).to_dense(), expected)
    assert_close(kernel(a, b, diag=True), expected.diagonal(dim1=-2, dim2=-1))
    assert torch.autograd.gradcheck(lambda a, b: kernel(a, b).to_dense(), (a, b))


def test_diag_when_the_batch_is_as_long_as_the_data():
    assert HatKernel(batch_shape=torch.Size([4]))(torch.rand(4, 4, 1), diag=True).shape == (4, 4)
    assert HatKernel(batch_shape=torch.Size([4]))(torch.rand(4, 1), diag=True).shape == (4, 4)


def test_indexing_a_batch_with_active_dims():
    kernel = HatKernel(batch_shape=torch.Size([2]), active_dims=[1])
    x = torch.rand(2, 6, 3) * torch.tensor([1.0, 50.0]).view(2, 1, 1)
    whole = kernel(x).to_dense()
    assert_close(kernel(x)[1].to_dense(), whole[1])
    assert_close(kernel[1](x[1]).to_dense(), whole[1])
    assert bound(kernel)[1] > 5 * bound(kernel)[0]


class TestBounds:
    def test_set_by_the_first_training_evaluation(self):
        kernel = HatKernel().double()
        kernel(X, X + 0.1).to_dense()
        kernel.eval()(X * 7).to_dense()
        assert bound(kernel) == 0
        kernel.train()(X).to_dense()
        assert isinstance(kernel.raw_lengthscale_constraint, Interval)
        assert bound(kernel) == 2
        assert kernel.raw_lengthscale_constraint.upper_bound >= 100 * 4
        assert kernel.lengthscale.item() == pytest.approx(4)

    @pytest.mark.parametrize("d", [1, 2])
    def test_all_the_data_correct_a_first_minibatch(self, d):
        x = torch.cartesian_prod(*[torch.arange(10_000 ** (1 / d)).double() / 10] * d).view(-1, d)
        kernel = HatKernel().double()
        for rows in (torch.randperm(10_000)[:64], slice(None), slice(None, None, 99)) * 2:
            kernel(x[rows]).evaluate_kernel()
        assert bound(kernel).item() == pytest.approx(0.1)

    def test_minibatches_are_pooled(self):
        x, kernel = torch.arange(10_000).double() / 10, HatKernel().double()
        for _ in range(3):
            for rows in torch.randperm(10_000).split(64):
                kernel(x[rows]).evaluate_kernel()
        assert bound(kernel).item() == pytest.approx(0.1)

    @pytest.mark.parametrize("unit", [0.01, 100])
    def test_follow_new_training_data_unless_they_were_asked_for(self, unit):
        x = layout("grid", 50)
        own, asked = HatKernel().double(), HatKernel().double().initialize_from_data(x)
        for kernel in (own, asked):
            kernel(x).evaluate_kernel()
            kernel(x * unit).evaluate_kernel()
        assert (bound(own).item(), own.lengthscale.item()) == pytest.approx((unit, 49 / 4 * unit))
        assert bound(asked) == 1

    def test_stay_under_a_learned_warp(self):
        kernel, stretch = HatKernel().double(), torch.ones((), requires_grad=True)
        kernel(X * stretch).evaluate_kernel()
        with torch.no_grad():
            kernel(X * 0.3).evaluate_kernel()
        assert bound(kernel) == 2

    def test_start_in_the_same_place_after_each_reset(self):
        kernel = HatKernel().double()
        fresh = copy.deepcopy(kernel.state_dict())
        for _ in range(3):
            kernel.load_state_dict(fresh)
            kernel(X).evaluate_kernel()
            assert kernel.lengthscale.item() == pytest.approx(4)

    def test_follow_active_dims(self):
        x = torch.stack([X, 10 * X], -1)
        scaled = ScaleKernel(HatKernel(active_dims=[1])).double()
        scaled(x).to_dense()
        assert bound(scaled.base_kernel) == 20
        assert bound(HatKernel(active_dims=[1]).initialize_from_data(x)) == 20

    def test_leave_the_raw_value_alone(self):
        kernel = HatKernel().double()
        kernel.lengthscale = 9.0
        raw = kernel.raw_lengthscale.clone()
        kernel(X).to_dense()
        assert torch.equal(kernel.raw_lengthscale, raw)
        assert kernel.lengthscale.item() == pytest.approx(9, rel=1e-14)

    @pytest.mark.parametrize("set_first", [True, False])
    @pytest.mark.parametrize("value", [0.5, 2.0])
    def test_a_short_lengthscale_is_honoured_with_a_warning(self, value, set_first):
        kernel = HatKernel().double() if set_first else HatKernel().double().initialize_from_data(X)
        with pytest.warns(DeformationWarning, match="cannot bridge"):
            kernel.lengthscale = value
            kernel(X).to_dense()
        assert kernel.lengthscale.item() == pytest.approx(value, rel=1e-14)
        assert kernel.raw_lengthscale.isfinite()
        kernel.lengthscale = 1e9
        assert kernel.lengthscale.item() == pytest.approx(1e9)
        assert bound(kernel) == 2

    def test_new_data_keep_a_feasible_lengthscale_and_move_another(self):
        kernel = HatKernel().double().initialize_from_data(X)
        kernel.lengthscale = 5.0
        assert kernel.initialize_from_data(2 * X).lengthscale.item() == pytest.approx(5)
        assert kernel.initialize_from_data(3 * X).lengthscale.item() == pytest.approx(12)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_hold_through_casts_and_extreme_raw_values(self, dtype):
        kernel = HatKernel().initialize_from_data(torch.tensor([0.0, 0.7], dtype=torch.float64))
        kernel.float().to(dtype).raw_lengthscale.data.fill_(-1e4)
        assert kernel.dtype == dtype
        assert kernel.lengthscale.item() > 0.7
        kernel.raw_lengthscale.data.fill_(1e4)
        assert kernel.lengthscale.isfinite()

    def test_a_users_constraint_wins(self):
        constraint = Interval(0.1, 0.2)
        kernel = HatKernel(lengthscale_constraint=constraint).initialize_from_data(X)
        kernel(X).to_dense()
        assert kernel.raw_lengthscale_constraint is constraint
        assert kernel.lengthscale.item() == pytest.approx(0.15)

    def test_a_constant_column_has_none(self):
        kernel = HatKernel(ard_num_dims=2).initialize_from_data(torch.stack([X, X * 0], -1))
        assert bound(kernel).flatten().tolist() == [2, 0]
        assert kernel.lengthscale.isfinite().all()

    def test_bad_input_changes_nothing(self):
        kernel = HatKernel(ard_num_dims=1).initialize_from_data(X)
        before = copy.deepcopy(kernel.state_dict())
        for x, cause in [
            (X * 0, "two distinct"),
            (X / 0, "finite"),
            (torch.rand(4, 2), "2 columns"),
        ]:
            with pytest.raises(ValueError, match=cause):
                kernel.initialize_from_data(x)
        with pytest.raises(ValueError, match="positive"):
            kernel.lengthscale = -1.0
        assert_close(kernel.state_dict(), before, 0)


def test_a_prior_counts_and_its_draws_are_feasible():
    x = layout("grid", 30) * 50
    y, prior = wave(x), GammaPrior(3.0, 6.0)
    plain, model = Tutorial(x, y), Tutorial(x, y, ScaleKernel(HatKernel(lengthscale_prior=prior)))
    kernel = model.covar_module.base_kernel
    assert_close(
        log_likelihood(model) - log_likelihood(plain), prior.log_prob(kernel.lengthscale).sum()
    )
    kernel.sample_from_prior("lengthscale_prior")
    assert 50 < kernel.lengthscale < 55


class TestSaving:
    def fitted(self):
        kernel = HatKernel(ard_num_dims=2, batch_shape=torch.Size([3])).double()
        kernel.initialize_from_data(torch.rand(3, 9, 2).double())
        kernel.lengthscale = 100 + torch.rand(3, 1, 2).double()
        return kernel

    def test_round_trips(self):
        kernel, file = self.fitted(), io.BytesIO()
        torch.save(kernel.state_dict(), file)
        file.seek(0)
        fresh = HatKernel(ard_num_dims=2, batch_shape=torch.Size([3])).double()
        fresh.load_state_dict(torch.load(file, weights_only=True))
        for other in (fresh, pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel)):
            other(1e3 * torch.rand(9, 2).double()).to_dense()
            assert torch.equal(other.lengthscale, kernel.lengthscale)
            assert torch.equal(bound(other), bound(kernel))

    def test_another_constraint_is_refused(self):
        with pytest.raises(RuntimeError, match="another constraint"):
            HatKernel(lengthscale_constraint=GreaterThan(1)).load_state_dict(
                HatKernel().state_dict()
            )
        with pytest.raises(RuntimeError, match="another constraint"):
            HatKernel().load_state_dict(RBFKernel().state_dict())
