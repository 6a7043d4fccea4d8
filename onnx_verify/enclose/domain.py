"""What a method must offer: one rule for each operation of the IR."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array, Shape
from onnx_verify.ir.functions import RELU
from onnx_verify.options import Options
from onnx_verify.sets import Interval, Workers
from onnx_verify.spec.regions import Region

Enclosure = TypeVar("Enclosure")


class Domain(ABC, Generic[Enclosure]):
    """The rules of one method, for one pass over one graph.

    A rule returns an enclosure of every value that the operation takes on the enclosures that it
    is given, or raises `NoBound`.
    """

    def __init__(self, graph: ir.Graph, options: Options) -> None:
        self.graph = graph
        self.options = options
        self.workers = Workers(options)

    @abstractmethod
    def start(self, region: Region) -> Enclosure: ...

    @abstractmethod
    def bounds(self, x: Enclosure) -> Interval: ...

    def bounds_at(self, x: Enclosure, points: Array) -> Interval:
        """Bounds for each of a batch of inputs: what is left open once the input is fixed."""
        low, high = self.bounds(x)
        shape = (len(points), *low.shape)
        return Interval(np.broadcast_to(low, shape), np.broadcast_to(high, shape))

    @abstractmethod
    def linear(self, operation: ir.Linear, x: Enclosure) -> Enclosure: ...

    @abstractmethod
    def shift(self, offset: Array, x: Enclosure) -> Enclosure: ...

    @abstractmethod
    def add(self, *terms: Enclosure) -> Enclosure: ...

    @abstractmethod
    def elementwise(self, function: ir.Function, x: Enclosure) -> Enclosure: ...

    @abstractmethod
    def product(self, a: Enclosure, b: Enclosure) -> Enclosure: ...

    @abstractmethod
    def softmax(self, bias: Array, x: Enclosure) -> Enclosure: ...

    @abstractmethod
    def normalise(self, epsilon: float, x: Enclosure) -> Enclosure: ...

    def attention(self, bias: Array, q: Enclosure, k: Enclosure, v: Enclosure) -> Enclosure:
        """Operation by operation, unless a method knows better."""
        weights = self.softmax(bias, self.product(q, k))
        turn = ir.Rearrange.transposing(self.shape(v), (0, 2, 1))
        return self.product(weights, self.linear(turn, v))

    def maximum(self, x: Enclosure) -> Enclosure:
        """A knock-out in pairs, as `max(a, b) = a + relu(b - a)`. An odd one out meets itself."""
        while (width := self.shape(x)[-1]) > 1:
            columns = np.eye(width)
            left = columns[:, ::2]
            right = columns[:, np.minimum(np.arange(1, width + 1, 2), width - 1)]
            gain = self.elementwise(RELU, self.linear(ir.Dense(right - left), x))
            x = self.add(self.linear(ir.Dense(left), x), gain)
        return x

    def shape(self, x: Enclosure) -> Shape:
        return self.bounds(x).low.shape

    def enclose(self, value: int, *inputs: Enclosure) -> Enclosure:
        """The enclosure of a value of the graph, from those of its node's inputs."""
        return self.apply(self.graph.nodes[value - 1].operation, *inputs)

    def apply(self, operation: ir.Operation, *inputs: Enclosure) -> Enclosure:
        match operation:
            case ir.Linear():
                return self.linear(operation, *inputs)
            case ir.Shift(offset):
                return self.shift(offset, *inputs)
            case ir.Add():
                return self.add(*inputs)
            case ir.Elementwise(function):
                return self.elementwise(function, *inputs)
            case ir.Product():
                return self.product(*inputs)
            case ir.Max():
                return self.maximum(*inputs)
            case ir.Softmax(bias):
                return self.softmax(bias, *inputs)
            case ir.Normalise(epsilon):
                return self.normalise(epsilon, *inputs)
            case ir.Attention(bias):
                return self.attention(bias, *inputs)
        raise TypeError(f"no rule for {type(operation).__name__}")
