"""Direct factorisations in float64, and the derivatives that flow through them.

``system`` differentiates any factor. ``dense`` makes one of a matrix and ``sparse`` of a
``structure``: by ``band`` for a short hat on the CPU, and otherwise by ``graph``, which rests on
``motions`` for its ``edges``, on ``weights`` and ``variance``, and on a ``laplacian``. Only the
last differs by device: ``ragged`` serves the CPU, and ``padded``, with its ``groups``, a GPU.
"""
