"""By how much a float64 bound must clear zero to count as a proof."""

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.ir import Graph

RELATIVE_ALLOWANCE = 1e-9
CANCELLATION_ALLOWANCE = 1e-13
_UNDERFLOW = 1e-100
_SEPARATE_OUTPUTS = 32


def allowance(magnitude: Array) -> Array:
    """For a bound that is a sum of terms whose absolute values add up to `magnitude`."""
    return np.asarray(RELATIVE_ALLOWANCE * magnitude + _UNDERFLOW)


def cancellation_allowance(graph: Graph, point: Array) -> Array:
    """For each output, what rounding every inner value by about 450 ulp could do, to first order.

    This is what grows when large inner values cancel, which the size of a bound does not show.
    Past a few outputs, all get the largest effect on some random signed sums of them.
    """
    (count,) = graph.shape(graph.output)
    separate = count <= _SEPARATE_OUTPUTS
    probes = np.eye(count) if separate else np.random.default_rng(0).choice([-1.0, 1.0], (8, count))
    values = graph.trace(point[None])
    effect = np.zeros(len(probes))
    with np.errstate(all="ignore"):
        for value, gradient in graph.gradients(values, probes):
            terms = np.abs(gradient) * (np.abs(values[value]) + np.finfo(float).tiny)
            effect += np.nansum(terms.reshape(len(probes), -1), axis=1)
    return CANCELLATION_ALLOWANCE * (effect if separate else np.full(count, effect.max()))
