"""A callback that watches a training run."""

import warnings
from dataclasses import replace
from typing import Any

from gpytorch.models import ExactGP

from .._errors import BAD_HYPERPARAMETERS, DeformationWarning
from .._model_copy import training_copy
from .._numbers import Series
from .._training_data import require_exact_gp
from .deformation import check_threshold, deformation
from .report import DeformationReport


class DeformationMonitor:
    """Check a model with :func:`deformation` while it trains, without changing the training.

    Call it after each optimiser step. It ignores its arguments, so it also serves as the
    ``callback`` of :func:`fit` and in BoTorch's ``optimizer_kwargs``. It gives one
    :class:`DeformationWarning` each time that a good fit turns bad.

    Args:
        model: Any ``ExactGP``.
        threshold: As for :func:`deformation`.
        every: Check at the first call and at each ``every``-th after it. A check costs two
            to ten training steps.
        stop: Return ``True`` from a check that is not ``"ok"``, which stops :func:`fit`.
        skip_outages: As for :func:`deformation`.
        bounds: Likewise.

    Attributes:
        history: The reports so far, each with its ``step`` and ``hyperparameters``. A check at
            which the optimiser has diverged gives a warning and no report.
    """

    def __init__(
        self,
        model: ExactGP,
        threshold: float = 0.05,
        every: int = 40,
        stop: bool = False,
        skip_outages: bool = True,
        bounds: Series | None = None,
    ) -> None:
        require_exact_gp(model)
        if model.train_targets.shape == (model.train_inputs[0].size(-2), 1):
            with training_copy(model):  # Raises unless the model has one task in a column.
                pass
        check_threshold(threshold)
        if every < 1:
            raise ValueError(f"every must be at least 1, but got {every}.")
        self.model, self.threshold, self.skip_outages = model, threshold, skip_outages
        self.every, self.stop, self.bounds = every, stop, bounds
        self.history: list[DeformationReport] = []
        self._calls = 0
        self._in_episode = False

    def __call__(self, *args: Any, **kwargs: Any) -> bool:
        """Count a step, check the model if it is due, and return whether to stop."""
        step, self._calls = self._calls, self._calls + 1
        if step % self.every:
            return False
        try:
            report = deformation(self.model, self.threshold, self.skip_outages, self.bounds)
        except BAD_HYPERPARAMETERS as error:
            problem = f"the model cannot be evaluated. {error}"
        else:
            self.history.append(replace(report, step=step))
            problem = "" if report.status == "ok" else f"the model is {report}"
        is_new, self._in_episode = not self._in_episode, bool(problem)
        if problem and is_new:
            warnings.warn(f"At step {step} {problem}", DeformationWarning, stacklevel=2)
        return self.stop and bool(problem)
