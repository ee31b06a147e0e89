"""Kernels, their bounds, and the prediction strategy that keeps them exact."""
