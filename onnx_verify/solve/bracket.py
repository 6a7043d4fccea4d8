"""Closes in on the radius at which a bound crosses zero."""

import math
from dataclasses import dataclass, field


@dataclass(eq=False)
class Bracket:
    """Chooses the next radius from the bounds seen so far.

    What a bound loses against the centre's margin grows about like a power of the radius, so the
    crossing is interpolated between logarithms. A step that would not shrink the bracket enough
    is replaced by halving.
    """

    centre_margin: float
    high: float
    precision: float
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
