"""Saved models come back whole: from this release, and from the files that earlier ones wrote."""

import copy
import pickle
import pickletools

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import ScaleKernel
from helpers import (
    Tutorial,
    assert_close,
    layout,
    wave,
)
from released import FANTASIES, LATER, MODELS, SAVED, TIMES, Y, cycles, load, predict, read

from gpytorch_hat import (
    HatGP,
    HatKernel,
    PeriodicHatKernel,
    WendlandKernel,
    WienerKernel,
    fit,
)


@pytest.mark.parametrize("name", MODELS)
class TestFormat1:
    def test_a_state_loads_whole(self, name):
        model, saved = load(name)
        if name != "hatgp_repeats":  # Its constructor kept copies of records.
            assert_close(predict(model), saved["prediction"], 1e-7)
        assert_close({key: model.state_dict()[key] for key in saved["state"]}, saved["state"], 0)

    def test_a_pickle_opens_and_can_be_fitted_again(self, name):
        saved = read("format1", name)
        model = pickle.loads(saved["pickle"])
        assert_close(predict(model), saved["prediction"], 1e-7)
        assert fit(model, "lbfgs", callback=lambda model: True).terms

    def test_saving_again_keeps_the_model(self, name):
        model, fresh = load(name)[0], MODELS[name]()
        fresh.load_state_dict(model.state_dict())
        assert_close(predict(fresh), predict(model), 0)

    def test_training_again_keeps_the_bounds(self, name):
        model, _ = load(name)
        state = copy.deepcopy(model.state_dict())
        model.train()(*model.train_inputs).lazy_covariance_matrix.evaluate_kernel()
        assert_close(model.state_dict(), state, 0)

    @pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
    def test_copies_after_predicting(self, name, clone):
        model, _ = load(name)
        model.eval()(model.train_inputs[0][..., :2, :] + 0.1)  # With gradients, and a factor.
        assert_close(predict(clone(model)), predict(model), 0)

    def test_across_dtypes(self, name):
        (model, saved), single = load(name), MODELS[name]().float()
        if model.train_inputs[0].max() > 1e9:
            pytest.skip("float32 cannot hold these timestamps")
        single.load_state_dict(saved["state"])
        assert_close(predict(single), predict(model), 5e-3)
        model.load_state_dict(single.state_dict())
        bounds = [key for key in saved["state"] if key.endswith("data_bound")]
        assert all(torch.equal(model.state_dict()[key], saved["state"][key]) for key in bounds)


@pytest.mark.parametrize(
    "path", sorted(p for p in SAVED.glob("format[2-9]/*") if "surrogate" not in p.name), ids=str
)
def test_later_formats_load_and_open_and_take_new_rows(path):
    name = path.name.removesuffix(".pt.gz")
    saved, model = read(path.parent.name, name), (MODELS | LATER)[name]()
    model.load_state_dict(saved["state"])
    for each in (model, pickle.loads(saved["pickle"])):
        assert_close(predict(each), saved["prediction"], 1e-7)
        each.set_train_data()
        assert_close(predict(each), saved["prediction"], 1e-7)
        assert np.isfinite(fit(each, "lbfgs", callback=lambda model: True).log_likelihood)


@pytest.mark.parametrize("name", FANTASIES)
def test_a_fantasy_of_format_1_opens(name):
    saved = read("format1", f"fantasy_{name}")
    assert_close(predict(pickle.loads(saved["pickle"])), saved["prediction"], 1e-7)


def test_the_results_of_format_1_open():
    saved = read("format1", "results")
    result, monitor, averaged, parts, terms = pickle.loads(saved["pickle"])
    assert "2024-05" in str(result)
    assert monitor.history[0].step == 0
    assert_close(averaged(saved["points"]).mean, saved["mean"], 1e-7)
    assert len(parts.terms) == 3
    assert terms.total.item() == pytest.approx(result.log_likelihood)


@pytest.mark.parametrize("path", sorted(set(SAVED.glob("*.pt")) - {SAVED / "botorch.pt"}), ids=str)
def test_a_state_of_version_0_1_loads(path):
    saved, model = torch.load(path, weights_only=True), MODELS[path.stem]()
    model.load_state_dict(saved["state"])
    assert_close(predict(model), saved["prediction"], 1e-7)


def test_a_state_needs_no_unpickling_and_a_pickle_holds_no_cache(tmp_path):
    model = MODELS["hatgp_zoned"]().eval()
    torch.save(model.state_dict(), tmp_path / "state.pt")
    model.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    predict(model)
    fantasy = model.get_fantasy_model([1.7e9], [0.0])
    words = {word for _, word, _ in pickletools.genops(pickle.dumps([model, fantasy]))}
    assert not [word for word in words if "Operator" in str(word) or "Lazy" in str(word)]


class TestStructure:
    @pytest.mark.parametrize("source", ["format 1", "now"])
    @pytest.mark.parametrize(
        ("build", "cause"),
        [
            (lambda: HatGP(TIMES, Y, [11.2]), r"periods \[5.6"),
            (lambda: HatGP(TIMES, Y), r"periods \[5.6"),
            (lambda: HatGP(TIMES, Y, [5.6, 7]), r"periods \[5.6"),
            (lambda: HatGP(TIMES, 1000 * Y, [5.6]), "targets had a mean of"),
            (lambda: HatGP(TIMES, Y + 273, [5.6]), "targets had a mean of"),
        ],
    )
    def test_another_model_is_refused_and_left_as_it_was(self, source, build, cause):
        model, saved = load("hatgp_seasons")
        other = build()
        before = copy.deepcopy(other.state_dict())
        with pytest.raises(RuntimeError, match=cause):
            other.load_state_dict(model.state_dict() if source == "now" else saved["state"])
        assert_close(other.state_dict(), before, 0)

    @pytest.mark.parametrize(("x_unit", "y_unit"), [(60, 1), (1.609, 1), (1, 1.609), (1, 1e-3)])
    def test_the_same_rows_in_any_other_unit_are_refused(self, x_unit, y_unit):
        with pytest.raises(RuntimeError, match="same columns, units"):
            HatGP(TIMES * x_unit, Y * y_unit).load_state_dict(HatGP(TIMES, Y).state_dict())

    @pytest.mark.parametrize("rows", [slice(3), slice(None, None, 50), slice(500, None)])
    def test_other_rows_in_the_same_unit_are_not(self, rows):
        x = layout("grid", 1000)
        y = 50 + wave(x)
        model, other = HatGP(x, y), HatGP(x[rows], y[rows])
        other.load_state_dict(model.state_dict())
        assert other.likelihood.noise == model.likelihood.noise

    def test_columns_and_zones_must_agree(self):
        table = pd.DataFrame({"a": TIMES, "b": TIMES.flip(0)})
        with pytest.raises(RuntimeError, match="column 'a' where this has 'b'"):
            HatGP(table[["b", "a"]], Y).load_state_dict(HatGP(table, Y).state_dict())
        times = pd.date_range("2024-05-06", periods=400, freq="h", tz="Asia/Tokyo")
        with pytest.raises(RuntimeError, match="zone was Europe/Berlin"):
            HatGP(times, cycles(400, 24), pd.Timedelta("1D")).load_state_dict(
                MODELS["hatgp_zoned"]().state_dict()
            )

    @pytest.mark.parametrize("reverse", [False, True])
    def test_knots_and_drift_come_with_the_state(self, reverse):
        models = [HatGP(TIMES, Y, [5.6], knots=5, drift=False), HatGP(TIMES, Y, [5.6])]
        source, target = models[::-1] if reverse else models
        fit(source, "lbfgs")
        target.load_state_dict(source.state_dict())
        assert_close(predict(target), predict(source), 0)

    @pytest.mark.parametrize(
        "kernels",
        [
            lambda: (PeriodicHatKernel(5.6, 8, 1.0, "UTC"), PeriodicHatKernel(3)),
            lambda: (WienerKernel(99), WienerKernel()),
            lambda: (WendlandKernel(1), WendlandKernel(3)),
        ],
    )
    def test_a_kernels_arguments_come_with_the_state(self, kernels):
        source, target = (Tutorial(TIMES, Y, ScaleKernel(kernel)) for kernel in kernels())
        fit(source, "lbfgs")
        target.load_state_dict(source.state_dict())
        assert_close(predict(target), predict(source), 0)


def test_a_state_under_another_constraint_is_converted_or_refused():
    source = HatKernel(lengthscale_constraint=Interval(1, 1000))
    source.lengthscale = 100.0
    other = HatKernel(lengthscale_constraint=Interval(1, 20))
    other.load_state_dict(source.state_dict())
    assert other.lengthscale.item() == pytest.approx(100)
    for target in (
        HatKernel(),
        HatKernel(lengthscale_constraint=gpytorch.constraints.GreaterThan(1)),
    ):
        with pytest.raises(RuntimeError, match="another constraint"):
            target.load_state_dict(source.state_dict())
