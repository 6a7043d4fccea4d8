"""The method `interval`: plain interval arithmetic. The other methods run it alongside."""

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.enclose.domain import Domain
from onnx_verify.enclose.remainder import check_domain, remainder_range
from onnx_verify.sets import Interval
from onnx_verify.spec.regions import Region


def _log_sum_of_others(logs: Array) -> Array:
    """`log Σ_{k≠j} exp(logs_k)` for each `j`, from running sums, since subtracting would cancel."""
    nothing = np.full((*logs.shape[:-1], 1), -np.inf)
    before = np.logaddexp.accumulate(np.concatenate([nothing, logs[..., :-1]], -1), -1)
    after = np.logaddexp.accumulate(np.concatenate([nothing, logs[..., :0:-1]], -1), -1)
    return np.asarray(np.logaddexp(before, after[..., ::-1]))


def log_softmax_range(scores: Interval) -> Interval:
    """A weight rises with its own score and falls with each other one, so corners are extreme."""
    with np.errstate(all="ignore"):
        low = -np.logaddexp(0, _log_sum_of_others(scores.high) - scores.low)
        high = -np.logaddexp(0, _log_sum_of_others(scores.low) - scores.high)
    return Interval(np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), 0, high))


def value_hull(bias: Array, values: Interval) -> Interval:
    """Attention averages the values of the keys that are not masked with -inf."""
    seen = np.isfinite(bias)[..., None]
    low = np.where(seen, values.low[:, None], np.inf).min(-2)
    return Interval(low, np.where(seen, values.high[:, None], -np.inf).max(-2))


class IntervalDomain(Domain[Interval]):
    """An end that overflowed is infinite or NaN, and says nothing."""

    def start(self, region: Region) -> Interval:
        return Interval(*region.bounds())

    def bounds(self, x: Interval) -> Interval:
        return x

    def linear(self, operation: ir.Linear, x: Interval) -> Interval:
        """`|A(x - middle)| ≤ |A| radius`. Monotone maps take the ends to the ends."""
        if operation.reach in ("move", "entry") or isinstance(operation, ir.Sum):
            first, second = operation.apply(np.array(x))
            return Interval(np.minimum(first, second), np.maximum(first, second))
        middle = operation.apply(x.middle[None])[0]
        return Interval.around(middle, operation.apply_absolute(x.padded_radius[None])[0])

    def shift(self, offset: Array, x: Interval) -> Interval:
        return Interval(x.low + offset, x.high + offset)

    def add(self, *terms: Interval) -> Interval:
        return Interval(*np.sum(terms, axis=0))

    def elementwise(self, function: ir.Function, x: Interval) -> Interval:
        if x.is_finite():
            check_domain(function, x)
        return remainder_range(function, 0.0, *x)

    def product(self, a: Interval, b: Interval) -> Interval:
        """A product of two numbers is extreme at a corner."""
        low = high = np.zeros(ir.Product().output_shape(a.low.shape, b.low.shape))
        for k in range(a.low.shape[-1]):
            corners = [x[..., :, None, k] * y[..., None, :, k] for x in a for y in b]
            low, high = low + np.min(corners, axis=0), high + np.max(corners, axis=0)
        return Interval(low, high)

    def maximum(self, x: Interval) -> Interval:
        return Interval(x.low.max(-1, keepdims=True), x.high.max(-1, keepdims=True))

    def softmax(self, bias: Array, x: Interval) -> Interval:
        logs = log_softmax_range(self.shift(ir.Softmax(bias).relative_bias, x))
        return Interval(np.exp(logs.low), np.exp(logs.high))

    def normalise(self, epsilon: float, x: Interval) -> Interval:
        """`x_i / sqrt(x_i² + rest)` rises with `x_i`, and its size falls as the rest grows."""
        width = x.low.shape[-1]

        def others(sizes: Array) -> Array:
            return np.asarray(np.exp(_log_sum_of_others(2 * np.log(sizes))) + width * epsilon)

        least, most = others(np.maximum(0, np.maximum(x.low, -x.high))), others(x.magnitude)
        low = x.low / np.hypot(x.low, np.sqrt(np.where(x.low < 0, least, most)))
        high = x.high / np.hypot(x.high, np.sqrt(np.where(x.high > 0, least, most)))
        known = np.isfinite(most) & np.isfinite(low) & np.isfinite(high)
        return Interval(
            np.where(known, low, -1) * width**0.5, np.where(known, high, 1) * width**0.5
        )

    def attention(self, bias: Array, q: Interval, k: Interval, v: Interval) -> Interval:
        return super().attention(bias, q, k, v).meet(value_hull(bias, v))
