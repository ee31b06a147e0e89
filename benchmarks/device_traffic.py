"""Count what a step at a million points asks of a GPU, on the tests' simulated device."""

import statistics
import sys
from pathlib import Path

from common import DEVICE_CASES, header, million_points, row, training_step

from gpytorch_hat import solver

sys.path.append(str(Path(__file__).parents[1] / "tests" / "device"))
import remote

header("kernel", "b", "solver", "waits", "launches", "MB to the host", "idle for the host, s")
for kernel, b in DEVICE_CASES:
    model, idle = million_points(kernel, b), []
    with remote.Traffic() as traffic:
        name, step = solver(model.to(remote.device())), training_step(model)
        for _ in range(3):
            traffic.reset()
            step()
            idle.append(traffic.idle)
    sent = sum(dtype.itemsize * count for dtype, count in traffic.to_host) / 1e6
    counts = traffic.waits, f"{traffic.launches:,}", f"{sent:.0f}"
    row(kernel, f"{b:,}", name, *counts, f"{statistics.median(idle):.3f}")
