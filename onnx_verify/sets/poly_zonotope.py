"""The set type of the `factored` and zonotope methods."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnx_verify.arrays import Array, Shape
from onnx_verify.errors import NoBound
from onnx_verify.sets.ellipsoid import Ellipsoid
from onnx_verify.sets.interval import Interval
from onnx_verify.sets.part import Part, combine
from onnx_verify.sets.symbols import Combination, Definition, Kind, LinearMap, Source, Step, Symbols


@dataclass(frozen=True, eq=False)
class RowFactors:
    """Maps one ball for each row to that row: `factors` is `[*rows, width, block]`."""

    factors: Array
    reach = "row"

    def output_shape(self, *shapes: Shape) -> Shape:
        return self.factors.shape[:-1]

    def apply(self, x: Array) -> Array:
        return np.moveaxis(np.moveaxis(x, 0, -2) @ self.factors.mT, -2, 0)

    def transpose(self, y: Array, shape: Shape) -> Array:
        return np.moveaxis(np.moveaxis(y, 0, -2) @ self.factors, -2, 0)


@dataclass(frozen=True, eq=False)
class PolyZonotope:
    """The tensors `centre + Σ g_j ε_j`, over symbols that the whole query shares.

    Attributes:
        parts: The generators `g_j`, one part for each source of symbols.
        step: The deviation `Σ g_j ε_j` on the tape.
        limits: Bounds known by other means, which the true values also obey.
    """

    table: Symbols
    centre: Array
    parts: tuple[Part, ...]
    step: Step
    limits: Interval | None = None

    @classmethod
    def box(
        cls, table: Symbols, centre: Array, radius: Array, kind: Kind = "box"
    ) -> "PolyZonotope":
        """Fresh symbols, one for each entry whose radius is not zero: boxed, or in one ball."""
        if not (np.isfinite(radius).all() and np.isfinite(centre).all()):
            raise NoBound("the bounds overflowed")
        entries = np.flatnonzero(radius)
        block = 1 if kind == "box" else max(1, len(entries))
        source = Source(centre.shape, entries, radius.flat[entries], kind, block)
        table.tape.append(source)
        return cls(table, centre, (Part.diagonal(source),) if len(entries) else (), source)

    @classmethod
    def row_balls(
        cls, table: Symbols, centre: Array, factors: Array, kind: Kind = "l2"
    ) -> "PolyZonotope":
        """Fresh symbols: row `r` deviates by `factors[r] @ z`, with `z` in a ball of its own."""
        if not (np.isfinite(factors).all() and np.isfinite(centre).all()):
            raise NoBound("the bounds overflowed")
        block = factors.shape[-1]
        moving = factors.any((-1, -2))
        symbols = np.arange(moving.sum() * block).reshape(-1, block)
        entries = (np.flatnonzero(moving)[:, None] * block + np.arange(block)).ravel()
        source = Source((*centre.shape[:-1], block), entries, np.ones(len(entries)), kind, block)
        step = Combination(centre.shape, ((RowFactors(factors), source),))  # type: ignore[arg-type]
        table.tape += [source, step]
        groups = np.where(moving, np.cumsum(moving).reshape(moving.shape) - 1, -1)
        owner = np.broadcast_to(groups[..., None], centre.shape) if len(symbols) > 1 else None
        values = table.workers.zeros((block, *centre.shape))
        values[:] = np.moveaxis(factors, -1, 0)
        parts = (Part(source, values, symbols, owner),) if len(symbols) else ()
        return cls(table, centre, parts, step)

    @classmethod
    def combination(
        cls, centre: Array, terms: Sequence[tuple[LinearMap | None, "PolyZonotope"]]
    ) -> "PolyZonotope":
        """`centre + Σ operation(deviation of x)`, exactly, in one pass. None is the identity."""
        table = terms[0][1].table
        by_source: dict[Source, list[tuple[LinearMap | None, Part]]] = defaultdict(list)
        for operation, x in terms:
            for part in x.parts:
                by_source[part.source].append((operation, part))
        parts = (combine(group, centre.shape, table.workers) for group in by_source.values())
        step = Combination(centre.shape, tuple((operation, x.step) for operation, x in terms))
        table.tape.append(step)
        return cls(table, centre, tuple(part for part in parts if part), step)

    @property
    def shape(self) -> Shape:
        return self.centre.shape

    @property
    def symbol_count(self) -> int:
        return sum(len(part.present) for part in self.parts)

    def map(self, operation: LinearMap) -> "PolyZonotope":
        return self.combination(operation.apply(self.centre[None])[0], [(operation, self)])

    def __add__(self, other: "PolyZonotope") -> "PolyZonotope":
        return self.combination(self.centre + other.centre, [(None, self), (None, other)])

    def about(self, centre: Array) -> "PolyZonotope":
        """The same deviation from another centre."""
        return replace(self, centre=np.broadcast_to(centre, self.shape), limits=None)

    def within(self, limits: Interval) -> "PolyZonotope":
        return replace(self, limits=limits if self.limits is None else limits.meet(self.limits))

    def widened(self, radius: Array) -> "PolyZonotope":
        """Plus an independent error for each entry."""
        return self + self.box(self.table, np.zeros(self.shape), radius)

    def defined_as(self, definition: Definition) -> "PolyZonotope":
        """Records what this set's deviation stands for."""
        self.table.definitions[self.step] = definition
        return self

    def split(self, sources: Collection[Source]) -> tuple[tuple[Part, ...], tuple[Part, ...]]:
        """The parts of these sources, and the others."""
        inside = tuple(part for part in self.parts if part.source in sources)
        return inside, tuple(part for part in self.parts if part.source not in sources)

    def extent_of(self, parts: Sequence[Part]) -> Array:
        """`[2, *shape]`: how far these parts can move each entry down and up."""
        return sum((p.extent(self.table.workers) for p in parts), np.zeros((2, *self.shape)))

    def ellipsoid_of(self, parts: Sequence[Part], scale: Array | None = None) -> Ellipsoid:
        *rows, width = self.shape
        nothing = Ellipsoid(np.zeros(rows), np.zeros((*rows, width, width)))
        return sum((Ellipsoid.around(part, self.table.workers, scale) for part in parts), nothing)

    @cached_property
    def extent(self) -> Array:
        return self.extent_of(self.parts)

    def radius(self) -> Array:
        """A bound on each entry's distance from the centre."""
        return self.deviations().magnitude

    def deviations(self) -> Interval:
        own = Interval(-self.extent[0], self.extent[1])
        if self.limits is None:
            return own
        return own.meet(Interval(self.limits.low - self.centre, self.limits.high - self.centre))

    def bounds(self) -> Interval:
        own = Interval(self.centre - self.extent[0], self.centre + self.extent[1])
        return own if self.limits is None else own.meet(self.limits)

    def ellipsoid(self, scale: Array | None = None) -> Ellipsoid:
        """For each row, an ellipsoid round `scale * deviation`."""
        return self.ellipsoid_of(self.parts, scale)
