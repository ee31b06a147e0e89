"""What would not fit is refused at once, and what fits takes no more than it needs."""

import copy
import sys

import pytest
import torch
from helpers import Tutorial, Twin, assert_close, failing_after, layout, make, run, wave

from gpytorch_hat import (
    HatGP,
    RoundedHatKernel,
    _errors,
    fit,
)

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the limits of Linux")

CAPPED = """
import resource, psutil, pytest, torch
from gpytorch.kernels import RBFKernel
from helpers import Tutorial, layout, log_likelihood, make, wave
from gpytorch_hat import *

def series(n, lengthscale=30.0):
    x = layout("grid", n)
    return make(x, wave(x), lengthscale)

def product(n, lengthscale):
    x, kernel = layout("grid", n), HatKernel() * RBFKernel()
    kernel.kernels[0].lengthscale = lengthscale
    return Tutorial(x, wave(x), kernel)

for lengthscale in (3.0, 300.0):  # Loads the compiled code and starts the threads.
    log_likelihood(series(30_000, lengthscale)).backward()
limit = psutil.Process().memory_info().vms + {room}
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
"""


@linux
@pytest.mark.slow
def test_requests_past_a_ulimit_are_refused():
    output = run(
        CAPPED.format(room=10**9)
        + """
plane, model = torch.rand(20_000, 2).double(), series(2000).eval()
wide = RoundedHatKernel()
wide.lengthscale = 2.0
for request in (
    lambda: fit(HatGP(torch.rand(20_000, 6, dtype=torch.float64), plane[:, 0])),
    lambda: log_likelihood(product(200_000, 5000.0)),
    lambda: log_likelihood(product(1_000_000, 200.0)),
    lambda: fit(Tutorial(plane[:6000], plane[:6000, 0], wide)),
    lambda: fit(Tutorial(plane, plane[:, 0], RBFKernel())),
    lambda: deformation(Tutorial(plane, plane[:, 0], RBFKernel())),
    lambda: model(plane[:, 0]).covariance_matrix,
    lambda: model(plane[:, 0]).sample(torch.Size([10_000])),
    lambda: model(plane[:100, 0]).sample(torch.Size([2_000_000])),
    lambda: log_likelihood(series(4_000_000)).backward(),
    lambda: log_likelihood(series(2_000_000, 1500.0)).backward(),
):
    with pytest.raises(MemoryError, match="needs about .* GB, but [01].* GB are available"):
        request()
print(model(plane[:1, 0]).variance.item() < 1)
"""
    )
    assert output == "True\n"


@linux
@pytest.mark.slow
def test_requests_that_need_little_fit_under_a_ulimit():
    output = run(
        CAPPED.format(room=15 * 10**8)
        + """
plane = torch.rand(100_000, 2, dtype=torch.float64)
HatGP(plane, plane[:, 0])
model, points = series(200_000, 3.0).eval(), 200_000 * torch.rand(200).double()
density = model.likelihood(model(points)).log_prob(wave(points))
density.backward()
paths = series(40_000).eval()(points[:24]).sample(torch.Size([1000]))
print(density.isfinite().item(), *paths.shape)
"""
    )
    assert output == "True 1000 24\n"


@linux
@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        ("0::/", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/hidden/by/the/container",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_limit_of_a_container_counts(line, folder, names, tmp_path, monkeypatch):
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / names[0]).write_text("max\n")
    (tmp_path / folder / names[0]).write_text("5000\n")
    (tmp_path / folder / names[1]).write_text("3000\n")
    (tmp_path / folder / "memory.stat").write_text(f"anon 7\n{names[2]} 100\n")
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(_errors, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(_errors, "_GROUPS", tmp_path)
    assert _errors.available_memory() == 2100


def test_fit_raises_if_only_the_gradient_would_not_fit(monkeypatch):
    x = torch.rand(1500, 2, dtype=torch.float64)
    model = Tutorial(x, wave(x[:, 0]), RoundedHatKernel())
    state = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(_errors, "available_memory", lambda: 120e6)
    with pytest.raises(MemoryError, match="1,500 x 1,500"):
        fit(model)
    assert model.training
    assert_close(model.state_dict(), state, 0)


@pytest.mark.parametrize("error", [MemoryError, torch.cuda.OutOfMemoryError])
@pytest.mark.parametrize("method", ["scan", "adam"])
def test_fit_is_undone_if_memory_runs_out_midway(method, error):
    x = layout("grid", 60)
    model = Tutorial(x, wave(x)).eval()
    state = copy.deepcopy(model.state_dict())
    with failing_after(10, error), pytest.raises(error):
        fit(model, method)
    assert not model.training
    assert_close(model.state_dict(), state, 0)


def test_a_covariance_in_blocks_has_the_twins_gradients(monkeypatch):
    monkeypatch.setattr("gpytorch_hat._tensors._BLOCK", 2000)
    x = layout("random", 400)
    model, queries = make(x, wave(x), 7.3).eval(), (x[:23] + 0.3).requires_grad_()
    weights, results = torch.randn(23, 23, dtype=torch.float64), []
    for matrix in (model(queries).covariance_matrix, Twin(model).posterior(queries)[1]):
        results.append([matrix, *torch.autograd.grad((matrix * weights).sum(), queries)])
    assert_close(*results)


def test_many_paths_at_few_points_cost_a_solve_a_point(monkeypatch):
    x, columns = layout("grid", 4000), []
    model = make(x, wave(x), 7.3).eval()
    monkeypatch.setattr(
        "gpytorch_hat._solvers.factor.fold",
        lambda rhs, batch: (columns.append(rhs.size(-1)) or rhs, lambda result: result),
    )
    paths = model(x[:24].repeat(2) + 0.5).sample(torch.Size([1000]))
    assert sum(columns) <= 1 + 48
    assert_close(paths[:, :24], paths[:, 24:], 1e-6)


def test_a_request_too_large_for_memory_is_refused_at_once():
    x = layout("random", 2000)
    model, queries = HatGP(x, wave(x)).eval(), 2000 * torch.rand(1_000_000).double()
    latent = model(queries)
    for request in (
        lambda: latent.covariance_matrix,
        lambda: model.likelihood(latent).covariance_matrix,
        lambda: latent.rsample(base_samples=torch.zeros(1, 1_000_000)),
        lambda: latent.log_prob(queries),
        lambda: latent.scale_tril,
        lambda: model.covar_module(queries).to_dense(),
    ):
        with pytest.raises(
            MemoryError, match=r"1,000,000 x 1,000,000 matrix of 8,000.0 GB.*(variance|sparse)"
        ):
            request()
