"""The two nonlinear steps from which softmax, attention and layer norm are built."""

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.enclose.elementwise import enclose_elementwise
from onnx_verify.sets import Interval, PolyZonotope
from onnx_verify.sets.symbols import Bilinear


class Rules:
    def curve(
        self, function: ir.Function, x: PolyZonotope, ranges: Interval, slope: Array | None = None
    ) -> PolyZonotope:
        return enclose_elementwise(function, x, ranges, slope)

    def bilinear(self, a: PolyZonotope, b: PolyZonotope) -> PolyZonotope:
        """One symbol for each `δa[..., i, :] · δb[..., j, :]`, which remembers both factors.

        Its radius is the smaller of `Σ_k radius(δa_k) radius(δb_k)` and the ellipsoids' bound.
        """
        radius = a.radius() @ b.radius().mT
        if a.shape[-1] > 1 and radius.any():
            by_ellipsoids = a.ellipsoid().largest_products(b.ellipsoid(), a.table.workers)
            radius = np.minimum(radius, by_ellipsoids)
        error = PolyZonotope.box(a.table, np.zeros(radius.shape), radius)
        return error.defined_as(Bilinear(a.step, b.step, radius))
