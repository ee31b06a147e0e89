"""Numbers and times as people hold them, turned into float64 tensors."""

import warnings
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Series = Tensor | ArrayLike


class Clock(NamedTuple):
    """Marks inputs that were datetimes, which count seconds since 1970; in UTC if zoned."""

    zone: tzinfo | None

    def time(self, seconds: float) -> datetime:
        """Return the datetime that a number stands for, to the second."""
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=round(seconds))
        return moment.astimezone(self.zone) if self.zone else moment.replace(tzinfo=None)


def find_clock(values: Any) -> Clock | None:
    """Return the clock of datetimes, or None for anything else."""
    if isinstance(values, Tensor):
        return None
    dtype = getattr(values, "dtype", None)
    if dtype is not None and dtype.kind != "O":
        return Clock(getattr(dtype, "tz", None)) if dtype.kind == "M" else None
    first = next(np.asarray(values).flat, None)
    return (
        Clock(getattr(first, "tzinfo", None)) if isinstance(first, date | np.datetime64) else None
    )


def as_numbers(values: Any, name: str, clock: Clock | None = None) -> Tensor:
    """Convert to float64. Times become seconds, and missing values NaN.

    Datetimes must be like those of ``clock``, if there is one: with a time zone, or without.
    """
    if isinstance(values, Tensor):
        return torch.atleast_1d(values.double())
    try:
        own, mask = find_clock(values), getattr(values, "recordmask", False)
        if own and clock and (own.zone is None) != (clock.zone is None):
            raise ValueError(f"the model's time zone is {clock.zone}, but theirs is {own.zone}")
        if own:
            with warnings.catch_warnings():  # NumPy converts to UTC, and warns that it does.
                warnings.filterwarnings("ignore", "no explicit representation of timezones")
                values = np.asarray(values, dtype="datetime64[us]") - np.datetime64(0, "s")
        if np.asarray(values).dtype.kind == "m":
            values = np.asarray(values) / np.timedelta64(1, "s")
        numbers = np.where(mask, np.nan, np.asarray(values, dtype=np.float64))
        return torch.from_numpy(np.ascontiguousarray(numbers))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must hold numbers or datetimes, as from `pandas.to_datetime`: {error}"
        ) from error


def as_periods(periods: Any, x: Series) -> list[float]:
    """Convert periods to the unit that ``as_numbers`` gives ``x``."""
    items = list(periods) if np.ndim(periods) else [periods]
    are_times = [isinstance(item, timedelta | np.timedelta64) for item in items]
    has_times = not isinstance(x, Tensor) and (
        bool(find_clock(x)) or np.asarray(x).dtype.kind == "m"
    )
    if any(is_time != has_times for is_time in are_times):
        raise TypeError(
            "periods must be timedeltas if x holds times, and numbers if it holds numbers."
        )
    return as_numbers(
        np.array(items, "timedelta64[us]" if has_times else float), "periods"
    ).tolist()
