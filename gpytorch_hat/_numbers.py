"""Numbers and times as people hold them, turned into float64 tensors by pandas."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ._errors import require_float64

Series = Tensor | ArrayLike
Kind = Literal["numbers", "datetimes", "timedeltas"]

_DATETIMES = {"date", "datetime", "datetime64"}
_TIMEDELTAS = {"timedelta", "timedelta64"}
_FINEST_GAP = 20  # The usual gap between inputs must be this many steps of float64.


class Clock(NamedTuple):
    """Marks inputs that were datetimes, which count seconds since 1970; in UTC if zoned."""

    zone: tzinfo | None

    def time(self, seconds: float) -> datetime:
        """Return the datetime that a number stands for, to the second."""
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=round(seconds))
        return moment.astimezone(self.zone) if self.zone else moment.replace(tzinfo=None)


class Column(NamedTuple):
    """What a column held before it became numbers. A ``kind`` of None was not recorded."""

    name: str | None = None
    kind: Kind | None = "numbers"
    zone: tzinfo | None = None
    has_mixed_zones: bool = False

    def __str__(self) -> str:
        if self.kind != "datetimes":
            return self.kind or "numbers"
        return f"datetimes whose time zone is {self.zone}" if self.zone else "naive datetimes"


class Table(NamedTuple):
    """Values of shape ``(n,)`` or ``(..., n, d)``, their columns, and any pandas index.

    ``were_single`` says of each column whether it came in float32, which may have merged inputs.
    """

    values: Tensor
    columns: tuple[Column, ...]
    were_single: tuple[bool, ...]
    labels: pd.Index | None = None


class _NotNumbers(Exception):
    """A column holds what this describes."""


def as_numbers(values: Any, name: str) -> Tensor:
    """Convert to float64. Times become seconds, and missing values NaN."""
    return read_table(values, name).values


def read_table(
    values: Any, name: str, like: Sequence[Column] | None = None, resolved: bool = False
) -> Table:
    """Convert a tensor, array, list, scalar, or a pandas, Polars or Arrow object.

    Args:
        values: The data.
        name: What errors call them.
        like: A model's columns. The data's are matched to them by name, and must be of their kind.
        resolved: Whether to refuse times and integers that are too close for float64.

    Raises:
        TypeError: If the data are text, or of another kind than ``like``.
        ValueError: If a column of ``like`` is missing, or the data cannot be resolved.
    """
    if isinstance(values, Tensor):
        require_float64(values.device)
        values = torch.atleast_1d(values)
        count = values.size(-1) if values.dim() > 1 else 1
        if resolved and values.dtype == torch.int64:
            for column in values.reshape(-1, count).T:
                _require_resolved(column.numpy(force=True), 1, name)
        return Table(values.double(), (Column(),) * count, (values.dtype == torch.float32,) * count)

    labels = values.index if isinstance(values, pd.Series | pd.DataFrame) else None
    frame, rows = as_frame(values)
    has_names = len(rows) == 2 and not isinstance(frame.columns, pd.RangeIndex)
    if has_names:
        frame = _by_name(frame.rename(columns=str), name, like or ())
    numbers, columns = np.empty(frame.shape), []
    for k, (label, series) in enumerate(frame.items()):
        try:
            numbers[:, k], column = _read_column(series, name, resolved)
        except _NotNumbers as error:
            wanted = f"{name} must hold numbers, datetimes or timedeltas"
            if like and k < len(like):
                wanted = f"The model's inputs are {like[k]}"
            raise TypeError(
                f"{wanted}, but {name} holds {error}. Convert it by `pandas.to_numeric`, "
                "`to_datetime` or `to_timedelta`."
            ) from None
        columns.append(column._replace(name=label if has_names else None))
    for column, expected in zip(columns, like or (), strict=False):
        _require_kind(column, expected, name)
    shape = rows if len(rows) == 1 else (*rows[:-1], len(columns))
    were_single = tuple(each.kind == "f" and each.itemsize <= 4 for each in frame.dtypes)
    return Table(torch.as_tensor(numbers.reshape(shape)), tuple(columns), were_single, labels)


def as_index(values: Any, like: Sequence[Column]) -> pd.Index:
    """Return points as they were given, to label a table's rows."""
    frame, _ = as_frame(values.numpy(force=True) if isinstance(values, Tensor) else values)
    if not isinstance(frame.columns, pd.RangeIndex) and np.ndim(values) == 2:
        frame = _by_name(frame.rename(columns=str), "x", like)
    names = [name if isinstance(name, str) else None for name in frame.columns]
    index = pd.MultiIndex.from_frame(frame.infer_objects(), names=names)
    return index if len(names) > 1 else index.get_level_values(0)


def as_frame(values: Any) -> tuple[pd.DataFrame, tuple[int, ...]]:
    """Return the values with any batch dimensions among the rows, and their shape."""
    values = values.to_pandas() if hasattr(values, "to_pandas") else values
    values = pd.DataFrame(values) if isinstance(values, dict) else values
    shape = np.shape(values)
    if not shape:
        return pd.DataFrame([np.asarray(values)[()]]), (1,)
    if len(shape) > 2:
        values = np.reshape(values, (-1, shape[-1]))
    frame = pd.DataFrame(values)
    return (frame if frame.shape[1] else frame.reindex(columns=range(1))), shape


def _by_name(frame: pd.DataFrame, name: str, like: Sequence[Column]) -> pd.DataFrame:
    if frame.columns.has_duplicates:
        raise ValueError(f"{name} has columns of the same name: {list(frame.columns)}.")
    wanted = [column.name for column in like if column.name is not None]
    if not set(wanted) <= set(frame.columns):
        raise ValueError(f"The model's columns are {wanted}, but {name} has {list(frame.columns)}.")
    return frame[wanted] if wanted else frame


def _read_column(series: pd.Series, name: str, resolved: bool) -> tuple[np.ndarray, Column]:
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object)
    if series.dtype == object:
        series = series.where(series.notna(), None)
    held = pd.api.types.infer_dtype(series)
    if held == "period":
        return _read_datetimes(pd.Series(pd.PeriodIndex(series).to_timestamp()), name, resolved)
    if series.dtype.kind == "M" or held in _DATETIMES:
        return _read_datetimes(series, name, resolved)
    if series.dtype.kind == "m" or held in _TIMEDELTAS:
        return _seconds(pd.TimedeltaIndex(series), name, resolved), Column(kind="timedeltas")

    if series.dtype.kind not in "biuf":
        for value in series.dropna():
            if isinstance(value, str | bytes | complex) or not hasattr(value, "__float__"):
                found = "text" if isinstance(value, str | bytes) else "other objects"
                raise _NotNumbers(f"{found}, such as {value!r}")
    if resolved and held == "integer":
        _require_resolved(series.dropna().to_numpy(), 1, name)
    return series.to_numpy(np.float64, na_value=np.nan), Column()


def _read_datetimes(series: pd.Series, name: str, resolved: bool) -> tuple[np.ndarray, Column]:
    zones = {}
    if series.dtype == object:
        zones = {str(zone): zone for zone in (getattr(t, "tzinfo", None) for t in series.dropna())}
    is_mixed = len(zones) > 1
    if is_mixed and None in zones.values():
        raise TypeError(f"{name} mixes datetimes that have a time zone with naive ones.")
    times = pd.DatetimeIndex(pd.to_datetime(series, utc=True) if is_mixed else series)
    in_utc = times.tz_convert(None) if times.tz else times
    elapsed = pd.TimedeltaIndex(in_utc.to_numpy() - np.datetime64(0, "s"))
    return _seconds(elapsed, name, resolved), Column(None, "datetimes", times.tz, is_mixed)


def _seconds(elapsed: pd.TimedeltaIndex, name: str, resolved: bool) -> np.ndarray:
    second = np.timedelta64(1, "s")
    if resolved:
        ticks = elapsed.dropna().to_numpy().view(np.int64)
        _require_resolved(ticks, int(second / np.timedelta64(1, elapsed.unit)), name)
    return elapsed.to_numpy() / second


def _require_resolved(ticks: np.ndarray, ticks_per_unit: int, name: str) -> None:
    """Raise if dividing integers by ``ticks_per_unit`` in float64 would merge or distort them."""
    step = np.spacing(np.abs(ticks).max(initial=0) / ticks_per_unit) * ticks_per_unit
    if step <= (1 if ticks_per_unit == 1 else 1 / _FINEST_GAP):
        return
    gaps = np.diff(np.unique(ticks))
    if len(gaps) and (gaps.min() <= step or np.median(gaps) < _FINEST_GAP * step):
        raise ValueError(
            f"{name} has values only {gaps.min() / ticks_per_unit:g} apart, but so far from zero "
            f"float64 resolves steps of {step / ticks_per_unit:.2g}. Subtract the first value from "
            "all of them, or round them."
        )


def _require_kind(column: Column, expected: Column, name: str) -> None:
    """Numbers always serve, since a model holds its times as seconds."""
    if column.kind == "numbers" or (column.kind, expected.kind) == ("timedeltas", None):
        return
    if column.kind != expected.kind or (column.zone is None) != (expected.zone is None):
        raise TypeError(f"The model's inputs are {expected}, but {name} holds {column}.")
