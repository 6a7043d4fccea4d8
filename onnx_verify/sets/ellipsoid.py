"""Ellipsoids round the rows of a set."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.errors import NoBound
from onnx_verify.sets.part import Part
from onnx_verify.sets.workers import Workers, piece_rows

_JITTER = 1e-11


@dataclass(frozen=True, eq=False)
class Ellipsoid:
    """For each row, the deviations `d` with `(x·d)² ≤ xᵀ S x` for all `x`; `S = mass * gram`.

    Let `d = Σ A_j ε_j` with `‖ε_j‖₂ ≤ 1`, which covers a box symbol and a block of any kind. For
    any weights `w_j > 0`, Cauchy–Schwarz gives `(Σ ‖A_jᵀx‖)² ≤ (Σ w_j)(Σ ‖A_jᵀx‖²/w_j)`. So
    `mass = Σ w_j` and `gram = Σ A_j A_jᵀ/w_j`, and both add up under a Minkowski sum. The weights
    `‖A_j‖_F` give the least trace.
    """

    mass: Array
    gram: Array

    @classmethod
    def of_matrix(cls, matrix: Array) -> "Ellipsoid":
        mass = np.sqrt(np.einsum("...ii->...", matrix))
        return cls(mass, matrix / np.where(mass > 0, mass, 1)[..., None, None])

    @classmethod
    def around(cls, part: Part, workers: Workers, scale: Array | None = None) -> "Ellipsoid":
        """Holds the part's deviation, each entry multiplied by `scale`."""
        part = part.by_rows(workers)
        *rows, width = part.shape
        span = part.span
        workers.require(32 * part.values[0].size * width)

        def term(piece: slice) -> Array:
            values = part.values[piece] if scale is None else part.values[piece] * scale
            squares = np.einsum("n...k,n...k->n...", values, values)
            weights = np.sqrt(squares.reshape(-1, span, *rows).sum(1))
            factors = np.where(weights > 0, weights, np.inf) ** -0.5
            scaled = np.moveaxis(values * np.repeat(factors, span, axis=0)[..., None], 0, -2)
            gram = (scaled.mT @ scaled).reshape(*rows, -1)
            return np.concatenate([weights.sum(0)[..., None], gram], axis=-1)

        step = max(piece_rows(part.shape, multiple_of=span), span * -(-2 * width // span))
        total = workers.total(len(part.values), step, term)
        return cls(total[..., 0], total[..., 1:].reshape(*rows, width, width))

    def __add__(self, other: "Ellipsoid") -> "Ellipsoid":
        return Ellipsoid(self.mass + other.mass, self.gram + other.gram)

    @cached_property
    def matrix(self) -> Array:
        return _finite(self.mass[..., None, None] * self.gram)

    @cached_property
    def root(self) -> Array:
        """`R` with `R Rᵀ ⪰ S`, so that `d = R z` for some `‖z‖₂ ≤ 1`."""
        scale = np.sqrt(np.einsum("...ii->...i", self.matrix))
        inverse = 1 / np.where(scale > 1e-150, scale, np.inf)
        correlation = self.matrix * inverse[..., None] * inverse[..., None, :]
        np.einsum("...ii->...i", correlation)[:] = 1 + _JITTER
        return np.asarray(scale[..., None] * np.linalg.cholesky(correlation))

    def longest(self) -> Array:
        """A bound on `‖d‖₂` for each row."""
        return _root_of_largest_eigenvalue(self.matrix)

    def largest_products(self, other: "Ellipsoid", workers: Workers) -> Array:
        """A bound on `|d[..., i, :] · e[..., j, :]|`, for `e` in `other`.

        With `d = R z`, the product is at most `sqrt(zᵀRᵀ S_e R z) ≤ sqrt(λmax(Rᵀ S_e R))`.
        """
        *batch, count, width, _ = self.matrix.shape
        roots = self.root.reshape(-1, 1, width, width)
        matrices = other.matrix.reshape(-1, *other.matrix.shape[-3:])

        def rows(piece: slice) -> Array:
            partners = matrices[np.arange(piece.start, piece.stop) // count]
            return _root_of_largest_eigenvalue(_finite(roots[piece].mT @ partners @ roots[piece]))

        step = max(1, min(piece_rows(matrices.shape[1:]), -(-len(roots) // 2)))
        return workers.fill(len(roots), matrices.shape[1:2], step, rows).reshape(*batch, count, -1)


def _finite(matrix: Array) -> Array:
    if not np.isfinite(matrix).all():
        raise NoBound("the bounds overflowed")
    return matrix


def _root_of_largest_eigenvalue(matrix: Array) -> Array:
    return np.asarray(np.sqrt(np.maximum(np.linalg.eigvalsh(matrix)[..., -1], 0) * (1 + _JITTER)))
