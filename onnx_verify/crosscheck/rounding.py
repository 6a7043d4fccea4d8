"""How far rounding can move each value of a graph, measured instead of guessed."""

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.enclose.rounding import CANCELLATION_ALLOWANCE
from onnx_verify.ir import functions

_DRAWS = 8
_DEVIATIONS = 8
_RELATIVE = (functions.RELU, functions.EXP, functions.SQUARE, functions.SQRT, functions.RECIPROCAL)


def _magnitude(operation: ir.Operation, result: Array, inputs: list[Array]) -> Array:
    """The size of what is added up to make each entry, which is what gets rounded."""
    sizes = [np.abs(x) for x in inputs]
    match operation:
        case ir.Linear():
            return operation.apply_absolute(sizes[0])
        case ir.Add() | ir.Product():
            return operation.evaluate(*sizes)
        case ir.Attention():
            return operation.evaluate(*inputs[:2], sizes[2])
        case ir.Elementwise(function) if function not in _RELATIVE:
            # Runtimes approximate these to an absolute accuracy, however small the result.
            return np.asarray(np.maximum(np.abs(result), np.clip(sizes[0], 1, 8)))
    return np.abs(result)


def rounding_noise(graph: ir.Graph, point: Array, epsilon: float, tiny: float) -> Array:
    """For each value at `point`, a difference that rounding at machine `epsilon` stays below.

    The graph is run a few times with every value disturbed by as much as its rounding could, so
    cancellation and steep layers magnify the disturbance as they do the real errors. Numbers
    below `tiny` are rounded as coarsely as `tiny` itself.
    """
    random = np.random.default_rng(0)
    weights = np.append(0.0, np.full(_DRAWS, epsilon / 2))  # the first run is left exact
    noise = np.zeros(graph.output + 1)

    def disturbed(value: int, runs: Array, magnitude: Array) -> Array:
        shake = random.standard_normal(runs.shape) * weights.reshape(-1, *[1] * (runs.ndim - 1))
        runs = runs + shake * (magnitude + tiny)
        moved = np.nan_to_num(runs[1:] - runs[0], posinf=np.inf, neginf=np.inf)
        noise[value] = np.hypot.reduce(moved, axis=0).max(initial=0) / _DRAWS**0.5
        return np.asarray(runs)

    last_uses = graph.last_uses()
    with np.errstate(all="ignore"):
        live = {0: disturbed(0, np.repeat(point[None], len(weights), axis=0), np.abs(point))}
        for value, node in enumerate(graph.nodes, 1):
            inputs = [live[used] for used in node.inputs]
            runs = node.operation.evaluate(*inputs)
            magnitude = _magnitude(node.operation, runs[:1], [x[:1] for x in inputs])
            live = {kept: x for kept, x in live.items() if last_uses.get(kept, 0) > value}
            live[value] = disturbed(value, runs, magnitude)
    return np.asarray(_DEVIATIONS * noise)


def float64_noise(graph: ir.Graph, point: Array) -> Array:
    """The same for the verifier's own arithmetic, which rounds many times for each value."""
    return rounding_noise(graph, point, CANCELLATION_ALLOWANCE, np.finfo(float).tiny)
