"""Nonlinear operations."""

from dataclasses import dataclass

import numpy as np

from onnx_verify.arrays import Array, Shape
from onnx_verify.ir.functions import Function
from onnx_verify.ir.operation import Operation


def _softmax_gradient(upstream: Array, weights: Array) -> Array:
    return np.asarray(weights * (upstream - (upstream * weights).sum(-1, keepdims=True)))


@dataclass(frozen=True, eq=False)
class Elementwise(Operation):
    function: Function

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(self.function.value(inputs[0]))

    def gradient(self, upstream: Array, output: Array, *inputs: Array) -> tuple[Array, ...]:
        return (upstream * self.function.derivative(inputs[0]),)


@dataclass(frozen=True, eq=False)
class Product(Operation):
    """`out[..., i, j] = a[..., i, :] · b[..., j, :]`, with equal leading axes.

    With the last two axes of length one this is the entrywise product.
    """

    def output_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], shapes[1][-2])

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] @ inputs[1].mT)

    def gradient(self, upstream: Array, output: Array, *inputs: Array) -> tuple[Array, ...]:
        return upstream @ inputs[1], upstream.mT @ inputs[0]


@dataclass(frozen=True, eq=False)
class Max(Operation):
    """The maximum over the last axis, which stays with length one."""

    def output_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], 1)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0].max(-1, keepdims=True))

    def gradient(self, upstream: Array, output: Array, *inputs: Array) -> tuple[Array, ...]:
        return (upstream * (np.arange(inputs[0].shape[-1]) == inputs[0].argmax(-1)[..., None]),)


@dataclass(frozen=True, eq=False)
class Softmax(Operation):
    """`softmax(x + bias)` over the last axis.

    `bias` broadcasts to `x`. It may hold -inf and huge finite masks, but no row is all -inf.
    """

    bias: Array

    @property
    def relative_bias(self) -> Array:
        """Less each row's maximum, so that a mask on a whole row does not absorb the scores."""
        return np.asarray(self.bias - np.atleast_1d(self.bias).max(-1, keepdims=True))

    def log_weights(self, scores: Array) -> Array:
        scores = scores + self.relative_bias
        scores = scores - scores.max(-1, keepdims=True)
        return np.asarray(scores - np.log(np.exp(scores).sum(-1, keepdims=True)))

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(np.exp(self.log_weights(inputs[0])))

    def gradient(self, upstream: Array, output: Array, *inputs: Array) -> tuple[Array, ...]:
        return (_softmax_gradient(upstream, output),)


@dataclass(frozen=True, eq=False)
class Normalise(Operation):
    """`x / sqrt(mean(x²) + epsilon)` over the last axis: RMS norm, or layer norm after `Centre`."""

    epsilon: float

    def _scale(self, x: Array) -> Array:
        return np.asarray(1 / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon))

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] * self._scale(inputs[0]))

    def gradient(self, upstream: Array, output: Array, *inputs: Array) -> tuple[Array, ...]:
        along = (upstream * output).mean(-1, keepdims=True)
        return (self._scale(inputs[0]) * (upstream - along * output),)


@dataclass(frozen=True, eq=False)
class Attention(Operation):
    """`softmax(q @ k.T + bias) @ v` for each head. The scale is already in `q`.

    Shapes: q `[heads, queries, d]`, k `[heads, keys, d]`, v `[heads, keys, e]`, bias
    `[heads, queries, keys]`, with the same freedom as the bias of `Softmax`.
    """

    bias: Array

    def output_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], shapes[2][-1])

    def _weights(self, q: Array, k: Array) -> Array:
        return Softmax(self.bias).evaluate(q @ k.mT)

    def evaluate(self, *inputs: Array) -> Array:
        q, k, v = inputs
        return np.asarray(self._weights(q, k) @ v)

    def gradient(self, upstream: Array, output: Array, *inputs: Array) -> tuple[Array, ...]:
        q, k, v = inputs
        weights = self._weights(q, k)
        scores = _softmax_gradient(upstream @ v.mT, weights)
        return scores @ k, scores.mT @ q, weights.mT @ upstream
