"""Covariates as people hold them, turned into numeric columns."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from .._numbers import Table, as_frame, read_table

_MISSING = "(missing)"
_MOST_LEVELS = 200


class Covariate(NamedTuple):
    """A column's name and, if it is categorical, its levels. Effects are relative to the first."""

    name: str
    levels: tuple[str, ...] = ()

    @property
    def effects(self) -> list[str]:
        """The name of each numeric column that this one becomes."""
        if not self.levels:
            return [self.name]
        return [f"{self.name} = {level}" for level in self.levels[1:] or self.levels]


def find_covariates(values: Any) -> tuple[Covariate, ...]:
    """Describe each column of a table. The commonest level of a categorical one comes first."""
    if values is None:
        return ()
    found = []
    for name, column in _frame(values).items():
        is_text = pd.api.types.infer_dtype(column) in ("string", "categorical")
        counts = _labels(column).value_counts().to_dict() if is_text else {}
        if isinstance(column.dtype, pd.CategoricalDtype):
            counts = dict.fromkeys(map(_label, column.cat.categories), 0) | counts
        if len(counts) > _MOST_LEVELS:
            raise ValueError(
                f"The covariate {name!r} has {len(counts):,} categories, and {_MOST_LEVELS} are "
                "the most. If it holds numbers as text, convert it by `pandas.to_numeric`."
            )
        levels = sorted(counts)
        levels.sort(key=lambda level: counts[level] < max(counts.values()))
        found.append(Covariate(name, tuple(levels)))
    return tuple(found)


def read_covariates(values: Any, covariates: tuple[Covariate, ...]) -> Table | None:
    """Convert a table that has the given columns, by name, or by position if it has no names."""
    names = [each.name for each in covariates]
    if not covariates and values is not None:
        raise ValueError("This model was built without covariates, so it cannot take any.")
    if not covariates:
        return None
    if values is None:
        raise ValueError(f"This model needs `covariates=`, with the columns {names}.")
    width = sum(len(each.effects) for each in covariates)
    if torch.is_tensor(values) and values.dim() > 1 and values.size(-1) == width:
        return read_table(values, "covariates")  # As the model holds them.
    frame = _frame(values)
    if list(frame.columns) == [str(k) for k in range(len(names))]:
        frame = frame.set_axis(names, axis=1)
    if not set(names) <= set(frame.columns):
        raise ValueError(f"The model's covariates are {names}, but got {list(frame.columns)}.")
    numbers = torch.cat([_encode(frame[each.name], each) for each in covariates], -1)
    labels = values.index if isinstance(values, pd.Series | pd.DataFrame) else None
    return Table(numbers, (), (), labels)


def require_known(numbers: torch.Tensor, covariates: tuple[Covariate, ...]) -> None:
    """Raise if a row that is needed lacks a covariate, or has a category that is new."""
    owners = [each for each in covariates for _ in each.effects]
    counts = (~numbers.isfinite()).flatten(0, -2).sum(0).tolist()
    for owner, count in zip(owners, counts, strict=True):
        if count and owner.levels:
            raise ValueError(
                f"The covariate {owner.name!r} is none of {list(owner.levels)} in {count:,} rows. "
                "To allow for more, build the model from a `pandas.Categorical` that lists them."
            )
        if count:
            raise ValueError(
                f"The covariate {owner.name!r} is missing or infinite in {count:,} rows. Fill it, "
                "as by `interpolate` or `fillna`, or leave those rows out."
            )


def _frame(values: Any) -> pd.DataFrame:
    frame, _ = as_frame(values.numpy(force=True) if torch.is_tensor(values) else values)
    frame = frame.rename(columns=str)
    if frame.columns.has_duplicates:
        raise ValueError(f"covariates has columns of the same name: {list(frame.columns)}.")
    return frame


def _labels(column: pd.Series) -> pd.Series:
    return column.astype(object).where(column.notna(), _MISSING).map(_label)


def _label(value: object) -> str:
    """Name a level. A missing value makes floats of a column's integers."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _encode(column: pd.Series, covariate: Covariate) -> torch.Tensor:
    if not covariate.levels:
        return read_table(column, f"The covariate {covariate.name!r}").values.unsqueeze(-1)
    places = pd.Index(covariate.levels).get_indexer(_labels(column))[:, None]
    indicators = places == np.arange(len(covariate.levels))[-len(covariate.effects) :]
    return torch.from_numpy(np.where(places < 0, np.nan, indicators))
