"""Saved models come back whole: from this release, and from the files that earlier ones wrote.

`python tests/test_saving.py` writes the files that `tests/saved` lacks. Never rewrite one.
"""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from gpytorch.kernels import LinearKernel, ScaleKernel
from helpers import Tutorial, assert_close

from gpytorch_hat import (
    FeatureKernel,
    HatGP,
    HatKernel,
    PeriodicHatKernel,
    RoundedHatKernel,
    SumKernel,
    WendlandKernel,
    WienerKernel,
    fit,
)

SAVED = Path(__file__).parent / "saved"
TIMES = torch.arange(60, dtype=torch.float64) * 0.7 + 100
PLANE = torch.stack([TIMES, (TIMES * 7) % 5], -1)
Y = 40 + 6 * (TIMES * 1.1).sin() + (TIMES * 37).sin()


def scaled(kernel, x=TIMES):
    return Tutorial(x, Y, ScaleKernel(kernel))


MODELS = {
    "hat": lambda: scaled(HatKernel()),
    "hat_ard": lambda: scaled(HatKernel(ard_num_dims=2), PLANE),
    "hat_batch": lambda: Tutorial(
        torch.stack([TIMES, 3 * TIMES])[..., None], Y.repeat(2, 1), batch=[2]
    ),
    "periodic": lambda: scaled(PeriodicHatKernel(5.6)),
    "wendland": lambda: scaled(WendlandKernel(2)),
    "rounded": lambda: scaled(RoundedHatKernel(ard_num_dims=2), PLANE),
    "wiener": lambda: scaled(WienerKernel(origin=99.0)),
    "features": lambda: scaled(FeatureKernel(torch.nn.Linear(1, 2))),
    "sum": lambda: Tutorial(TIMES, Y, SumKernel(ScaleKernel(HatKernel()), LinearKernel())),
    "hatgp": lambda: HatGP(TIMES, Y),
    "hatgp_known_noise": lambda: HatGP(TIMES, Y, noise=0.5),
    "hatgp_noise_by_row": lambda: HatGP(TIMES, Y, noise=TIMES / 200),
    "hatgp_seasons": lambda: HatGP(TIMES, Y, periods=[5.6]),
}


@torch.no_grad()
def predict(model):
    posterior = model.eval()(model.train_inputs[0][..., ::9, :] + 0.25)
    return torch.stack([posterior.mean, posterior.variance])


def load(name):
    saved, model = torch.load(SAVED / f"{name}.pt", weights_only=True), MODELS[name]()
    model.load_state_dict(saved["state"])
    return model, saved


@pytest.mark.parametrize("name", MODELS)
class TestSaved:
    def test_an_earlier_release_loads_whole(self, name):
        model, saved = load(name)
        assert_close(predict(model), saved["prediction"], 1e-7)
        assert_close(model.state_dict(), saved["state"], 0)

    def test_training_again_keeps_the_bounds(self, name):
        model, saved = load(name)
        model.train()(*model.train_inputs).covariance_matrix  # noqa: B018
        assert_close(model.state_dict(), saved["state"], 0)

    @pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
    def test_copies_after_predicting(self, name, clone):
        model, _ = load(name)
        model.eval()(model.train_inputs[0][..., :2, :] + 0.1)  # With gradients, and a factor.
        assert_close(predict(clone(model)), predict(model), 0)

    def test_across_dtypes(self, name):
        model, saved = load(name)
        single = MODELS[name]().float()
        single.load_state_dict(saved["state"])
        assert_close(predict(single), saved["prediction"], 5e-3)
        model.load_state_dict(single.state_dict())
        bounds = [key for key in saved["state"] if key.endswith("data_bound")]
        assert all(torch.equal(model.state_dict()[key], saved["state"][key]) for key in bounds)


if __name__ == "__main__":
    for name, build in MODELS.items():
        if not (SAVED / f"{name}.pt").exists():
            model = build()
            fit(model, "lbfgs")
            saved = {"state": model.state_dict(), "prediction": predict(model)}
            torch.save(saved, SAVED / f"{name}.pt")
