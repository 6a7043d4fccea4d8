"""The cheap check that every proof gets."""

from typing import Protocol

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.crosscheck.agreement import Agreement
from onnx_verify.crosscheck.points import batches, pushed, scattered
from onnx_verify.crosscheck.rounding import float64_noise
from onnx_verify.enclose.rounding import allowance
from onnx_verify.errors import SoundnessAlarm
from onnx_verify.graph import Model, Network
from onnx_verify.ir import Graph
from onnx_verify.options import Options
from onnx_verify.spec.conditions import Condition
from onnx_verify.spec.regions import Region

_SCATTERED = 5
_PUSHED = 3
_STEPS = 3


class Proof(Protocol):
    """What was claimed for a whole region: a bound on the margins' safety, and on the outputs."""

    @property
    def margin(self) -> float | None: ...

    @property
    def lower(self) -> Array | None: ...

    @property
    def upper(self) -> Array | None: ...


def check_proof(
    model: Model,
    network: Network,
    region: Region,
    condition: Condition,
    proof: Proof,
    options: Options,
) -> tuple[str, ...]:
    """Holds a proof against a few points, and gives notes for its reader.

    Raises `SoundnessAlarm` if the graph in float64 breaks the claim at one of them, or if
    onnxruntime differs from the graph by more than rounding.
    """
    graph = network.graph
    points = _points(graph, region, condition, options)
    agreement = Agreement(model, network, options, inner=False)
    exact = np.concatenate([agreement.add(points[b]) for b in batches(graph, len(points))])
    agreement.require()
    with np.errstate(all="ignore"):
        for point, outputs in zip(points, exact, strict=True):
            if np.isfinite(outputs).all():
                _require_claim(graph, condition, proof, point, outputs)
        moved = np.abs((np.array(agreement.outputs) - exact) @ condition.outputs.T)
    rounding = moved[np.isfinite(moved)].max(initial=0)
    notes = []
    if agreement.overflows:
        notes.append(
            f"the proof is for real arithmetic; the model gives NaN or an infinity at "
            f"{agreement.overflows} of {len(points)} checked points"
        )
    if proof.margin is not None and proof.margin <= rounding:
        notes.append(
            f"the margin is within onnxruntime's rounding, which moved it by up to {rounding:.2g}; "
            "the proof is for real arithmetic"
        )
    return tuple(notes)


def _points(graph: Graph, region: Region, condition: Condition, options: Options) -> Array:
    """Scattered points, and points that lower the margins which matter most at the middle."""
    points = scattered(region, _SCATTERED, np.random.default_rng(options.seed))
    with np.errstate(all="ignore"):
        margins = condition.margins(points[0].ravel(), graph.evaluate(points[:1])[0])
    if not len(margins):
        return points
    order = np.argsort(np.abs(margins - condition.formula.safety(margins)))
    pulls = -condition.outputs[order[:_PUSHED]]
    return np.concatenate([points, pushed(graph, region, pulls, _STEPS, options)])


def _require_claim(
    graph: Graph, condition: Condition, proof: Proof, point: Array, outputs: Array
) -> None:
    if _broken_claim(condition, proof, point, outputs, 0.0):
        noise = float64_noise(graph, point)[-1]
        if claim := _broken_claim(condition, proof, point, outputs, noise):
            raise SoundnessAlarm(f"a point of the region breaks the proof: {claim}")


def _broken_claim(
    condition: Condition, proof: Proof, point: Array, outputs: Array, noise: float
) -> str:
    if proof.lower is not None and proof.upper is not None:
        low, high = proof.lower.ravel(), proof.upper.ravel()
        slack = noise + allowance(np.maximum(np.abs(low), np.abs(high)))
        for i in np.flatnonzero((outputs < low - slack) | (outputs > high + slack)):
            return f"output {i} is {outputs[i]:.9g}, outside [{low[i]:.9g}, {high[i]:.9g}]"
    # The proved margin has had its own allowance taken off already.
    margins = condition.margins(point.ravel(), outputs)
    safety = condition.formula.safety(margins + noise * np.abs(condition.outputs).sum(1))
    if safety < (claimed := proof.margin or 0.0):
        return f"its margin is {safety:.9g}, below the proved {claimed:.9g}"
    return ""
