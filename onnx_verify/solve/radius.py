"""The largest radius that can be proved, beside the smallest that the attack breaks."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.attack import smallest_broken_radius
from onnx_verify.errors import NoBound, OutOfTime
from onnx_verify.options import Options
from onnx_verify.solve.bounds import MarginBounds
from onnx_verify.solve.bracket import Bracket
from onnx_verify.solve.decide import decide
from onnx_verify.solve.query import Outcome, Query, margin_graph
from onnx_verify.spec.conditions import Condition
from onnx_verify.spec.regions import Neighbourhood, Searchable

PRECISION = 0.01
_MOST_PROBES = 30
_ATTACK_SHARE = 0.2
_CUT_PASSES = 16
_CUT_REACH = 3  # cuts are tried up to this many times a radius that holds without them


@dataclass(eq=False)
class Radii:
    """What a radius search found.

    Attributes:
        proved: The largest proved radius; 0 if there is none.
        outcome: The proof at that radius.
        broken: The smallest radius with a confirmed counterexample, which is `point`.
        reason: Why the search ended before it reached its precision, if it did.
    """

    proved: float = 0.0
    outcome: Outcome | None = None
    broken: float | None = None
    point: Array | None = None
    propagations: int = 0
    timed_out: bool = False
    reason: str = ""


def search_radius(
    graph: ir.Graph,
    neighbourhood: Neighbourhood,
    condition: Condition,
    confirm: Callable[[Searchable, Array], Array | None],
    options: Options,
    on_step: Callable[[Radii], None] | None = None,
    *,
    known: Radii | None = None,
    guess: float | None = None,
    precision: float = PRECISION,
) -> Radii:
    """Finds both radii, the proved one to `precision`. At the deadline it returns the best so far.

    `confirm(ball, point)` snaps a point into the ball and replays it in onnxruntime. With `known`
    radii there is no attack, and the search goes on between them. `guess` is tried first.
    """
    options = replace(options.started(), effort=options.effort or "refine")
    search = _Search(graph, neighbourhood, condition, confirm, options, on_step, precision)
    try:
        if known:
            search.radii = replace(known)
        else:
            search.attack()
        search.prove(guess)
    except OutOfTime as error:
        search.radii.timed_out, search.radii.reason = True, str(error)
    return search.radii


@dataclass(eq=False)
class _Search:
    graph: ir.Graph
    neighbourhood: Neighbourhood
    condition: Condition
    confirm: Callable[[Searchable, Array], Array | None]
    options: Options
    on_step: Callable[[Radii], None] | None
    precision: float
    radii: Radii = field(default_factory=Radii)
    promising: list[tuple[float, MarginBounds]] = field(default_factory=list)
    can_cut: bool = False
    failed_cut: float = math.inf

    def attack(self) -> None:
        margins, formula = margin_graph(self.graph, self.condition), self.condition.formula
        attack_options = self.options.within(_ATTACK_SHARE * self.options.seconds_left())
        broken = smallest_broken_radius(
            margins, self.neighbourhood, formula, attack_options, self.confirm
        )
        if broken:
            self.radii.broken, self.radii.point = broken.radius, broken.counterexample
        self._report()

    def prove(self, guess: float | None) -> None:
        margins, formula = margin_graph(self.graph, self.condition), self.condition.formula
        margin = float(formula.safety(margins.evaluate(self.neighbourhood.centre[None]))[0])
        if not margin > 0 or self.radii.broken == 0:
            return
        bracket = Bracket(margin, self.radii.broken or math.inf, self.precision, self.radii.proved)
        guess = guess or 0.7 * (self.radii.broken or 1.0)
        self._narrow(
            bracket, guess if bracket.low < guess < bracket.high else bracket.next_radius()
        )
        for radius, bounds in reversed(self.promising):
            if radius > self.radii.proved:
                bounds.certify()
                self._accept(radius, bounds, "parabolas")
        if 0 < (1 + 3 * self.precision) * self.radii.proved < self.failed_cut < math.inf:
            self._cut(self.radii.proved**0.3 * self.failed_cut**0.7)
        if self.options.effort == "branch" and self.options.method == "factored":
            self._branch()

    def _narrow(self, bracket: Bracket, radius: float) -> None:
        """Probes with estimates; only the best radius needs its certificate."""
        slowest = 0.0
        for _ in range(_MOST_PROBES):
            start = time.monotonic()
            bracket.record(radius, self._probe(radius))
            slowest = max(slowest, time.monotonic() - start)
            if bracket.is_closed or self._reaches_attack(bracket.low):
                return
            if self.promising and self.options.seconds_left() < 4 * slowest:
                self.radii.timed_out = True
                self.radii.reason = "there was no time for another step"
                return
            radius = bracket.next_radius()

    def _reaches_attack(self, holds: float) -> bool:
        """Tries once, as soon as a radius `holds` that is near enough, to close the gap by cuts."""
        top = (self.radii.broken or math.inf) / (1 + 0.99 * self.precision)
        untried = self.can_cut and self.failed_cut == math.inf
        return untried and top < _CUT_REACH * holds and self._cut(top)

    def _cut(self, radius: float) -> bool:
        """Whether cuts prove this radius in half of the time that is left."""
        options, bounds = self.options.within(self.options.seconds_left() / 2), None
        with suppress(NoBound, OutOfTime):
            ball = self.neighbourhood.ball(radius)
            bounds = MarginBounds(self.graph, ball, self.condition, options)
            bounds.tighten_by_cuts(_CUT_PASSES)
            self._accept(radius, bounds, "cuts")
        self.radii.propagations += bounds.passes if bounds else 1
        if self.radii.proved < radius:
            self.failed_cut = radius
        return self.radii.proved >= radius

    def _probe(self, radius: float) -> float:
        self.radii.propagations += 1
        ball = self.neighbourhood.ball(radius)
        try:
            bounds = MarginBounds(self.graph, ball, self.condition, self.options)
        except NoBound as error:
            self.radii.reason = "" if self.radii.proved else str(error)
            return -math.inf
        self._accept(radius, bounds, "forward")
        self.can_cut = bounds.can_cut
        bounds.estimate_by_parabolas(quick=True)
        estimate = float(self.condition.formula.safety(bounds.estimates))
        if estimate > 0 and radius > self.radii.proved:
            self.promising.append((radius, bounds))
        return estimate

    def _accept(self, radius: float, bounds: MarginBounds, stage: str) -> None:
        if bounds.safety > 0 and radius > self.radii.proved:
            self.radii.proved, self.radii.reason = radius, ""
            self.radii.outcome = Outcome("verified", bounds.safety, *bounds.outputs, stage=stage)
        self._report()

    def _branch(self) -> None:
        """Halves the gap to the attack, giving each radius a third of the time that is left."""
        radii = self.radii
        high = radii.broken or 4 * radii.proved
        while high > radii.proved * (1 + self.precision) > 0:
            self.options.check_deadline()
            radius = float(np.sqrt(radii.proved * high))
            ball = self.neighbourhood.ball(radius)
            query = Query(self.graph, ball, self.condition, lambda x, b=ball: self.confirm(b, x))  # type: ignore[misc]
            outcome = decide(query, self.options.within(self.options.seconds_left() / 3))
            radii.propagations += 1
            if outcome.verdict == "verified":
                radii.proved, radii.outcome = radius, outcome
            else:
                high = radius
            if outcome.verdict == "falsified":
                radii.broken, radii.point = radius, outcome.point
            self._report()

    def _report(self) -> None:
        if self.on_step:
            self.on_step(self.radii)
