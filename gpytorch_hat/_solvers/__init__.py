"""Direct factorisations in float64. ``choose`` turns a ``Covariance`` into a ``Factor``."""
