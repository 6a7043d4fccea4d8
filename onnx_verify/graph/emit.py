"""Writes terms and views out as an IR graph."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.errors import UnsupportedModelError
from onnx_verify.graph.simplify import Simplifier
from onnx_verify.graph.views import Term, View, ancestors, close, compact


class _Writer:
    def __init__(self, start: Term) -> None:
        self.graph = ir.Graph(start.shape)
        self.values: dict[Term | None, int] = {start: 0, None: 0}
        self.contents: dict[Term | None, list[tuple[int, View]]] = defaultdict(list)
        self._steps: dict[tuple[object, ...], int] = {}

    def term(self, term: Term, operation: ir.Operation) -> None:
        inputs = [self.view(view, term.origin) for view in term.inputs]
        self.values[term] = self.graph.add(operation, *inputs, origin=term.origin)
        self.contents[term].append((self.values[term], term.view()))

    def view(self, view: View, origin: str) -> int:
        """The value that holds the view: its term, then rearranged, scaled and shifted."""
        if not np.isfinite(view.offset).all():
            raise UnsupportedModelError(
                [
                    f"{origin}: an infinite or NaN value reaches it; use -inf only as a mask "
                    "before a softmax or a maximum, and leave every row of a softmax one key"
                ]
            )
        value = self.values[view.source]
        so_far = View(view.source, view.index, np.ones(()), np.zeros(()))
        if view.shape != self.graph.shape(value) or not view.in_order():
            value = self._step(ir.Rearrange, np.array(view.index, order="C"), value, so_far, origin)
        scale = compact(view.scale, view.live)
        if not close(scale, 1.0).all():
            value = self._step(ir.Scale, scale, value, replace(so_far, scale=view.scale), origin)
        if view.offset.any():
            value = self._step(ir.Shift, compact(view.offset), value, view, origin)
        return value

    def _step(
        self,
        kind: Callable[[Array], ir.Operation],
        array: Array,
        value: int,
        held: View,
        origin: str,
    ) -> int:
        key = (kind, value, array.shape, array.tobytes())
        if key not in self._steps:
            self._steps[key] = self.graph.add(kind(array), value, origin=origin)
            self.contents[held.source].append((self._steps[key], held))
        return self._steps[key]

    def name(self, name: str, view: View) -> None:
        for value, held in self.contents[view.source]:
            node = self.graph.nodes[value - 1]
            if node.tensor is None and held.equals(view):
                self.graph.nodes[value - 1] = replace(node, tensor=name)


def emit(
    start: Term, output: View, named: Mapping[str, View], widen: Callable[[Array], Array]
) -> ir.Graph:
    """The graph from `start` to `output`. Nodes that equal a `named` view get its name."""
    simplifier = Simplifier(output, widen)
    output = simplifier.translate(output)
    writer = _Writer(start)
    unfaithful: set[Term | None] = set()
    for term in ancestors(output):
        if term.operation is not None:
            writer.term(term, term.operation)
        if term.row_mask or any(view.source in unfaithful for view in term.inputs):
            unfaithful.add(term)
    if writer.view(output, "the output") == 0:
        writer.graph.add(ir.Rearrange(np.arange(output.size)), 0, origin="the output")
    for name, view in named.items():
        view = simplifier.translate(view)
        if view.source is not None and view.source not in unfaithful:
            writer.name(name, view)
    return writer.graph
