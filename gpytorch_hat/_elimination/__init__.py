"""Multifrontal Cholesky factorisation of graph Laplacians. Importing it imports Numba."""
