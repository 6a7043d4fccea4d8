"""Bounds for inputs that only linear constraints limit, as on a simplex."""

import math

from onnx_verify.options import Options
from onnx_verify.spec.vnnlib.logic import Bound, Conjunction
from onnx_verify.spec.vnnlib.splitting import tightest

_PASSES = 8
_ROUNDING = 1e-12


def with_implied_bounds(assertions: Conjunction, options: Options) -> Conjunction:
    """Adds a bound for each side that has none, where one follows from a constraint on inputs.

    From `Σ c_i x_i + d ≤ 0` follows `c_k x_k ≤ −d + Σ_{i≠k} max(−c_i x_i)`. That is widened
    for rounding, which changes nothing, since the constraint itself stays.
    """
    atoms = [atom for atom in assertions.atoms if all(index >= 0 for index, _ in atom.terms)]
    limits = tightest(assertions.bounds) if atoms else {}
    implied: list[Bound] = []
    for atom in atoms * _PASSES:
        options.check_deadline()
        # Each term has the side that it would bound; the opposite one limits how low it goes.
        terms = [(2 * index + (factor < 0), abs(factor)) for index, factor in atom.terms]
        reach = [size * limits.get(side ^ 1, math.inf) for side, size in terms]
        known = [-atom.offset, *filter(math.isfinite, reach)]
        total, unknown = sum(known), len(terms) + 1 - len(known)
        slack = _ROUNDING * len(known) * sum(map(abs, known))
        for (side, size), own in zip(terms, reach, strict=True):
            if side not in limits and unknown == (not math.isfinite(own)):
                limit = (total - (0 if unknown else own) + slack) / size
                if math.isfinite(limit):
                    limits[side] = limit
                    implied.append((side, limit))
    return assertions._replace(bounds=(*assertions.bounds, *implied)) if implied else assertions
