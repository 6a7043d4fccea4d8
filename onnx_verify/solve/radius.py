"""The largest radius that can be proved, beside the smallest that the attack breaks."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.attack import smallest_broken_radius
from onnx_verify.errors import NoBound, OutOfTime
from onnx_verify.options import Options
from onnx_verify.solve.bounds import MarginBounds
from onnx_verify.solve.decide import decide
from onnx_verify.solve.query import Outcome, Query, margin_graph
from onnx_verify.spec.conditions import Condition
from onnx_verify.spec.regions import Neighbourhood, Searchable

PRECISION = 0.01
_MOST_PROBES = 30
_ATTACK_SHARE = 0.2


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


@dataclass(eq=False)
class Bracket:
    """Chooses the next radius from the bounds seen so far.

    What a bound loses against the centre's margin grows about like a power of the radius, so the
    crossing is interpolated between logarithms. A step that would not shrink the bracket enough
    is replaced by halving.
    """

    centre_margin: float
    high: float
    precision: float = PRECISION
    low: float = 0.0
    seen: list[tuple[float, float]] = field(default_factory=list)  # log radius, log relative loss
    widths: list[float] = field(default_factory=list)

    @property
    def is_closed(self) -> bool:
        return self.high <= self.low * (1 + self.precision)

    def record(self, radius: float, bound: float) -> None:
        self.low, self.high = (radius, self.high) if bound > 0 else (self.low, radius)
        loss = 1 - bound / self.centre_margin
        if 0 < loss < math.inf:
            self.seen.append((math.log(radius), math.log(loss)))
        self.widths.append(math.log(self.high / self.low) if self.low else math.inf)

    def _crossing(self) -> float:
        nearest = sorted(self.seen, key=lambda point: abs(point[1]))[:2]
        if not nearest:
            return math.nan
        x, y = nearest[0]
        power = 1.5
        if len(nearest) == 2 and nearest[1][0] != x:
            power = max(1.0, (nearest[1][1] - y) / (nearest[1][0] - x))
        return math.exp(x - y / power)

    def next_radius(self) -> float:
        guess, step = self._crossing(), 1 + 0.99 * self.precision
        if self.low == 0:
            shrink = 2.0 ** len(self.widths)
            return (
                min(
                    max(guess, self.high / 4 / shrink),
                    self.high / (1 + shrink * self.precision / 4),
                )
                if guess < self.high
                else self.high / shrink / 1.5
            )
        if self.high == math.inf:
            return max(guess, step * self.low) if self.low < guess < 8 * self.low else 8 * self.low
        stalled = len(self.widths) > 3 and self.widths[-1] > self.widths[-4] / 2
        if stalled or not self.low / step < guess < self.high * step:
            return math.sqrt(self.low * self.high)
        # Aim just short of the crossing, or at the probe that would close the bracket.
        return max(self.low * step, min(guess / (1 + self.precision / 3), self.high / step))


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
        if self.options.effort == "branch" and self.options.method == "factored":
            self._branch()

    def _narrow(self, bracket: Bracket, radius: float) -> None:
        """Probes with estimates; only the best radius needs its certificate."""
        slowest = 0.0
        for _ in range(_MOST_PROBES):
            start = time.monotonic()
            bracket.record(radius, self._probe(radius))
            slowest = max(slowest, time.monotonic() - start)
            if bracket.is_closed:
                return
            if self.promising and self.options.seconds_left() < 4 * slowest:
                self.radii.timed_out = True
                self.radii.reason = "there was no time for another step"
                return
            radius = bracket.next_radius()

    def _probe(self, radius: float) -> float:
        self.radii.propagations += 1
        ball = self.neighbourhood.ball(radius)
        try:
            bounds = MarginBounds(self.graph, ball, self.condition, self.options)
        except NoBound as error:
            self.radii.reason = "" if self.radii.proved else str(error)
            return -math.inf
        self._accept(radius, bounds, "forward")
        bounds.estimate_by_parabolas(quick=True)
        estimate = float(self.condition.formula.safety(bounds.estimates))
        if estimate > 0 and radius > self.radii.proved:
            self.promising.append((radius, bounds))
        return estimate

    def _accept(self, radius: float, bounds: MarginBounds, stage: str) -> None:
        if bounds.safety > 0:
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
