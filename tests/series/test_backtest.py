import copy

import numpy as np
import pytest
from helpers import Tutorial, assert_close, layout
from scipy.stats import norm
from seasonal_twin import DAY, traffic

from gpytorch_hat import HatGP, backtest, fit

TABLE = traffic(16)


@pytest.mark.parametrize("refit", [False, True])
def test_it_equals_a_loop_over_the_origins(refit):
    table = TABLE.sample(frac=1, random_state=0)
    model = HatGP(table.time, table.flow, DAY, covariates=table[["rain"]])
    state = copy.deepcopy(model.state_dict())
    found = backtest(model, DAY, 2, refit=refit, level=0.8)
    assert_close(model.state_dict(), state, 0)

    trial, errors, deviations = model._for_rows(model._own_rows().take(table.index < 336)), [], []
    fit(trial)
    for start in (336, 360):
        ahead = TABLE[start : start + 24]
        forecast = trial.predict(ahead.time, ahead)
        errors += list(ahead.flow.to_numpy() - forecast["mean"])
        deviations += list((forecast.upper - forecast["mean"]) / norm.ppf(0.975))
        trial.update(ahead.time, ahead.flow, ahead)
        if refit:
            fit(trial)
    errors, deviations, deciles = np.array(errors), np.array(deviations), np.arange(1, 10) / 10
    misses = errors[:, None] - deviations[:, None] * norm.ppf(deciles)
    pinball = np.maximum(deciles * misses, (deciles - 1) * misses).mean()
    coverage = np.mean(np.abs(errors) < norm.ppf(0.9) * deviations)
    expected = np.sqrt(np.mean(errors**2)), pinball, coverage
    np.testing.assert_allclose(found.loc["model"], expected, 0.02 if refit else 1e-6)

    days = TABLE.flow.to_numpy().reshape(-1, 24)
    last = days[-2:] - days[-3:-1]
    usual = days[-2:] - [days[:-2].mean(0), days[:-1].mean(0)]
    baselines = [np.sqrt(np.mean(each**2)) for each in (usual, last)]
    np.testing.assert_allclose(found.rmse[["seasonal mean", "last season"]], baselines)


def test_no_forecast_sees_its_answer():
    x = np.arange(200.0)
    y = np.sin(x) + 100 * (x >= 190) + np.random.default_rng(0).normal(0, 0.1, 200)
    for periods in (None, [2 * np.pi]):
        found = backtest(HatGP(x, y, periods), 10, 1)
        np.testing.assert_allclose(found.rmse, 100, 0.02)
        assert not found.coverage.any()


def test_scores_are_in_the_units_of_y():
    plain, roots = (
        backtest(HatGP(TABLE.time, TABLE.flow, DAY, transform=each), DAY, 2)
        for each in (None, "sqrt")
    )
    np.testing.assert_allclose(roots[1:], plain[1:])
    assert roots.rmse["model"] == pytest.approx(plain.rmse["model"], rel=0.6)


def test_bad_arguments():
    model, x = HatGP(TABLE.time, TABLE.flow), layout("grid", 9)
    with pytest.raises(TypeError, match="horizon must be timedeltas"):
        backtest(model, 24)
    with pytest.raises(ValueError, match="more than half"):
        backtest(model, 9 * DAY)
    with pytest.raises(ValueError, match="at least one origin"):
        backtest(model, DAY, 0)
    with pytest.raises(TypeError, match="takes a HatGP"):
        backtest(Tutorial(x, x), 1)
