"""The method `factored`: each product is one symbol that remembers its factors."""

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.enclose.affine import AffineDomain
from onnx_verify.enclose.attention import enclose_attention
from onnx_verify.enclose.normalise import enclose_normalise
from onnx_verify.enclose.rules import Rules
from onnx_verify.enclose.softmax import enclose_softmax
from onnx_verify.sets import PolyZonotope


class FactoredDomain(AffineDomain):
    rules = Rules()

    def elementwise(self, function: ir.Function, x: PolyZonotope) -> PolyZonotope:
        return self.rules.curve(function, x, x.bounds())

    def product_of_deviations(self, a: PolyZonotope, b: PolyZonotope) -> PolyZonotope:
        return self.rules.bilinear(a, b)

    def softmax(self, bias: Array, x: PolyZonotope) -> PolyZonotope:
        return enclose_softmax(self.rules, bias, x)

    def normalise(self, epsilon: float, x: PolyZonotope) -> PolyZonotope:
        return enclose_normalise(epsilon, x)

    def attention(
        self, bias: Array, q: PolyZonotope, k: PolyZonotope, v: PolyZonotope
    ) -> PolyZonotope:
        return enclose_attention(self.rules, bias, q, k, v)
