"""Passes over a range of fronts: towards the root to eliminate, and back to substitute.

Front ``f`` works in ``work[at[f]:]``; ``stack_layout`` keeps it clear of what is still needed.
"""

from typing import NamedTuple

from . import dense
from .dissection import Tree
from .fronts import Fronts
from .jit import Floats, Ints, routine


class Pivots(NamedTuple):
    """The Cholesky factor, front by front, in the form that ``dense`` describes."""

    factor: Floats
    scale: Floats
    factor_start: Ints
    scale_start: Ints


@routine
def stack_layout(second: Ints, forks: Ints, length: Ints, need: Ints, at: Ints) -> int:
    """Give each front ``length[f]`` of a stack, and return the stack's height.

    The two subtrees below a fork run at the same time, so they share nothing.
    """
    for f in range(len(second) - 1, -1, -1):
        need[f] = length[f]
        if second[f]:
            held = need[second[f]] if forks[f] else length[second[f]]
            need[f] += max(need[second[f]], held + need[f + 1])
            at[f + 1] = held
    at[0] = 0
    for f in range(len(second)):
        if second[f]:
            at[second[f]] = at[f] + length[f]
            at[f + 1] += at[second[f]]
    return need[0]


@routine
def factorize(
    first: int,
    stop: int,
    tree: Tree,
    fronts: Fronts,
    pivots: Pivots,
    work: Floats,
    at: Ints,
    weight: Floats,
) -> None:
    """Assemble each front from its edges or its children, and eliminate its pivots."""
    for f in range(stop - 1, first - 1, -1):
        front, size = work[at[f] :], fronts.size[f]
        ld = dense.padded(size)
        for i in range(ld):
            dense.clear(front[i * ld :], i + 1)
        for i in range(tree.edge_start[f], tree.edge_start[f + 1]):
            a, b = fronts.corners[2 * i], fronts.corners[2 * i + 1]
            front[max(a, b) * ld + min(a, b)] += weight[tree.edges[i]]
        for side in range(2 if tree.second[f] else 0):
            child = tree.second[f] if side else f + 1
            slot, child_ld = fronts.slot[fronts.start[child] :], dense.padded(fronts.size[child])
            for i in range(fronts.kept[child]):
                a, row = slot[i], work[at[child] + i * child_ld :]
                for j in range(i + 1):
                    front[max(a, slot[j]) * ld + min(a, slot[j])] += row[j]
        factor = pivots.factor[pivots.factor_start[f] :]
        scale = pivots.scale[pivots.scale_start[f] :]
        dense.eliminate(front, size, fronts.kept[f], fronts.passive[f], factor, scale)


@routine
def resistances(
    first: int,
    stop: int,
    tree: Tree,
    fronts: Fronts,
    pivots: Pivots,
    work: Floats,
    at: Ints,
    out: Floats,
) -> None:
    """Write the effective resistance across each edge to ``out`` (selected inversion)."""
    for f in range(first, stop):
        front, size, kept = work[at[f] :], fronts.size[f], fronts.kept[f]
        ld = dense.padded(size)
        if f:  # The caller has prepared the root.
            dense.clear(front, size * ld)
            parent, slot = tree.parent[f], fronts.slot[fronts.start[f] :]
            parent_ld = dense.padded(fronts.size[parent])
            for i in range(kept):
                row, source = front[i * ld :], work[at[parent] + slot[i] * parent_ld :]
                for j in range(kept):
                    row[j] = source[slot[j]]
        factor = pivots.factor[pivots.factor_start[f] :]
        scale = pivots.scale[pivots.scale_start[f] :]
        dense.extend_resistances(front, size, kept, fronts.passive[f], factor, scale)
        for i in range(tree.edge_start[f], tree.edge_start[f + 1]):
            out[tree.edges[i]] = front[fronts.corners[2 * i] * ld + fronts.corners[2 * i + 1]]


@routine
def substitute_up(
    first: int,
    stop: int,
    tree: Tree,
    fronts: Fronts,
    pivots: Pivots,
    work: Floats,
    at: Ints,
    values: Floats,
) -> None:
    """Apply the inverse of the factor to each row of ``values``, in place."""
    for f in range(stop - 1, first - 1, -1):
        size, kept, nodes = fronts.size[f], fronts.kept[f], fronts.nodes[fronts.start[f] :]
        ld = dense.padded(size)
        factor = pivots.factor[pivots.factor_start[f] :]
        scale = pivots.scale[pivots.scale_start[f] :]
        for c in range(len(values)):
            local = work[at[f] + c * ld :]
            dense.clear(local, ld)
            for side in range(2 if tree.second[f] else 0):
                child = tree.second[f] if side else f + 1
                source = work[at[child] + c * dense.padded(fronts.size[child]) :]
                for i in range(fronts.kept[child]):
                    local[fronts.slot[fronts.start[child] + i]] += source[i]
            for k in range(size - 1, kept - 1, -1):
                values[c, nodes[k]] = value = (values[c, nodes[k]] + local[k]) * scale[k - kept]
                dense.axpy(value, factor[(k - kept) * ld :], local, k)
            for k in range(0 if f else kept):
                values[c, nodes[k]] += local[k]


@routine
def substitute_down(
    first: int,
    stop: int,
    tree: Tree,
    fronts: Fronts,
    pivots: Pivots,
    work: Floats,
    at: Ints,
    values: Floats,
) -> None:
    """Apply the inverse of the transposed factor to each row of ``values``, in place."""
    for f in range(first, stop):
        size, kept, nodes = fronts.size[f], fronts.kept[f], fronts.nodes[fronts.start[f] :]
        ld = dense.padded(size)
        factor = pivots.factor[pivots.factor_start[f] :]
        scale = pivots.scale[pivots.scale_start[f] :]
        local = work[at[f] :]
        for c in range(len(values)):
            for k in range(size):
                local[k] = values[c, nodes[k]]
            for k in range(kept, size):
                inflow = dense.dot(factor[(k - kept) * ld :], local, k)
                values[c, nodes[k]] = local[k] = (local[k] + inflow) * scale[k - kept]
