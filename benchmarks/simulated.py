"""Seeded series for judging `fit`, most of which do not come from its model."""

import numpy as np
from common import series
from scipy.signal import lfilter


def brownian(times, random):
    order = times.argsort()
    steps = np.sqrt(np.diff(times[order], prepend=times.min())) * random.normal(size=len(times))
    return steps.cumsum()[order.argsort()]


def hat(x, length, random):
    before, after = brownian(np.append(x, x + length), random).reshape(2, -1)
    return (after - before) / np.sqrt(length)


def reverting(x, length, random, order=1):
    """Filter white noise on a fine grid: once gives Ornstein-Uhlenbeck, twice a smooth path."""
    grid = np.arange(x.min() - 5 * length, x.max() + length, length / 20)
    values = random.normal(size=len(grid))
    for _ in range(order):
        values = lfilter([1], [1, -0.95], values)
    return np.interp(x, grid, values / values.std())


def season(x, length, random):
    waves = (np.sin(k * np.pi * x / length + 6 * random.random()) / k for k in (1, 2, 7))
    return sum(waves) + 0.3 * reverting(x, 3 * length, random)


def changing(x, length, random):
    """One hat for the first half, and a longer one of another size for the second."""
    later = random.uniform(0.3, 3) * hat(x, length * random.uniform(2, 30), random)
    return np.where(x < np.median(x), hat(x, length, random), later)


KINDS = {
    "hat": hat,
    "two hats": lambda x, length, r: hat(x, length, r) + hat(x, length * r.uniform(3, 30), r),
    "reverting": reverting,
    "smooth": lambda x, length, random: reverting(x, length, random, 2),
    "random walk": lambda x, length, random: brownian(x / length, random),
    "season": season,
    "changing": changing,
}


def simulate(seed, fewest=30, most=30_000):
    """Return a description, inputs and targets. Three series in ten have long outages."""
    random = np.random.default_rng(seed)

    def spread(low, high):
        return np.exp(random.uniform(np.log(low), np.log(high)))

    n, kind = int(spread(fewest, most)), list(KINDS)[seed % len(KINDS)]
    layout = random.choice(["grid", "random", "bursty"][: 3 if n >= 1500 else 2])
    x, has_outages = series(n, layout, seed)[0].numpy(), random.random() < 0.3
    for start in random.integers(n, size=3 * has_outages):
        x[start:] += np.round(n * random.uniform(0.05, 0.5))
    length, noise = spread(2, n / 8), spread(0.03, 1)
    errors = random.standard_t(4, n) if random.random() < 0.2 else random.normal(size=n)
    name = f"{kind} of {length:.0f}, noise {noise:.2f}, {n:,} {layout}" + ", outages" * has_outages
    return name, x, KINDS[kind](x, length, random) + noise * errors
