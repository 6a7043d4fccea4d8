"""The form that branching works on: affine maps between layers of scalar nonlinear units.

Everywhere in this package a batch is the last axis, so that each layer is one contiguous block.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.branch.matrices import Matrix, compact, dense, nonzeros
from onnx_verify.ir import Function
from onnx_verify.ir.functions import RELU
from onnx_verify.spec.regions import Norm

INPUTS = -1
"""The source that stands for the inputs, each scaled to [-1, 1]. Source `k` is layer `k`."""

RELATIVE = 2.0**-39
"""Rounding of one sum, relative to the size of its terms: the worst case for 16,384 of them."""


@dataclass(eq=False)
class Form:
    """A batch of affine functions `Σ terms[source] · values[source] + constant`, one a column."""

    terms: dict[int, Array]
    constant: Array

    def add(self, source: int, term: Array) -> None:
        """Takes over `term`, and may write into it."""
        if source in self.terms:
            self.terms[source] += term
        else:
            self.terms[source] = term


@dataclass(frozen=True, eq=False)
class Affine:
    """The vector `Σ terms[source] @ values[source] + offset`.

    Attributes:
        size: Bounds the sum of the absolute values of the terms of each entry.
        noise: Bounds how far rounding has moved each entry from the graph's real value.
    """

    terms: dict[int, Matrix]
    offset: Array
    size: Array
    noise: Array

    @classmethod
    def constant(cls, values: Array) -> Self:
        return cls({}, values, np.abs(values), np.zeros_like(values))

    def __len__(self) -> int:
        return len(self.offset)

    @cached_property
    def allowance(self) -> Array:
        """The noise, plus the rounding of one more product or sum that uses each entry."""
        return np.asarray(self.noise + RELATIVE * self.size)

    def mapped(self, matrix: Matrix) -> "Affine":
        terms = {source: matrix @ term for source, term in self.terms.items()}
        terms = {source: compact(term) for source, term in terms.items() if nonzeros(term)}
        absolute = abs(matrix)
        return Affine(terms, matrix @ self.offset, absolute @ self.size, absolute @ self.allowance)

    def __add__(self, other: "Affine") -> "Affine":
        terms = self.terms | other.terms
        for source in self.terms.keys() & other.terms.keys():
            terms[source] = compact(self.terms[source] + other.terms[source])
        size, noise = self.size + other.size, self.allowance + other.allowance
        return Affine(terms, self.offset + other.offset, size, noise)

    def scaled(self, factor: float) -> "Affine":
        """Exact for a power of two."""
        terms = {source: factor * term for source, term in self.terms.items()}
        return Affine(
            terms, factor * self.offset, abs(factor) * self.size, abs(factor) * self.noise
        )

    def rows(self, index: Array) -> "Affine":
        terms = {source: term[index] for source, term in self.terms.items()}
        terms = {source: compact(term) for source, term in terms.items() if nonzeros(term)}
        return Affine(terms, self.offset[index], self.size[index], self.noise[index])

    @cached_property
    def single(self) -> "Affine":
        """In float32, for searches that are not trusted."""
        terms = {source: term.astype(np.float32) for source, term in self.terms.items()}
        return replace(self, terms=terms, offset=self.offset.astype(np.float32))

    @cached_property
    def _transposed(self) -> dict[int, Matrix]:
        return {source: term.T for source, term in self.terms.items()}

    def evaluate(self, values: dict[int, Array]) -> Array:
        products = [term @ values[source] for source, term in self.terms.items()]
        total = products.pop() if products else np.zeros((len(self), values[INPUTS].shape[1]))
        for product in products:
            total += product
        total += self.offset[:, None]
        return np.asarray(total)

    def weigh(self, weights: Array, form: Form) -> None:
        """Adds to each column of `form` the sum of the entries under that column's weights."""
        form.constant = form.constant + self.offset @ weights
        for source, term in self._transposed.items():
            form.add(source, term @ weights)

    def both_sides(self, index: Array) -> Form:
        """Forms below the entries `index`, followed by forms below their negatives."""
        terms = {}
        for source, term in self.terms.items():
            picked = dense(term[index]).T
            terms[source] = np.empty((len(picked), 2 * len(index)))
            terms[source][:, : len(index)] = picked
            np.negative(terms[source][:, : len(index)], out=terms[source][:, len(index) :])
        offset, allowance = self.offset[index], self.allowance[index]
        return Form(terms, np.concatenate([offset - allowance, -offset - allowance]))


@dataclass(frozen=True, eq=False)
class Layer:
    """The units `function(argument)`. `span` is their place among all units of the network."""

    function: Function
    argument: Affine
    span: slice

    @property
    def is_relu(self) -> bool:
        return self.function is RELU


@dataclass(frozen=True, eq=False)
class Ranges:
    """A batch of boxes of inputs, and of ranges of the units' arguments.

    An array with one column holds for the whole batch.
    """

    box_low: Array
    box_high: Array
    low: Array
    high: Array

    def columns(self, index: Array) -> "Ranges":
        parts = (self.box_low, self.box_high, self.low, self.high)
        return Ranges(*(columns(part, index) for part in parts))


def columns(array: Array, index: Array) -> Array:
    """The columns `index`, or the one column that they share."""
    return array if array.shape[1] == 1 else array.take(index, axis=1)


@dataclass(frozen=True, eq=False)
class Network:
    """Its inputs lie in the unit ball of `norm`, and within that in the boxes of its `Ranges`."""

    inputs: int
    norm: Norm = "inf"
    layers: tuple[Layer, ...] = ()

    @property
    def units(self) -> int:
        return self.layers[-1].span.stop if self.layers else 0

    def furthest(self, directions: Array) -> Array:
        """For each direction, the point of the unit ball that goes furthest along it."""
        if self.norm == "2":
            lengths = np.linalg.norm(directions, axis=0)
            return np.asarray(directions / np.where(lengths > 0, lengths, 1))
        steps = np.sign(directions)
        if self.norm == "1":
            steps *= np.arange(self.inputs)[:, None] == np.abs(directions).argmax(0)
        return np.asarray(steps)

    def sweep(self, points: Array, activate: Callable[[int, Array], Array]) -> dict[int, Array]:
        """The values of every source in float32, given `activate(layer number, arguments)`."""
        values = {INPUTS: points}
        for number, layer in enumerate(self.layers):
            values[number] = activate(number, layer.argument.single.evaluate(values))
        return values

    def evaluate(self, points: Array) -> dict[int, Array]:
        return self.sweep(points, lambda number, z: self.layers[number].function.value(z))

    @cached_property
    def relu_mask(self) -> Array:
        widths = [len(layer.argument) for layer in self.layers]
        return np.repeat(np.array([layer.is_relu for layer in self.layers], bool), widths)

    def settled_sides(self, ranges: Ranges) -> Array:
        """1 for a ReLU that the top of its range keeps off, -1 for one that the bottom keeps on."""
        sides = (ranges.high <= 0).astype(np.int8) - (ranges.low >= 0)
        return np.asarray(sides * self.relu_mask[:, None])
