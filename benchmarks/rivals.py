"""The quickest other ways to a log likelihood, for an outputscale and a noise of one."""

import celerite2
import numpy as np
from common import seconds
from scipy.linalg import cho_solve_banded, cholesky_banded
from scipy.sparse import csc_array
from sksparse.cholmod import cho_factor
from threadpoolctl import threadpool_limits

_MOST_BANDS = 3e8  # Entries, beyond which the bands are both too slow and too large.


def banded_likelihood(x, y, lengthscale, width):
    bands = np.zeros((width, len(x)), order="F")
    for start in range(0, len(x), 2048):  # In blocks that stay in the cache.
        padded = np.full(2048 + width - 1, np.inf)
        chunk = x[start : start + len(padded)]
        padded[: len(chunk)] = chunk
        here, block = x[start : start + 2048], bands.T[start : start + 2048]
        windows = np.lib.stride_tricks.sliding_window_view(padded, width)[: len(here)]
        np.maximum(1 - (windows - here[:, None]) / lengthscale, 0, out=block)
    bands[0] += 1.0
    factor = cholesky_banded(bands, overwrite_ab=True, lower=True, check_finite=False)
    solution = cho_solve_banded((factor, True), y, check_finite=False)
    return -0.5 * y @ solution - np.log(factor[0]).sum()


def cholmod_likelihood(x, y, lengthscale):
    """Factorise the covariance of the first differences, which has under 3n entries to a side."""
    n = len(x)
    events = np.concatenate([x, x + lengthscale])
    order = events.argsort(kind="stable")
    j = np.cumsum(order < n)[:-1]
    i, weight = np.arange(1, 2 * n) - j, np.diff(events[order]) / lengthscale
    shared = i < j
    i, j = np.r_[i[shared], 0:n], np.r_[j[shared], 1 : n + 1]
    weight = np.r_[weight[shared], np.ones(n)]
    degree, inner = (np.bincount(i, weight, n + 1) + np.bincount(j, weight, n + 1))[:n], j < n
    places = np.r_[0:n, j[inner]], np.r_[0:n, i[inner]]
    matrix = csc_array((np.r_[degree, -weight[inner]], places))
    factor = cho_factor(matrix, lower=True, order="default")
    steps = np.diff(y, prepend=0)
    return -0.5 * (steps @ factor.solve(steps) + factor.logdet())


def celerite_likelihood(x, y, lengthscale):
    """The exponential kernel, which is Markov and so much easier."""
    process = celerite2.GaussianProcess(celerite2.terms.RealTerm(a=1.0, c=1 / lengthscale))
    process.compute(x, diag=1.0)
    return process.log_likelihood(y)


def rival_times(x, y, lengthscale):
    """Return the seconds of one likelihood by bands and by CHOLMOD, which must agree."""
    width = int((np.searchsorted(x, x + lengthscale) - np.arange(len(x))).max())
    rivals = [lambda: cholmod_likelihood(x, y, lengthscale)]
    if width * len(x) < _MOST_BANDS:
        rivals.append(lambda: banded_likelihood(x, y, lengthscale, width))
        np.testing.assert_allclose(*(rival() for rival in rivals), rtol=1e-8)
    times = []
    for threads in (1, None):  # Small blocks are often quicker on one thread.
        with threadpool_limits(threads, user_api="blas"):
            times.append([seconds(rival, 0.5, least=1) for rival in rivals])
    return [*np.min(times, 0), np.inf][1::-1]
