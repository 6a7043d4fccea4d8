"""A model as a person thinks of it."""

from collections import defaultdict
from dataclasses import dataclass

from onnx_verify import ir
from onnx_verify.graph.views import Term, View, ancestors


@dataclass(frozen=True)
class Layer:
    """One line of a model's outline.

    Attributes:
        kind: `embedding`, `attention`, `norm`, `feed-forward`, `linear`, `convolution`,
            `activation`, `pooling`, `softmax` or `product`.
        text: For a person, such as "attention with 4 heads".
        heads: Query heads, for attention.
    """

    kind: str
    text: str
    heads: int = 0


def _width(term: Term) -> str:
    assert isinstance(term.operation, ir.Dense)
    return " → ".join(map(str, term.operation.weight.shape[-2:]))


def _layer(term: Term, users: list[Term]) -> Layer | None:
    operation = term.operation
    match operation:
        case ir.Normalise():
            centred = isinstance(term.inputs[0].operation, ir.Centre)
            return Layer("norm", "layer norm" if centred else "RMS norm")
        case ir.Centre() if not all(isinstance(user.operation, ir.Normalise) for user in users):
            spread = any(isinstance(user.operation, ir.Elementwise) for user in users)
            return Layer("norm", "norm (in single operations)" if spread else "mean-only norm")
        case ir.Dense():
            return Layer("linear", f"linear {_width(term)}")
        case ir.Conv():
            kernel = "x".join(map(str, operation.weight.shape[2:]))
            channels = f"{term.inputs[0].shape[1]} → {term.shape[1]}"
            return Layer("convolution", f"convolution {kernel}, {channels} channels")
        case ir.Elementwise():
            return Layer("activation", operation.function.name)
        case ir.Max() | ir.Sum():
            return Layer(
                "pooling", f"{type(operation).__name__.lower()} of {term.inputs[0].shape[-1]}"
            )
        case ir.Softmax() | ir.Product():
            return Layer(type(operation).__name__.lower(), type(operation).__name__.lower())
    return None


def _projections(term: Term) -> tuple[set[Term], frozenset[Term]]:
    """The matrices that make the inputs of an attention, and the terms that those read."""
    dense, read, stack = set(), set(), [view.source for view in term.inputs]
    while stack:
        source = stack.pop()
        if source is not None and isinstance(source.operation, ir.Dense):
            dense.add(source)
            read.add(source.inputs[0].source or source)
        elif (
            source is not None
            and isinstance(source.operation, ir.Add)
            and len(read) + len(stack) < 16
        ):
            stack.extend(view.source for view in source.inputs)
        elif source is not None:
            read.add(source)
    return dense, frozenset(read)


def _feed_forward(last: Term) -> list[Term]:
    """The terms from one or two widening matrices, through activations, to `last`."""
    inner: list[Term] = []
    stack = [last.inputs[0].source]
    while stack and len(inner) < 8:
        term = stack.pop()
        if term is None or term.shape[-1:] == last.shape[-1:]:
            return []
        inner.append(term)
        if isinstance(term.operation, ir.Elementwise | ir.Product | ir.Add):
            stack.extend(view.source for view in term.inputs if view.source not in inner)
        elif not isinstance(term.operation, ir.Dense) or term.inputs[0].shape[-1] != last.shape[-1]:
            return []
    return [] if stack or len(inner) < 2 else inner


def outline(output: View) -> tuple[Layer, ...]:
    """The layers before `output`. Heads that read the same tensors count as one attention."""
    terms = list(ancestors(output))
    users: dict[Term | None, list[Term]] = defaultdict(list)
    for term in terms:
        for view in term.inputs:
            users[view.source].append(term)
    layers = {term: _layer(term, users[term]) for term in terms}
    blocks: dict[frozenset[Term], list[Term]] = defaultdict(list)
    for term in terms:
        if isinstance(term.operation, ir.Attention):
            projections, read = _projections(term)
            blocks[read].append(term)
            after = [user for user in users[term] if isinstance(user.operation, ir.Dense)]
            layers.update(dict.fromkeys([*projections, *after]))
        elif blocks and isinstance(term.operation, ir.Dense) and (inner := _feed_forward(term)):
            names = [
                layer.text for t in inner if (layer := layers[t]) and layer.kind == "activation"
            ]
            sizes = f"{term.shape[-1]} → {_width(term)}"
            layers.update(dict.fromkeys(inner))
            layers[term] = Layer("feed-forward", ", ".join([f"feed-forward {sizes}", *names[:1]]))
    for parts in blocks.values():
        heads = sum(part.heads for part in parts)
        layers[parts[-1]] = Layer(
            "attention", f"attention with {heads} head{'s' * (heads > 1)}", heads
        )
    return tuple(layer for layer in layers.values() if layer)
