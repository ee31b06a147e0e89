"""The graph solver, for any sum of hats, Brownian motions and features, on any device."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from .._elimination.graph import Edges, Graph, assemble
from .._elimination.laplacian import eliminate_graph
from .._tensors import chunk_size
from .brownian_edges import border_edges, indices, lay_out_terms, window_shape
from .covariance import Covariance, Features
from .factor import Factor, Gradients
from .graph_variance import are_variances_accurate, posterior_covariance, posterior_variances
from .woodbury import WeightPosterior, feature_gradients


class GraphFactor(Factor):
    """``C = terms + features + diag(noise)``, for sorted inputs and one batch dimension.

    With ``S`` the terms and noise, the features enter by Woodbury's identity:
    ``C^-1 = S^-1 - S^-1 U A U^T S^-1``, where ``A`` is the posterior covariance of their weights.
    """

    name = "graph"
    solves_per_inversion = 32  # Its variances come from another, larger graph.
    _by_term: tuple[Tensor, list[Tensor]] | None = None

    def __init__(self, covariance: Covariance) -> None:
        assert covariance.noise is not None
        self._noise, self.size = covariance.noise, covariance.noise.size(1)
        self._features = covariance.features or Features.none(covariance.noise)
        self._covariance = replace(covariance, features=self._features)
        # A private autograd graph carries derivatives from the edges' weights to these leaves.
        with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
            self._leaves = {
                name: tensor.detach().requires_grad_()
                for name, tensor in covariance.tensors().items()
                if tensor.is_floating_point()
            }
            self._graph = self._assemble(covariance.with_tensors(self._leaves))
        self._laplacian = eliminate_graph(self._graph)
        self._weights = WeightPosterior(self._features.covariance, self._laplacian.gram)
        self.logdet = self._laplacian.logdet + self._weights.logdet

    def _assemble(self, covariance: Covariance) -> Graph:
        """Return the covariance graph: the noise's edges, the terms', and last the features'."""
        k, terms = indices(self._noise), lay_out_terms(covariance.terms)
        parts = [Edges(k, k + 1, self._leaves["noise"], k), *(term.covariance() for term in terms)]
        if covariance.features:
            parts.append(border_edges(covariance.features, (k, k + 1), self.size))
        return assemble(parts, *window_shape(terms, self._noise), self.size, self._features.rank)

    def solve(self, rhs: Tensor) -> Tensor:
        # The Laplacian is the covariance of first differences, so they are taken twice.
        n, rows = self.size, rhs.mT
        values = rows.new_zeros(*rows.shape[:2], n + 1 + self._graph.border)
        values[..., :n] = rows
        values[..., 1 : n + 1] -= rows
        self._laplacian.substitute(values, upward=True)
        values[..., n] = 0
        if self._graph.border:
            values[..., n + 1 :] = -self._weights.apply(values[..., n + 1 :])
        self._laplacian.substitute(values, upward=False)
        return (values[..., :n] - values[..., 1 : n + 1]).mT

    def gradients(
        self, logdet_weight: Tensor | None, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        graph, weight = self._graph, logdet_weight
        if weight is None:
            by_weight = torch.zeros_like(graph.weight)
        else:
            by_weight = self._laplacian.resistances(self._weights.covariance).mul_(weight[:, None])
        if left.size(-1):
            self._add_bilinear_slopes(by_weight, left.mT, right.mT)

        outputs, slopes = [graph.weight], [by_weight]
        if self._features.rank:
            outputs += [self._leaves["features.values"], self._leaves["features.covariance"]]
            slopes += feature_gradients(self._features, self._weights, weight, left, right)
        wanted = [self._leaves[name] for name in needed]
        found = torch.autograd.grad(outputs, wanted, slopes, True, allow_unused=True)
        return {name: each for name, each in zip(needed, found, strict=True) if each is not None}

    def _add_bilinear_slopes(self, by_weight: Tensor, left: Tensor, right: Tensor) -> None:
        """Add the derivative of ``sum_c left[c] S right[c]`` by each weight in ``S``."""
        count = by_weight.size(1) - 2 * self._features.columns[0].numel()
        # An edge is shared by the observations between its ends, so each vector enters by its sums.
        sums = [torch.nn.functional.pad(rows, (1, 0)).cumsum(2) for rows in (left, right)]
        fields = self._graph.head, self._graph.tail, by_weight
        chunks = (field[:, None, :count].split(chunk_size(left), 2) for field in fields)
        for *ends, out in zip(*chunks, strict=True):
            head, tail = (end.long().expand(-1, left.size(1), -1) for end in ends)
            u, v = (each.gather(2, tail).sub_(each.gather(2, head)) for each in sums)
            out += u.mul_(v).sum(1, keepdim=True)

    @cached_property
    def can_invert_selectively(self) -> bool:
        return are_variances_accurate(self._covariance.terms, self._features, self._noise)

    def selected_variances(self, points: Covariance, term: int | None) -> Tensor:
        features = self._with_posterior(points)
        if not points.terms:
            return features.variances(features.covariance)
        x = points.terms[0].x
        if term is None:
            return posterior_variances(self._covariance, x, features)[-1]
        # One pass gives every term, and the others are usually wanted next.
        if self._by_term is None or not torch.equal(self._by_term[0], x):
            self._by_term = x.clone(), posterior_variances(self._covariance, x, features)
        return self._by_term[1][term]

    def selected_covariance(self, points: Covariance) -> Tensor | None:
        if not points.terms:
            return None
        return posterior_covariance(
            self._covariance, points.terms[0].x, self._with_posterior(points)
        )

    @property
    def weight_covariance(self) -> Tensor:
        return self._weights.covariance

    def _with_posterior(self, points: Covariance) -> Features:
        """Return the points' features, with the posterior covariance of their weights."""
        features, own = points.features, self._features
        if features is None:  # One term was asked for, or there are no features.
            zeros = own.values.new_zeros(*points.terms[0].x.shape, own.width)
            features = Features(zeros.long(), zeros, own.covariance)
        return replace(features, covariance=self._weights.covariance)
