"""Which fronts of a tree may be worked on at the same time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .dissection import Tree
from .jit import in_threads

_EDGES_PER_THREAD = 12_000  # With fewer, starting a thread costs more than it saves.


class Schedule:
    """Waves of independent ranges of fronts, from the root down.

    ``forks`` marks the fronts whose two subtrees may run at the same time; the
    others are in ``subtrees``.
    """

    def __init__(self, tree: Tree, threads: int) -> None:
        self.threads = max(1, min(threads, len(tree.edges) // _EDGES_PER_THREAD))
        self.forks = np.zeros(len(tree.second), np.int8)
        self._waves: list[list[tuple[int, int]]] = []
        largest = 1.15 * len(tree.second) / self.threads
        subtrees, level = [], [(0, len(tree.second))]
        while level:
            subtrees += [span for span in level if span[1] - span[0] <= largest]
            level = [span for span in level if span[1] - span[0] > largest]
            self._waves += [[(first, first + 1) for first, _ in level]] if level else []
            self.forks[[first for first, _ in level]] = 1
            level = [
                child
                for first, stop in level
                for child in ((first + 1, int(tree.second[first])), (int(tree.second[first]), stop))
            ]
        self.subtrees = sorted(subtrees, key=lambda span: span[0] - span[1])
        self._waves.append(self.subtrees)

    def run(self, sweep: Callable[[int, int], Any], upward: bool) -> None:
        """Call ``sweep(first, stop)`` on every range, children before parents or after."""
        for wave in reversed(self._waves) if upward else self._waves:
            in_threads(sweep, self.threads, *zip(*wave, strict=True))
