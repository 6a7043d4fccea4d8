"""Closes in on the radius at which a bound crosses zero."""

import math
from dataclasses import dataclass, field

_SATURATED = 0.5  # a log loss past which bounded activations may be hiding a blow-up
_DROP = 3.5

Point = tuple[float, float]  # the logarithms of a radius and of the loss there


@dataclass(eq=False)
class Bracket:
    """Chooses the next radius from the bounds seen so far.

    A bound's loss is how far it is below the centre's margin, as a share of that margin. It grows
    about like a power of the radius, so the crossing is interpolated between logarithms. Where
    that is not to be trusted, or makes no headway, the bracket is halved.
    """

    centre_margin: float
    high: float
    precision: float
    low: float = 0.0
    below: list[Point] = field(default_factory=list)
    above: list[Point] = field(default_factory=list)
    widths: list[float] = field(default_factory=list)

    @property
    def is_closed(self) -> bool:
        return self.high <= self.low * (1 + self.precision)

    def record(self, radius: float, bound: float) -> None:
        self.low, self.high = (radius, self.high) if bound > 0 else (self.low, radius)
        loss = 1 - bound / self.centre_margin
        if 0 < loss < math.inf:
            (self.below if bound > 0 else self.above).append((math.log(radius), math.log(loss)))
        self.widths.append(math.log(self.high / self.low) if self.low else math.inf)

    def next_radius(self) -> float:
        step, tries = 1 + 0.99 * self.precision, len(self.widths)
        saturated = not self.above or self.above[-1][1] > _SATURATED
        usable = self.below + [point for point in self.above if point[1] <= _SATURATED]
        # Aim just short of the crossing, as a proof is worth more than a failure.
        guess = _crossing(usable or self.above) / (1 + self.precision / 3)
        if self.low == 0:
            least = _DROP * max(tries, 1) ** 0.5 if saturated or tries > 3 else step
            return min(self.high / least, guess)
        if self.high == math.inf:
            return min(8 * self.low, max(step * self.low, guess))
        middle = math.sqrt(self.low * self.high)
        stalled = tries > 3 and self.widths[-1] > self.widths[-4] / 2
        overshot = guess > (middle if saturated and self.above else self.high * step)
        if stalled or overshot or not guess > self.low / step:
            return middle
        return max(self.low * step, min(guess, self.high / step))


def _crossing(points: list[Point]) -> float:
    """Where the line through the two points with a loss nearest to one reaches it."""
    if not points:
        return math.inf
    (x, y), *others = sorted(points, key=lambda point: abs(point[1]))
    power = 1.5
    if others and others[0][0] != x:
        power = max(1.0, (others[0][1] - y) / (others[0][0] - x))
    return math.exp(min(x - y / power, 700))
