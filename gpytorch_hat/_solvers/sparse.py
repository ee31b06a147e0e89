"""The factor of a structured covariance, for inputs in any order and batches of any shape."""

from collections.abc import Sequence

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from .._linalg.batches import whole_rows
from .._linalg.prefix import sorting
from .._memory import require_memory
from .structure import Features, Structure
from .system import SINGULAR

_BYTES_PER_ROW = 160  # For each term, before either solver knows the size of its factor.


class SparseFactor:
    """``structure + diag(noise)``. Its solver sees one batch dimension and sorted inputs."""

    def __init__(self, structure: Structure, noise: Tensor) -> None:
        # Small problems never import Numba.
        from .band import BandSolver
        from .graph import GraphSolver

        size = _BYTES_PER_ROW * noise.numel() * max(1, len(structure.terms))
        what = f"Solving for {noise.numel():,} observations"
        require_memory(size, noise.device, what, "Fit fewer at a time.")
        self._batch = noise.shape[:-1]
        self._order = order = sorting(self._flat(structure.x))
        # For each of the structure's sources, whether it has an entry for each observation.
        self._by_row = [True, True, False, *[True, False, False] * len(structure.terms)]
        noise, *others = (
            _arrange(self._flat(source), order if by_row else None)
            for source, by_row in zip(structure.sources(noise), self._by_row, strict=True)
        )
        structure = structure.rebuild(
            _arrange(self._flat(structure.features.columns), order), others
        )
        self._solver = BandSolver.attempt(structure, noise) or GraphSolver(structure, noise)
        self.logdet = self._solver.logdet.view(self._batch)
        if not self.logdet.isfinite().all():
            raise NotPSDError(SINGULAR)

    @property
    def can_sweep(self) -> bool:
        """Whether ``variances`` is accurate; a sum with next to no noise needs solves."""
        return self._solver.can_sweep

    def solve(self, rhs: Tensor) -> Tensor:
        return self._batched(_restore(self._solver.solve(self._rows(rhs)).mT, self._order))

    def gradients(
        self, logdet_weight: Tensor, left: Tensor, right: Tensor, needed: Sequence[bool]
    ) -> list[Tensor | None]:
        rows = self._rows(left), self._rows(right)
        found = self._solver.gradients(self._flat(logdet_weight), *rows, needed)
        return [
            None if each is None else self._batched(_restore(each, self._order if by_row else None))
            for each, by_row in zip(found, self._by_row, strict=True)
        ]

    def variances(self, queries: Tensor, features: Features, term: int | None) -> Tensor:
        """Return posterior variances: of the sum, given the queries' features, or of one term."""
        order = sorting(self._flat(queries))
        queries, columns, values = (
            _arrange(self._flat(t), order) for t in (queries, *features[:2])
        )
        found = self._solver.variances(
            queries, Features(columns, values, features.covariance), term
        )
        return self._batched(_restore(found, order))

    def _rows(self, columns: Tensor) -> Tensor:
        return _arrange(self._flat(columns), self._order).mT

    def _flat(self, tensor: Tensor) -> Tensor:
        return tensor.detach().reshape(self._batch.numel(), *tensor.shape[len(self._batch) :])

    def _batched(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self._batch + tensor.shape[1:])


def _arrange(values: Tensor, order: Tensor | None) -> Tensor:
    return values if order is None else values.gather(1, whole_rows(order, values))


def _restore(values: Tensor, order: Tensor | None) -> Tensor:
    if order is None:
        return values
    return torch.empty_like(values).scatter_(1, whole_rows(order, values), values)
