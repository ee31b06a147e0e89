"""Compiled routines on NumPy arrays. Importing these modules imports Numba.

``simd`` and ``dense`` do arithmetic on small blocks, and ``band`` factorises a short hat with them.
For any graph on a cylinder, ``dissection`` and ``fronts`` plan an elimination, ``sweeps`` carries
it out, and ``schedule`` shares both among threads.
"""
