"""Count what a step at a million points asks of a GPU, on the tests' simulated device."""

import sys
from pathlib import Path

from common import DEVICE_CASES, header, million_points, row, training_step

from gpytorch_hat import solver

sys.path.append(str(Path(__file__).parents[1] / "tests" / "device"))
import remote

header("kernel", "b", "solver", "waits", "launches", "MB to the host", "idle for the host, s")
for kernel, b in DEVICE_CASES:
    model = million_points(kernel, b)
    with remote.Traffic() as traffic:
        name = solver(model.to(remote.device()))
        model(*model.train_inputs).lazy_covariance_matrix.evaluate_kernel()  # Sets the bounds.
        traffic.reset()
        training_step(model)()
    sent = sum(dtype.itemsize * count for dtype, count in traffic.to_host) / 1e6
    counts = traffic.waits, f"{traffic.launches:,}", f"{sent:.0f}"
    row(kernel, f"{b:,}", name, *counts, f"{traffic.idle:.3f}")
