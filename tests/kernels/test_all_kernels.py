"""What holds for the plain, the rounded and the Wendland kernel alike."""

import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from helpers import (
    Tutorial,
    assert_close,
    layout,
    log_likelihood,
    wave,
)

from gpytorch_hat import (
    HatKernel,
    RoundedHatKernel,
    WendlandKernel,
    deformation,
)

KERNELS = {
    "hat": HatKernel,
    "rounded": RoundedHatKernel,
    "wendland": lambda **options: WendlandKernel(2, **options),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("n", [200, 900])
def test_unix_times_equal_times_from_zero(kernel, n):
    x, queries = layout("grid", n), torch.arange(40).double() * 2.25
    y, results = wave(x), []
    for origin in (0, 1.7e9):
        model = Tutorial(origin + x, y, ScaleKernel(KERNELS[kernel]()))
        model.covar_module.base_kernel.lengthscale = 2.5
        value, posterior = log_likelihood(model), model.eval()(origin + queries)
        results.append([value, posterior.mean, posterior.variance])
    assert_close(*results, 1e-10)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.slow
def test_no_setting_changes_an_answer_or_a_report(kernel):
    x = layout("random", 801)
    model, state = Tutorial(x, wave(x), ScaleKernel(KERNELS[kernel]())), torch.get_rng_state()

    def answers():
        value = log_likelihood(model.train())
        return value, model.eval()(x[:50] + 0.1).variance, deformation(model).ratio

    expected = answers()
    with gpytorch.settings.fast_pred_var(), gpytorch.settings.max_cholesky_size(0):
        assert_close(answers(), expected, 0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kernel", KERNELS)
def test_batches_index_like_dense_matrices(kernel):
    covariance = KERNELS[kernel](batch_shape=torch.Size([2]), active_dims=[1]).double()
    x = torch.rand(2, 3, dtype=torch.float64)
    dense = covariance(x).to_dense()
    assert_close(covariance(x)[1].to_dense(), dense[1])
    assert_close(covariance(x, diag=True), dense.diagonal(0, -2, -1))
    assert_close(covariance[1](x).to_dense(), dense[1])
