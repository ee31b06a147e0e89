"""How routines are compiled and run."""

import contextlib
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from .simd import LANES

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]


# Routines write into arrays that the caller allocates. NumPy asks for huge pages where
# Numba does not, and without Numba's runtime (`_nrt`) a call counts no references.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

_TASKS_PER_THREAD = 4
_WORTH_THREADS = (
    60_000  # Entries in a batch, below which starting threads costs more than it saves.
)

# Numba keys its cache on a routine's name and own file, but routines inline code from this folder.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:12]


def routine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls: cached on disk, and free of the GIL."""
    if numba.config.DISABLE_JIT:
        raise NotImplementedError(
            "NUMBA_DISABLE_JIT is not supported: the sparse solvers use vector instructions that "
            "exist only in compiled code. Unset it."
        )
    function.__qualname__ += f"_{_VERSION}"
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # Nowhere is writable, so each process compiles.
        compiled.enable_caching()
    return cast(Function, compiled)


def subroutine[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile a function that only compiled code calls."""
    options |= {"no_cpython_wrapper": True, "forceinline": True, **_OPTIONS}
    return cast(Function, numba.njit(**options)(function))


def summing_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a subroutine whose sums may be taken in any order, so that they are vectorised."""
    return subroutine(function, fastmath={"reassoc", "nsz", "contract"})


def in_threads[Result](
    function: Callable[..., Result], threads: int, *arguments: Any
) -> list[Result]:
    """Map a function that spends its time in routines over sequences of arguments."""
    if min(threads, len(arguments[0])) <= 1:
        return list(map(function, *arguments))
    calls = list(zip(*arguments, strict=True))
    step = max(1, len(calls) // (_TASKS_PER_THREAD * threads))

    def run(first: int) -> list[Result]:
        return [function(*call) for call in calls[first : first + step]]

    with ThreadPoolExecutor(threads) as pool:
        return [each for task in pool.map(run, range(0, len(calls), step)) for each in task]


def each_member[Result](function: Callable[..., Result], *arguments: Any) -> list[Result]:
    """Map a function over the members of a batch, on as many threads as torch may use."""
    size = max((each.size for each in arguments if isinstance(each, np.ndarray)), default=0)
    threads = torch.get_num_threads() if size >= _WORTH_THREADS else 1
    return in_threads(function, threads, *arguments)


def aligned(length: int) -> Floats:
    """Allocate an array that starts on a cache line."""
    raw = np.empty(length + LANES)
    return raw[-(raw.ctypes.data // raw.itemsize) % LANES :][:length]
