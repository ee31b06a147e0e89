"""The package's warnings and errors: checks on input, and refusals of what would not fit."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

# What an evaluation raises when its hyperparameters, not its data, are at fault.
BAD_HYPERPARAMETERS = (NanError, NotPSDError)
FEWER_KNOTS = "Give the season fewer `knots`."
_ALWAYS_FITS = 2**26  # Bytes below which the system is not asked.
_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# For each version of control groups: the folder, the limit, the usage, and the reclaimable part.
_VERSION_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
_VERSION_2 = "", "memory.max", "memory.current", "inactive_file"


class DeformationWarning(UserWarning):
    """The posterior returns to the prior between observations, or is about to."""


def require_finite(values: Tensor, name: str, advice: str = "") -> None:
    """Raise a ``ValueError`` that names the first entry of ``values`` that is NaN or infinite."""
    values = values.detach()
    if values.sum().isfinite():
        return
    bad = (~values.isfinite()).nonzero()
    if len(bad):
        first = tuple(bad[0].tolist())
        raise ValueError(
            f"{name} must be finite, but {len(bad)} of {values.numel()} entries are not; "
            f"the first is {values[first].item()} at index {first}. {advice}".rstrip()
        )


def require_finite_mean(mean: Tensor) -> None:
    """Raise a ``NanError``, which blames the hyperparameters, unless a prior mean is finite."""
    if not mean.isfinite().all():
        raise NanError("The prior mean is not finite; has the optimiser diverged?")


def require_target_vector(targets: Tensor, count: int) -> None:
    """Raise a ``ValueError`` for targets that GPyTorch would broadcast to ``count`` series."""
    if targets.size(-1) != count:
        raise ValueError(
            f"There are {count} inputs, but the targets have shape {tuple(targets.shape)}, not "
            f"(..., {count}). Squeeze a column: GPyTorch takes it for a batch of constant series."
        )


def require_knots(knots: int | None) -> None:
    """Raise unless a season can have so many knots."""
    if knots is not None and (knots < 2 or knots != int(knots)):
        raise ValueError(f"knots must be a whole number of at least 2, but got {knots}.")


def require_float64(device: torch.device) -> None:
    """Raise a ``TypeError`` for a device that cannot hold float64, such as Apple's MPS."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        raise TypeError(
            f"The device {device} has no float64, which the exact solvers and the bounds need even "
            "in a float32 model. Keep the model and its data on the CPU; `model.cpu()` brings "
            "back any part of your own that has moved."
        ) from None


def singular_error() -> NotPSDError:
    """Return the error for a matrix that no solver could factorise."""
    return NotPSDError(
        "The covariance matrix is singular. Repeated inputs need noise, and variances must be "
        "positive: add noise, or merge the repeats."
    )


def require_memory(size: float, device: torch.device, what: str, advice: str) -> None:
    """Raise a ``MemoryError`` unless ``size`` bytes are free. An accelerator refuses by itself."""
    if size > _ALWAYS_FITS and device.type == "cpu" and size > (available := available_memory()):
        raise MemoryError(
            f"{what} needs about {size / 1e9:,.1f} GB, but {available / 1e9:,.1f} GB are "
            f"available. {advice}"
        )


def available_memory() -> int:
    """Return the bytes that the host, any ``ulimit`` and any container still allow this process."""
    room = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        room += [*_room_under_ulimits(), *_room_in_control_groups()]
    return max(0, min(room))


def _room_under_ulimits() -> Iterator[int]:
    process = psutil.Process()
    usage = process.memory_info()
    for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
        limit, _ = process.rlimit(resource)
        if limit != psutil.RLIM_INFINITY:
            yield limit - used


def _room_in_control_groups() -> Iterator[int]:
    """Yield the room in this process's group and in each group above it that has a limit."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        folder, limit, usage, reclaimable = _VERSION_1 if controllers else _VERSION_2
        own = Path(path.lstrip("/"))
        for group in (_GROUPS / folder / each for each in (own, *own.parents)):
            # A container shows only some of the groups, and a limit may be "max".
            with contextlib.suppress(OSError, ValueError):
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield room + int(counts.get(reclaimable, 0))


def require_dense_memory(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, copies: int, advice: str
) -> None:
    """Raise a ``MemoryError`` unless so many copies of a matrix fit."""
    size = shape.numel() * dtype.itemsize
    sides = " x ".join(f"{side:,}" for side in shape)
    what = f"Working with a dense {sides} matrix of {size / 1e9:,.1f} GB"
    require_memory(size * copies, device, what, advice)
