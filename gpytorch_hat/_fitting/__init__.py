"""Type-II maximum likelihood that needs no starting values."""
