"""Covariates, transforms, robust noise, tables of predictions, and new rows."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import assert_close, layout, wave
from scipy import integrate, stats
from seasonal_twin import DAY, SeriesTwin, traffic

from gpytorch_hat import HatGP, deformation, fit, leave_one_out

TABLE = traffic(16)
TABLE["sky"] = np.array(["clear", "fog", "clear", "$snow$", None])[np.arange(len(TABLE)) * 7 % 5]
PAST, AHEAD = TABLE[:-24], TABLE[-24:]
NAMES = ["rain", "holiday", "sky"]


def build(rows=PAST, periods=(DAY,), **options):
    return HatGP(rows.time, rows.flow, periods, covariates=rows[NAMES], **options)


def assert_same(one, other, tolerance=1e-7):
    np.testing.assert_allclose(one.to_numpy(), other.to_numpy(), tolerance, tolerance)


class TestCovariates:
    @pytest.mark.slow
    def test_effects_are_found_in_their_own_units(self):
        table = traffic(42).assign(rain=lambda t: t.rain / 1000, moon=lambda t: t.index % 7.3)
        columns = table[["rain", "holiday", "moon"]]
        model = HatGP(table.time, table.flow, [DAY, 7 * DAY], covariates=columns, transform="sqrt")
        effects = fit(model).effects
        truth = pd.Series({"rain": -200, "holiday": -1, "moon": 0})
        assert ((effects["mean"] - truth).abs() < 1.5 * (effects.upper - effects["mean"])).all()
        assert effects.upper["rain"] < 0
        assert effects.upper["holiday"] < 0

    @pytest.mark.parametrize("periods", [None, [DAY]])
    def test_effects_equal_the_dense_ones(self, periods):
        model = build(periods=periods)
        effects, twin = fit(model, "lbfgs").effects, SeriesTwin(model)
        assert list(effects.index) == [
            *("rain", "holiday"),
            *("sky = $snow$", "sky = (missing)", "sky = fog"),
        ]
        kernel = model.covar_module.kernels[-1].base_kernel
        steps = torch.cat([twin.x[:5, :1], kernel.centres + torch.eye(5)], -1)
        mean, covariance = twin.posterior(steps, slice(-1, None))
        assert_close(torch.tensor(effects["mean"].to_numpy()), mean, 1e-6)
        reach = torch.tensor((effects.upper - effects["mean"]).to_numpy())
        assert_close(reach, 1.96 * covariance.diagonal().sqrt(), 1e-5)

    def test_they_are_matched_by_name_and_by_index(self):
        model = build()
        expected = model.predict(AHEAD.time, AHEAD[NAMES])
        for covariates in (
            AHEAD[::-1][["sky", "flow", "holiday", "rain"]],
            TABLE.set_index("time"),
            pl.from_pandas(AHEAD[NAMES]),
            AHEAD[NAMES].to_dict("list"),
            AHEAD[NAMES].astype({"sky": "category", "holiday": "boolean"}),
        ):
            assert_same(model.predict(AHEAD.time, covariates), expected)
        shuffled = HatGP(PAST.time, PAST.flow, [DAY], covariates=PAST[NAMES].sample(frac=1))
        assert_same(shuffled.predict(AHEAD.time, AHEAD), expected)

    def test_one_column_needs_no_table(self):
        named, bare = (
            HatGP(PAST.time, PAST.flow, covariates=each) for each in (PAST.rain, list(PAST.rain))
        )
        expected = named.predict(AHEAD.time, AHEAD)
        assert_same(named.predict(AHEAD.time, AHEAD.rain.to_numpy()), expected)
        assert_same(bare.predict(AHEAD.time, list(AHEAD.rain)), expected)

    def test_copies_of_a_record_share_their_covariates_in_any_order(self):
        doubled = pd.concat([PAST, PAST[:40].assign(rain=9.0)], ignore_index=True)
        one, other = build(doubled), build(doubled[::-1])
        assert len(one.train_targets) == len(PAST)
        assert_same(one.predict(AHEAD.time, AHEAD), other.predict(AHEAD.time, AHEAD))

    @pytest.mark.parametrize(
        ("covariates", "cause"),
        [
            (None, "needs `covariates=`"),
            (AHEAD[["rain", "sky"]], "covariates are"),
            (AHEAD[:5], "24 rows, but covariates has 5"),
            (AHEAD.assign(sky="hail"), "'sky' is none of"),
            (AHEAD.assign(rain=np.nan), "'rain' is missing"),
            (AHEAD.reset_index(), "another index"),
        ],
    )
    def test_bad_ones_are_named_and_change_nothing(self, covariates, cause):
        model = build()
        with pytest.raises(ValueError, match=cause):
            model.predict(AHEAD.time, covariates)
        with pytest.raises(ValueError, match=cause):
            model.update(AHEAD.time, AHEAD.flow, covariates)
        assert len(model.train_targets) == len(PAST)
        assert model.training

    def test_they_may_be_missing_where_the_target_is(self):
        table = PAST.astype({"flow": float})
        table.loc[5, ["flow", "rain"]] = np.nan
        assert len(build(table).train_targets) == len(PAST) - 1
        with pytest.raises(ValueError, match="built without covariates"):
            HatGP(PAST.time, PAST.flow).predict(AHEAD.time, AHEAD)

    def test_diagnostics_search_the_times_alone(self):
        assert isinstance(deformation(build()).location, float)


class TestTransforms:
    @pytest.mark.parametrize(
        ("transform", "forward", "back"),
        [("sqrt", np.sqrt, lambda z: np.maximum(z, 0) ** 2), ("log", np.log, np.exp)],
    )
    def test_predictions_are_those_of_the_transformed_series(self, transform, forward, back):
        y = PAST.flow + 1
        model, inner = (
            HatGP(PAST.time, y, DAY, transform=transform),
            HatGP(PAST.time, forward(y), DAY),
        )
        found, normal = model.predict(AHEAD.time, level=0.9), inner.predict(AHEAD.time, level=0.9)
        assert_close(model.eval()(AHEAD.time).mean, inner.eval()(AHEAD.time).mean)
        assert_same(found[["lower", "upper"]], back(normal[["lower", "upper"]]))
        for mean, (centre, _, upper) in zip(found["mean"][:4], normal.to_numpy(), strict=False):
            law = stats.norm(centre, (upper - centre) / stats.norm.ppf(0.95))
            ends = law.interval(1 - 1e-14)
            exact = integrate.quad(lambda z, law=law: back(z) * law.pdf(z), *ends)[0]
            assert mean == pytest.approx(exact, rel=1e-6)

    def test_counts_are_never_negative_and_totals_have_intervals(self):
        model = HatGP(PAST.time, PAST.flow // 10, DAY, transform="sqrt")
        fit(model)
        table, paths = model.predict(AHEAD.time), model.sample(AHEAD.time, paths=2000)
        assert table.to_numpy().min() == paths.to_numpy().min() == 0
        totals = paths.resample("D").sum().iloc[0]
        assert totals.mean() == pytest.approx(table["mean"].sum(), rel=0.03)
        assert totals.quantile(0.005) < (AHEAD.flow // 10).sum() < totals.quantile(0.995)

    @pytest.mark.parametrize(
        ("y", "options", "cause"),
        [
            ([1, -1, 2], {"transform": "sqrt"}, "holds -1"),
            ([1, 0, 2], {"transform": "log"}, "zeros; use 'sqrt'"),
            ([1, 3, 2], {"transform": "boxcox"}, "must be 'sqrt', 'log' or None"),
            ([1, 3, 2], {"transform": "log", "noise": 1}, "either's units"),
            ([1, 3, 2], {"noise": "heavy"}, "'robust' or None"),
        ],
    )
    def test_bad_options(self, y, options, cause):
        with pytest.raises(ValueError, match=cause):
            HatGP([0, 1, 2], y, **options)


class TestRobustNoise:
    @pytest.mark.parametrize("periods", [None, [24]])
    @pytest.mark.slow
    def test_wild_readings_barely_move_a_fit_and_stand_out(self, periods):
        x = layout("grid", 700)
        y, wild, means = wave(x) + (x * torch.pi / 12).sin(), [100, 101, 433], []
        for targets in (y, y.index_fill(0, torch.tensor(wild), 65_535)):
            model = HatGP(x, targets, periods, noise="robust")
            text = str(fit(model))
            means.append(model.predict(x + 0.5)["mean"])
        assert (means[0] - means[1]).abs().mean() < 0.03
        assert (means[0] - means[1]).abs().max() < 0.6
        assert "3 wild readings" in text
        others = leave_one_out(model)
        assert ((targets - others.mean).abs() > 5 * others.stddev).nonzero()[:, 0].tolist() == wild

    def test_new_rows_are_weighed_too(self):
        model = HatGP(PAST.time, PAST.flow, DAY, noise="robust")
        fit(model)
        before = model.predict(AHEAD.time[1:])["mean"]
        fantasy = model.get_fantasy_model(AHEAD.time[:1], [1e6])
        assert (fantasy.predict(AHEAD.time[1:])["mean"] - before).abs().max() > 100
        model.update(AHEAD.time[:1], [1e6])
        assert (model.predict(AHEAD.time[1:])["mean"] - before).abs().max() < 10


class TestPredict:
    def test_it_is_indexed_as_asked_and_leaves_the_mode(self):
        times = PAST.time.dt.tz_localize("Asia/Tokyo")
        model, asked = HatGP(times, PAST.flow, DAY), times[[9, 3, 3]]
        table = model.predict(asked)
        assert model.training
        assert list(table) == ["mean", "lower", "upper"]
        pd.testing.assert_index_equal(table.index, pd.DatetimeIndex(asked))
        readings = model.likelihood(model.eval()(asked))
        assert_close(
            torch.tensor(table.upper.to_numpy()), readings.mean + 1.959964 * readings.stddev, 1e-6
        )
        assert model.predict(times[3]).index[0] == times[3]
        assert model.predict(times[:0]).shape == (0, 3)

    def test_several_columns_and_known_noise(self):
        x = pd.DataFrame({"a": np.arange(30.0), "b": np.arange(30) * 7 % 11})
        model = HatGP(x, x.a * x.b, noise=1 + x.a)
        with pytest.raises(ValueError, match="Pass `noise=`"):
            model.predict(x[:2])
        assert model.predict(x[["b", "a"]][:2], noise=1).index.names == ["a", "b"]

    @pytest.mark.parametrize("level", [0, 1, 95])
    def test_a_level_is_a_probability(self, level):
        with pytest.raises(ValueError, match="between 0 and 1"):
            HatGP([0, 1], [2, 5]).predict([1], level=level)


@pytest.mark.parametrize("periods", [None, [DAY]])
@pytest.mark.parametrize("options", [{}, {"transform": "sqrt", "noise": "robust"}])
class TestNewRowsAndSaving:
    def test_an_update_equals_the_state_on_all_rows(self, periods, options):
        model, whole = build(PAST[:-30], periods, **options), build(PAST, periods, **options)
        fit(model, "lbfgs")
        state = copy.deepcopy(model.state_dict())
        model.predict(AHEAD.time, AHEAD)
        for rows in (PAST[-30:-1], PAST[-1:], PAST[-50:]):  # The last are copies.
            model.update(rows.time, rows.flow, rows)
        whole.load_state_dict(state)
        assert len(model.train_targets) == len(PAST)
        assert all(torch.equal(raw, state[name]) for name, raw in model.named_parameters())
        assert_same(model.predict(AHEAD.time, AHEAD), whole.predict(AHEAD.time, AHEAD))

    def test_copies_and_replaced_rows(self, periods, options):
        model = build(PAST, periods, **options)
        fit(model, "lbfgs")
        expected = model.predict(AHEAD.time, AHEAD)
        other = pickle.loads(pickle.dumps(model))
        assert_same(other.predict(AHEAD.time, AHEAD), expected, 0)
        other.set_train_data(PAST.time[:99], PAST.flow[:99], covariates=PAST[:99])
        other.set_train_data()
        assert len(other.train_inputs[1]) == 99
        other.set_train_data(PAST.time, PAST.flow, covariates=PAST)
        # A variance at its floor has risen to that of the 99 rows, and stays there.
        change = other.predict(AHEAD.time, AHEAD) - expected
        assert change.abs().max(axis=None) < 0.05 * PAST.flow.std()


def test_a_state_of_other_covariates_or_another_transform_is_refused():
    state = build(transform="sqrt").state_dict()
    with pytest.raises(RuntimeError, match="had the transform sqrt"):
        build().load_state_dict(state)
    with pytest.raises(RuntimeError, match="had the covariates"):
        HatGP(PAST.time, PAST.flow, DAY, transform="sqrt").load_state_dict(state)


def test_loading_other_terms_keeps_the_parameters_that_an_optimiser_holds():
    source, model = build(PAST[:200], knots=12), build()
    held, likelihood = set(model.likelihood.parameters()), model.likelihood
    held |= set(model.covar_module.kernels[0].parameters())
    model.load_state_dict(source.state_dict())
    assert model.covar_module.kernels[1].season.knots == 12
    assert model.likelihood is likelihood
    assert likelihood.spread is model.covar_module.kernels[0].spread
    assert held <= set(model.parameters())


def test_odd_covariates_and_rows():
    table = pd.DataFrame({"lanes": pd.Categorical(PAST.index % 3), "road": "A1"})
    model = HatGP(PAST.time, PAST.flow, DAY, covariates=table)
    floats = {"lanes": [0.0, 1.0], "road": ["A1", "A1"]}
    assert_same(model.predict(PAST.time[:2], floats), model.predict(PAST.time[:2], table[:2]))
    assert len(model.update(AHEAD.time[:2], [None, np.nan], floats).train_targets) == len(PAST)
    with pytest.raises(ValueError, match="x must be finite"):
        model.predict([pd.NaT, PAST.time[0]], floats)
    with pytest.raises(MemoryError, match="fewer `knots`"):
        fit(HatGP(PAST.time, PAST.flow, DAY, knots=300_000))


def test_very_many_points_are_taken_in_pieces():
    model, x = HatGP(np.arange(len(PAST)), PAST.flow, [24]), np.linspace(-50, 450, 120_001)
    assert_same(model.predict(x)[::20_000], model.predict(x[::20_000]))
