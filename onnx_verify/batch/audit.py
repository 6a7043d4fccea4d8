"""Checks one claim of any tool: a `sat` is replayed, and an `unsat` is attacked.

Neither check rests on our bounds, and the replay needs no operator that we can enclose.
"""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.attack import attack
from onnx_verify.errors import InputError
from onnx_verify.graph import load_model, specialise
from onnx_verify.graph.runtime import Session
from onnx_verify.options import Options
from onnx_verify.solve import margin_graph
from onnx_verify.spec import vnnlib

Outcome = Literal["confirmed", "withstood", "rejected", "refuted", "unchecked"]

# Tools print few digits, so a witness this near the region is moved into it before the replay.
PRINTING_SLACK = 1e-4
_EFFORTS = range(3)


@dataclass(frozen=True)
class Finding:
    """What became of a claim.

    Attributes:
        outcome: A `sat` is `confirmed`, or its witness `rejected`. An `unsat` is `refuted`, or it
            `withstood` the attack, which is no proof.
        witness: What refutes an `unsat`, in the competition's format.
    """

    outcome: Outcome
    detail: str = ""
    witness: str | None = None

    @property
    def is_fault(self) -> bool:
        return self.outcome in ("rejected", "refuted")


class Audit:
    """A model and a property, ready for claims about them."""

    def __init__(self, model: Path, query: Path, options: Options) -> None:
        self._options = options.started()
        self._model = load_model(model)
        read = vnnlib.read_property(query, self._options)
        self._query, self._shapes = vnnlib.bind(read, self._model.inputs, self._model.outputs)
        self._types = {port.name: port.dtype for port in self._model.inputs}
        self._coarsest = min(self._types.values(), key=lambda dtype: dtype.itemsize)
        self._session = Session(deepcopy(self._model.proto), self._model.weights, threads=1)

    def replay(self, witness: Path) -> Finding:
        x = vnnlib.read_witness(witness, self._query)
        nearest: tuple[float, int] = np.inf, 0
        for case in self._query.cases:
            self._options.check_deadline()
            scale = np.maximum(np.abs(x), 1)
            outside = np.abs(x - case.box.project(x))
            entry = int((outside / scale).argmax())
            if outside[entry] > PRINTING_SLACK * scale[entry]:
                nearest = min(nearest, (float(outside[entry]), entry))
            elif self._violation(case, x) is None:
                nearest = 0.0, entry
            else:
                moved = f"after moving it {outside.max():.2g} into the region"
                return Finding("confirmed", moved if outside.any() else "")
        if not nearest[0]:
            return Finding("rejected", "the witness does not violate the property in onnxruntime")
        return Finding(
            "rejected", f"input {nearest[1]} of the witness is {nearest[0]:.3g} outside its bounds"
        )

    def attack(self) -> Finding:
        """Every case gets the quick attack before any gets a longer one."""
        cases = self._query.cases
        feed = self._feed(cases[0].box.middle())
        graph = specialise(self._model, feed, at=tuple(feed), scores=False).graph
        vnnlib.check_output_size(self._query, graph.shape(graph.output)[0])
        least = np.inf
        for effort, number in product(_EFFORTS, range(len(cases))):
            if effort and self._options.seconds_left() <= 0:
                break
            self._options.check_deadline()
            case = cases[number]
            margins, confirm = margin_graph(graph, case.condition), partial(self._violation, case)
            found = attack(
                margins, case.box, case.condition.formula, self._options, confirm, effort=effort
            )
            if (x := found.counterexample) is not None:
                witness = vnnlib.format_witness(x, self._outputs(x))
                return Finding("refuted", "onnxruntime confirms a counterexample", witness)
            least = min(least, found.safety)
        return Finding("withstood", f"the lowest margin reached is {least:.4g}")

    def _violation(self, case: vnnlib.Case, point: Array) -> Array | None:
        x = case.box.snap(point, self._coarsest)
        return x if x is not None and case.condition.violated(x, self._outputs(x)) else None

    def _feed(self, x: Array) -> dict[str, Array]:
        pieces = vnnlib.split_input(x, self._shapes)
        return {name: piece.astype(self._types[name]) for name, piece in pieces.items()}

    def _outputs(self, x: Array) -> Array:
        values = self._session.run([port.name for port in self._model.outputs], self._feed(x))
        if not all(isinstance(each, np.ndarray) and each.dtype.kind == "f" for each in values):
            raise InputError(f"{self._model.path}: a property needs outputs that hold floats")
        y = np.concatenate([each.ravel() for each in values])
        vnnlib.check_output_size(self._query, len(y))
        return y
