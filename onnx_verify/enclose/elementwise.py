"""Elementwise functions: a line, and one defined symbol for what it leaves."""

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.enclose.remainder import chord_slope, remainder_range
from onnx_verify.errors import NoBound
from onnx_verify.sets import Interval, PolyZonotope
from onnx_verify.sets.symbols import Remainder


def enclose_elementwise(
    function: ir.Function, x: PolyZonotope, ranges: Interval, slope: Array | None = None
) -> PolyZonotope:
    """Encloses `f(x)`, given `ranges` that hold the true values of `x`.

    For any slope, `f(x) = slope * x + g(x)`. The first term is exact, and `g` lies in its exact
    range, which becomes one symbol. The chord's slope, the default, makes that range least for a
    convex or concave `f`.
    """
    if not ranges.is_finite():
        raise NoBound("the bounds overflowed")
    if not function.defined(*ranges).all():
        raise NoBound(f"the input of {function.name} may leave its domain")
    if slope is None:
        slope = chord_slope(function, *ranges)
    rest = remainder_range(function, slope, *ranges)
    centre = slope * x.centre + rest.middle
    error = PolyZonotope.box(x.table, np.zeros(x.shape), rest.radius)
    entries = np.flatnonzero(rest.radius)
    arrays = (x.centre, ranges.low, ranges.high, slope, centre, rest.radius)
    error.defined_as(Remainder(x.step, function, entries, *(a.flat[entries] for a in arrays)))
    return PolyZonotope.combination(centre, [(ir.Scale(slope), x), (None, error)])
