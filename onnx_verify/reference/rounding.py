"""How far a model's own rounding can move its outputs."""

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.ir import functions

_TRIALS = 8
_DEVIATIONS = 8
# Runtimes approximate these to an absolute accuracy, not a relative one.
_SATURATING = (functions.ERF, functions.SIGMOID, functions.TANH)


def _magnitude(operation: ir.Operation, result: Array, inputs: list[Array]) -> Array:
    """The size of what is added up to make each entry, which is what gets rounded."""
    sizes = [np.abs(x) for x in inputs]
    if isinstance(operation, ir.Linear):
        return operation.apply_absolute(sizes[0])
    if isinstance(operation, ir.Shift):
        return np.asarray(sizes[0] + np.abs(operation.offset))
    if isinstance(operation, ir.Add | ir.Product):
        return operation.evaluate(*sizes)
    if isinstance(operation, ir.Attention):
        return operation.evaluate(*inputs[:2], sizes[2])
    saturates = isinstance(operation, ir.Elementwise) and operation.function in _SATURATING
    return np.ones_like(result) if saturates else np.abs(result)


def rounding_tolerance(graph: ir.Graph, point: Array, epsilon: float) -> Array:
    """For each output at `point`, a difference that rounding at machine `epsilon` stays below.

    The graph is run a few times with every value disturbed by as much as its rounding could, so
    that cancellation and steep layers magnify the disturbance as they do the real errors.
    """
    random = np.random.default_rng(0)
    weights = np.append(0.0, np.full(_TRIALS, epsilon / 2))  # The first run is left exact.

    def disturbed(value: Array, magnitude: Array) -> Array:
        noise = random.standard_normal(value.shape) * weights.reshape(-1, *[1] * (value.ndim - 1))
        return np.asarray(value + noise * magnitude)

    start = np.broadcast_to(point, (len(weights), *point.shape))
    values, last_uses = {0: disturbed(start, np.abs(start))}, graph.last_uses()
    with np.errstate(all="ignore"):
        for number, node in enumerate(graph.nodes, 1):
            inputs = [values[used] for used in node.inputs]
            result = node.operation.evaluate(*inputs)
            if not isinstance(node.operation, ir.Rearrange):
                result = disturbed(
                    result, _magnitude(node.operation, result[:1], [x[:1] for x in inputs])
                )
            values = {used: x for used, x in values.items() if last_uses.get(used, 0) > number}
            values[number] = result
    runs = values[graph.output]
    return np.asarray(_DEVIATIONS * np.sqrt(np.mean((runs[1:] - runs[0]) ** 2, axis=0)))
