"""What a fresh process sees. `import botorch` changes linear_operator's defaults for good."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import run

import gpytorch_hat


@pytest.fixture
def package(tmp_path):
    """A copy of the source in `tmp_path`, with nothing compiled."""
    return shutil.copytree(
        Path(gpytorch_hat.__file__).parent,
        tmp_path / "gpytorch_hat",
        ignore=shutil.ignore_patterns("__pycache__"),
    )


@pytest.mark.slow
def test_a_small_fit_imports_no_compiler_and_no_botorch():
    output = run("""
import sys, torch
from gpytorch_hat import HatGP, fit
x = torch.arange(200.0)
model = HatGP(x, (x / 9).sin())
fit(model, "lbfgs")
model(torch.rand(5000)).sample()
print({"numba", "botorch", "matplotlib"} & set(sys.modules))
""")
    assert output == "set()\n"


@pytest.mark.slow
def test_a_read_only_install(package, tmp_path):
    for folder in ("_elimination", "_solvers"):
        (package / folder / "__pycache__").touch()  # A file stops root too; permissions do not.
    output = run(f"""
import os, sys, torch
sys.path.insert(0, {str(tmp_path)!r})
os.environ.update(XDG_CACHE_HOME=os.devnull, HOME=os.devnull, NUMBA_CACHE_DIR="")
from gpytorch_hat import HatGP
x = torch.arange(20_000.0)
print(HatGP(x, x).eval()([10_000.2]).mean.round().item())
from gpytorch_hat._solvers import band_routines as band
print(band.__file__.startswith(sys.path[0]), band.forward.stats.cache_path)
""")
    assert output == "10000.0\nTrue None\n"


@pytest.mark.slow
def test_small_problems_do_without_the_compiler_until_it_would_have_paid(tmp_path):
    output = run(f"""
import os, pathlib, torch
os.environ["NUMBA_CACHE_DIR"] = {str(tmp_path)!r}
from helpers import assert_matches_twin, layout, make, wave
from gpytorch_hat import HatGP, fit, solver

x = layout("random", 2000)
y = wave(x)
for length in (9.0137, 400.137):
    assert_matches_twin(make(x[:500], y[:500], length), x[:50] + 0.3)
print(fit(HatGP(x, y)).deformation.status, list(pathlib.Path({str(tmp_path)!r}).rglob("*.nbi")))
model = make(x, y, 9.0)
names = [solver(model) for _ in range(400)]
print(names[0], names[-1])
""")
    assert output == "ok []\nblock band\n"


@pytest.mark.slow
def test_a_change_to_inlined_code_is_compiled_anew(package, tmp_path):
    code = f"""
import sys, torch
sys.path.insert(0, {str(tmp_path)!r})
from gpytorch_hat import HatKernel
matrix = HatKernel().double()(torch.arange(20_000.0)).evaluate_kernel()
print(matrix.add_jitter(1.0).solve(torch.ones(20_000))[200].item())
"""
    before, source = float(run(code)), package / "_elimination" / "simd.py"
    source.write_text(source.read_text().replace("double(-0.0)", "double(0.5)"))
    assert float(run(code)) != pytest.approx(before)


@pytest.mark.slow
def test_without_the_compiler_the_error_says_so():
    output = run("""
import os, pytest, torch
os.environ["NUMBA_DISABLE_JIT"] = "1"
from gpytorch_hat import HatGP
x = torch.arange(400.0)
for _ in range(2):
    with pytest.raises(NotImplementedError, match="NUMBA_DISABLE_JIT"):
        HatGP(x, x).eval()([200.2])
print(HatGP(x[:99], x[:99]).eval()([50.2]).mean.round().item())
""")
    assert output == "50.0\n"


@pytest.mark.slow
def test_after_importing_botorch():
    output = run("""
import botorch, gpytorch, pytest, torch
from helpers import Tutorial, layout, log_likelihood, wave
from gpytorch_hat import HatGP, fit

x = layout("random", 200_000)
y = wave(x)
assert log_likelihood(HatGP(x, y)).isfinite()
with pytest.raises(MemoryError, match=r"320.0 GB.*fast_computations.log_prob=True"):
    log_likelihood(Tutorial(x, y))

model = Tutorial(x[:1200], y[:1200])
with pytest.warns(Warning, match=r"fast_computations.log_prob=True"):
    dense = log_likelihood(model)
torch.linalg.cholesky_ex = None
with gpytorch.settings.fast_computations(log_prob=True):
    torch.testing.assert_close(log_likelihood(model), dense)
print(fit(model, "lbfgs").deformation.status)
""")
    assert output == "ok\n"


@pytest.mark.slow
def test_a_long_series_in_botorch():
    output = run("""
import resource, torch
from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.optim import optimize_acqf
from gpytorch import ExactMarginalLogLikelihood
from gpytorch_hat.botorch import HatSingleTaskGP

torch.manual_seed(0)
x = torch.rand(100_000, 1, dtype=torch.float64)
y = -(x - 0.3).abs() + 0.01 * torch.randn_like(x)
model = HatSingleTaskGP(x, y)
fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
for q, kind in [(1, LogExpectedImprovement), (2, qLogExpectedImprovement)]:
    best, _ = optimize_acqf(
        kind(model, 0.0), x.new_tensor([[0], [1]]), q, 4, 512, options={"maxiter": 5},
        retry_on_optimization_warning=False,
    )
    assert (best - 0.3).abs().min() < 0.01
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
""")
    assert float(output) < 3


def test_layers_point_one_way():
    layers = ["_elimination", "_solvers", "_operators", "_kernels", "_diagnostics", "_fitting"]
    for k, layer in enumerate(layers):
        forbidden = layers[k + 1 :] + ["gpytorch", "linear_operator"] * (k < 2)
        for path in (Path(gpytorch_hat.__file__).parent / layer).glob("*.py"):
            imported = re.findall(r"^ *(?:from|import) \.*(\w+)", path.read_text(), re.MULTILINE)
            assert not set(imported) & set(forbidden), path
