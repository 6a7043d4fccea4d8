"""Runs a model's nodes on constants and views: what is constant folds, and the rest is lowered."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from onnx_verify.errors import InputError
from onnx_verify.graph import control
from onnx_verify.graph.expansion import EXPANDED, function_body
from onnx_verify.graph.limits import MAX_NODES, TooLarge
from onnx_verify.graph.lowering import FOLDS, LOWERINGS
from onnx_verify.graph.lowering.decisions import Decision, ScoreMap, after_decision
from onnx_verify.graph.lowering.refusals import is_random, problem, refusal
from onnx_verify.graph.model import MALFORMED, Model, one_line
from onnx_verify.graph.operators import is_too_new, supported_operators
from onnx_verify.graph.runtime import run_step
from onnx_verify.graph.steps import OPSETS, Body, Step
from onnx_verify.graph.views import Unsupported, View, ancestors

Values = MutableMapping[str, Any]
_SUPPORTED = frozenset(supported_operators())


@dataclass(frozen=True)
class Blocked:
    """Stands for a tensor that is unknown because of `problems` in the nodes before it."""

    problems: tuple[str, ...]
    varies: bool


class StepFailed(InputError):
    """A node cannot be computed from what it was given."""

    def __init__(self, message: str, step: Step) -> None:
        super().__init__(message)
        self.step = step


def varies(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(varies, value))
    return (
        value.varies
        if isinstance(value, Blocked)
        else isinstance(value, View | Decision | ScoreMap)
    )


def problems_of(values: Iterable[Any]) -> tuple[str, ...]:
    blocked = (value for value in values if isinstance(value, Blocked))
    return tuple(dict.fromkeys(problem for value in blocked for problem in value.problems))


def fold(step: Step, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The outputs of a node whose inputs are constant."""
    if is_random(step.kind):
        raise Unsupported(refusal(step.kind))
    result = FOLDS[step.kind](step, *inputs) if step.kind in FOLDS else None
    if result is None:
        return tuple(run_step(step, inputs))
    outputs = result if isinstance(result, tuple) else (result,)
    return tuple(value if isinstance(value, list) else np.asarray(value) for value in outputs)


class Interpreter:
    """One pass over a model. `values` holds every tensor of its main graph so far."""

    def __init__(self, model: Model, feed: Mapping[str, Any]) -> None:
        self._own = dict(feed)
        self.values: Values = ChainMap(self._own, model.constants)
        self._model = model
        self._count = 0

    def run(self, steps: Iterable[Step]) -> None:
        constants, own = self._model.constants, self._own
        for step in steps:
            if not all(name in constants and name not in own for name in step.reads):
                own.update(self._outputs(step, self.values))
            elif not all(name in constants for name in step.outputs if name):
                constants.update(self._outputs(step, self.values))

    def _run_body(self, body: Body, outer: Values, arguments: Sequence[Any]) -> list[Any]:
        given = dict(zip(body.inputs, arguments, strict=True))
        values: Values = ChainMap({**body.constants, **given}, outer)
        for step in body.steps:
            values.update(self._outputs(step, values))
        return [values[name] if name else None for name in body.outputs]

    def _outputs(self, step: Step, values: Values) -> dict[str, Any]:
        self._count += 1
        if self._count > MAX_NODES:
            raise InputError(f"its loops unroll to more than the limit of {MAX_NODES:,} nodes")
        reads: list[Any] = []
        results: Sequence[Any]
        try:
            reads = [values[name] for name in step.reads]
            problems = problems_of(reads)
            results = () if problems else self._evaluate(step, values)
            if problems and step.kind not in _SUPPORTED and any(map(varies, reads)):
                raise Unsupported(refusal(step.kind))
        except Unsupported as reason:
            problems, results = (*problems_of(reads), problem(step, reason)), ()
        except TooLarge as error:
            raise InputError(f"{step}: {error}") from None
        except (InputError, *MALFORMED) as error:
            raise StepFailed(f"{step} fails on this input: {one_line(error)}", step) from None
        for result in results:
            _credit(result, step)
        varying = step.kind not in ("Shape", "Size") and any(map(varies, reads))
        problems = problems or (problem(step, "only its main outputs can be used"),)
        pairs = zip_longest(step.outputs, results)
        return {name: Blocked(problems, varying) if x is None else x for name, x in pairs if name}

    def _evaluate(self, step: Step, values: Values) -> Sequence[Any]:
        inputs = [values[name] if name else None for name in step.inputs]
        if is_too_new(step):
            raise Unsupported(
                f"its opset {step.opset} is too new; export with {OPSETS[-1]} or less"
            )
        if step.kind in control.KINDS:
            return control.KINDS[step.kind](
                step, inputs, lambda body, arguments: self._run_body(body, values, arguments)
            )
        if not any(map(varies, inputs)):
            return fold(step, inputs)
        if any(isinstance(value, Decision) for value in inputs):
            return (after_decision(step, inputs, lambda constants: fold(step, constants)[0]),)
        if step.kind in EXPANDED:
            return self._run_body(function_body(step, inputs), {}, inputs)
        if step.kind not in LOWERINGS:
            raise Unsupported(refusal(step.kind))
        result = LOWERINGS[step.kind](step, *inputs)
        return result if isinstance(result, tuple) else (result,)


def _credit(value: Any, step: Step) -> None:
    """Names `step` as the origin of the terms that it has made."""
    view = value.scores if isinstance(value, Decision) else value
    if isinstance(view, View):
        for term in ancestors(view, known=lambda term: term.origin):
            term.origin, term.operator = str(step), step.kind
