import datetime
import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, assert_matches_twin, layout, log_likelihood, wave
from linear_operator.utils.errors import NotPSDError

from gpytorch_hat import HatGP, components, fit, lengthscale_bound

TIMES = pd.Series(pd.date_range("2024-03-30", periods=50, freq="h"))
SECONDS = 1711756800 + 3600 * np.arange(50)
COUNTS = np.arange(50) * 7 % 23


@pytest.mark.parametrize("noise", [None, 0.1, "each"])
@pytest.mark.parametrize("n", [40, 500])
def test_against_the_twin(n, noise):
    x = layout("unsorted", n)
    noise = 0.1 + torch.rand(n) if noise == "each" else noise
    model = HatGP(x, wave(x), noise=noise)
    assert_matches_twin(model, x[:30] + 0.3)
    if noise is not None:
        fit(model, "lbfgs")
        assert_close(model.likelihood.noise, torch.as_tensor(noise).reshape(-1), 1e-7)


@pytest.mark.parametrize(
    "x",
    [
        SECONDS.tolist(),
        SECONDS[::-1].copy()[::-1],
        torch.tensor(SECONDS).unsqueeze(-1),
        pd.Series(SECONDS, dtype="Int64"),
        TIMES,
        TIMES.to_frame(),
        TIMES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo").tolist(),
        pd.DatetimeIndex(TIMES),
        TIMES.to_numpy().astype("datetime64[s]"),
        TIMES.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris"),
    ],
)
def test_the_forms_of_one_series_give_one_answer(x):
    y = pd.Series(COUNTS, dtype="Int64")
    y[7] = pd.NA
    kept = np.arange(50) != 7
    expected = HatGP(SECONDS[kept].astype(float), COUNTS[kept].astype(float)).eval()(SECONDS[5:9])
    actual = HatGP(x, y).eval()(x[5:9])
    assert_close((actual.mean, actual.variance), (expected.mean, expected.variance), 0)


def test_masked_targets_and_dates():
    days = [datetime.date(2024, 1, 1 + k) for k in range(9)]
    model = HatGP(days, np.ma.masked_equal([1, 2, -99, 4, 3, 2, 5, 1, 2], -99))
    assert model.train_targets.tolist() == [1, 2, 4, 3, 2, 5, 1, 2]
    assert lengthscale_bound(days).item() == 86_400


def test_times_with_and_without_a_zone_do_not_mix():
    zoned = TIMES.dt.tz_localize("America/Chicago")
    for own, other in ((zoned, TIMES), (TIMES, zoned)):
        model = HatGP(own, COUNTS).eval()
        for function in (model, lambda x, model=model: components(model, x)):
            with pytest.raises(TypeError, match="time zone is"):
                function(other[:3])


@pytest.mark.slow
def test_a_report_speaks_in_the_models_times():
    times = TIMES.dt.tz_localize("America/Chicago")[(TIMES.index < 20) | (TIMES.index > 44)]
    text = str(fit(HatGP(times, np.sin(times.index / 3))))
    assert re.search(r"lengthscale [\d.]+ (h|days)\n.*x = 2024-0[34]-.*-05:00", text, re.S)


def test_copies_of_a_record_count_once_but_true_repeats_stay():
    x = layout("grid", 30)
    y = wave(x)
    doubled = HatGP(torch.cat([x, x[:9]]), torch.cat([y, y[:9]]))
    assert log_likelihood(doubled) == log_likelihood(HatGP(x, y))
    assert len(HatGP(torch.cat([x, x[:9]]), torch.cat([y, y[:8], y[:1]])).train_targets) == 31


@pytest.mark.parametrize("step", [1e-9, 0.01, 0.25])
@pytest.mark.slow
def test_one_true_repeat_does_not_let_copies_collapse_the_noise(step):
    x = layout("grid", 1000)
    x = torch.cat([x, x[:1]])
    y = (wave(x) / step).round() * step
    y[-1] = y[0] + 0.25
    model = HatGP(torch.cat([x, x[100:150]]), torch.cat([y, y[100:150]]))
    fit(model)
    assert len(model.train_targets) == 1001
    assert model.likelihood.noise.item() == pytest.approx(0.08, abs=0.025)


@pytest.mark.parametrize("repeats", [2, 7])
@pytest.mark.parametrize(("noise", "pace"), [(0.1, 1), (0.3, 0.02), (1, 1), (5, 0.02), (30, 1)])
def test_equal_readings_of_a_rounded_quantity_are_repeats(noise, pace, repeats):
    x = layout("grid", 500).repeat(repeats)
    y = (20 * (pace * x).sin() + noise * torch.randn_like(x)).round()
    assert len(HatGP(x, y).train_targets) == len(x)


@pytest.mark.slow
def test_constant_targets_and_two_points():
    flat = HatGP(np.arange(20), np.full(20, 3.0))
    assert np.isfinite(fit(flat).log_likelihood)
    assert flat([4.5]).mean.item() == pytest.approx(3)
    assert np.isfinite(fit(HatGP([0, 1], [2, 5])).log_likelihood)


def test_no_noise_interpolates_unless_the_data_contradict_themselves():
    x = layout("random", 400)
    y = wave(x)
    model = HatGP(x, y, noise=0)
    fit(model, "lbfgs")
    assert_close(model(x[:50]).mean, y[:50])
    assert model(x[:50]).variance.max() < 1e-10
    with pytest.raises(NotPSDError, match="Repeated inputs need noise"):
        fit(HatGP([0, 1, 1], [0, 1, 2], noise=0))


@pytest.mark.parametrize(
    ("x", "y", "noise", "cause"),
    [
        ([0, 1, 2], [0, 1], None, r"they have \(3,\) and \(2,\)"),
        ([0, np.nan, 2], [0, 1, 2], None, r"x must be finite.*index \(1,\)"),
        ([0, 1, 2], [0, 1, np.inf], None, "y must be finite"),
        ([0, 1], [np.nan, np.nan], None, "no value"),
        ([], [], None, "no value"),
        ([1, 1, 2], [0, 1, np.nan], None, "two distinct points"),
        ([0, 1, 2], [0, 1, 2], [1, 1], "1 or 3 variances"),
        ([0, 1, 2], [0, 1, 2], -1, "one is -1"),
        (np.float32(1.7e9 + 60 * np.arange(50)), COUNTS, None, "float32 has lost the gaps"),
        (
            pd.DataFrame({"t": np.float32(SECONDS // 60 + 1.7e9), "u": COUNTS}),
            COUNTS,
            None,
            "float32",
        ),
    ],
)
def test_bad_input(x, y, noise, cause):
    with pytest.raises(ValueError, match=cause):
        HatGP(x, y, noise=noise)


def week(hours):
    return torch.sin(hours * 2 * torch.pi / 24) * (1 + (hours % 168 < 120))


@pytest.mark.parametrize(("jitter", "knots"), [(0, [24, 168]), (0.7, [168, 168])])
@pytest.mark.slow
def test_seasons_fill_a_missing_day(jitter, knots, no_dense):
    x = 7.5 + layout("grid", 1100) + jitter * torch.rand(1100)
    y, held = week(x) + 0.1 * torch.randn(1100), (x > 500) & (x < 524)
    model = HatGP(x[~held], y[~held], periods=(24, 168))
    seasons = [term.season for term in model.covar_module.kernels[1:3]]
    assert [season.knots for season in seasons] == knots
    assert fit(model).deformation.status == "ok"
    assert (model(x[held]).mean - week(x[held])).square().mean().sqrt() < 0.08


@pytest.mark.slow
def test_a_fine_season_keeps_its_knots_through_a_fit():
    x = layout("grid", 1500)
    model = HatGP(x, week(x / 12) + 0.1 * torch.randn(1500), periods=[288])
    result = fit(model, "lbfgs")
    assert model.covar_module.kernels[1].season.knots == 288
    assert result.log_likelihood == pytest.approx(log_likelihood(model.train()).item())


@pytest.mark.parametrize("n", [600, 8063, 8064, 10_000, 10_001])
def test_the_number_of_rows_chooses_no_term_and_no_knot(n):
    x = layout("grid", n)
    models = HatGP(x, x.sin(), [288, 2016]), HatGP(x[:500], x[:500].sin(), [288, 2016])
    groups, fewer = ([term.groups for term in each.covar_module.kernels] for each in models)
    assert groups == fewer
    assert [each[0].knots for each in groups[1:3]] == [288, 168]


@pytest.mark.slow
def test_the_terms_can_be_chosen_and_are_printed():
    x = layout("grid", 200)
    model = HatGP(x, week(x), [24, 168], knots=[None, 21], drift=False)
    text = str(fit(model, "lbfgs"))
    assert "drift" not in text
    assert re.findall(r"(\d+) knots", text) == ["24", "21"]
    assert re.findall(r"knots=(\d+)", repr(model)) == ["24", "21"]
    with pytest.raises(ValueError, match="2 periods, but 3"):
        HatGP(x, week(x), [24, 168], knots=[1, 2, 3])


@pytest.mark.parametrize("n", [30, 3000])
@pytest.mark.parametrize("stray", [-0.37, 11.01, 11.5])
def test_one_row_off_the_grid_changes_no_knot(n, stray):
    x = torch.cat([layout("grid", n), torch.tensor([stray])])
    season = HatGP(x, wave(x), [24]).covar_module.kernels[1].season
    assert (season.knots, season.origin) == (24, 0)


@pytest.mark.slow
def test_sparse_random_times_resolve_rush_hours():
    def rush(hours):
        return sum(a * (-((hours % 24 - at) ** 2) / 1.5).exp() for a, at in ((5, 8), (4, 17)))

    x = 24 * 500 * torch.rand(2000, dtype=torch.float64)
    model = HatGP(x, rush(x) + 0.2 * torch.randn(2000), [24])
    fit(model, "lbfgs")
    peaks = torch.tensor([6008.0, 6017.0])
    assert_close(model(peaks).mean, rush(peaks), 0.05)


@pytest.mark.parametrize(
    ("zone", "days"),
    [("Europe/Berlin", 37), ("dateutil/America/Chicago", 16), ("Australia/Sydney", 44)],
)
@pytest.mark.slow
def test_seasons_follow_the_wall_clock(zone, days):
    """The clocks change as the forecast begins."""
    times = pd.date_range("2024-02-26", periods=24 * days, freq="h", tz="UTC").tz_convert(zone)
    truth = 3 * np.sin(np.arange(24) ** 2 / 9)[times.hour]
    y, held = truth + 0.1 * np.random.default_rng(0).normal(size=len(times)), slice(-72, None)
    errors = []
    for x in (times, times.tz_convert("UTC")):
        model = HatGP(x[:-72], y[:-72], pd.Timedelta("1D"))
        fit(model, "lbfgs")
        errors.append(np.std(model(times[held]).mean.detach().numpy() - truth[held]))
    assert errors[0] < 0.06 < 0.5 < errors[1]


def test_periods_take_the_form_of_the_times():
    expected = HatGP(SECONDS, COUNTS, periods=[86400]).eval()(SECONDS[:5] + 1800)
    for day in (pd.Timedelta(days=1), datetime.timedelta(days=1), np.timedelta64(1, "D")):
        model = HatGP(TIMES.tolist(), COUNTS, periods=[day]).eval()
        assert_close(model(TIMES[:5] + pd.Timedelta(minutes=30)).mean, expected.mean, 0)
    elapsed = list(np.arange(50) * np.timedelta64(1, "h"))
    assert HatGP(elapsed, COUNTS, periods=[day]).covar_module.kernels[1].season.knots == 24
    with pytest.raises(TypeError, match="timedeltas"):
        HatGP(TIMES, COUNTS, periods=[24])
    with pytest.raises(ValueError, match="same phase"):
        HatGP(SECONDS, COUNTS, periods=[24])


def test_queries_are_checked_and_may_be_one_timestamp():
    model = HatGP(TIMES, COUNTS).eval()
    assert model(TIMES[3]).mean == model(TIMES[3:4]).mean
    with pytest.raises(ValueError, match=r"shape \(\.\.\., m, 1\)"):
        model(torch.rand(4, 2))


def test_text_is_refused():
    with pytest.raises(TypeError, match="x must hold numbers"):
        HatGP(["Monday", "Tuesday"], [1, 2])
