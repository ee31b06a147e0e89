"""A model's free parameters, in coordinates that carry no unit."""

import math
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from torch import Tensor

_VARIANCES = ("raw_outputscale", "raw_variance", "raw_noise", "raw_task_noises")
INSIDE = 1e-6  # How far inside its bounds a logarithm stays.


class Block(NamedTuple):
    """A parameter, and its columns among the coordinates."""

    raw: torch.nn.Parameter
    constraint: Interval | None
    columns: slice
    is_log: bool

    def value(self) -> Tensor:
        return self.raw if self.constraint is None else self.constraint.transform(self.raw)


class Coordinates:
    """Positive parameters appear as their logarithms, whatever their constraints' transforms.

    Others appear as their values. If ``batch`` is not the leading shape of every parameter,
    its members are coupled and make one row.
    """

    def __init__(self, model: ExactGP, batch: torch.Size) -> None:
        named = [item for item in model.named_parameters_and_constraints() if item[1].requires_grad]
        if not named:
            raise ValueError("The model has no parameter that requires a gradient.")
        apart = all(raw.shape[: len(batch)] == batch for _, raw, _ in named)
        self.rows = batch.numel() if apart else 1
        self.parameters = [raw for _, raw, _ in named]
        self.blocks: list[Block] = []
        kinds: list[str] = []
        lower, upper, has_prior = [], [], []
        priors = {name for name, *_ in model.named_priors()}
        for name, raw, constraint in named:
            is_log = constraint is not None and bool((constraint.lower_bound >= 0).all())
            columns = slice(len(kinds), len(kinds) + raw.numel() // self.rows)
            self.blocks.append(Block(raw, constraint, columns, is_log))
            kinds += [_kind(model, name, is_log)] * (columns.stop - columns.start)
            has_prior.append(f"{name.replace('raw_', '')}_prior" in priors)
            bounds = (-math.inf, math.inf)
            if constraint is not None:
                bounds = (constraint.lower_bound, constraint.upper_bound)
            low, high = (self._flat(torch.as_tensor(b).expand_as(raw), is_log) for b in bounds)
            slack = INSIDE * (1.0 if is_log else np.nan_to_num(high - low, posinf=1.0))
            lower.append(low + slack)
            upper.append(high - slack)
        self.lower, self.upper = np.hstack(lower), np.hstack(upper)
        widths = [block.columns.stop - block.columns.start for block in self.blocks]
        self.has_prior = np.repeat(has_prior, widths)
        self.is_log = np.repeat([block.is_log for block in self.blocks], widths)
        self.is_noise = np.array(kinds) == "noise"
        self.is_variance = np.isin(kinds, ("noise", "variance"))
        self.is_mean = np.array(kinds) == "mean"

    def columns(self, raw: Tensor) -> range:
        """Return the columns of a parameter; none if it is frozen."""
        found = [block.columns for block in self.blocks if block.raw is raw]
        return range(found[0].start, found[0].stop) if found else range(0)

    def clip(self, point: np.ndarray) -> np.ndarray:
        """Return the nearest feasible point."""
        return np.clip(point, self.lower, self.upper)

    def read(self) -> np.ndarray:
        """Return the model's present point."""
        with torch.no_grad():
            values = [self._flat(block.value(), block.is_log) for block in self.blocks]
        return np.hstack(values)

    def write(self, point: np.ndarray) -> None:
        """Move the model to a feasible point."""
        for raw, constraint, columns, is_log in self.blocks:
            value = np.exp(point[:, columns]) if is_log else point[:, columns]
            tensor = torch.tensor(value, device=raw.device).view_as(raw)
            raw.data.copy_(tensor if constraint is None else constraint.inverse_transform(tensor))

    def gradients(self, *outputs: Tensor) -> list[np.ndarray]:
        """Differentiate the sum of each output by the coordinates."""
        coordinates = [b.value().log() if b.is_log else b.value() for b in self.blocks]
        chain = self._by_raw(coordinates)
        with np.errstate(divide="ignore", invalid="ignore"):
            return [
                np.nan_to_num(self._by_raw([out]) / chain, posinf=0, neginf=0) for out in outputs
            ]

    def _by_raw(self, outputs: list[Tensor]) -> np.ndarray:
        ones = [torch.ones_like(output) for output in outputs]
        slopes = torch.autograd.grad(outputs, self.parameters, ones, True, materialize_grads=True)
        return np.hstack([self._flat(slope, False) for slope in slopes])

    def _flat(self, tensor: Tensor, is_log: bool) -> np.ndarray:
        tensor = tensor.double().log() if is_log else tensor.double()
        return tensor.numpy(force=True).reshape(self.rows, -1)


def _kind(model: ExactGP, name: str, is_log: bool) -> str:
    owner, _, attribute = name.rpartition(".")
    if isinstance(model.get_submodule(owner), Mean):
        return "mean" if attribute in ("raw_constant", "bias") and not is_log else "other"
    if is_log and attribute in (*_VARIANCES, "raw_constant"):
        return "noise" if "noise" in attribute else "variance"
    return "other"
