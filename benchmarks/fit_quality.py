"""Compare `fit` with a dense scan of the lengthscale, and time it in training steps."""

import argparse
import time

from common import (
    add_series_option,
    best_likelihood,
    header,
    read_series,
    row,
    seconds,
    training_step,
)

from gpytorch_hat import HatGP, fit

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_series_option(parser)
    parser.add_argument("--points", type=int, default=2000, help="lengthscales in the scan")
    options = parser.parse_args()

    header("series", "n", "`fit` less the scan, nats", "`fit`, s", "in training steps")
    for source in options.series:
        name, x, y = read_series(*source)
        step = training_step(model := HatGP(x, y))
        step()  # Loads the compiled solver.
        started = time.perf_counter()
        result = fit(model, progress=False)
        elapsed = time.perf_counter() - started
        model.train()
        steps = elapsed / seconds(step)
        lead = result.log_likelihood - best_likelihood(x, y, options.points)
        row(name, f"{len(x):,}", f"{lead:+.2f}", f"{elapsed:.1f}", f"{steps:.0f}")
