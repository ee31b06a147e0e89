import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from helpers import Tutorial, Twin, layout, make, wave

from gpytorch_hat import DeformationMonitor, HatGP, backtest, fit, leave_one_out, lml_profile, plot


@pytest.fixture(autouse=True)
def figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def drawn(ax):
    return dict(zip(*reversed(ax.get_legend_handles_labels()), strict=True))


def test_posterior_marks_outages_and_deformation():
    x = torch.cat([torch.arange(20.0), 40 + torch.arange(20.0)]).double()
    model, ax = make(x, wave(x), 0.4), plt.gca()
    assert plot.posterior(model, ax=ax) is ax
    artists = drawn(ax)
    grid, mean = artists["posterior mean"].get_data()
    np.testing.assert_allclose(mean, Twin(model).posterior(torch.tensor(grid))[0].detach())
    (outage,) = artists["outage"].get_paths()
    assert outage.get_extents().intervalx == pytest.approx([19, 40], abs=0.1)
    assert len(artists["deformed"].get_paths()) == 38
    assert model.training
    assert "deformed" not in drawn(plot.posterior(make(x, wave(x), 5.0), limits=(3, 50)))


def test_a_long_series_is_drawn_with_few_points():
    x = layout("random", 100_000)
    model = make(x, wave(x), 9.0)
    assert max(len(line.get_xdata()) for line in plot.posterior(model).lines) < 5000
    assert plot.kernel_matrix(model).images[0].get_array().shape == (500, 500)


def test_profile_shows_the_bound():
    x = layout("grid", 30)
    model = make(x, wave(x), 5.0)
    ax = plot.profile(model)
    lengths, values = ax.lines[0].get_data()
    np.testing.assert_allclose(values, lml_profile(model, lengths).total)
    assert set(drawn(ax)) == {"lengthscale 5", "below the bound 1"}


def test_history():
    x = layout("grid", 30)
    monitor = DeformationMonitor(make(x, wave(x), 5.0), every=2)
    with pytest.raises(ValueError, match="no history"):
        plot.history(monitor)
    for _ in range(3):
        monitor()
    assert plot.history(monitor).lines[0].get_xydata().tolist() == [
        [r.step, r.ratio] for r in monitor.history
    ]


def test_components_add_up_to_the_posterior():
    x = layout("grid", 100)
    model = HatGP(x, wave(x), periods=[24]).eval()
    axes = plot.components(model)
    total = sum(ax.lines[0].get_ydata() for ax in axes) + model.mean_module.constant.item()
    np.testing.assert_allclose(total, model(axes[0].lines[0].get_xdata()).mean.detach(), atol=1e-9)
    assert "season of 24" in axes[1].get_title("left")


def test_kernel_matrix_is_sorted():
    x = torch.tensor([2.0, 0.0, 1.0]).double()
    image = plot.kernel_matrix(make(x, x, 2.0, scale=1.0)).images[0].get_array()
    np.testing.assert_allclose(image[0], [1, 0.5, 0], atol=1e-7)


def test_several_dimensions_are_refused():
    with pytest.raises(ValueError, match="one series"):
        plot.posterior(Tutorial(torch.rand(5, 2), torch.rand(5)))


def test_residuals_mark_the_outliers():
    x = layout("unsorted", 200)
    y = wave(x)
    y[7] = 30
    model = HatGP(x, y, noise="robust")
    fit(model)
    others, (usual, wild) = leave_one_out(model), plot.residuals(model).lines
    assert len(usual.get_xdata()) == 199
    np.testing.assert_allclose(
        wild.get_xydata(), [[x[7], (30 - others.mean[7]) / others.stddev[7]]]
    )


def test_a_backtest_draws_what_it_scores():
    x = layout("grid", 120)
    model = HatGP(x, wave(x), [24], covariates=x % 5)
    readings, forecast, _ = plot.backtest(model, 10, 3).lines
    errors = readings.get_ydata() - forecast.get_ydata()[~np.isnan(forecast.get_ydata())]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(backtest(model, 10, 3).rmse["model"])
    assert plot.posterior(model).lines
