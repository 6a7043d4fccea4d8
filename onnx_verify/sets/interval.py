"""A lower and an upper bound for each entry of a tensor."""

from typing import NamedTuple

import numpy as np

from onnx_verify.arrays import Array

ROUNDING_PAD = 1e-14


class Interval(NamedTuple):
    low: Array
    high: Array

    @classmethod
    def around(cls, middle: Array, radius: Array) -> "Interval":
        return cls(middle - radius, middle + radius)

    @classmethod
    def reaching(cls, centre: Array, below: Array, above: Array) -> "Interval":
        """Padded outwards, since a huge centre absorbs an end that is near zero."""
        pad = ROUNDING_PAD * np.where(below + above == 0, 0, np.abs(centre) + below + above)
        return cls(centre - below - pad, centre + above + pad)

    @property
    def middle(self) -> Array:
        return np.asarray(self.low / 2 + self.high / 2)

    @property
    def radius(self) -> Array:
        return np.asarray(self.high / 2 - self.low / 2)

    @property
    def padded_radius(self) -> Array:
        """Enough to reach both ends from the rounded middle."""
        return np.where(self.low == self.high, 0, self.radius + ROUNDING_PAD * self.magnitude)

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.maximum(np.abs(self.low), np.abs(self.high)))

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.low).all() and np.isfinite(self.high).all())

    def meet(self, other: "Interval") -> "Interval":
        """The intersection of two enclosures of one tensor. A NaN end says nothing."""
        low, high = np.fmax(self.low, other.low), np.fmin(self.high, other.high)
        # Two enclosures of a single number can miss each other by rounding.
        crossed = low > high
        return Interval(np.where(crossed, high, low), np.where(crossed, low, high))
