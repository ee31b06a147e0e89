"""Time a step and a prediction at a million points on a CUDA device, and compare with the CPU."""

import torch
from common import DEVICE_CASES, header, million_points, row, seconds, training_step

from gpytorch_hat import solver


def waited_for(function):
    return seconds(lambda: (function(), torch.cuda.synchronize()), 0.2)


@torch.no_grad()
def predict(model):
    """Factorise afresh, and predict beside every input."""
    posterior = model.train().eval()(model.train_inputs[0] + 0.3)
    return posterior.mean, posterior.variance


def results(model):
    training_step(model)()
    return torch.cat([raw.grad.flatten() for raw in model.parameters()]), *predict(model)


def measure(kernel, b):
    model = million_points(kernel, b)
    expected, on_cpu = results(model), seconds(training_step(model), 0, least=1)
    pairs = zip(results(model.cuda()), expected, strict=True)
    # The mean and the variance are in units of the prior's, as the targets have a spread near one.
    difference = max((a.cpu() - b).abs().max() / b.abs().max().clamp_min(1) for a, b in pairs)
    torch.cuda.reset_peak_memory_stats()
    step, peak = waited_for(training_step(model)), torch.cuda.max_memory_allocated() / 1e9
    prediction = waited_for(lambda: predict(model))
    figures = f"{step:.3f}", f"{on_cpu / step:.0f}x", f"{peak:.1f}", f"{prediction:.2f}"
    row(kernel, f"{b:,}", solver(model), *figures, f"{difference:.0e}")


if __name__ == "__main__":
    card, threads = torch.cuda.get_device_name(), torch.get_num_threads()
    print(f"{card}, torch {torch.__version__}, and {threads} threads on the host.\n")
    columns = "step, s", "over the host", "peak GB", "mean and variance at n points, s"
    header("kernel", "b", "solver", *columns, "largest difference from the CPU")
    for case in DEVICE_CASES:
        measure(*case)
