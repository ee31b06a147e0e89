"""Cuts sorted times into stretches, within which fading can be undone without overflow."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_LARGEST_EXPONENT = 450.0
_FOREVER = 1e250


class Stretch(NamedTuple):
    """Some rows, and the times between which they lie. A long gap is a stretch without rows."""

    rows: slice
    start: float
    stop: float


def cut_stretches(times: Tensor, rates: Tensor, most_rows: int) -> list[Stretch]:
    """Return stretches that follow one another and cover all time."""
    x, fastest = times.numpy(force=True), rates.max().item()
    longest = _LARGEST_EXPONENT / fastest if fastest else _FOREVER / 2
    stretches, first, start = [], 0, -_FOREVER
    while first < len(x):
        last = min(int(x.searchsorted(start + longest, "right")), first + most_rows)
        stop = float(x[max(last - 1, first)])
        stretches.append(Stretch(slice(first, last), start, stop))
        first, start = last, stop
    return [*stretches, Stretch(slice(first, first), start, _FOREVER)]


def share_out(times: Tensor, stretches: list[Stretch], right: bool = False) -> list[slice]:
    """Return each stretch's share of other sorted times; with ``right``, a tie is the later's."""
    stops = [stretch.stop for stretch in stretches]
    ends = np.searchsorted(times.numpy(force=True), stops, "left" if right else "right").tolist()
    return list(map(slice, [0, *ends], ends))


def fade(elapsed: Tensor, rates: Tensor) -> Tensor:
    """Return the share of each feature that is left after each time, as ``(times, rates)``."""
    return torch.exp(-elapsed.unsqueeze(-1) * rates)
