"""The direct sparse solver, on NumPy arrays. Importing this package imports Numba.

From the bottom up: ``simd`` and ``dense`` do arithmetic on small dense blocks,
``dissection`` and ``fronts`` plan an elimination, ``sweeps`` carries it out,
``laplacian`` joins those into a solver for any graph on a cylinder, and
``graphs`` and ``factor`` apply it to the hat kernel.
"""
