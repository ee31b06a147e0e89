"""The dense work on the CPU: front by front, each at its own size, by compiled sweeps."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._errors import require_memory
from .cpu_routines import (
    Pivots,
    eliminate_fronts,
    selected_inversion,
    stack_layout,
    substitute_backward,
    substitute_forward,
)
from .graph import MEMORY_ADVICE, Graph
from .jit import Floats, Ints, aligned, each_member
from .plan import Plan, plan_elimination
from .simd import LANES


class CpuLaplacian:
    """A ``Laplacian`` whose results do not depend on the number of threads, to the last bit."""

    def __init__(self, graph: Graph) -> None:
        weight, ground, border = graph.weight.detach(), graph.ground, graph.border
        threads = torch.get_num_threads() // len(weight)
        arrays = (each.numpy() for each in (graph.head, graph.tail, graph.event, graph.reach))

        def plan(head: Ints, tail: Ints, event: Ints, reach: Ints) -> Plan:
            return plan_elimination(
                head, tail, event, reach, ground, border, graph.cut_size, threads
            )

        plans = each_member(plan, *arrays)
        self._members, self._shape = [_Member(plan, ground) for plan in plans], weight.shape
        require_memory(
            sum(member.memory for member in self._members),
            weight.device,
            "The sparse factorisation",
            MEMORY_ADVICE,
        )
        scale, gram = np.empty((len(plans), ground)), np.zeros((len(plans), border, border))
        each_member(_Member.factorize, self._members, weight.numpy(), scale, gram)
        self.logdet, self.gram = -2 * torch.from_numpy(scale).log().sum(1), torch.from_numpy(gram)

    def substitute(self, values: Tensor, upward: bool) -> None:
        each_member(_Member.substitute, self._members, values.numpy(), [upward] * len(values))

    def resistances(self, a: Tensor) -> Tensor:
        out = np.empty(self._shape)
        each_member(_Member.resistances, self._members, a.numpy(), out)
        return torch.from_numpy(out)


class _Member:
    def __init__(self, plan: Plan, ground: int) -> None:
        self._plan, fronts = plan, plan.fronts
        self._ld = (fronts.size + LANES - 1) & -LANES
        self._counts = fronts.size - fronts.kept
        self._lengths = self._counts * self._ld
        self.memory = 8 * (int(self._lengths.sum()) + 6 * int(self._ld.max()) ** 2)
        columns = fronts.nodes[fronts.start[0] :][: fronts.border[0]] - ground - 1
        self._border = np.ix_(columns, columns)

    def factorize(self, weight: Floats, scale: Floats, gram: Floats) -> None:
        starts = (lengths.cumsum() - lengths for lengths in (self._lengths, self._counts))
        self._pivots = Pivots(aligned(self._lengths.sum()), scale, *starts)
        work, at = self._workspace(self._ld**2)
        self._sweep(eliminate_fronts, work, at, weight, upward=True)
        if gram.size:
            lower = np.tril(self._root(work))
            gram[self._border] = lower + np.tril(lower, -1).T

    def substitute(self, values: Floats, upward: bool) -> None:
        sweep = substitute_forward if upward else substitute_backward
        self._sweep(sweep, *self._workspace(self._ld * len(values)), values, upward)

    def resistances(self, a: Floats, out: Floats) -> None:
        work, at = self._workspace(self._ld**2)
        work[: self._ld[0] ** 2] = 0.0
        self._root(work)[:] = 2 * a[self._border]
        self._sweep(selected_inversion, work, at, out, upward=False)

    def _root(self, work: Floats) -> Floats:
        """Return the block of the root's front that joins its border nodes."""
        count = self._plan.fronts.border[0]
        return work[: count * self._ld[0]].reshape(count, self._ld[0])[:, :count]

    def _workspace(self, lengths: Ints) -> tuple[Floats, Ints]:
        need, at = np.empty((2, len(lengths)), np.int64)
        tree, _, schedule = self._plan
        return aligned(stack_layout(tree.second, schedule.forks, lengths, need, at)), at

    def _sweep(
        self, sweep: Callable[..., None], work: Floats, at: Ints, data: Floats, upward: bool
    ) -> None:
        tree, fronts, schedule = self._plan
        schedule.run(lambda *span: sweep(*span, tree, fronts, self._pivots, work, at, data), upward)
