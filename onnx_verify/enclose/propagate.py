"""Evaluates a graph on a region."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_verify import ir
from onnx_verify.enclose.domain import Domain, Enclosure
from onnx_verify.enclose.expanded import ExpandedDomain
from onnx_verify.enclose.factored import FactoredDomain
from onnx_verify.enclose.interval import IntervalDomain
from onnx_verify.enclose.zonotope import ZonotopeDomain
from onnx_verify.errors import NoBound
from onnx_verify.options import Method, Options
from onnx_verify.spec.regions import Region

DOMAINS: dict[Method, type[Domain[Any]]] = {
    "factored": FactoredDomain,
    "expanded": ExpandedDomain,
    "zonotope": ZonotopeDomain,
    "zonotope-precise": ZonotopeDomain,
    "interval": IntervalDomain,
}

Observer = Callable[[Domain[Any], int, Any], None]


def propagate(
    graph: ir.Graph, region: Region, options: Options, observe: Observer | None = None
) -> tuple[Domain[Any], Any]:
    """The method's domain, and its enclosure of the output. Raises `NoBound` or `OutOfTime`.

    `observe(domain, value, enclosure)` sees every value, the input included, before it is freed.
    """
    domain = DOMAINS[options.method](graph, options)
    try:
        return domain, run(domain, region, observe)
    except np.linalg.LinAlgError as error:
        raise NoBound("rounding left an ellipsoid with no finite shape") from error


def run(domain: Domain[Enclosure], region: Region, observe: Observer | None = None) -> Enclosure:
    graph = domain.graph
    last_uses = graph.last_uses()
    with domain.workers.running(), np.errstate(all="ignore"):
        live = {0: domain.start(region)}
        if observe:
            observe(domain, 0, live[0])
        for value, node in enumerate(graph.nodes, 1):
            domain.options.check_deadline()
            live[value] = domain.enclose(value, *(live[used] for used in node.inputs))
            for used in set(node.inputs):
                if last_uses[used] == value:
                    del live[used]
            if observe:
                observe(domain, value, live[value])
    return live[graph.output]
