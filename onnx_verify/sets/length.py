"""One row's deviation, and ellipsoids round it whose weights keep the longest axis short."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.sets.ellipsoid import finite, root_of_largest_eigenvalue


class RowGenerators(NamedTuple):
    """The vectors `Σ A_j ε_j` with `‖ε_j‖₂ ≤ 1`. Block `j` is the next `sizes[j]` of the rows."""

    generators: Array
    sizes: Array

    def scaled(self, factors: Array) -> "RowGenerators":
        """The vectors with each entry scaled, less the entries that become zero."""
        columns = np.flatnonzero(factors)
        return RowGenerators(self.restricted(columns).generators * factors[columns], self.sizes)

    def restricted(self, columns: Array) -> "RowGenerators":
        return RowGenerators(self.generators.take(columns, axis=1), self.sizes)

    def longest(self) -> float:
        """A bound on the length: that of each ball, plus that of the ellipsoid round the box."""
        balls = np.split(self.generators, np.cumsum(self.sizes)[:-1])
        box = self.generators[np.repeat(self.sizes == 1, self.sizes)]
        lengths = np.linalg.norm(box, axis=1, keepdims=True) + 1e-150
        pieces = [box * np.sqrt(lengths.sum() / lengths), *(g for g in balls if len(g) > 1)]
        grams = (g @ g.T if len(g) < g.shape[1] else g.T @ g for g in pieces if g.any())
        return sum(float(root_of_largest_eigenvalue(finite(gram))) for gram in grams)

    def ellipsoids(self) -> Iterator[Array]:
        """Matrices `S` as in `Ellipsoid`, which holds for any weights. The first has least trace.

        The longest axis is shortest for `w_j = ‖A_jᵀY‖`, where `Y` spans the directions in which
        the ellipsoid is longest. Each round is a step of power iteration on `Y`.
        """
        starts = np.cumsum(self.sizes) - self.sizes
        seen, directions = self.generators, None
        while True:
            weights = np.sqrt(np.add.reduceat(np.einsum("nk,nk->n", seen, seen), starts))
            weights += 1e-9 * weights.max() + 1e-150
            scaled = self.generators * np.repeat(weights**-0.5, self.sizes)[:, None]
            matrix = finite(weights.sum() * (scaled.T @ scaled))
            yield matrix
            step = matrix / (np.trace(matrix) + 1e-300)
            directions = step if directions is None else step @ directions
            directions = directions / (np.linalg.norm(directions) + 1e-300)
            seen = self.generators @ directions
