"""Arithmetic on tensors that may be constant or varying. Every lowering is written with it."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array, Shape
from onnx_verify.graph import patterns
from onnx_verify.graph.attention import fuse_attention, softmax_rows
from onnx_verify.graph.limits import check_size
from onnx_verify.graph.views import Tensor, Unsupported, View, applied, as_view
from onnx_verify.ir import functions

Operand = Tensor | float
LARGEST = float(np.finfo(np.float32).max)


def _wide(constant: Any) -> Array:
    return np.asarray(constant, np.float64)


def move(x: Tensor, how: Callable[[Array], Any]) -> Tensor:
    return x.move(how) if isinstance(x, View) else np.asarray(how(x))


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    shape = np.broadcast_shapes(x.shape, shape)
    check_size(shape)
    return x.broadcast(shape) if isinstance(x, View) else np.broadcast_to(x, shape)


def pick(x: Tensor, positions: Array, fill: Any = 0) -> Tensor:
    """The entries at these flat positions, and `fill` where a position is -1."""
    if isinstance(x, View):
        return x.pick(positions).replaced(positions < 0, fill)
    return np.where(positions < 0, np.asarray(fill, x.dtype), x.reshape(-1)[positions])


def positions_of(x: Tensor) -> Array:
    return np.arange(x.size).reshape(x.shape)


def run(operation: ir.Operation, x: Tensor) -> Tensor:
    if isinstance(x, View):
        return applied(operation, x)
    return np.asarray(operation.evaluate(_wide(x)[None])[0])


def _merged(a: View, b: View) -> View | None:
    """The sum as one view, if each entry needs only one entry of one term."""
    if not a.live.any() or not b.live.any():
        return a.plus(b.offset) if a.live.any() else b.plus(a.offset)
    if a.source is not b.source or (a.live & b.live & (a.index != b.index)).any():
        return None
    scale = np.where(a.live, a.scale, 0.0) + np.where(b.live, b.scale, 0.0)
    unit = View(a.source, np.maximum(a.index, b.index), np.ones(()), np.zeros(()))
    return unit.times(scale).plus(a.offset + b.offset)


def _sum_of(views: Sequence[View]) -> View:
    """The sum of views of one shape. Offsets stay outside, as they may hold masks."""
    parts: list[View] = []
    for view in views:
        merged = _merged(parts[-1], view) if parts else None
        parts = [*parts, view] if merged is None else [*parts[:-1], merged]
    if len(parts) == 1:
        return parts[0]
    shape = parts[0].shape
    total = applied(ir.Add(), *(part.varying_part().move(np.atleast_1d) for part in parts))
    constant = ~reduce(np.logical_or, (part.live for part in parts))
    return total.reshape(shape).replaced(constant, 0.0).plus(sum(part.offset for part in parts))


def add(a: Operand, b: Operand) -> Tensor:
    if not isinstance(a, View):
        return b.plus(a) if isinstance(b, View) else _wide(a) + _wide(b)
    if not isinstance(b, View):
        return a.plus(b)
    a, b = a.broadcast(b.shape), b.broadcast(a.shape)
    for match in (patterns.minus_mean, patterns.variance):
        if found := match(a, b) or match(b, a):
            return found
    if divided := patterns.common_divisor(a, b):
        return add(multiply(add(divided[0], divided[1]), divided[2]), a.offset + b.offset)
    return _sum_of([a, b])


def subtract(a: Operand, b: Operand) -> Tensor:
    return add(a, multiply(b, -1.0))


def multiply(a: Operand, b: Operand) -> Tensor:
    if not isinstance(a, View):
        return b.times(a) if isinstance(b, View) else _wide(a) * _wide(b)
    if not isinstance(b, View):
        return a.times(b)
    a, b = a.broadcast(b.shape), b.broadcast(a.shape)
    shape = a.shape
    a, b = a.move(np.atleast_1d), b.move(np.atleast_1d)
    for match in patterns.PRODUCTS:
        if found := match(a, b) or match(b, a):
            return found.reshape(shape)
    return patterns.entrywise_product(a, b).reshape(shape)


def divide(a: Operand, b: Operand) -> Tensor:
    return multiply(a, power(b, -1.0) if isinstance(b, View) else 1 / _wide(b))


def apply(function: ir.Function, x: Tensor) -> Tensor:
    if not isinstance(x, View):
        return np.asarray(function.value(_wide(x)))
    if function is functions.RELU and patterns.is_nonnegative(x):
        return x
    result = applied(ir.Elementwise(function), x.move(np.atleast_1d)).reshape(x.shape)
    masked = x.full(~np.isfinite(x.offset))
    return result.replaced(masked, function.value(x.offset)) if masked.any() else result


def _simpler_inverse(x: View) -> View | None:
    """`1 / x` as one function, for a root and for the denominator of a sigmoid."""
    function = patterns.function_of(x)
    if function is functions.SQRT and patterns.is_multiple(x):
        return as_view(apply(patterns.INVERSE_ROOT, x.inputs[0])).pick(x.index).times(1 / x.scale)
    if function is functions.EXP and x.live.all() and (np.minimum(x.scale, x.offset) > 0).all():
        logit = x.operands()[0].plus(np.log(x.scale / x.offset)).times(-1.0)
        return as_view(apply(functions.SIGMOID, logit)).times(1 / x.offset)
    return None


def power(x: Tensor, exponent: float) -> Tensor:
    if exponent in (0, 1):
        return x if exponent else np.ones(x.shape)
    if exponent == -1 and isinstance(x, View) and (inverse := _simpler_inverse(x)):
        return inverse
    return apply(functions.power(float(exponent)), x)


def relu(x: Tensor) -> Tensor:
    return apply(functions.RELU, x)


def absolute(x: Tensor) -> Tensor:
    return subtract(multiply(relu(x), 2.0), x)


def maximum(a: Operand, b: Operand) -> Tensor:
    if not isinstance(a, View):
        return maximum(b, a) if isinstance(b, View) else np.maximum(_wide(a), _wide(b))
    other = b if isinstance(b, View) else _wide(b)
    first, second = a.broadcast(other.shape), as_view(other).broadcast(a.shape)
    masked = first.full(np.minimum(first.offset, second.offset) <= -LARGEST)
    if masked.any():
        # The lowest float32 and -inf lose against every score, and cannot be subtracted.
        winner = where(first.offset >= second.offset, first, second)
        if masked.all():
            return winner
        return where(masked, winner, maximum(*(x.replaced(masked, 0.0) for x in (first, second))))
    if not second.live.any() and np.any(second.offset < -1e4):
        # Adding and subtracting so large a constant would round the tensor away.
        return add(a, relu(subtract(b, a)))
    return add(b, relu(subtract(a, b)))


def minimum(a: Operand, b: Operand) -> Tensor:
    return multiply(maximum(multiply(a, -1.0), multiply(b, -1.0)), -1.0)


def clip(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    raised = x if low is None else maximum(x, low)
    if high is None:
        return raised
    if low is None or isinstance(low, View) or isinstance(high, View) or np.any(low > high):
        return minimum(raised, high)
    if not np.isfinite(as_view(x).offset).all():
        return minimum(raised, high)
    return subtract(raised, relu(subtract(x, high)))


def where(condition: Array, a: Tensor, b: Tensor) -> Tensor:
    if not isinstance(a, View) and not isinstance(b, View):
        return np.where(condition, a, b)
    shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
    taken = np.broadcast_to(condition, shape)
    first, second = as_view(a).broadcast(shape), as_view(b).broadcast(shape)
    return _sum_of([first.replaced(~taken, 0.0), second.replaced(taken, 0.0)])


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    if not any(isinstance(part, View) for part in parts):
        return np.concatenate([np.asarray(part) for part in parts], axis)
    starts = np.cumsum([0, *(part.size for part in parts)])
    check_size([starts[-1]])
    numbered = zip(parts, starts[:-1], strict=True)
    places = np.concatenate([positions_of(part) + start for part, start in numbered], axis)
    return _sum_of(
        [
            as_view(part).pick(np.where((places >= start) & (places < end), places - start, -1))
            for part, start, end in zip(parts, starts[:-1], starts[1:], strict=True)
            if part.size
        ]
    )


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concatenate([move(part, lambda a: np.expand_dims(a, axis)) for part in parts], axis)


def along(x: Tensor, axes: Sequence[int], how: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies an operation on rows to `axes`, taken together. Reduced axes keep length one."""
    chosen = sorted(np.lib.array_utils.normalize_axis_tuple(tuple(axes), x.ndim))
    order = [axis for axis in range(x.ndim) if axis not in chosen] + chosen
    moved = x.transpose(order)
    leading, trailing = moved.shape[: x.ndim - len(chosen)], moved.shape[x.ndim - len(chosen) :]
    result = how(moved.reshape((*leading, prod(trailing))))
    shape = trailing if result.shape[-1] == prod(trailing) else (1,) * len(chosen)
    return result.reshape((*leading, *shape)).transpose(np.argsort(order))


def sum_rows(x: Tensor) -> Tensor:
    if x.shape[-1] == 1:
        return x
    if not x.shape[-1]:
        return np.zeros((*x.shape[:-1], 1))
    if isinstance(x, View) and patterns.is_entrywise_product(x) and patterns.is_multiple(x):
        a, b = x.operands()
        return _contract(a.times(x.scale), b)
    return run(ir.Sum(), x)


def _contract(a: View, b: View) -> Tensor:
    """`sum(a * b)` over the last axis, as a matrix product where one of them only repeats."""

    def repeats(view: View, axis: int) -> bool:
        first = view[(slice(None),) * axis + (slice(1),)]
        return view.shape[axis] > 1 and first.broadcast(view.shape).equals(view)

    axes = range(a.ndim - 1)
    columns = [axis for axis in axes if repeats(a, axis)]
    rows = [axis for axis in axes if axis not in columns and repeats(b, axis)]
    shared = [axis for axis in axes if axis not in rows + columns]
    order = [*shared, *rows, *columns, a.ndim - 1]
    sizes = [prod(a.shape[axis] for axis in group) for group in (shared, rows, columns)]
    left, right = (view.transpose(order).reshape((*sizes, -1)) for view in (a, b))
    result = matmul(left[:, :, 0], right[:, 0].swapaxes(1, 2))
    shape = [a.shape[axis] for axis in order[:-1]]
    return result.reshape((*shape, 1)).transpose(np.argsort(order))


def mean_rows(x: Tensor) -> Tensor:
    return multiply(sum_rows(x), 1 / x.shape[-1])


def max_rows(x: Tensor) -> Tensor:
    if x.shape[-1] == 1:
        return x
    if isinstance(x, View) and np.isneginf(x.offset).any():
        # An entry of -inf never wins, so another entry of its row can take its place.
        masked, places = np.isneginf(x.full(x.offset)), positions_of(x)
        other = np.take_along_axis(places, masked.argmin(-1, keepdims=True), -1)
        kept, empty = x.pick(np.where(masked, other, places)), np.asarray(masked.all(-1))[..., None]
        return applied(ir.Max(), kept.replaced(x.full(empty), 0.0)).replaced(empty, -np.inf)
    return run(ir.Max(), x)


def softmax(x: Tensor) -> Tensor:
    if isinstance(x, View):
        return softmax_rows(patterns.without_row_shift(x))
    return run(ir.Softmax(np.zeros(())), x)


def log_sum_exp(x: Tensor) -> Tensor:
    top = max_rows(x)
    return add(top, apply(functions.LOG, sum_rows(apply(functions.EXP, subtract(x, top)))))


def centre(x: Tensor) -> Tensor:
    return patterns.centre_rows(x) if isinstance(x, View) else run(ir.Centre(), x)


def normalise(x: Tensor, epsilon: float) -> Tensor:
    if not 0 <= epsilon < np.inf:
        raise Unsupported(f"its epsilon is {epsilon}; it must be finite and not negative")
    return run(ir.Normalise(float(epsilon)), x)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    check_size((*leading, a.shape[-2], b.shape[-1]))
    if not isinstance(a, View) and not isinstance(b, View):
        return _wide(a) @ _wide(b)
    for weights, values, flip in ((a, b, False), (b.swapaxes(-1, -2), a.swapaxes(-1, -2), True)):
        if isinstance(weights, View) and isinstance(weights.operation, ir.Softmax):
            stacks = (
                as_view(x).broadcast((*leading, 1, 1)).reshape((-1, *x.shape[-2:]))
                for x in (weights, values)
            )
            if fused := fuse_attention(*stacks):
                fused = fused.reshape((*leading, *fused.shape[1:]))
                return fused.swapaxes(-1, -2) if flip else fused
    if not isinstance(a, View):
        return _dense(as_view(b).swapaxes(-1, -2), a.mT, leading).swapaxes(-1, -2)
    if not isinstance(b, View):
        return _dense(a, b, leading)
    left, right = (x.broadcast((*leading, 1, 1)) for x in (a, b.swapaxes(-1, -2)))
    return applied(ir.Product(), left, right)


def _dense(x: View, weight: Array, leading: Shape) -> View:
    if prod(weight.shape[:-2]) == 1:
        weight = weight.reshape(weight.shape[-2:])
    return applied(ir.Dense(weight), x.broadcast((*leading, 1, 1)))
