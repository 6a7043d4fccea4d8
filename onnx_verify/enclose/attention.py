"""Attention as one operation."""

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array
from onnx_verify.enclose.affine import linear_terms
from onnx_verify.enclose.interval import value_hull
from onnx_verify.enclose.maps import LeftProduct, RowUpdate, TurnedProduct
from onnx_verify.enclose.rules import Rules
from onnx_verify.enclose.softmax import enclose_softmax
from onnx_verify.sets import PolyZonotope

_LOOSE_WEIGHTS = 0.5


def enclose_attention(
    rules: Rules, bias: Array, q: PolyZonotope, k: PolyZonotope, v: PolyZonotope
) -> PolyZonotope:
    """Encloses `softmax(q kᵀ + bias) v`.

    Let `π` be the centre's weights, averaged over the queries. Softmax ignores a shift common to
    all keys, so `Σ π_j δk_j` is taken out of every key before the product with the queries.
    The weights `p` sum to one, so with `o` the centre's output and `δv̄ = Σ π_j δv_j`,

        out_i = o_i + δv̄ + Σ_j p_ij (v0_j - o_i) + Σ_j p_ij (δv_j - δv̄)

    Only the last sum holds a product, and what the values have in common is not in it.
    """
    scores = q.centre @ k.centre.mT
    p0 = ir.Softmax(bias).evaluate(scores)
    pi = p0.mean(-2, keepdims=True)
    relative = np.eye(pi.shape[-1]) - pi
    p = enclose_softmax(rules, bias, _scores(rules, q, k, relative))

    o = p0 @ v.centre
    mix = RowUpdate(np.ones(p.shape), o, ir.Dense(v.centre))
    turned = (*v.shape[:-2], v.shape[-1], v.shape[-2])
    relative_v = PolyZonotope.combination(np.zeros(turned), [(TurnedProduct(relative.mT), v)])
    rest = rules.bilinear(p, relative_v)
    del relative_v
    out = PolyZonotope.combination(
        o + mix.apply(p.centre[None])[0] + rest.centre,
        [(mix, p), (LeftProduct(p.centre @ relative + pi), v), (None, rest)],
    )
    if p.radius().sum(-1).max() < _LOOSE_WEIGHTS:
        return out
    return _within_value_hull(out, bias, v)


def _scores(rules: Rules, q: PolyZonotope, k: PolyZonotope, relative: Array) -> PolyZonotope:
    k = PolyZonotope.combination(k.centre, [(LeftProduct(relative), k)])
    rest = rules.bilinear(q, k)
    centre = q.centre @ k.centre.mT + rest.centre
    return PolyZonotope.combination(centre, [*linear_terms(q, k), (None, rest)])


def _within_value_hull(out: PolyZonotope, bias: Array, v: PolyZonotope) -> PolyZonotope:
    """Replaces the entries that the hull of the values bounds more narrowly."""
    hull = value_hull(bias, v.bounds())
    replaced = ~(out.extent.mean(0) <= hull.radius)
    if replaced.any():
        centre = np.where(replaced, hull.middle, out.centre)
        kept = PolyZonotope.combination(centre, [(ir.Scale(1.0 - replaced), out)])
        out = kept.widened(replaced * hull.radius)
    return out.within(hull)
