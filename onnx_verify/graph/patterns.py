"""Functions that exporters spell out, recognised by what they compute.

Each matcher gets two views of one shape. It returns their sum or product as one operation, or
None if it cannot prove that the pattern holds for every entry.
"""

import math
from typing import Any

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.graph.attention import softmax_rows
from onnx_verify.graph.views import View, applied, close, compact
from onnx_verify.ir import functions

# Exporters store constants such as 1/n and sqrt(2/pi) in float32.
STORED = 4 * float(np.finfo(np.float32).eps)
# An epsilon whose root is below every float32. With it, a normalised row of zeros stays zero.
NO_EPSILON = 1e-200
INVERSE_ROOT = functions.power(-0.5)


def function_of(view: View) -> ir.Function | None:
    return view.operation.function if isinstance(view.operation, ir.Elementwise) else None


def entrywise_product(a: View, b: View) -> View:
    return applied(ir.Product(), a[..., None, None], b[..., None, None]).reshape(a.shape)


def is_entrywise_product(view: View) -> bool:
    return isinstance(view.operation, ir.Product) and all(
        factor.shape[-2:] == (1, 1) for factor in view.inputs
    )


def is_multiple(view: View) -> bool:
    """Whether every entry is a multiple of an entry of its term."""
    return bool(view.live.all() and not view.offset.any())


def ratio(a: View, b: View) -> Array | None:
    """The constants `c` with `a = c * b`, if there are any."""
    if a.source is not b.source or ((a.index != b.index) & a.live).any():
        return None
    of_constants = np.where(b.offset == 0, 1.0, a.offset / b.offset)
    factor = np.where(b.live, np.where(a.live, a.scale / b.scale, 0.0), of_constants)
    return compact(factor) if close(a.offset, factor * b.offset).all() else None


def _places(total: View) -> Array | None:
    """For a view that repeats each sum once per summand, a different summand for each entry."""
    if not isinstance(total.operation, ir.Sum) or total.size != total.inputs[0].size:
        return None
    order = np.argsort(total.index, axis=None, kind="stable")
    rows = np.arange(total.size) // total.inputs[0].shape[-1]
    if not np.array_equal(total.index.ravel()[order], rows):
        return None
    return np.argsort(order).reshape(total.shape)


def centre_rows(rows: View) -> View:
    whole = rows.source.view() if rows.source else rows
    if isinstance(rows.operation, ir.Centre) and rows.shape == whole.shape and rows.equals(whole):
        return rows
    return applied(ir.Centre(), rows)


def minus_mean(x: View, mean: View) -> View | None:
    """`x - mean(x)`."""
    places = _places(mean)
    if places is None:
        return None
    rows = mean.inputs[0]
    factor = ratio(x, rows.pick(places))
    if factor is None or not close(mean.scale * rows.shape[-1], -factor, STORED).all():
        return None
    return centre_rows(rows).pick(places).times(factor).plus(mean.offset)


def _squared(total: View) -> tuple[View, float] | None:
    """Rows `z` and a constant `c > 0`, if the term of `total` is `c * sum(z²)`."""
    if not isinstance(total.operation, ir.Sum):
        return None
    squares = total.inputs[0]
    weight = compact(squares.scale)
    if function_of(squares) is not functions.SQUARE or not is_multiple(squares):
        return None
    return (squares.operands()[0], weight.item()) if weight.size == 1 and weight > 0 else None


def is_nonnegative(view: View) -> bool:
    squares = _squared(view) and (view.scale >= 0).all() and (view.offset >= 0).all()
    return bool(squares) or is_positive(view)


def is_positive(view: View) -> bool:
    if not is_multiple(view) or (view.scale <= 0).any():
        return False
    if isinstance(view.operation, ir.Sum):
        return is_positive(view.inputs[0])
    if function_of(view) is functions.RECIPROCAL:
        return is_positive(view.inputs[0])
    return function_of(view) in (functions.EXP, functions.SIGMOID)


def variance(second: View, first: View) -> View | None:
    """`mean(x²) - mean(x)²`, as the mean of the squares of the centred `x`."""
    squared = _squared(second)
    if squared is None or function_of(first) is not functions.SQUARE or not first.live.all():
        return None
    (rows, weight), mean = squared, first.operands()[0]
    if not isinstance(mean.operation, ir.Sum) or not is_multiple(mean):
        return None
    summed = mean.inputs[0]
    if summed.shape != rows.shape or not summed.equals(rows):
        return None
    balance = close(first.scale * mean.scale**2 * rows.shape[-1], -second.scale * weight, STORED)
    if not np.array_equal(mean.index, second.index) or not balance.all():
        return None
    squares = applied(ir.Elementwise(functions.SQUARE), centre_rows(rows))
    return second.over(applied(ir.Sum(), squares).times(weight)).plus(first.offset)


def normalised(x: View, inverse: View) -> View | None:
    """`x / sqrt(c * sum(x²) + epsilon)`."""
    if function_of(inverse) is not INVERSE_ROOT or inverse.offset.any():
        return None
    # A zero gain leaves no trace in `inverse`, which hides the row that the entry belongs to.
    rows_of = compact(inverse.index.astype(float), inverse.live).astype(np.intp)
    total = inverse.inputs[0].pick(inverse.full(rows_of))
    squared, places = _squared(total), _places(total)
    if squared is None or places is None:
        return None
    rows, weight = squared
    factor = ratio(x, rows.pick(places))
    stretch = compact(total.scale * weight * rows.shape[-1])
    epsilon = compact(total.offset / stretch)
    if factor is None or epsilon.size > 1 or (stretch <= 0).any() or epsilon < 0:
        return None
    gain = factor * np.where(inverse.live, inverse.scale, 0.0) / np.sqrt(stretch)
    return applied(ir.Normalise(max(epsilon.item(), NO_EPSILON)), rows).pick(places).times(gain)


def guarded_norm(x: View, inverse: View) -> View | None:
    """`x / (r + guard)` or `x / max(r, guard)`, where `x / r` is a norm.

    That is the norm times a factor between 0 and 1, which is all but constant unless `r` is tiny.
    """
    if function_of(inverse) is not functions.RECIPROCAL or not is_multiple(inverse):
        return None
    root, share = inverse.operands()[0], functions.root_share
    guards = root.offset / root.scale
    if function_of(root) is functions.RELU and (root.scale == 1).all():
        floor, root, share = root.offset, root.operands()[0], functions.root_ramp
        guards = np.where(close(root.offset, -floor), floor / root.scale, 0.0)
    guard = compact(guards)
    if (
        function_of(root) is not functions.SQRT
        or not root.live.all()
        or guard.size > 1
        or guard <= 0
    ):
        return None
    (squares,) = root.inputs
    plain = applied(ir.Elementwise(INVERSE_ROOT), squares).pick(root.index)
    norm = (
        normalised(x, plain.times(inverse.scale / root.scale)) if (root.scale > 0).all() else None
    )
    if norm is None:
        return None
    factor = applied(ir.Elementwise(share(guard.item())), squares).pick(root.index)
    return entrywise_product(norm, factor)


def without_row_shift(rows: View) -> View:
    """`rows`, less a summand that is the same all along the last axis."""
    if not isinstance(rows.operation, ir.Add) or len(rows.inputs) != 2:
        return rows
    matters = ~np.isneginf(rows.full(rows.offset))
    parts = [part.times(rows.scale) for part in rows.operands()]
    for kept, shift in (parts, parts[::-1]):
        arrays = (shift.index.astype(float), shift.full(shift.scale))
        if all(compact(array, matters).shape[-1] == 1 for array in arrays):
            return kept.plus(rows.offset)
    return rows


def softmax(x: View, inverse: View) -> View | None:
    """`exp(x) / sum(exp(x))`, with or without the maximum subtracted first."""
    if function_of(inverse) is not functions.RECIPROCAL or not is_multiple(inverse):
        return None
    total = inverse.operands()[0]
    places = _places(total)
    if places is None or total.offset.any():
        return None
    rows = total.inputs[0]
    if function_of(rows) is not functions.EXP or rows.offset.any() or (rows.scale <= 0).any():
        return None
    factor = ratio(x, rows.pick(places))
    if factor is None:
        return None
    scores = rows.operands()[0].plus(np.log(rows.scale)).replaced(~rows.live, -np.inf)
    weights = softmax_rows(without_row_shift(scores))
    return weights.pick(places).times(factor * inverse.scale / total.scale)


def _cubic(view: View, x: View, depth: int = 5) -> list[Any] | None:
    """Coefficients of `view` as a polynomial in `x` of degree three or less, lowest first."""
    factor = ratio(view, x)
    if factor is not None:
        return [0.0, factor, 0.0, 0.0]
    copies = {functions.SQUARE: 2, functions.power(3.0): 3, None: 1}.get(function_of(view), 0)
    is_sum = isinstance(view.operation, ir.Add)
    if not depth or not (is_sum or is_entrywise_product(view) or copies > 1):
        return None
    result: list[Any] = [0.0 if is_sum else 1.0, 0.0, 0.0, 0.0]
    for operand in view.operands() * copies:
        part = _cubic(operand, x, depth - 1)
        if part is None:  # Sums keep their operands' offsets outside.
            part = _cubic(operand.plus(x.offset * operand.scale / x.scale), x, 0)
            if part is None:
                return None
            part[0] = -x.offset * part[1]
        if is_sum:
            result = [a + b for a, b in zip(result, part, strict=True)]
            continue
        terms = [sum(result[i] * part[n - i] for i in range(4) if 0 <= n - i < 4) for n in range(7)]
        if any(np.any(term) for term in terms[4:]):
            return None
        result = terms[:4]
    result = [view.scale * coefficient for coefficient in result]
    result[0] = np.where(close(result[0], -view.offset), 0.0, result[0] + view.offset)
    return result


def _tanh_gelu_stretch(argument: View, x: View) -> Array | None:
    """The constants `c` for which `argument` is what tanh gets in the GELU of `c * x`."""
    cubic = _cubic(argument, x)
    if cubic is None or np.any(cubic[0]) or np.any(cubic[2]) or not np.all(cubic[1]):
        return None
    stretch = np.asarray(cubic[1] / functions.GELU_TANH_SCALE)
    expected = functions.GELU_TANH_SCALE * functions.GELU_TANH_CUBIC * stretch**3
    return compact(stretch) if close(cubic[3], expected, STORED).all() else None


def gated(x: View, gate: View) -> View | None:
    """`x` times a gate of `x`: GELU in both forms, SiLU and Mish."""
    kind = function_of(gate)
    if kind not in (functions.ERF, functions.TANH, functions.SIGMOID) or not gate.live.all():
        return None
    argument, gain = gate.operands()[0], gate.scale
    one_plus, plain = close(gate.offset, gate.scale).all(), not gate.offset.any()
    if kind is functions.ERF and one_plus:
        function, stretch, gain = functions.GELU, ratio(argument.times(math.sqrt(2)), x), 2 * gain
    elif kind is functions.TANH and one_plus:
        function, stretch, gain = functions.GELU_TANH, _tanh_gelu_stretch(argument, x), 2 * gain
    elif kind is functions.SIGMOID and plain:
        function, stretch = functions.SILU, ratio(argument, x)
    elif kind is functions.TANH and plain and function_of(argument) is functions.SOFTPLUS:
        unchanged = is_multiple(argument) and (argument.scale == 1).all()
        function, stretch = functions.MISH, ratio(argument.operands()[0], x) if unchanged else None
    else:
        return None
    if stretch is None or not stretch.all():
        return None
    return applied(ir.Elementwise(function), x.times(stretch)).times(gain / stretch)


def square(a: View, b: View) -> View | None:
    factor = ratio(a, b)
    if factor is None:
        return None
    return applied(ir.Elementwise(functions.SQUARE), b).times(factor)


def common_divisor(a: View, b: View) -> tuple[View, View, View] | None:
    """`p, q, r` with `a + b = (p + q) * r` but for offsets, where `r` is an inverse root.

    Keras writes a layer norm as `x * r - mean * r`.
    """
    if not all(is_entrywise_product(view) and view.live.all() for view in (a, b)):
        return None
    left, right = a.operands(), b.operands()
    for p, r in (left, left[::-1]):
        for q, other in (right, right[::-1]):
            factor = ratio(other, r) if function_of(r) is INVERSE_ROOT else None
            if factor is not None:
                return p.times(a.scale), q.times(b.scale * factor), r
    return None


PRODUCTS = (normalised, guarded_norm, softmax, gated, square)
