"""Tensor routines: the hat's values and products, and differentiable factorisations."""
