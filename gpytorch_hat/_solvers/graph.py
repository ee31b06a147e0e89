"""The solver for any sum of hats, Brownian motions and features, on any device."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from .._linalg import host
from .edges import Edges, assemble, border_edges, indices
from .laplacian import factorize
from .motions import motions, sweep_shape
from .structure import Features, Structure
from .variance import can_sweep, posterior_variances
from .weights import WeightPosterior


class GraphSolver:
    """``C = terms + features + diag(noise)`` for sorted inputs. Vectors are ``(members, c, n)``.

    With ``S`` the terms and noise, the features enter by Woodbury's identity:
    ``C^-1 = S^-1 - S^-1 U A U^T S^-1``, where ``A`` is the posterior covariance of their weights.
    """

    def __init__(self, structure: Structure, noise: Tensor) -> None:
        self._structure, self._noise, self._n = structure, noise, noise.size(1)
        # Autograd carries derivatives from the weights to the sources.
        with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
            self._leaves = [source.detach().requires_grad_() for source in structure.sources(noise)]
            terms, features = structure.rebuild(structure.features.columns, self._leaves[1:])
            k, laid_out = indices(noise), motions(terms)
            parts = [Edges(k, k + 1, self._leaves[0], k), *(term.covariance() for term in laid_out)]
            parts += [border_edges(features, (k, k + 1), self._n)] if features.rank else []
            self._graph = assemble(parts, *sweep_shape(laid_out, noise), self._n, features.rank)
        self._ordinary = self._graph.weight.size(1) - 2 * features.columns[0].numel()
        self._laplacian = factorize(self._graph)
        self._weights = WeightPosterior(structure.features.covariance, self._laplacian.gram)
        self.logdet = self._laplacian.logdet + self._weights.logdet

    @cached_property
    def can_sweep(self) -> bool:
        """Whether ``variances`` is accurate."""
        return can_sweep(self._structure, self._noise)

    def solve(self, rhs: Tensor) -> Tensor:
        """Return ``C^-1 v`` for each row ``v``."""
        n = self._n
        values = rhs.new_zeros(*rhs.shape[:2], n + 1 + self._graph.border)
        values[..., :n] = rhs
        values[..., 1 : n + 1] -= rhs
        self._laplacian.substitute(values, upward=True)
        values[..., n] = 0
        if self._graph.border:
            values[..., n + 1 :] = -self._weights.apply(values[..., n + 1 :])
        self._laplacian.substitute(values, upward=False)
        return values[..., :n] - values[..., 1 : n + 1]

    def gradients(
        self, logdet_weight: Tensor, left: Tensor, right: Tensor, needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """Differentiate ``logdet_weight * logdet + sum_c left[c] C right[c]`` by the sources."""
        graph, features, weight = self._graph, self._structure.features, logdet_weight[:, None]
        with_logdet = bool(logdet_weight.any())
        if with_logdet:
            by_weight = self._laplacian.resistances(self._weights.covariance).mul_(weight)
        else:
            by_weight = torch.zeros_like(graph.weight)
        # An edge is shared by the observations between its ends, so each vector enters by its sums.
        sums = [torch.nn.functional.pad(rows, (1, 0)).cumsum(2) for rows in (left, right)]
        step = host.chunk(left)
        table = (
            t[:, None, : self._ordinary].split(step, 2) for t in (graph.head, graph.tail, by_weight)
        )
        for *ends, out in zip(*table, strict=True):
            head, tail = (end.long().expand(-1, left.size(1), -1) for end in ends)
            u, v = (each.gather(2, tail).sub_(each.gather(2, head)) for each in sums)
            out += u.mul_(v).sum(1, keepdim=True)

        outputs, slopes = [graph.weight], [by_weight]
        if features.rank:
            loads = [features.contract(rows.mT) for rows in (left, right)]
            by_covariance = loads[0] @ loads[1].mT
            if with_logdet:
                by_covariance.addcmul_(self._weights.logdet_gradient(), weight[..., None])
            by_left, by_right = (
                (features.pick(features.covariance @ load) * rows.mT.unsqueeze(-2)).sum(-1)
                for load, rows in zip(loads, (right, left), strict=True)
            )
            outputs += self._leaves[1:3]
            slopes += [by_left + by_right, by_covariance]
        wanted = [leaf for leaf, is_needed in zip(self._leaves, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(outputs, wanted, slopes, True, allow_unused=True))
        return [next(found) if is_needed else None for is_needed in needed]

    def variances(self, queries: Tensor, features: Features, term: int | None) -> Tensor:
        """Return posterior variances at sorted queries, of the sum or of one term."""
        features = features._replace(covariance=self._weights.covariance)
        return posterior_variances(self._structure, self._noise, queries, features, term)
