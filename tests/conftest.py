import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def no_dense(monkeypatch):
    """Fail on any large dense Cholesky factorisation, CG or Lanczos."""

    def refuse(*args, **kwargs):
        raise AssertionError("left the exact fast path")

    cholesky = torch.linalg.cholesky_ex

    def small_cholesky(matrix, **kwargs):
        return cholesky(matrix, **kwargs) if matrix.size(-1) <= 300 else refuse()

    monkeypatch.setattr("torch.linalg.cholesky_ex", small_cholesky)
    monkeypatch.setattr("linear_operator.utils.linear_cg", refuse)
    monkeypatch.setattr("linear_operator.utils.lanczos.lanczos_tridiag", refuse)


@pytest.fixture(autouse=True)
def compile_at_once(monkeypatch):
    """Otherwise a test's solver would depend on what earlier runs have left in the cache."""
    monkeypatch.setattr("gpytorch_hat._elimination.compiling._PATIENCE", -1)
