"""The verdict names what is wrong with a bad fit, and leaves a good one alone."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Tutorial, dense_hat, layout

from gpytorch_hat import HatGP, fit
from gpytorch_hat._diagnostics.checks import Residuals, season_left
from gpytorch_hat._kernels.spread import Season
from gpytorch_hat._numbers import Column

HOURS = pd.date_range("2024-05-06", periods=24 * 42, freq="h")
DAY = pd.Timedelta(days=1)
RUSH = np.exp(-((HOURS.hour.to_numpy() - 8) ** 2) / 3) + np.exp(
    -((HOURS.hour.to_numpy() - 17) ** 2) / 5
)


def problems(*arguments, **options):
    result = fit(HatGP(*arguments, **options))
    assert result.ok == (not result.problems)
    assert ("\nok:" in str(result)) == result.ok
    return {problem.split(":")[0]: problem for problem in result.problems}


def draw(x, lengthscale=30.0, noise=0.2):
    covariance = dense_hat(x[:, None], x[:, None], torch.tensor([[lengthscale]]).double())
    root = torch.linalg.cholesky(covariance + noise**2 * torch.eye(len(x)))
    return root @ torch.randn_like(x)


def noise(seed=0):
    return np.random.default_rng(seed).normal(size=len(HOURS))


@pytest.mark.slow
def test_data_from_the_model_are_ok():
    cases = [
        (name, n, level) for name in ("grid", "random") for n in (150, 900) for level in (0.02, 0.5)
    ]
    found = [problems(x := layout(name, n), draw(x, noise=level)) for name, n, level in cases * 3]
    assert sum(map(bool, found)) <= 1


@pytest.mark.parametrize("n", [30, 200, 1000])
@pytest.mark.parametrize("periods", [None, [24]])
def test_white_noise_has_no_signal(n, periods):
    assert list(problems(np.arange(n), noise(n)[:n], periods)) == ["no signal"]


def test_a_constant_is_not_told_to_lengthen_its_hat():
    result = fit(HatGP(np.arange(50), np.full(50, 7.0)))
    assert result.problems[0].startswith("no signal: every reading is 7")
    assert "longer" not in str(result)


@pytest.mark.parametrize("periods", [None, [DAY]])
def test_outliers_are_placed_and_the_remedy_works(periods):
    y = 100 * draw(layout("grid", len(HOURS))).numpy()
    y[[200, 500, 800]] = 65_535
    (text,) = problems(HOURS, y, periods).values()
    assert all(f"65535 at {HOURS[k]}" in text for k in (200, 500, 800))
    assert "3 of 1,008" in text
    assert not problems(HOURS, y, periods, noise="robust")


def test_a_stuck_sensor_but_not_quiet_nights():
    y = np.random.default_rng(0).poisson(400 * RUSH)
    assert "stuck sensor" not in problems(HOURS, y, [DAY])
    y[480:552] = 0
    text = problems(HOURS, y, [DAY])["stuck sensor"]
    assert re.search(r"reads 0 for 7\d rows, from 2024-05-2[56]", text)


@pytest.mark.parametrize(
    ("periods", "weekends", "advice"),
    [
        (None, 1, "[pd.Timedelta(days=1)]"),
        ([pd.Timedelta(hours=23)], 1, "[pd.Timedelta(days=1)]"),
        ([DAY], 0.5, "[pd.Timedelta(days=1), pd.Timedelta(days=7)]"),
    ],
)
def test_a_season_is_named_with_its_period(periods, weekends, advice):
    y = 10 * RUSH * np.where(HOURS.day_of_week < 5, 1, weekends) + 0.3 * noise()
    assert f"`periods={advice}`" in problems(HOURS, y, periods)["season left in the residuals"]
    assert not problems(HOURS, y, eval(advice))


def test_a_period_of_uneven_numbers_and_too_few_knots():
    x = layout("random", 1500)
    y = 3 * (x * 2 * torch.pi / 37.3).sin() ** 3 + draw(x)
    assert "`periods=[37.3]`" in problems(x, y)["season left in the residuals"]
    coarse = problems(HOURS, 10 * RUSH + 0.3 * noise(), [DAY], knots=4)
    assert "`knots=[8]`" in coarse["season left in the residuals"]


def test_bands_that_fail_in_some_hours():
    y = (
        draw(layout("grid", len(HOURS)), noise=0.01).numpy()
        + np.where(HOURS.hour == 8, 1, 0.2) * noise()
    )
    assert "daily from 08:00" in problems(HOURS, y)["bands fail"]
    assert "bands fail" not in problems(HOURS, y, [DAY])


def test_negative_limits_of_counts():
    y = np.random.default_rng(0).poisson(0.5 + 60 * RUSH)
    assert 'transform="sqrt"' in problems(HOURS, y, [DAY])["negative limits"]
    assert "negative limits" not in problems(HOURS, y, [DAY], transform="sqrt")


def test_a_range_that_is_mostly_left_out():
    x = torch.cat([5.0 * torch.arange(1200), 6000 + 60.0 * torch.arange(300)]).double()
    assert re.search(r"about [67]\d%", problems(x, draw(x, 20.0))["range left out"])
    assert not problems(x, draw(x, 900.0))


def test_each_member_of_a_batch_is_judged():
    x = layout("grid", 400)
    y = torch.stack([draw(x), torch.randn_like(x), draw(x) + 2 * (x * torch.pi / 6).sin()])
    y[0, :30] = torch.nan
    first, second = fit(Tutorial(x.expand(3, -1)[..., None], y, batch=[3])).problems
    assert re.fullmatch(r"no signal.*\(member 1\)", first)
    assert re.fullmatch(r"season left.*PeriodicHatKernel\(12\).*\(member 2\)", second)


def test_growth_by_a_percentage_asks_for_the_logarithm():
    months = np.arange(144)
    y = np.exp(months / 70 + 0.2 * np.sin(months % 12) + 0.04 * noise()[:144])
    assert 'transform="log"' in problems(months, y, [12])["growing spread"]
    assert not problems(months, y, [12], transform="log")


def test_a_week_comes_with_its_day_and_a_shifting_season_gets_no_more_knots():
    x = 3600.0 * np.arange(500)[:, None]
    rows = Residuals(x, x[:, :0], *np.ones((3, 500)), Column(kind="datetimes"), True)
    assert "[pd.Timedelta(days=1), pd.Timedelta(days=7)]" in season_left(rows, 604_800, 0.2)
    rows.seasons = (Season(86_400, 24, 0),)
    assert "daily season shifts" in season_left(rows, 5.996 * 3600, 0.2)
