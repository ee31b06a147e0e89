"""The vector instructions, one by one."""

import numba
import numpy as np
import pytest

from gpytorch_hat._elimination.simd import (
    LANES,
    between,
    decay,
    fma,
    load,
    pick,
    splat,
    store,
    total,
)

VALUES = np.random.default_rng(0).normal(size=4 * LANES)


@numba.njit
def masked_multiply_add(values, at, start, stop, out):
    result = between(fma(load(values, at), splat(pick(values, 1)), load(values, 0)), start, stop)
    store(out, at, result)
    return total(result)


@pytest.mark.parametrize("at", [0, 3, 3 * LANES])
@pytest.mark.parametrize(("start", "stop"), [(0, LANES), (-5, 99), (2, 5), (7, 8), (5, 2), (9, 12)])
def test_against_numpy(at, start, stop):
    lanes, out = np.arange(LANES), np.full_like(VALUES, np.nan)
    expected = (VALUES[at + lanes] * VALUES[1] + VALUES[lanes]) * (lanes >= start) * (lanes < stop)
    assert masked_multiply_add(VALUES, at, start, stop, out) == pytest.approx(expected.sum())
    np.testing.assert_allclose(out[at + lanes], expected, atol=1e-15)
    assert np.isnan(np.delete(out, at + lanes)).all()


def test_a_masked_lane_is_zero_whatever_it_held():
    values = VALUES.copy()
    values[LANES + 6 : 2 * LANES] = np.nan, np.inf
    assert np.isfinite(masked_multiply_add(values, LANES, 0, 6, np.empty_like(values)))


@numba.njit
def decays(values, out):
    for at in range(0, len(values), LANES):
        store(out, at, decay(load(values, at)))


def test_the_exponential():
    values = np.append(np.geomspace(1e-300, 700, 7999), np.linspace(0, 40, 8001))
    out = np.empty_like(values)
    decays(values, out)
    np.testing.assert_allclose(out, np.exp(-values), rtol=1e-15)
    decays(np.full(LANES, np.inf), out)
    assert 0 <= out[0] < 1e-300
