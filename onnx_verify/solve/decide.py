"""The strategy for one query: attack, propagate, refine, cut, branch; the cheapest first."""

import math
from collections.abc import Callable

from onnx_verify import branch, ir
from onnx_verify.arrays import Array
from onnx_verify.attack import attack
from onnx_verify.errors import NoBound, OutOfTime
from onnx_verify.options import Options
from onnx_verify.solve.bounds import MarginBounds
from onnx_verify.solve.query import Outcome, Query, Verdict, is_one_pass, margin_graph
from onnx_verify.spec.regions import Ball, Box, Region, Searchable

# Symbols times neurons, up to which a forward pass is quick enough to come before branching.
_CHEAP_PASS = 2e7
_CUT_PASSES = (16, 48)  # for each margin, without and with branching

Progress = Callable[[str], None]


def decide(query: Query, options: Options, progress: Progress | None = None) -> Outcome:
    """Never raises for want of time or of a bound. `progress` hears what is being done."""
    attempt = _Attempt(query, options.started(), progress)
    try:
        attempt.run()
    except OutOfTime as error:
        return attempt.outcome("timeout", str(error))
    return attempt.outcome("unknown", attempt.reason)


class _Attempt:
    def __init__(self, query: Query, options: Options, progress: Progress | None) -> None:
        self.query, self.options, self.progress = query, options, progress
        self.margins = margin_graph(query.graph, query.condition)
        self.bounds: MarginBounds | None = None
        self.point: Array | None = None
        self.branch_bound = -math.inf
        self.stage = ""
        self.reason = "the bounds are too wide, and the attack found no counterexample"

    @property
    def safety(self) -> float:
        return max(self.bounds.safety if self.bounds else -math.inf, self.branch_bound)

    @property
    def is_open(self) -> bool:
        return self.point is None and not self.safety > 0

    def run(self) -> None:
        one_pass, effort = is_one_pass(self.options), self.options.effort or "branch"
        self._attack(0)
        if not self.is_open and not one_pass:
            return
        region, branches = self.query.region, not one_pass and effort == "branch"
        first = branches and branch.comes_first(self.margins, region)
        cheap = not first or _pass_size(self.margins, region) <= _CHEAP_PASS
        if cheap:
            self._forward()
        if first:
            self._branch()
        if not cheap and self.is_open:  # Branching gave up, for want of memory or of a bound.
            self._forward()
        if self.bounds and not one_pass:
            self._refine(self.bounds)
        self._attack(1)
        self._cut(_CUT_PASSES[branches])
        if branches and not first:
            self._branch()
        if not one_pass:
            self._attack(2)
        if self.is_open:
            self.options.check_deadline()

    def _begin(self, stage: str) -> None:
        self.options.check_deadline()
        self.stage = stage
        if self.progress:
            self.progress(stage)

    def _attack(self, effort: int) -> None:
        query = self.query
        if self.is_open and query.confirm and isinstance(query.region, Searchable):
            self._begin("attack")
            formula = query.condition.formula
            found = attack(
                self.margins, query.region, formula, self.options, query.confirm, effort=effort
            )
            self.point = found.counterexample

    def _forward(self) -> None:
        self._begin("forward")
        query = self.query
        try:
            self.bounds = MarginBounds(query.graph, query.region, query.condition, self.options)
        except NoBound as error:
            self.reason = str(error)

    def _refine(self, bounds: MarginBounds) -> None:
        if self.is_open:
            self._begin("lines")
            bounds.tighten_by_lines()
        if self.is_open:
            self._begin("parabolas")
            bounds.estimate_by_parabolas()
            bounds.certify()

    def _cut(self, most_passes: int) -> None:
        if self.is_open and self.bounds and self.bounds.can_cut:
            self._begin("cuts")
            self.bounds.tighten_by_cuts(most_passes)

    def _branch(self) -> None:
        region = self.query.region
        if not (self.is_open and isinstance(region, Box | Ball)):
            return
        if not branch.has_a_chance(self.margins, region):
            return
        self._begin("branch")

        def report(share: float, bound: float) -> None:
            if self.progress:
                self.progress(f"branch: {share:.0%} closed, lowest bound {bound:.4g}")

        confirm = self.query.confirm or (lambda point: None)
        formula = self.query.condition.formula
        found = branch.search(self.margins, region, formula, self.options, confirm, report)
        self.point, self.branch_bound = found.counterexample, found.bound
        self.reason = found.reason
        if self.is_open:
            self.options.check_deadline()

    def outcome(self, otherwise: Verdict, reason: str) -> Outcome:
        """A counterexample outranks a bound: onnxruntime's rounding can cross a tiny margin."""
        verdict = "falsified" if self.point is not None else "verified"
        lower, upper = self.bounds.outputs if self.bounds else (None, None)
        return Outcome(
            otherwise if self.is_open else verdict,  # type: ignore[arg-type]
            self.safety if math.isfinite(self.safety) else None,
            lower,
            upper,
            self.point,
            self.stage,
            reason if self.is_open else "",
        )


def _pass_size(graph: ir.Graph, region: Region) -> float:
    sizes = [math.prod(n.shape) for n in graph.nodes if isinstance(n.operation, ir.Elementwise)]
    low, high = region.bounds()
    return float(((high > low).sum() + sum(sizes) / 4) * sum(sizes))
