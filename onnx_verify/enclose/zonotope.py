"""The methods `zonotope` and `zonotope-precise`: DeepT's multi-norm zonotopes."""

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.enclose.affine import AffineDomain
from onnx_verify.enclose.maps import RowUpdate
from onnx_verify.enclose.normalise import enclose_normalise
from onnx_verify.enclose.zonotope_products import dual_norm_range, precise_range
from onnx_verify.enclose.zonotope_reduction import reduce_order
from onnx_verify.enclose.zonotope_softmax import softmax_line, sum_to_one
from onnx_verify.options import Options
from onnx_verify.sets import Interval, PolyZonotope
from onnx_verify.sets.poly_zonotope import RowFactors as RowFactors


class ZonotopeDomain(AffineDomain):
    """Each product of deviations becomes an error symbol that remembers nothing."""

    default_g_max = 14_000  # DeepT's

    def __init__(self, graph: ir.Graph, options: Options) -> None:
        super().__init__(graph, options)
        self._precise = options.method == "zonotope-precise"
        self._layers_left = sum(isinstance(node.operation, ir.Attention) for node in graph.nodes)

    def product_of_deviations(self, a: PolyZonotope, b: PolyZonotope) -> PolyZonotope:
        rest = precise_range(a, b) if self._precise else dual_norm_range(a, b)
        return PolyZonotope.box(self.table, rest.middle, rest.radius)

    def softmax(self, bias: Array, x: PolyZonotope) -> PolyZonotope:
        def image(matrix: Array, centre: Array) -> PolyZonotope:
            operation = ir.Dense(matrix) if matrix.ndim == 2 else RowFactors(matrix.mT)
            return PolyZonotope.combination(centre, [(operation, x)])

        def deviations(matrix: Array) -> Interval:
            return image(matrix, np.zeros(x.shape)).deviations()

        line = softmax_line(bias, x.centre, deviations, self.workers)
        weights = image(line.slopes, line.centre).widened(line.error).within(line.limits)
        if not self.options.softmax_sum:
            return weights
        shares = sum_to_one(line)
        centre = line.centre - shares * (line.centre.sum(-1, keepdims=True) - 1)
        update = RowUpdate(np.ones(x.shape), shares)
        return PolyZonotope.combination(centre, [(update, weights)]).within(weights.bounds())

    def normalise(self, epsilon: float, x: PolyZonotope) -> PolyZonotope:
        """Both papers leave the division out of layer norm, so this is the rule of `factored`."""
        return enclose_normalise(epsilon, x)

    def apply(self, operation: ir.Operation, *inputs: PolyZonotope) -> PolyZonotope:
        if isinstance(operation, ir.Attention):
            self._layers_left -= 1
            self._precise |= self.options.precise_last and not self._layers_left
        result = super().apply(operation, *inputs)
        if isinstance(operation, ir.Add):  # a residual connection
            most = self.options.g_max or max(self.default_g_max, 2 * result.centre.size)
            return reduce_order(result, most)
        return result
