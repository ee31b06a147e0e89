"""Time a training step on a CUDA device, and GPyTorch's kernel for as long as it fits there."""

import itertools

import torch
from common import Tutorial, header, row, seconds, series, training_step
from gpytorch.kernels import PiecewisePolynomialKernel


def measure(n, b, kernel=None):
    step = training_step(Tutorial(*series(n), kernel, b).cuda())
    torch.cuda.reset_peak_memory_stats()
    time = seconds(lambda: (step(), torch.cuda.synchronize()), 1)
    return f"{time:.3f}", f"{torch.cuda.max_memory_allocated() / 1e9:.1f}"


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with", torch.get_num_threads(), "threads on the host\n")
    header("kernel", "n", "b", "step, s", "peak GB")
    for n in (10_000, 1_000_000, 10_000_000):
        for b in (3, 30, round(n**0.5), n):
            row("hat", f"{n:,}", f"{b:,}", *measure(n, b))
    for n in itertools.count(10_000, 10_000):
        try:
            row(
                "`PiecewisePolynomialKernel`",
                f"{n:,}",
                30,
                *measure(n, 30, PiecewisePolynomialKernel(q=0)),
            )
        except torch.OutOfMemoryError:
            break
