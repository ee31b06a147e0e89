"""Time a training step and a prediction on a CUDA device, and compare the step with the CPU's."""

import torch
from common import Tutorial, header, row, seconds, series, training_step
from products import tapered

from gpytorch_hat import solver

MILLION = 1_000_000


def waited_for(function):
    return seconds(lambda: (function(), torch.cuda.synchronize()), 0.3)


def gradients(model):
    training_step(model)()
    return torch.cat([raw.grad.flatten().cpu() for raw in model.parameters()])


def measure(name, model, b):
    expected = gradients(model)
    model.cuda()
    difference = (gradients(model) - expected).abs().max() / expected.abs().max()
    torch.cuda.reset_peak_memory_stats()
    step, peak = waited_for(training_step(model)), torch.cuda.max_memory_allocated() / 1e9
    queries = model.train_inputs[0] + 0.3
    variance = waited_for(torch.no_grad()(lambda: model.train().eval()(queries).variance))
    figures = f"{step:.3f}", f"{peak:.1f}", f"{variance:.2f}", f"{difference:.0e}"
    row(name, f"{b:,}", solver(model), *figures)


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with", torch.get_num_threads(), "threads on the host\n")
    columns = (
        "step, s",
        "peak GB",
        "mean and variance at n points, s",
        "gradient, against the CPU's",
    )
    header("kernel (n = 1,000,000)", "b", "solver", *columns)
    for b in (3, 30, 64, 1000, MILLION):
        measure("hat", Tutorial(*series(MILLION), None, b), b)
    measure("Matern x hat", tapered(*series(MILLION), 30), 30)
