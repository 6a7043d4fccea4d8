"""Runs a model's own nodes in onnxruntime in float64, one at a time."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from onnx_verify.arrays import Array
from onnx_verify.errors import InputError
from onnx_verify.graph import Model, control
from onnx_verify.graph.runtime import run_step
from onnx_verify.graph.steps import Body, Step, needed_steps

Values = ChainMap[str, Any]


def run_widened(model: Model, given: Mapping[str, Array], names: Iterable[str]) -> Values:
    """Computes the tensors `names` from the `given` inputs and inner tensors.

    None of the lowering is used. A node for which onnxruntime has no float64 kernel runs in
    float32. Raises `InputError` if it cannot run alone in either.
    """
    values: Values = ChainMap({}, dict(given), model.weights)
    steps = [step for step in model.steps if not set(step.outputs) <= set(given)]
    for step in needed_steps(steps, names):
        values.update({name: x for name, x in _outputs(step, values) if name not in given})
    return values


def _retyped(inputs: Sequence[Any], dtype: type[np.floating[Any]]) -> list[Any]:
    return [x.astype(dtype) if _is_float(x) else x for x in inputs]


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _run_body(body: Body, outer: Values, arguments: Sequence[Any]) -> list[Any]:
    values = outer.new_child({**body.constants, **dict(zip(body.inputs, arguments, strict=True))})
    for step in body.steps:
        values.update(_outputs(step, values))
    return [values[name] for name in body.outputs]


def _outputs(step: Step, values: Values) -> Iterable[tuple[str, Any]]:
    inputs = [values[name] if name else None for name in step.inputs]
    if step.kind in control.KINDS:
        results = control.KINDS[step.kind](step, inputs, lambda body, x: _run_body(body, values, x))
    elif step.kind == "Cast" and step.get("to") in (TensorProto.FLOAT, TensorProto.FLOAT16):
        results = [np.asarray(inputs[0], np.float64)]
    elif any(isinstance(x, list) for x in inputs):
        raise InputError(f"{step} reads a sequence")
    else:
        try:
            results = run_step(step, _retyped(inputs, np.float64))
        except InputError:
            results = run_step(step, _retyped(inputs, np.float32))
    return zip(step.outputs, results, strict=False)
