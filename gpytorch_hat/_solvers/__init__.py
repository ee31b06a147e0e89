"""Direct factorisations in float64, and the derivatives that flow through them.

``system`` differentiates any factor. ``dense`` makes one of a matrix and ``sparse`` of a
``structure``: by ``band`` for a short hat on the CPU, and otherwise by ``graph``, which rests on
``edges``, ``weights``, ``variance`` and a Laplacian from ``ragged`` (CPU) or ``padded`` (GPU).
"""
