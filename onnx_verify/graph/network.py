"""A model with every input fixed but the perturbed tensor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import numpy as np
from onnx import TensorProto

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.errors import InputError, UnsupportedModelError
from onnx_verify.graph.emit import emit
from onnx_verify.graph.feeds import (
    Lookup,
    checked_feed,
    default_tensor,
    example_feeds,
    find_lookups,
)
from onnx_verify.graph.interpreter import Blocked, Interpreter, StepFailed
from onnx_verify.graph.model import Model
from onnx_verify.graph.outputs import Answer, Readout, class_scores, raw_outputs
from onnx_verify.graph.sentences import sentence_fault
from onnx_verify.graph.steps import needed_steps
from onnx_verify.graph.summary import Layer, outline
from onnx_verify.graph.views import Term, View, ancestors

_ERASED = 0.05  # the rounding of an attention score beyond which it is another score


@dataclass(frozen=True, eq=False)
class Network:
    """What `specialise` returns.

    Attributes:
        graph: From the perturbed tensor to the flat scores or outputs.
        centre: The perturbed tensor on `feed`, in float64 and in the graph's input shape.
        tensors: The same for each of the model's tensors that it is made of, in its own type.
        feed: The model's inputs, in its own types.
        folded: The tensors that do not depend on the perturbed one.
        labels: The label of each class, if the model has labels that are not 0, 1, 2, ...
        lookup: Set if the perturbed tensor is the embeddings of one input's ids, in their order.
        layers: The model's outline, before unused tokens were pruned.
        rounding: The machine epsilon of the coarsest float type that the model computes in.
        absorbing: A node whose softmax has a row so masked that rounding erases its scores, if any.
        readouts: Where the model holds the graph's output.
        answer: Where it holds its class; None for raw outputs.
    """

    graph: ir.Graph
    centre: Array
    tensors: Mapping[str, Array]
    feed: Mapping[str, Array]
    folded: Mapping[str, Array] = field(repr=False)
    labels: tuple[int | str, ...] | None
    lookup: Lookup | None
    layers: tuple[Layer, ...]
    rounding: float
    absorbing: str | None
    readouts: tuple[Readout, ...]
    answer: Answer | None

    @property
    def perturbed(self) -> tuple[str, ...]:
        return tuple(self.tensors)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the perturbed tensor; the coarsest, if there are several."""
        return min((array.dtype for array in self.tensors.values()), key=lambda t: t.itemsize)

    @property
    def attention_heads(self) -> tuple[int, ...]:
        return tuple(layer.heads for layer in self.layers if layer.kind == "attention")

    @property
    def norm_layers(self) -> int:
        return sum(layer.kind == "norm" for layer in self.layers)

    def split(self, point: Array) -> dict[str, Array]:
        """A point of the graph's input as the model's tensors, in their shapes and types."""
        ends = np.cumsum([array.size for array in self.tensors.values()])
        parts = zip(self.tensors.items(), np.split(point.reshape(-1), ends[:-1]), strict=True)
        return {name: part.reshape(like.shape).astype(like.dtype) for (name, like), part in parts}


def _main_tensors(model: Model) -> list[str]:
    floats = [info.name for info in model.inputs if info.dtype.kind == "f"]
    return [*(tensor for tensor, _, _ in find_lookups(model)), *floats] or [model.outputs[0].name]


def _check_names(model: Model, names: tuple[str, ...]) -> None:
    known = [info.name for info in model.inputs]
    known += [name for step in model.steps for name in step.outputs if name]
    for name in names:
        if name not in known:
            similar = get_close_matches(name, known, cutoff=0.5) or _main_tensors(model)
            raise InputError(f"the outputs depend on no tensor {name!r}; try {', '.join(similar)}")
    if not names or len(set(names)) < len(names):
        raise InputError("name each tensor to perturb once")


def _perturbable(name: str, value: Any) -> Array:
    if isinstance(value, Blocked):
        raise UnsupportedModelError(value.problems)
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.size:
        raise InputError(f"the tensor {name!r} holds no floats, so it cannot be perturbed")
    if not np.isfinite(value).all():
        raise InputError(f"the tensor {name!r} is not finite on this input")
    return value


def _lookup(model: Model, values: Mapping[str, Any], names: tuple[str, ...]) -> Lookup | None:
    for tensor, ids, _ in find_lookups(model):
        if names == (tensor,):
            table, indices = needed_steps(model.steps, names)[-1].inputs
            if np.array_equal(values[indices].reshape(-1), values[ids].reshape(-1)):
                return Lookup(ids, values[table], tensor)
    return None


def _rounding(model: Model, tensors: Mapping[str, Array]) -> float:
    casts: dict[int, Any] = {TensorProto.FLOAT16: np.float16, TensorProto.FLOAT: np.float32}
    types = [casts.get(step.get("to"), np.float64) for step in model.steps if step.kind == "Cast"]
    types += [array.dtype.type for array in tensors.values()]
    return max(float(np.finfo(dtype).eps) for dtype in types)


def _specialise(
    model: Model, feed: dict[str, Array], at: str | tuple[str, ...], scores: bool
) -> Network:
    names = (at,) if isinstance(at, str) else at
    interpreter = Interpreter(model, feed)
    earlier = needed_steps(model.steps, names)
    if nested := [name for name in names if any(name in step.reads for step in earlier)]:
        raise InputError(f"another of the tensors to perturb is computed from {nested[0]!r}")
    interpreter.run(earlier)
    values = interpreter.values
    tensors = {name: _perturbable(name, values[name]) for name in names}
    lookup = _lookup(model, values, names)
    centre = np.concatenate([array.reshape(-1) for array in tensors.values()], dtype=np.float64)
    if isinstance(at, str):
        centre = centre.reshape(tensors[at].shape or 1)
    start, used = Term(None, (), centre.shape, origin="the input"), 0
    for name, array in tensors.items():
        values[name] = start.view().reshape(-1)[used : used + array.size].reshape(array.shape)
        used += array.size
    done = set(earlier)
    interpreter.run(step for step in model.steps if step not in done)

    outputs = {info.name: values[info.name] for info in model.outputs}
    order = [*names, *(name for step in model.steps for name in step.outputs if name)]
    named = {name: values[name] for name in order if isinstance(values[name], View)}
    found = class_scores(outputs, named) if scores else raw_outputs(outputs)
    layers = outline(found.view)
    if lookup:
        words, width = lookup.table.shape
        layers = (Layer("embedding", f"embedding of {words:,} tokens, width {width}"), *layers)
    graph, rounding = emit(start, found.view, named, model.widen), _rounding(model, tensors)
    return Network(
        graph,
        centre,
        tensors,
        feed,
        {name: value for name, value in values.items() if isinstance(value, np.ndarray)},
        found.labels,
        lookup,
        layers,
        rounding,
        next((t.origin for t in ancestors(found.view) if t.row_mask * rounding > _ERASED), None),
        found.readouts,
        found.answer,
    )


def specialise(
    model: Model,
    feed: Mapping[str, Any] | None = None,
    *,
    at: str | tuple[str, ...] | None = None,
    scores: bool = True,
) -> Network:
    """Fixes `model` on `feed`, and leaves the tensor `at` free.

    Args:
        feed: A value for each input. None makes one up, which is enough to look at the model.
        at: By default the word embeddings or the float input. For a tuple of names, the graph's
            input is their flat concatenation.
        scores: Whether the graph ends in the class scores before any monotone tail, or in all of
            the model's outputs, concatenated.
    """
    if feed is None:
        *others, feed = example_feeds(model)
        for other in others:
            try:
                return specialise(model, other, at=at, scores=scores)
            except UnsupportedModelError:
                raise
            except InputError:
                continue
    given = checked_feed(model, feed)
    at = default_tensor(model, given) if at is None else at
    _check_names(model, (at,) if isinstance(at, str) else at)
    with np.errstate(all="ignore"):
        try:
            return _specialise(model, given, at, scores)
        except StepFailed as failure:
            raise InputError(sentence_fault(model, given, failure.step) or str(failure)) from None
