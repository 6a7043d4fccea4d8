"""Chooses how to branch from the network and the property, and shares out the time."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.attack import Attacker, Confirm
from onnx_verify.branch.cases import conjunctions
from onnx_verify.branch.hunt import Hunt
from onnx_verify.branch.input_tree import InputTree
from onnx_verify.branch.lowering import Lowered, lower
from onnx_verify.branch.narrowing import quick_range, tuned_range
from onnx_verify.branch.network import Affine
from onnx_verify.branch.proof import Proof, tree_kinds
from onnx_verify.branch.tree import Candidate
from onnx_verify.branch.tuning import Relaxation
from onnx_verify.branch.unit_tree import UnitTree
from onnx_verify.branch.workers import Workers, workers_for
from onnx_verify.enclose.rounding import allowance
from onnx_verify.errors import NoBound, OutOfTime
from onnx_verify.ir import Graph
from onnx_verify.options import Options
from onnx_verify.spec.conditions import Formula
from onnx_verify.spec.regions import Box

RANGE_STEPS = 15
MARGIN_STEPS = 40
MOST_AT_ONCE = 10  # conjunctions that take turns

Progress = Callable[[float, float], None]
"""Gets the share of the search that is closed, and the lowest open bound."""


@dataclass(frozen=True, eq=False)
class Finding:
    """The end of a search.

    Attributes:
        proved: No point of the box satisfies the formula.
        counterexample: What `confirm` returned for a violation, or None.
        bound: A proved lower bound on the formula's safety, net of rounding. It may be -inf.
        branches: How many branches were bounded.
        reason: Why there is neither a proof nor a counterexample.
    """

    proved: bool
    counterexample: Array | None
    bound: float
    branches: int
    reason: str = ""


def search(
    graph: Graph,
    box: Box,
    formula: Formula,
    options: Options,
    confirm: Confirm,
    progress: Progress | None = None,
) -> Finding:
    """Decides whether the margins that `graph` outputs satisfy `formula` anywhere in `box`.

    At the deadline, or when memory runs out, it returns the bound reached so far.
    """
    options = options.started()
    with workers_for(options) as workers:
        state = _Search(graph, box, formula, workers, confirm)
        try:
            for _ in state.steps():
                if state.hunt.counterexample is not None:
                    return Finding(
                        False, state.hunt.counterexample, state.bound(), state.branches()
                    )
                if progress is not None:
                    progress(state.closed(), state.bound())
                options.check_deadline()
            reason = "a margin is within rounding of zero, but no violation could be confirmed"
        except (OutOfTime, NoBound) as error:
            reason = str(error)
    proved = state.is_proved()
    return Finding(proved, None, state.bound(), state.branches(), "" if proved else reason)


class _Search:
    def __init__(
        self, graph: Graph, box: Box, formula: Formula, workers: Workers, confirm: Confirm
    ) -> None:
        self._graph, self._box, self._formula, self._workers = graph, box, formula, workers
        self.hunt = Hunt(Attacker(graph, formula, box), box, workers.options, confirm)
        self._lows = np.full(graph.shape(graph.output), -math.inf)
        self._clearance = 0.0
        self._proofs: list[Proof] = []

    def bound(self) -> float:
        """Branches are closed against margins lowered by the clearance, so no more is known."""
        bound = float(self._formula.safety(self._lows))
        if self._proofs:
            bound = max(bound, min(0, *(proof.bound for proof in self._proofs)) + self._clearance)
        return bound if self.is_proved() else min(bound, 0)

    def is_proved(self) -> bool:
        if self._proofs:
            return all(proof.bound > 0 for proof in self._proofs)
        return bool(self._formula.safety(self._lows) > self._clearance)

    def branches(self) -> int:
        return sum(proof.branches for proof in self._proofs)

    def closed(self) -> float:
        shares = [1 if proof.bound > 0 else proof.closed for proof in self._proofs]
        return sum(shares) / max(len(shares), 1)

    def steps(self) -> Iterator[None]:
        kinds = tree_kinds(int(np.count_nonzero(self._box.high > self._box.low)))
        lowered = lower(self._graph, self._box, self._workers, layered=InputTree in kinds)
        self._bound_margins(lowered)
        if self.is_proved():
            return
        self.hunt.go_on()
        yield
        if UnitTree in kinds and len(lowered.network.layers) > 1:
            lowered = lower(
                self._graph,
                self._box,
                self._workers,
                layered=InputTree in kinds,
                steps=RANGE_STEPS,
                earlier=lowered,
            )
            self._bound_margins(lowered)
            if self.is_proved():
                return

        margins = lowered.margins + Affine.constant(np.full(len(self._lows), -self._clearance))
        cases = [
            np.array(sorted(atoms), np.intp)
            for atoms in conjunctions(self._formula, self._lows > self._clearance)
        ]
        if not all(map(len, cases)):
            raise NoBound("the output condition is too large to branch on, or always holds")
        proofs = [
            Proof(margins.rows(atoms), self._lows[atoms].max() - self._clearance) for atoms in cases
        ]
        self._proofs = sorted(proofs, key=lambda proof: proof.bound)
        memory = self._workers.memory // (2 * min(len(proofs), MOST_AT_ONCE))
        runs = (
            p.steps(lowered.network, lowered.ranges, self._workers, memory) for p in self._proofs
        )
        for candidate in _in_turns(runs):
            self.hunt.follow(candidate, lowered)
            self.hunt.go_on()
            yield

    def _bound_margins(self, lowered: Lowered) -> None:
        network, ranges, margins = lowered.network, lowered.ranges, lowered.margins
        atoms = np.arange(len(margins))
        low, _ = quick_range(network, ranges, margins, atoms, self._workers)
        self._lows = np.maximum(self._lows, low)
        self._clearance = float(allowance(np.nanmax(np.abs(margins.offset), initial=0)))
        atoms = np.unique(
            np.fromiter(self._formula.open_atoms(self._lows > self._clearance), np.intp)
        )
        relaxation = Relaxation(network, ranges)
        low, _ = tuned_range(relaxation, margins, atoms, MARGIN_STEPS, self._workers)
        self._lows[atoms] = np.maximum(self._lows[atoms], low)


def _in_turns(runs: Iterator[Iterator[Candidate]]) -> Iterator[Candidate]:
    """The steps of all runs, a few runs at a time, so that a hard proof hides no violation."""
    active: deque[Iterator[Candidate]] = deque()
    while True:
        while len(active) < MOST_AT_ONCE and (run := next(runs, None)) is not None:
            active.append(run)
        if not active:
            return
        for candidate in active[0]:
            yield candidate
            active.rotate(-1)
            break
        else:
            active.popleft()
