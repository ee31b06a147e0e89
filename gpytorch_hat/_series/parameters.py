"""Carries hyperparameters between two builds of one model."""

from typing import Any

import torch
from gpytorch import Module

from .._kernels.constraints import GapInterval


@torch.no_grad()
def move_bounds(model: Module, fresh: Module, keep: bool) -> None:
    """Give a model the other's bounds, and each parameter its old value or else the new start.

    A variance that was next to nothing stays so, just above its new floor.
    """
    others: dict[str, Any] = {
        name: each for name, _, each in fresh.named_parameters_and_constraints()
    }
    for name, raw, constraint in model.named_parameters_and_constraints():
        is_shared = constraint is not None and type(constraint) is type(others.get(name))
        if not (raw.requires_grad and is_shared):
            continue
        value = constraint.transform(raw.double())
        constraint.load_state_dict(others[name].state_dict())
        if not isinstance(constraint, GapInterval) and (constraint.lower_bound >= 0).all():
            value = value.maximum(constraint.lower_bound * (1 + 1e-6))
        moved = constraint.inverse_transform(value)
        raw.copy_(moved.where(moved.isfinite() & keep, 0))


def keep_parameters(model: Module, fresh: Module) -> None:
    """Put a model's own parameter objects into the other, wherever name and shape agree."""
    own = dict(model.named_parameters())
    for name, raw in list(fresh.named_parameters()):
        if name in own and own[name].shape == raw.shape:
            owner, _, attribute = name.rpartition(".")
            setattr(fresh.get_submodule(owner), attribute, own[name])
