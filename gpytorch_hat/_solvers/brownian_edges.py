"""The terms of a covariance as edges of a graph, for sorted inputs of shape ``(members, n)``.

Each term is made of the increments of a Brownian motion ``W``, and has two graphs.

In the *covariance* graph, node ``k`` is the gap before observation ``k`` and node ``n`` the ground.
An increment that observations ``i`` to ``j - 1`` share is an edge ``(i, j)`` that weighs its
variance. The Laplacian is then the covariance of the observations' first differences.

In its dual, the *precision* graph, the nodes are values of ``W`` and an increment conducts one over
its variance. The term's value at an input is the difference across a pair of nodes, its *chord*.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._elimination.compiling import is_due
from .._elimination.graph import Edges
from .._tensors import support_edge
from .band_routines import find_windows, merge_events
from .covariance import Features, HatTerm, WienerTerm

_LENGTH_ROUNDING = 2e-14  # Relative; a lengthscale has been through a constraint and back.

Pair = tuple[Tensor, Tensor]


def border_edges(features: Features, chord: Pair, ground: int) -> Edges:
    """Return edges that hold row ``k`` of ``U`` at one end of a chord, negated at the other."""
    weight = torch.stack([features.values, -features.values], 1)
    head = torch.stack(chord, -2).unsqueeze(-1)
    return Edges(
        head, ground + 1 + features.columns[:, None], weight, indices(weight[:, 0])[:, None]
    )


def indices(rows: Tensor) -> Tensor:
    """Number the observations, which run along the second dimension."""
    return torch.arange(rows.size(1), dtype=torch.int32, device=rows.device)


class HatEdges:
    """``(W(x + l) - W(x)) / sqrt(l)``: observation ``k`` enters at ``x[k]`` and leaves ``l`` later.

    Each of those ``2 n`` events starts an increment, which ends at the next.
    """

    def __init__(self, x: Tensor, length: Tensor, scale: Tensor, leads: bool) -> None:
        self._other = count_windows(x.detach(), length.detach())
        self.reach, self.leads = self._other[:, 1], leads
        n, k = x.size(1), indices(x)
        # Whether the next event is the following observation's, of the same kind.
        self._follows = torch.ones_like(self._other, dtype=torch.bool)
        torch.eq(self._other[..., 1:], self._other[..., :-1], out=self._follows[..., :-1])
        self._follows[:, 0, -1] = False
        self._next = torch.where(self._follows, (k + 1).clamp_max(n - 1), self._other)
        self._x, self._length, self._scale = x, length, scale
        self._variance = _Increments.apply(x, length, scale, self._next, self._follows)
        self._events = torch.stack([k, k + n])
        self._beside = self._events if leads else torch.stack([k.expand_as(x), self.reach - 1], 1)
        self.node_count, self.chord = 2 * n, (k, k + n)

    def covariance(self) -> Edges:
        return Edges(self._events[0] + 1, self._other, self._variance, self._beside)

    def path(self) -> Edges:
        """Return the edges from each value of ``W`` to the next, each weighing its variance."""
        side = self._events - self._events[0]
        tail = self._next + torch.where(self._follows, side, side.flip(0))
        return Edges(self._events, tail, self._variance, self._beside)

    def rounding(self) -> Tensor:
        """Return the variance by which each step of the path may be off, as inputs are rounded."""
        x, length = self._x.unsqueeze(1), self._length.unsqueeze(1)
        share = 4 * torch.finfo(x.dtype).eps * x.abs() / length
        return (share + _LENGTH_ROUNDING) * self._scale.unsqueeze(1)

    def cut_size(self) -> Tensor:
        """Return how many observations the window holds, on average."""
        return (self.reach - self._events[0]).double().mean(-1, keepdim=True)

    def step_variance(self) -> Tensor:
        """Return the variance that ``W`` gains from one observation to the next, roughly."""
        return self._scale / self.cut_size()


class _Increments(torch.autograd.Function):
    """The variance of each increment of a hat. Autograd's own rule makes many more copies."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, length: Tensor, scale: Tensor, to: Tensor, follows: Tensor
    ) -> Tensor:
        # Lengths come from differences of inputs, since x + l would round.
        apart = x.gather(1, to.flatten(1).long()).view_as(to).sub_(x[:, None]).div_(length[:, None])
        crossing = (~follows).to(torch.int8)
        crossing[:, 1].neg_()
        variance = (apart + crossing).clamp_max_(1).mul_(scale[:, None])
        ctx.save_for_backward(length, scale, to, apart, variance)
        return variance

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        length, scale, to, apart, variance = ctx.saved_tensors
        by_apart, by_variance = (
            (slope.flatten(1)[:, None] @ t.flatten(1)[..., None])[:, 0] for t in (apart, variance)
        )
        by_x = None
        if ctx.needs_input_grad[0]:
            by_x = (
                (-slope.sum(1)).scatter_add_(1, to.flatten(1).long(), slope.flatten(1))
                * scale
                / length
            )
        return by_x, -by_apart * scale / length, by_variance / scale, None, None


class WienerEdges:
    """Brownian motion from an origin. Each step is shared by the observations beyond it."""

    def __init__(self, x: Tensor, origin: Tensor, scale: Tensor) -> None:
        self._k, self._before = indices(x), x < origin
        inner = torch.where(
            self._before,
            torch.cat([x[:, 1:], origin], 1).minimum(origin),
            torch.cat([origin, x[:, :-1]], 1),
        )
        inner = torch.where(~self._before & (inner < origin), origin, inner)
        self._variance = scale * torch.where(self._before, inner - x, x - inner)
        self.node_count = x.size(1) + 1
        self.chord = self._before.sum(-1, keepdim=True).expand_as(x), self._k + ~self._before

    def covariance(self) -> Edges:
        k, before = self._k, self._before
        return Edges(k * ~before, torch.where(before, k + 1, len(k)), self._variance, k)

    def path(self) -> Edges:
        return Edges(self._k, self._k + 1, self._variance, self._k)

    def rounding(self) -> Tensor:
        return torch.zeros_like(self._variance)

    def cut_size(self) -> Tensor:
        return torch.zeros_like(self._variance[:, :1])

    def step_variance(self) -> Tensor:
        return self._variance[:, 1:].mean(-1, keepdim=True)


def lay_out_terms(terms: Sequence[HatTerm | WienerTerm]) -> list[HatEdges | WienerEdges]:
    """Turn each term into edges. The longest hat leads: its window shapes the dissection."""
    hats = [term for term in terms if isinstance(term, HatTerm)]
    if len(hats) > 1:
        hats = [max(hats, key=lambda hat: hat.lengthscale.detach().log().sum().item())]
    return [
        HatEdges(term.x, term.lengthscale[:, None], term.scale[:, None], leads=term is hats[0])
        if isinstance(term, HatTerm)
        else WienerEdges(term.x, term.origin[:, None], term.scale[:, None])
        for term in terms
    ]


def window_shape(terms: list[HatEdges | WienerEdges], rows: Tensor) -> tuple[Tensor, float]:
    """Return a graph's ``reach`` and ``cut_size``, given an entry for each observation."""
    lead = next((term for term in terms if isinstance(term, HatEdges) and term.leads), None)
    reach = lead.reach if lead else (indices(rows) + 1).repeat(len(rows), 1)
    return reach, 1 + sum(term.cut_size().mean().item() for term in terms if term is not lead)


def count_windows(x: Tensor, length: Tensor) -> Tensor:
    """Return ``find_windows`` of each member, as ``(members, 2, n)``."""
    x = x.contiguous()
    if x.is_cpu and is_due(merge_events, x):
        counts = map(find_windows, x.numpy(), length[:, 0].tolist())
        return torch.stack([torch.from_numpy(member) for member in counts])
    reach = torch.searchsorted(x, support_edge(x, length), right=True, out_int32=True)
    k = indices(x).repeat(len(x), 1)
    return torch.stack([torch.searchsorted(reach, k, right=True, out_int32=True), reach], 1)
