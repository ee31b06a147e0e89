"""Tables as people hold them."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from helpers import Tutorial, assert_close, layout, wave

from gpytorch_hat import (
    HatGP,
    HatKernel,
    average,
    components,
    deformation,
    fit,
    generalization_error,
)

TIMES = pd.Series(pd.date_range("2024-03-08", periods=80, freq="h", tz="America/Chicago"))
FLOW = pd.Series(np.arange(80.0) * 7 % 23)
TABLE = pd.DataFrame({"time": TIMES, "a": np.arange(80.0) % 9, "b": np.arange(80.0), "flow": FLOW})
DAY = pd.Timedelta("1D")


def moments(model, x):
    posterior = model.eval()(x)
    return posterior.mean, posterior.variance


@pytest.mark.parametrize(
    "convert",
    [
        lambda times: times.astype("timestamp[us, tz=America/Chicago][pyarrow]"),
        lambda times: times.astype(object),
        lambda times: times.astype("category"),
        lambda times: times.dt.as_unit("ns"),
        lambda times: [time.to_pydatetime() for time in times],
        lambda times: {"time": times},
        lambda times: pl.from_pandas(times),
        lambda times: pl.from_pandas(times.to_frame("time")),
        lambda times: pa.array(times),
        lambda times: pa.table({"time": times}),
    ],
)
def test_every_container_keeps_the_zone(convert):
    model = HatGP(convert(TIMES), FLOW, DAY)
    assert_close(moments(model, convert(TIMES)), moments(HatGP(TIMES, FLOW, DAY), TIMES), 0)
    assert str(model.covar_module.kernels[1].season.zone) == "America/Chicago"


@pytest.mark.parametrize(
    "y",
    [
        [1, pd.NA, 3.0, 5],
        [1, None, Decimal(3), 5],
        pd.Series([1, pd.NA, 3, 5], dtype=object),
        pd.Series([1, None, 3, 5], dtype="int64[pyarrow]"),
        pd.Series([1, None, 3, 5], dtype="category"),
        pd.to_timedelta([1, None, 3, 5], unit="s"),
        pl.Series([1, None, 3, 5]),
        np.array([[1], [np.nan], [3], [5]]),
        list(torch.tensor([1, torch.nan, 3, 5])),
    ],
)
def test_every_kind_of_missing_value(y):
    model = HatGP(range(4), y, periods=None)
    assert model.train_inputs[0].flatten().tolist() == [0, 2, 3]
    assert model.train_targets.tolist() == [1, 3, 5]


@pytest.mark.parametrize("convert", [pd.Index, pd.Series, list])
def test_calendar_periods_count_from_their_start(convert):
    months = pd.period_range("2020-01", periods=80, freq="M")
    expected = moments(HatGP(months.to_timestamp(), FLOW), months.to_timestamp())
    assert_close(moments(HatGP(convert(months), FLOW), convert(months)), expected, 0)


def test_a_frame_of_times_and_numbers():
    model = HatGP(TABLE[["time", "a"]], TABLE.flow)
    assert model.train_inputs[0][1].tolist() == [TIMES[1].timestamp(), 1]
    assert deformation(model, bounds=TABLE.iloc[[0, 8]]).location[1] <= 8


def test_rows_are_paired_by_their_index():
    shuffled = TABLE.sample(frac=1, random_state=0)
    noise = 1 + TABLE.a
    model = HatGP(shuffled.time.sort_values(), shuffled.flow, noise=noise[::-1])
    assert_close(moments(model, TIMES), moments(HatGP(TIMES, FLOW, noise=noise), TIMES), 0)
    for y in (FLOW.set_axis(range(1, 81)), FLOW.set_axis([0] * 80)):
        with pytest.raises(ValueError, match=r"another index.*to_numpy"):
            HatGP(TIMES, y)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_columns_are_matched_by_name(convert):
    model = HatGP(convert(TABLE[["a", "b"]]), FLOW).eval()
    expected = moments(model, TABLE[["a", "b"]].to_numpy())
    for x in (TABLE[["b", "a"]], TABLE):
        assert_close(moments(model, convert(x)), expected, 0)
        assert_close(components(model, convert(x)).terms[0].variance, expected[1])
    with pytest.raises(ValueError, match=r"columns are \['a', 'b'\], but x has \['a', 'flow'\]"):
        model(convert(TABLE[["a", "flow"]]))


@pytest.mark.parametrize(
    ("own", "other", "cause"),
    [
        (TABLE.b, TIMES, "are numbers, but x holds datetimes"),
        (TABLE.b, TIMES - TIMES[0], "are numbers, but x holds timedeltas"),
        (TIMES, TIMES - TIMES[0], "are datetimes.*but x holds timedeltas"),
        (TIMES - TIMES[0], TIMES, "are timedeltas, but x holds datetimes"),
        (TIMES, ["2024"], "are datetimes.*but x holds text"),
        (TABLE.b, [1.0, "2"], "are numbers, but x holds text"),
    ],
)
def test_a_query_of_another_kind_names_both(own, other, cause):
    model = HatGP(own, FLOW).eval()
    for function in (model, lambda x: components(model, x), lambda x: model.set_train_data(x)):
        with pytest.raises(TypeError, match=cause):
            function(other)


def test_a_users_numeric_model_refuses_dates_too():
    x = layout("grid", 20)
    with pytest.raises(TypeError, match="are numbers, but x holds datetimes"):
        components(Tutorial(x, wave(x)), TIMES)


def test_mixed_offsets_give_the_right_times_but_no_season():
    times = [datetime.datetime.fromisoformat(time.isoformat()) for time in TIMES]
    assert_close(HatGP(times, FLOW).train_inputs, HatGP(TIMES, FLOW).train_inputs, 0)
    with pytest.raises(ValueError, match="mixes time zones"):
        HatGP(times, FLOW, DAY)


@pytest.mark.parametrize("nanoseconds", [100 * np.arange(80), [100, *(10**9 * np.arange(79))]])
def test_stamps_that_float64_cannot_tell_apart_are_refused(nanoseconds):
    elapsed = pd.to_timedelta(nanoseconds, unit="ns")
    stamps = TIMES[0] + elapsed
    for x in (stamps, stamps.asi8, torch.tensor(stamps.asi8)):
        with pytest.raises(ValueError, match="Subtract the first value"):
            HatGP(x, FLOW)
    assert len(HatGP(elapsed, FLOW).train_inputs[0].unique()) == 80


class TestNewRows:
    @pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1e-6), (100, 1), (1e-3, 1e6), (3, 0.5)])
    @pytest.mark.slow
    def test_other_units_fit_as_a_new_model_does(self, x_unit, y_unit):
        x = layout("grid", 150)
        y = wave(x)
        model, fresh = HatGP(x, y), HatGP(x * x_unit, y * y_unit)
        fit(model)
        model.set_train_data(x * x_unit, y * y_unit)
        assert deformation(model).status == "ok"
        assert fit(model).log_likelihood == pytest.approx(fit(fresh).log_likelihood, abs=0.01)

    def test_a_later_window_keeps_the_hyperparameters(self):
        model = HatGP(TIMES[:60], FLOW[:60], DAY)
        before = fit(model, "lbfgs").deformation.hyperparameters
        model.set_train_data(TIMES[10:], FLOW[10:].mask(FLOW == 3))
        assert len(model.train_targets) == 67
        assert_close(deformation(model).hyperparameters, before, 1e-7)

    def test_bad_rows_leave_the_model_as_it_was(self):
        model = HatGP(TIMES, FLOW)
        expected = moments(model, TIMES)
        with pytest.raises(ValueError, match="two distinct"):
            model.set_train_data(TIMES[:1], FLOW[:1])
        with pytest.raises(RuntimeError, match="80 rows, but got 9"):
            model.set_train_data(TIMES[:9], FLOW[:9], strict=True)
        assert_close(moments(model, TIMES), expected, 0)

    @pytest.mark.parametrize("noise", [None, 1e-9 * (1 + TABLE.a)])
    @pytest.mark.parametrize("count", [1, 20])
    def test_a_fantasy_takes_what_the_constructor_takes(self, noise, count):
        def rows(chosen):
            return {} if noise is None else {"noise": noise[chosen]}

        old, new = slice(-count), slice(-count, None)
        model = HatGP(TIMES[old], 1e-4 * FLOW[old], **rows(old)).eval()
        fantasy = model.get_fantasy_model(TIMES[new], 1e-4 * FLOW[new][::-1], **rows(new))
        model.set_train_data(TIMES, 1e-4 * FLOW, **rows(slice(None)))
        torch.testing.assert_close(
            moments(fantasy, TIMES), moments(model, TIMES), rtol=1e-6, atol=1e-18
        )


@pytest.mark.parametrize("count", [1, 7, 80])
def test_noise_by_row_asks_for_that_of_a_new_reading(count):
    model = HatGP(TIMES, FLOW, noise=1 + TABLE.a).eval()
    latent = model(TIMES[:count] + DAY)
    with pytest.raises(ValueError, match="Pass `noise=`"):
        model.likelihood(latent)
    for noise in (2.0, pd.Series([2.0] * count)):
        assert_close(model.likelihood(latent, noise=noise).variance, latent.variance + 2)
    with pytest.raises(ValueError, match="`noise=` must come with new rows"):
        model.set_train_data(TIMES[:9], FLOW[:9])


@pytest.mark.parametrize("n", [30, 400])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_every_interface_refuses_a_query_that_is_not_finite(n, bad):
    x = layout("grid", n)
    model = HatGP(x, wave(x), periods=[8]).eval()
    averaged = average(HatGP(x, wave(x)), samples=1)
    for function in (
        model,
        averaged,
        lambda points: components(model, points),
        lambda points: generalization_error(model, points),
        lambda points: generalization_error(model, points, HatKernel().double()),
    ):
        for points in ([1.0, 2.0, bad, 4.0], [bad]):
            with pytest.raises(ValueError, match="finite"):
                function(points)
