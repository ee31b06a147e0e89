"""When compiled code is worth waiting for.

Compiling takes about ten seconds, once for an installation. Small problems do without it, on the
solvers in plain torch, until they have lost about half that time. So a short job never waits for
the compiler, and a long one takes little longer than if it had.
"""

import functools
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.extending import is_jitted
from torch import Tensor

_PATIENCE = 5.0  # Seconds. The time is estimated, so that a run can be repeated to the last bit.
_SECONDS_PER_CALL, _SECONDS_PER_ROW = 0.006, 4e-6
_LONGEST_SERIES, _MOST_ROWS = 10_000, 100_000

_lost = 0.0


def is_due(routine: Any, rows: Tensor) -> bool:
    """Whether to run a routine for ``(members, n)`` rows, even if it must be compiled first."""
    is_large = rows.size(1) > _LONGEST_SERIES or rows.numel() > _MOST_ROWS
    return bool(routine.signatures) or is_large or _lost > _PATIENCE or _is_cached(routine)


def note_delay(rows: Tensor, weight: float = 1.0) -> None:
    """Count the time that a factorisation loses for want of compiled code."""
    global _lost
    _lost += _SECONDS_PER_CALL + _SECONDS_PER_ROW * rows.numel() * weight


@functools.cache
def _is_cached(routine: Any) -> bool:
    folder = routine.stats.cache_path
    return bool(folder) and any(Path(folder).glob(f"*.{routine.py_func.__qualname__}-*.nbi"))


@functools.cache
def interpreted(routine: Any) -> Callable[..., Any]:
    """Return a routine as plain Python, which calls its subroutines likewise."""
    function = routine.py_func
    names = {k: v.py_func if is_jitted(v) else v for k, v in function.__globals__.items()}
    return types.FunctionType(function.__code__, names)
