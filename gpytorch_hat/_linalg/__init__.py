"""Tensor routines: the values of the kernels, and their products and draws in linear time."""
