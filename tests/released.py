"""Each kind of model that users may have saved, and the files that releases wrote of them.

`python tests/released.py FORMAT` writes what `tests/saved/FORMAT` lacks. Never rewrite a file.
Each holds a `state_dict`, a pickle that was taken after predicting, and the predictions.
"""

import gzip
import pickle
import sys
from pathlib import Path

import pandas as pd
import torch
from gpytorch.kernels import LinearKernel, RBFKernel, ScaleKernel
from gpytorch.priors import LogNormalPrior
from helpers import Tutorial

import gpytorch_hat as hat

SAVED = Path(__file__).parent / "saved"
TIMES = torch.arange(60, dtype=torch.float64) * 0.7 + 100
PLANE = torch.stack([TIMES, (TIMES * 7) % 5], -1)
Y = 40 + 6 * (TIMES * 1.1).sin() + (TIMES * 37).sin()


def scaled(kernel, x=TIMES):
    return Tutorial(x, Y, ScaleKernel(kernel))


def cycles(n, period):
    """Return a season with a drift and some stand-in noise, the same on every platform."""
    k = torch.arange(n, dtype=torch.float64)
    wave = 5 * (2 * torch.pi * k / period).sin() + (k / 77).sin() + (k * k % 101) / 100
    return (wave * 64).round() / 64


def dated(start, zone):
    times = pd.date_range(start, periods=400, freq="h", tz=zone)
    return hat.HatGP(times, cycles(400, 24), [pd.Timedelta(days=1)])


def off_grid():
    k = torch.arange(400, dtype=torch.float64)
    return hat.HatGP(k * 5.3 + (k * k % 13) / 4, cycles(400, 24 / 5.3), [24])


def repeats():
    return hat.HatGP(torch.cat([TIMES, TIMES[:9]]), torch.cat([Y, Y[:8], Y[:1]]))


MODELS = {
    "hat": lambda: scaled(hat.HatKernel()),
    "hat_prior": lambda: scaled(hat.HatKernel(lengthscale_prior=LogNormalPrior(1.0, 1.0))),
    "hat_ard": lambda: scaled(hat.HatKernel(ard_num_dims=2), PLANE),
    "hat_batch": lambda: Tutorial(
        torch.stack([TIMES, 3 * TIMES])[..., None], Y.repeat(2, 1), batch=[2]
    ),
    "periodic": lambda: scaled(hat.PeriodicHatKernel(5.6)),
    "wendland": lambda: scaled(hat.WendlandKernel(2)),
    "rounded": lambda: scaled(hat.RoundedHatKernel(ard_num_dims=2), PLANE),
    "wiener": lambda: scaled(hat.WienerKernel(origin=99.0)),
    "features": lambda: scaled(hat.FeatureKernel(torch.nn.Linear(1, 2))),
    "sum": lambda: Tutorial(TIMES, Y, hat.SumKernel(ScaleKernel(hat.HatKernel()), LinearKernel())),
    "dense_sum": lambda: Tutorial(TIMES, Y, hat.SumKernel(hat.HatKernel(), RBFKernel())),
    "stock_sum": lambda: Tutorial(TIMES, Y, ScaleKernel(hat.HatKernel()) + hat.WienerKernel(99)),
    "hatgp": lambda: hat.HatGP(TIMES, Y),
    "hatgp_columns": lambda: hat.HatGP(PLANE, Y),
    "hatgp_known_noise": lambda: hat.HatGP(TIMES, Y, noise=0.5),
    "hatgp_noise_by_row": lambda: hat.HatGP(TIMES, Y, noise=TIMES / 200),
    "hatgp_repeats": repeats,
    "hatgp_seasons": lambda: hat.HatGP(TIMES, Y, periods=[5.6]),
    "hatgp_off_grid": off_grid,
    "hatgp_dated": lambda: dated("2024-05-06", None),
    "hatgp_zoned": lambda: dated("2024-05-06", "Europe/Berlin"),
    "hatgp_clock_change": lambda: dated("2024-03-25", "Europe/Berlin"),
    "hatgp_no_drift": lambda: hat.HatGP(torch.arange(10_050), cycles(10_050, 96), [96]),
}

# Models that format 1 did not have.
LATER = {
    "hatgp_options": lambda: hat.HatGP(
        TIMES, Y, [5.6], covariates=PLANE[:, 1], transform="log", noise="robust"
    ),
}


def surrogate(n, d=1, outputs=1):
    from botorch.models.transforms import Normalize

    from gpytorch_hat.botorch import HatSingleTaskGP

    k = torch.arange(n, dtype=torch.float64).unsqueeze(-1)
    x = 10 * (k * torch.tensor([0.618034, 0.754878]).double()[:d] % 1)
    y = -(x - 4).abs().sum(-1, keepdim=True) * torch.arange(1, outputs + 1) + (k * k % 101) / 300
    return HatSingleTaskGP(x, y, input_transform=Normalize(d))


# Building or unpickling these imports BoTorch.
SURROGATES = {
    "surrogate_300": lambda: surrogate(300),
    "surrogate_301": lambda: surrogate(301),
    "surrogate_plane": lambda: surrogate(40, 2),
    "surrogate_outputs": lambda: surrogate(40, 2, 2),
}

# Models that hold more than their arguments say, so that only their pickles can be restored.
FANTASIES = ["hat", "periodic", "rounded", "wendland", "sum", "dense_sum", "stock_sum"]
FANTASIES += ["hatgp_seasons"]


@torch.no_grad()
def predict(model):
    """Return the means and variances at some points between the model's inputs."""
    if hasattr(model, "posterior"):
        points = torch.linspace(0.1, 9.9, 12, dtype=torch.float64)
        posterior = model.posterior(points.view(-1, 1).expand(-1, model.train_inputs[0].size(-1)))
    else:
        step = max(9, model.train_inputs[0].size(-2) // 12)
        posterior = model.eval()(*(x[..., ::step, :] + 0.25 for x in model.train_inputs))
    return torch.stack([posterior.mean, posterior.variance])


def read(version, name):
    with gzip.open(SAVED / version / f"{name}.pt.gz") as file:
        return torch.load(file, weights_only=False)


def load(name):
    """Return a new model with the state of format 1, and all that was saved of it."""
    saved, model = read("format1", name), (MODELS | SURROGATES)[name]()
    model.load_state_dict(saved["state"])
    return model, saved


def write(version, name, build):
    path = SAVED / version / f"{name}.pt.gz"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with gzip.open(path, "wb") as file:
            torch.save(build(), file)


def record(model):
    prediction = predict(model)
    return {"state": model.state_dict(), "pickle": pickle.dumps(model), "prediction": prediction}


def fitted(name):
    model = (MODELS | LATER | SURROGATES)[name]()
    if name in SURROGATES:
        from botorch.fit import fit_gpytorch_mll
        from gpytorch import ExactMarginalLogLikelihood

        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    else:
        hat.fit(model, "lbfgs")
    return model


def fantasy(name):
    model = fitted(name)
    predict(model)
    with torch.no_grad():
        return model.get_fantasy_model(model.train_inputs[0][:3] + 0.3, Y[:3])


def results():
    """Return a pickle of the other things that a run leaves behind, and what they said."""
    model = MODELS["hatgp_dated"]()
    monitor = hat.DeformationMonitor(model, every=5)
    result = hat.fit(model, "lbfgs", callback=monitor)
    points = model.train_inputs[0][:3] + 0.25
    averaged = hat.average(model, samples=2)
    kept = result, monitor, averaged, hat.components(model, points), hat.lml_terms(model)
    return {"pickle": pickle.dumps(kept), "points": points, "mean": averaged(points).mean}


if __name__ == "__main__":
    torch.manual_seed(0)
    write(sys.argv[1], "results", results)
    for name in FANTASIES:
        write(sys.argv[1], f"fantasy_{name}", lambda name=name: record(fantasy(name)))
    for name in MODELS | LATER | SURROGATES:
        write(sys.argv[1], name, lambda name=name: record(fitted(name)))
