"""Margins between a classifier's probabilities, as margins between the scores before them."""

import math

import numpy as np

from onnx_verify import ir


def between_scores(graph: ir.Graph) -> ir.Graph | None:
    """A graph without the final softmax or log-softmax, if the margins only compare its outputs.

    Each new margin has the sign of the old one, and is at most the old one where negative:
    `log p_i - log p_j` is `s_i - s_j`, and `p_i - p_j` is `p_j·(exp(s_i - s_j) - 1)`.
    """
    value, sums = graph.output, 0
    while value and isinstance(
        graph.nodes[value - 1].operation, ir.Rearrange | ir.Shift | ir.Dense
    ):
        sums += isinstance(graph.nodes[value - 1].operation, ir.Dense)
        (value,) = graph.nodes[value - 1].inputs
    if not value or sums != 1 or math.prod(shape := graph.shape(value)) != shape[-1]:
        return None
    head, shorter = graph.nodes[value - 1], ir.Graph(graph.input_shape, graph.nodes[:value])
    if isinstance(head.operation, ir.Softmax) and np.isfinite(head.operation.bias).all():
        scores = shorter.add(ir.Shift(head.operation.relative_bias), *head.inputs)
    elif isinstance(head.operation, ir.Add):
        varied = [used for used in head.inputs if not _is_uniform(graph, used)]
        if not 0 < len(varied) < len(head.inputs):
            return None
        scores = shorter.add(ir.Add(), *varied)
    else:
        return None

    # The margins are a linear function of `value`, so the unit vectors give them away.
    probes = {value: np.eye(shape[-1]).reshape(-1, *shape)}
    for later, node in enumerate(graph.nodes[value:], value + 1):
        if isinstance(node.operation, ir.Shift) and node.operation.offset.any():
            return None
        if node.inputs[0] in probes and len(node.inputs) == 1:
            probes[later] = node.operation.evaluate(probes[node.inputs[0]])
    weights = probes[graph.output]
    if ((np.count_nonzero(weights, axis=0) != 2) | (weights.sum(0) != 0)).any():
        return None
    shorter.add(ir.Dense(weights), shorter.add(ir.Rearrange(np.arange(shape[-1])), scores))
    return shorter


def _is_uniform(graph: ir.Graph, value: int) -> bool:
    """Whether all entries of `value` are copies of one number."""
    if math.prod(graph.shape(value)) == 1:
        return True
    operation = graph.nodes[value - 1].operation if value else None
    keeps = (isinstance(operation, ir.Rearrange) and operation.index.min() >= 0) or (
        isinstance(operation, ir.Scale) and np.ptp(operation.factor) == 0
    )
    return bool(keeps) and _is_uniform(graph, graph.nodes[value - 1].inputs[0])
