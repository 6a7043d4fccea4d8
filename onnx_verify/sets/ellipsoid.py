"""Ellipsoids round the rows of a set."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.errors import NoBound
from onnx_verify.sets.interval import Interval
from onnx_verify.sets.part import Part
from onnx_verify.sets.workers import Workers, piece_rows

_JITTER = 1e-11
_EIGENVALUE_WORK = 1e9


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
        mass = np.sqrt(np.maximum(np.einsum("...ii->...", matrix), 0))
        return cls(mass, matrix / np.where(mass > 0, mass, 1)[..., None, None])

    @classmethod
    def around(cls, part: Part, workers: Workers, scale: Array | None = None) -> "Ellipsoid":
        """Holds the part's deviation, each entry multiplied by `scale`."""
        part = part.by_rows(workers)
        *rows, width = part.shape
        span = part.span
        workers.require(32 * part.values[0].size * width)
        flat = part.values.reshape(len(part.values), -1, width)
        scales = None if scale is None else scale.reshape(-1, width)
        masses, grams = np.zeros(flat.shape[1]), np.zeros((flat.shape[1], width, width))

        def add(slots: slice, block: slice) -> None:
            values = flat[slots, block] if scales is None else flat[slots, block] * scales[block]
            squares = np.einsum("n...k,n...k->n...", values, values)
            weights = np.sqrt(squares.reshape(-1, span, squares.shape[1]).sum(1))
            factors = np.where(weights > 0, weights, np.inf) ** -0.5
            values = values * np.repeat(factors, span, axis=0)[..., None]
            masses[block] += weights.sum(0)
            grams[block] += np.moveaxis(values, 0, -1) @ np.moveaxis(values, 0, -2)

        def work(blocks: Iterator[slice]) -> None:
            for block in blocks:
                for start in range(0, len(part.values), step):
                    workers.options.check_deadline()
                    add(slice(start, start + step), block)

        step = span * -(-max(128, 2 * width) // span)
        in_cache = piece_rows((min(step, len(part.values)), width))
        workers.lanes(len(masses), min(in_cache, -(-len(masses) // 2)), work)
        return cls(masses.reshape(rows), grams.reshape(*rows, width, width))

    def __add__(self, other: "Ellipsoid") -> "Ellipsoid":
        return Ellipsoid(self.mass + other.mass, self.gram + other.gram)

    @cached_property
    def matrix(self) -> Array:
        return finite(self.mass[..., None, None] * self.gram)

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
        return root_of_largest_eigenvalue(self.matrix)

    def range_of_halves_product(self) -> Interval:
        """For each row `d = (a, b)`, the range of `a · b`.

        With `d = R z` that is the quadratic form of the symmetric part of `R_aᵀR_b`, on the ball.
        """
        first, second = np.split(self.root, 2, axis=-2)
        form = finite(first.mT @ second)
        values = np.linalg.eigvalsh(form + form.mT) / 2
        slack = _JITTER * np.abs(form).sum((-1, -2))
        return Interval(
            np.minimum(values[..., 0], 0) - slack, np.maximum(values[..., -1], 0) + slack
        )

    def largest_products(self, other: "Ellipsoid", workers: Workers) -> Array:
        """A bound on `|d[..., i, :] · e[..., j, :]|`, for `e` in `other`.

        With `d = R z`, the product is at most `sqrt(zᵀRᵀ S_e R z) ≤ sqrt(λmax(Rᵀ S_e R))`.
        Where there are too many pairs, the trace stands in for the largest eigenvalue.
        """
        *batch, count, width, _ = self.matrix.shape
        if self.mass.size * other.mass.shape[-1] * width**3 > _EIGENVALUE_WORK:
            flat = [m.reshape(*m.shape[:-2], -1) for m in (self.matrix, other.matrix)]
            slack = _JITTER * (np.abs(flat[0]) @ np.abs(flat[1]).mT)
            return np.asarray(np.sqrt(flat[0] @ flat[1].mT + slack))
        roots = self.root.reshape(-1, 1, width, width)
        matrices = other.matrix.reshape(-1, *other.matrix.shape[-3:])

        def rows(piece: slice) -> Array:
            partners = matrices[np.arange(piece.start, piece.stop) // count]
            return root_of_largest_eigenvalue(finite(roots[piece].mT @ partners @ roots[piece]))

        step = max(1, min(piece_rows(matrices.shape[1:]), -(-len(roots) // 2)))
        return workers.fill(len(roots), matrices.shape[1:2], step, rows).reshape(*batch, count, -1)


def finite(matrix: Array) -> Array:
    if not np.isfinite(matrix).all():
        raise NoBound("the bounds overflowed")
    return matrix


def root_of_largest_eigenvalue(matrix: Array) -> Array:
    return np.asarray(np.sqrt(np.maximum(np.linalg.eigvalsh(matrix)[..., -1], 0) * (1 + _JITTER)))
