"""What the methods that work on `PolyZonotope` share."""

from abc import abstractmethod

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array, Shape
from onnx_verify.enclose.domain import Domain
from onnx_verify.enclose.elementwise import enclose_elementwise
from onnx_verify.enclose.interval import IntervalDomain
from onnx_verify.enclose.maps import LeftProduct
from onnx_verify.options import Options
from onnx_verify.sets import Interval, PolyZonotope, Symbols
from onnx_verify.sets.symbols import LinearMap, Source
from onnx_verify.spec.regions import Ball, Hull, Region, Slice


def linear_terms(a: PolyZonotope, b: PolyZonotope) -> list[tuple[LinearMap | None, PolyZonotope]]:
    """`δa·b0 + a0·δb`, for the rows of `a` against the rows of `b`."""
    if a.shape[-2:] == b.shape[-2:] == (1, 1):
        return [(ir.Scale(b.centre), a), (ir.Scale(a.centre), b)]
    return [(ir.Dense(b.centre.mT), a), (LeftProduct(a.centre, turned=True), b)]


class AffineDomain(Domain[PolyZonotope]):
    """Linear operations are exact. Interval arithmetic runs alongside, as each set's `limits`."""

    input_source: Source

    def __init__(self, graph: ir.Graph, options: Options) -> None:
        super().__init__(graph, options)
        self.table = Symbols(self.workers)
        self.intervals = IntervalDomain(graph, options)

    def start(self, region: Region) -> PolyZonotope:
        limits = Interval(*region.bounds())
        self._origin = region.middle()
        if isinstance(region, Ball):
            kind = "l1" if region.norm == "1" else "l2"
            x = PolyZonotope.box(self.table, self._origin, region.scale, kind)  # type: ignore[arg-type]
        elif isinstance(region, Slice):
            x = PolyZonotope.sliced(self.table, self._origin, region.scale, region.slab)
        elif isinstance(region, Hull):
            x = PolyZonotope.row_balls(self.table, self._origin, _corners(region), "simplex")
        else:
            x = PolyZonotope.box(self.table, self._origin, limits.padded_radius)
        self.input_source = next(step for step in self.table.tape if isinstance(step, Source))
        return x.within(limits)

    def shape(self, x: PolyZonotope) -> Shape:
        return x.shape

    def bounds(self, x: PolyZonotope) -> Interval:
        return x.bounds()

    def known_symbols(self, points: Array) -> dict[Source, Array]:
        """The values that a batch of inputs gives to symbols, `[points, symbols]` by source."""
        source = self.input_source
        if source.kind == "simplex" or source.slab:  # there, many symbols give one point
            return {}
        offsets = (points - self._origin).reshape(len(points), -1)
        return {source: offsets[:, source.entries] / source.radius}

    def bounds_at(self, x: PolyZonotope, points: Array) -> Interval:
        known = self.known_symbols(points)
        fixed, free = x.split(known)
        middle = np.broadcast_to(x.centre, (len(points), *x.shape))
        for part in fixed:
            middle = middle + part.evaluate(known[part.source])
        below, above = x.extent_of(free)
        return Interval.reaching(middle, below, above)

    def linear(self, operation: ir.Linear, x: PolyZonotope) -> PolyZonotope:
        return x.map(operation)

    def shift(self, offset: Array, x: PolyZonotope) -> PolyZonotope:
        return x.about(x.centre + offset)

    def add(self, *terms: PolyZonotope) -> PolyZonotope:
        centre = np.sum([x.centre for x in terms], axis=0)
        return PolyZonotope.combination(centre, [(None, x) for x in terms])

    def elementwise(self, function: ir.Function, x: PolyZonotope) -> PolyZonotope:
        return enclose_elementwise(function, x, x.bounds())

    def product(self, a: PolyZonotope, b: PolyZonotope) -> PolyZonotope:
        """`(a0 + δa)·(b0 + δb)` is exact but for `δa·δb`."""
        rest = self.product_of_deviations(a, b)
        centre = a.centre @ b.centre.mT + rest.centre
        return PolyZonotope.combination(centre, [*linear_terms(a, b), (None, rest)])

    @abstractmethod
    def product_of_deviations(self, a: PolyZonotope, b: PolyZonotope) -> PolyZonotope:
        """Encloses `δa[..., i, :] · δb[..., j, :]`."""

    def apply(self, operation: ir.Operation, *inputs: PolyZonotope) -> PolyZonotope:
        result = super().apply(operation, *inputs)
        # These rules have measured their input already; for the others it would cost a pass.
        measured = isinstance(operation, ir.Elementwise | ir.Product | ir.Softmax)
        ranges = [x.bounds() if measured or x.limits is None else x.limits for x in inputs]
        return result.within(self.intervals.apply(operation, *ranges))


def _corners(hull: Hull) -> Array:
    """`[*rows, width, choices]`: each choice less the mean, and zeros where a row has fewer."""
    corners = np.zeros((len(hull.choices), hull.shape[-1], max(map(len, hull.choices))))
    for row, choices in zip(corners, hull.choices, strict=True):
        row[:, : len(choices)] = (choices - choices.mean(0)).T
    return corners.reshape(*hull.shape, -1)
