"""Small seeded IR graphs, for the tests of the attack and of branching."""

import numpy as np

from onnx_verify.ir import Dense, Elementwise, Graph, Shift
from onnx_verify.ir.functions import RELU


def add_layer(graph, value, width, random):
    fan_in = graph.shape(value)[-1]
    value = graph.add(Dense(random.normal(size=(fan_in, width)) / np.sqrt(fan_in)), value)
    return graph.add(Shift(0.3 * random.normal(size=width)), value)


def perceptron(widths, seed=0, function=RELU):
    random = np.random.default_rng(seed)
    graph = Graph((widths[0],))
    value = add_layer(graph, 0, widths[1], random)
    for width in widths[2:]:
        value = add_layer(graph, graph.add(Elementwise(function), value), width, random)
    return graph


def shifted(graph, offset):
    graph = graph.copy()
    graph.add(Shift(np.asarray(offset, dtype=float)), graph.output)
    return graph


def confirm_in(graph, formula, region, point):
    """What a replay does, with the graph itself as the reference."""
    snapped = region.snap(point, np.dtype(np.float32))
    if snapped is None or formula.safety(graph.evaluate(snapped[None].astype(float)))[0] > 0:
        return None
    return snapped
