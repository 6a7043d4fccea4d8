"""Runs the command line in this process, and builds the small files that its tests need."""

import contextlib
import io
import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx_verify.cli import main


@dataclass
class Ended:
    status: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.splitlines()]


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as end,
    ):
        main([str(argument) for argument in arguments])
    return Ended(end.value.code, out.getvalue(), err.getvalue())


def save_linear(path, weight, bias, shape=None, tail=None):
    """`flatten(x) @ weight + bias`, whose radii are known exactly. `tail` is one more operator."""
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("Gemm", ["flat", "w", "b"], ["scores"]),
        helper.make_node(tail or "Identity", ["scores"], ["y"], name="last"),
    ]
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", *(shape or [len(weight)])])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", len(bias)])],
        [numpy_helper.from_array(np.float32(a), name) for name, a in (("w", weight), ("b", bias))],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def save_slope(path, tail=None):
    """Class 0 leads by `1 + 3·x0 - 4·x1`."""
    return save_linear(path, [[3, 0], [0, 4]], [1, 0], tail=tail)
