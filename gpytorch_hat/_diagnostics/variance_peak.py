"""Searches for the largest ratio of posterior to prior variance.

A search is a generator: it yields points of shape ``(m, d)`` and is sent their ratios. That
lets the members of a batch share each prediction. The first ``SAMPLE`` points that a search
yields are spread evenly over its region.
"""

from collections.abc import Generator, Sequence
from typing import Literal

import torch
from torch import Tensor

from .._kernels.gaps import Line

SAMPLE = 256
_REFINED, _FEW_REFINED = 300, 32  # Gaps that are searched in full.
_NEIGHBOURHOODS = (2, 6, 20, 100)  # Gaps to either side, over which inputs may be sparse.

# How the worst gaps are found: from the inputs alone, from the variance at every midpoint, or, if
# that would take a solve each, at the midpoints of the widest. "once" stops at those, for a
# kernel without kinks whose every pass is costly.
Ranking = Literal["inputs", "midpoints", "widest", "once"]

PeakSearch = Generator[Tensor, Tensor, None]


def search_line(
    line: Line, box: Tensor, lengthscales: Sequence[float], ranking: Ranking
) -> PeakSearch:
    """Search the gaps in ``box`` that are not outages: an even sample, and the worst in full.

    Under hats the variance is a quadratic between the points ``x_k`` and ``x_k +- l``, so
    three values on each such piece give its exact peak.
    """
    points = torch.cat([box[0], line.points, box[1]]).clamp(*box)
    inside = ~torch.nn.functional.pad(line.is_outage, (1, 1)) & (points.diff() > 0)
    starts, widths = points[:-1][inside], points.diff()[inside]
    if not len(starts):
        starts, widths = box[0], box[1] - box[0]
    sample, owner = even_sample(starts, widths, SAMPLE)

    ends = torch.cat([box, line.outages.view(-1, 1)]).flatten()
    ends = ends[(ends >= box[0]) & (ends <= box[1])]
    first = torch.cat([sample, ends[:SAMPLE] if ranking == "widest" else ends])
    if ranking == "inputs":
        worst = _sparsest(starts, widths)
    else:
        if ranking != "midpoints":
            widest = torch.cat([_largest(widths, SAMPLE), owner]).unique()
            starts, widths = starts[widest], widths[widest]
        ratios = yield torch.cat([first, starts + widths / 2])[:, None]
        if ranking == "once":
            return
        count = _FEW_REFINED if ranking == "widest" else _REFINED
        worst, first = _largest(ratios[len(first) :], count).sort().values, first[:0]

    starts, stops = starts[worst], starts[worst] + widths[worst]
    if lengthscales:
        shifts = [sign * length for length in lengthscales for sign in (-1, 1)]
        kinks = torch.cat([_between(line.points, starts - s, stops - s) + s for s in shifts])
        kinks = kinks[:: 1 + len(kinks) // (4 * SAMPLE)] if ranking == "widest" else kinks
    else:
        kinks = torch.cat([starts.lerp(stops, share) for share in (0.25, 0.5, 0.75)])
    edges = torch.cat([starts, stops, kinks]).unique()
    middles = (edges[:-1] + edges[1:]) / 2
    pieces = _within(middles, starts, stops).nonzero()[:, 0]
    ratios = (yield torch.cat([first, edges, middles[pieces]])[:, None])[len(first) :]

    left, right, centre = ratios[pieces], ratios[pieces + 1], ratios[len(edges) :]
    slope, bend = (right - left) / 2, (2 * centre - left - right).clamp_min(1e-300)
    shift = slope.clamp(-bend, bend) / bend  # The parabola's peak, from -1 to 1.
    best = _largest(centre + slope * shift - bend * shift**2 / 2, 2)
    peaks = middles[pieces] + shift * edges.diff()[pieces] / 2
    yield torch.cat([peaks[best], edges[:1]])[:, None]


def search_box(x: Tensor, box: Tensor) -> PeakSearch:
    """Search a box: an even sample and some corners, then ever closer around the worst points.

    A column of ``x`` that lies wholly on the box's two faces is an indicator, and stays on them.
    """
    is_indicator = ((x == box[0]) | (x == box[1])).all(0) & (len(x) > 2)

    def locate(shares: Tensor) -> Tensor:
        return box[0].lerp(box[1], torch.where(is_indicator, shares.round(), shares))

    with torch.device("cpu"):
        random = torch.Generator().manual_seed(0)
        even = torch.quasirandom.SobolEngine(x.size(-1), True, seed=0).draw(SAMPLE)
        points = torch.cat([even, even[:64].round().unique(dim=0)]).to(box)
        steps = torch.randn(4, 16, 8, x.size(-1), generator=random).to(box)
    ratios = yield locate(points)
    for radius, step in zip((0.2, 0.06, 0.02, 0.005), steps, strict=True):
        centres = points[_largest(ratios, 8)]
        points = torch.cat([centres, *(centres + radius * step).clamp(0, 1)])
        ratios = yield locate(points)


def even_sample(starts: Tensor, widths: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Spread points evenly over some intervals; also return the interval of each."""
    # Golden-ratio steps cannot fall in step with a regular grid.
    steps, reached = torch.arange(1, count + 1, device=starts.device).double(), widths.cumsum(0)
    along = (steps * (5**0.5 - 1) / 2) % 1 * reached[-1]
    owner = torch.searchsorted(reached[:-1], along)
    return starts[owner] + along - reached[owner] + widths[owner], owner


def _sparsest(starts: Tensor, widths: Tensor) -> Tensor:
    """Return, in order, the gaps around which the inputs are sparsest on each of some scales."""
    count = len(widths)
    if count <= _REFINED:
        return torch.arange(count, device=widths.device)
    # On a grid all gaps are alike, and the variance is largest near the ends.
    tilt = 1 + 1e-6 * (torch.arange(count, device=widths.device).double() / count - 0.5).abs()
    found = [_largest(widths * tilt, _REFINED // 2)]
    for k in _NEIGHBOURHOODS:
        spans = (starts[2 * k :] - starts[: -2 * k]) * tilt[k:-k]
        found.append(k + _largest(spans, _REFINED // 2 // len(_NEIGHBOURHOODS)))
    return torch.cat(found).unique()


def _between(points: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    """Return the sorted ``points`` that lie in any of some intervals."""
    first, last = (torch.searchsorted(points, ends) for ends in (starts, stops))
    counts = last - first
    offsets = (last - counts.cumsum(0)).repeat_interleave(counts)
    return points[offsets + torch.arange(len(offsets), device=points.device)]


def _largest(values: Tensor, count: int) -> Tensor:
    return values.topk(min(count, len(values)), sorted=False).indices


def _within(values: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    before = torch.searchsorted(starts, values) - 1
    return (before >= 0) & (values < stops[before])
