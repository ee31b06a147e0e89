import pytest
from helpers import Tutorial, Twin, layout, wave

from gpytorch_hat._fitting.objective import Objective
from gpytorch_hat._fitting.optimizers import mackay_update


@pytest.mark.parametrize("start", [1e-3, 1e2])
def test_mackays_update_is_exact_for_a_lone_variance(start):
    x = layout("grid", 60)
    model = Tutorial(x, 30 * wave(x)).requires_grad_(False)
    model.covar_module.base_kernel.initialize_from_data(x)
    model.likelihood.noise, model.covar_module.outputscale = 1.001e-4, 1e4 * start
    model.covar_module.raw_outputscale.requires_grad_()
    objective = Objective(model)
    step = mackay_update(objective, objective.best_point)
    objective.coordinates.write(step.point)
    twin = Twin(model)
    assert step.degrees_of_freedom.item() == pytest.approx(60, rel=0.01)
    assert twin.whiten(twin.residual).square().sum().item() == pytest.approx(60, rel=0.01)
